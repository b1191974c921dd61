"""A decoding step in plain PyTorch, from the references that training has."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.kernels.conv.reference import causal_conv
from mamba2_megatron.kernels.decode.state import MambaState, MambaWeights
from mamba2_megatron.kernels.norm.reference import add_norm
from mamba2_megatron.kernels.ssd.reference import quadratic


def mamba_step(projected: Tensor, weights: MambaWeights, carried: MambaState, step: int) -> Tensor:
    (_, H, P, N), (D, W), length = carried.state.shape, weights.taps.shape, carried.dt.shape[2]
    slot, wide = step % length, carried.state.dtype
    z, xBC, dt = projected.split([H * P, D, H], dim=-1)

    history = carried.inputs.roll(-step, dims=1)[:, :-1]
    carried.inputs[:, (step - 1) % W] = xBC
    convolved = causal_conv(xBC[:, None], weights.taps, weights.conv_bias, history, None, True)
    carried.window[:, slot] = convolved[:, 0]
    carried.dt[..., slot] = F.softplus(dt.to(wide) + weights.dt_bias)

    window, dt = carried.window[:, : slot + 1].to(wide), carried.dt[..., : slot + 1].mT
    x = window[..., : H * P].unflatten(-1, (H, P))
    B, C = window[..., H * P :].unflatten(-1, (2, -1, N)).unbind(2)
    y, last = quadratic(x * dt[..., None], -weights.A_log.exp() * dt, B, C, carried.state)
    if slot == length - 1:
        carried.state.copy_(last)
    return torch.addcmul(y[:, -1], weights.D[:, None], x[:, -1]).flatten(1) * F.silu(z.to(wide))


def normalise(
    x: Tensor, update: Tensor | None, weight: Tensor, dtype: torch.dtype, groups: int, eps: float
) -> tuple[Tensor, Tensor]:
    total = x if update is None else x + update
    grouped, weight = total.unflatten(1, (groups, -1)), weight.view(groups, -1)
    return add_norm(grouped, None, weight, eps, dtype)[0].flatten(1), total
