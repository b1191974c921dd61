import pytest
import torch

from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.selfcheck import check_fp8, check_kernels
from mamba2_megatron.kernels.widths import MambaWidths
from tests.kernels.oracle import DEVICE, HALF

pytestmark = pytest.mark.slow

SIZES = dict(
    widths=MambaWidths(heads=2, head_dim=64, groups=1, d_state=128), d_model=64, conv_width=4
)
SIZES |= dict(row_alignment=64, device=DEVICE)


def test_sound_kernels_pass_and_leave_the_seed_alone():
    before = torch.get_rng_state()
    check_kernels(**SIZES, dtype=HALF, packed=True)
    assert torch.equal(torch.get_rng_state(), before)


def test_one_wrong_tile_in_the_backward_pass_is_caught(monkeypatch):
    from mamba2_megatron.kernels.ssd import passes

    right = passes.score_grads

    def wrong(*arguments):
        d_scores, inner_sums = yield from right(*arguments)
        d_scores[..., :64, 64:] = 0
        return d_scores, inner_sums

    monkeypatch.setattr(passes, "score_grads", wrong)
    with pytest.raises(UserError, match="ssd is wrong on this machine: the gradient of B"):
        check_kernels(**SIZES, dtype=torch.float16, packed=False)


@pytest.mark.gpu
def test_a_wrong_convolution_in_the_scan_is_caught(monkeypatch):
    from mamba2_megatron.kernels.mixer import autograd

    right = autograd.Convolution

    def wrong(inputs, taps, bias, seq_idx, *rest):
        return right(inputs, taps, None, seq_idx, *rest)

    monkeypatch.setattr(autograd, "Convolution", wrong)
    with pytest.raises(UserError, match="fused mixer is wrong on this machine: output 0"):
        check_kernels(**SIZES, dtype=HALF, packed=True)


@pytest.mark.gpu
def test_a_wrong_fp8_copy_is_caught(monkeypatch):
    from mamba2_megatron.kernels.fp8 import stages

    check_fp8([144], DEVICE)
    right = stages.finish_cast

    def wrong(x, draft, transposed, *rest):
        right(x, draft, transposed, *rest)
        transposed.view(torch.uint8)[1::4] = 0

    monkeypatch.setattr(stages, "finish_cast", wrong)
    with pytest.raises(UserError, match="FP8 is wrong on this machine: rows of 144"):
        check_fp8([144], DEVICE)
    with pytest.raises(UserError, match="FP8 is wrong on this machine: a weight's gradient"):
        check_fp8([], DEVICE)
