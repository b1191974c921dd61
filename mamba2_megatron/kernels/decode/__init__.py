"""The ops of one decoding step. They have no gradients, and a CUDA graph can record them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, check_shapes, use_triton
from mamba2_megatron.kernels.decode import reference
from mamba2_megatron.kernels.decode.state import MambaState, MambaWeights
from mamba2_megatron.kernels.launch import empty


def mamba_step(
    projected: Tensor,
    weights: MambaWeights,
    carried: MambaState,
    step: Tensor | None,
    *,
    backend: Backend | None = None,
) -> Tensor:
    """Convolution, SSD and gate for one token. Returns (b, H P) in fp32, and updates `carried`.

    Args:
        projected: (b, H P + D + H), which is z, the convolution's input and dt.
        step: one integer on the device, which counts the earlier calls. The caller advances it.
            The GPU kernel then starts early, so the launch just before it may write only
            `projected`. None stands for step 0, with no early start.
    """
    (b, H, P, _), (D, W), window = carried.state.shape, weights.taps.shape, carried.dt.shape[-1]
    check_shapes(
        "mamba_step",
        projected=(projected, (b, H * P + D + H)),
        conv_bias=(weights.conv_bias, (D,)),
        dt_bias=(weights.dt_bias, (H,)),
        A_log=(weights.A_log, (H,)),
        D=(weights.D, (H,)),
        inputs=(carried.inputs, (b, W, D)),
        window=(carried.window, (b, window, D)),
        dt=(carried.dt, (b, H, window)),
    )
    if not use_triton("mamba_step", backend, projected):
        return reference.mamba_step(projected, weights, carried, 0 if step is None else int(step))
    from mamba2_megatron.kernels.decode.stages import decode_mamba

    if not all(t.is_contiguous() for t in (projected, *weights, *carried)):
        raise ValueError("mamba_step: every tensor must be contiguous")
    gated = empty(projected, b, H * P)
    decode_mamba(projected, list(weights), list(carried), step, gated)
    return gated


def normalise(
    x: Tensor,
    update: Tensor | None,
    weight: Tensor,
    dtype: torch.dtype,
    *,
    groups: int = 1,
    eps: float = 1e-5,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Add `update` to the fp32 `x` (b, K). Return each group normalised, and the sum."""
    check_shapes("normalise", update=(update, x.shape), weight=(weight, x.shape[1:]))
    if not use_triton("normalise", backend, x):
        return reference.normalise(x, update, weight, dtype, groups, eps)
    from mamba2_megatron.kernels.norm.stages import norm_forward

    y, total = x.new_empty(x.shape, dtype=dtype), None if update is None else empty(x, *x.shape)
    norm_forward(x, None, update, weight.contiguous(), y, total, None, [], groups, eps, None)
    return y, x if total is None else total


def normed_projection(
    x: Tensor,
    update: Tensor | None,
    norm_weight: Tensor,
    matrix: Tensor,
    *,
    groups: int = 1,
    eps: float = 1e-5,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """`normalise`, with its first result projected by `matrix` (M, K), in that one's dtype."""
    b, K = x.shape
    check_shapes(
        "normed_projection",
        update=(update, (b, K)),
        norm_weight=(norm_weight, (K,)),
        matrix=(matrix, (len(matrix), K)),
    )
    if not (use_triton("normed_projection", backend, matrix) and b == groups == 1):
        normalised, total = normalise(
            x, update, norm_weight, matrix.dtype, groups=groups, eps=eps, backend=backend
        )
        return F.linear(normalised, matrix), total
    from mamba2_megatron.kernels.decode.stages import decode_projection

    if not all(t is None or t.is_contiguous() for t in (x, update, norm_weight, matrix)):
        raise ValueError("normed_projection: every tensor must be contiguous")
    y, summed = matrix.new_empty(1, len(matrix)), None if update is None else empty(x, 1, K)
    decode_projection(x, update, norm_weight, matrix, y, summed, eps)
    return y, x if summed is None else summed
