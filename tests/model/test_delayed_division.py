"""In the trainer, the next residual norm does the gated norm's division."""

from dataclasses import replace

import pytest
import torch

from mamba2_megatron.model import mix
from tests.parallel.jobs import HYBRID, Run, assert_as_accurate, assert_same_run, train


def spy_on_delays(monkeypatch):
    delays, fused_mix = [], mix.fused_mix

    def spy(*arguments, delay_division, **options):
        delays.append(delay_division)
        return fused_mix(*arguments, delay_division=delay_division, **options)

    monkeypatch.setattr(mix, "fused_mix", spy)
    return delays


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_it_changes_no_gradient(monkeypatch, recompute):
    model = replace(HYBRID, pattern="M-", head_dim=32)
    run = Run(model, seq_len=8, global_batch=4, micro_batch=4, recompute=recompute)
    expected = train(run)
    delays = spy_on_delays(monkeypatch)
    monkeypatch.setattr(mix, "can_fuse", lambda *_: True)
    monkeypatch.setattr(mix, "gains_by_delay", lambda *_: True)
    assert_same_run(model, [train(run)], expected, tolerance=1e-4)
    assert delays and all(delays)


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_it_is_as_accurate_in_bf16(monkeypatch, recompute):
    model = replace(HYBRID, pattern="MM", d_model=256, head_dim=64, d_state=128)
    run = Run(model, seq_len=256, precision="bf16", recompute=recompute, device="cuda")
    exact = train(replace(run, precision="fp32", device="cpu"))
    with monkeypatch.context() as patch:
        patch.setattr(mix, "gains_by_delay", lambda *_: False)
        at_once = train(run)
    delays = spy_on_delays(monkeypatch)
    assert_as_accurate(model, [train(run)], at_once, exact)
    assert delays and all(delays) == (torch.cuda.get_device_capability() == (9, 0))
