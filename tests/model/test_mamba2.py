"""The layer by itself, as a user of another model would hold it."""

import pickle
from types import SimpleNamespace

import pytest
import torch

from mamba2_megatron import Mamba2
from tests.model import oracle

ROWS = {"z": 64, "x": 64, "B": 32, "C": 32, "dt": 4}


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return Mamba2(32, d_state=16, headdim=16, ngroups=2)


@pytest.fixture
def u():
    return torch.randn(2, 70, 32, generator=torch.Generator().manual_seed(0))


def test_it_loads_a_state_dict_laid_out_as_mamba_ssms(layer, u):
    shapes = {
        "in_proj.weight": (196, 32),
        "conv1d.weight": (128, 1, 4),
        "conv1d.bias": (128,),
        "dt_bias": (4,),
        "A_log": (4,),
        "D": (4,),
        "norm.weight": (64,),
        "out_proj.weight": (32, 64),
    }
    state = {name: torch.randn(shape, dtype=torch.float64) / 4 for name, shape in shapes.items()}
    layer.double().load_state_dict(state)
    for name in ("in_proj.weight", "conv1d.weight", "conv1d.bias"):
        parts = list(ROWS) if name == "in_proj.weight" else ["x", "B", "C"]
        pieces = state[name].split([ROWS[part] for part in parts])
        state |= {f"{name}.{part}": piece for part, piece in zip(parts, pieces, strict=True)}
    config = SimpleNamespace(n_groups=2, head_dim=16, d_state=16)
    expected = oracle.mamba(u[0].double(), state, config) @ state["out_proj.weight"].T
    assert oracle.relative_error(layer(u.double())[0], expected) < 1e-10


def test_packed_documents_equal_separate_calls(layer, u):
    seq_idx = (torch.arange(70) >= 13).int().expand(2, -1)
    separate = torch.cat([layer(u[:, :13]), layer(u[:, 13:])], dim=1)
    torch.testing.assert_close(layer(u, seq_idx=seq_idx), separate)


def test_under_autocast_it_computes_in_bf16_with_fp32_gradients(layer, u):
    exact = layer(u)
    expected = torch.autograd.grad(exact.square().sum(), list(layer.parameters()))
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(u)
    y.float().square().sum().backward()
    assert y.dtype == torch.bfloat16
    assert oracle.relative_error(y, exact) < 0.02
    for parameter, gradient in zip(layer.parameters(), expected, strict=True):
        assert oracle.relative_error(parameter.grad, gradient) < 0.1


def test_it_can_be_cast_pickled_and_built_on_the_meta_device(layer, u):
    expected = layer(u)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(u), expected)
    assert oracle.relative_error(layer.bfloat16()(u.bfloat16()), expected) < 0.03
    late = Mamba2(32, headdim=16, device="meta").to_empty(device="cpu")
    for parameter in late.parameters():
        parameter.detach().fill_(torch.nan)
    late.reset_parameters()
    assert late(u).isfinite().all()


def test_a_shape_that_does_not_divide_is_refused():
    with pytest.raises(ValueError, match=r"headdim x ngroups \(16 x 3\)"):
        Mamba2(32, headdim=16, ngroups=3)
