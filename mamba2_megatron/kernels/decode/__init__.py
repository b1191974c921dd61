"""The ops of one decoding step. They have no gradients, and a CUDA graph can record them."""

import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, check_shapes, use_triton
from mamba2_megatron.kernels.decode import reference
from mamba2_megatron.kernels.decode.state import WINDOW, MambaState, MambaWeights
from mamba2_megatron.kernels.launch import empty


def mamba_step(
    projected: Tensor,
    weights: MambaWeights,
    carried: MambaState,
    step: Tensor,
    *,
    backend: Backend | None = None,
) -> Tensor:
    """Convolution, SSD and gate for one token. Returns (b, H P) in fp32, and updates `carried`.

    Args:
        projected: (b, H P + D + H), which is z, the convolution's input and dt.
        step: one integer on the device, which counts the earlier calls. The caller advances it.

    The GPU kernel starts early, so the launch just before it may write only `projected`.
    """
    (b, H, P, _), (D, W) = carried.state.shape, weights.taps.shape
    check_shapes(
        "mamba_step",
        projected=(projected, (b, H * P + D + H)),
        conv_bias=(weights.conv_bias, (D,)),
        dt_bias=(weights.dt_bias, (H,)),
        A_log=(weights.A_log, (H,)),
        D=(weights.D, (H,)),
        inputs=(carried.inputs, (b, W, D)),
        window=(carried.window, (b, WINDOW, D)),
        dt=(carried.dt, (b, H, WINDOW)),
    )
    if not use_triton("mamba_step", backend, projected):
        return reference.mamba_step(projected, weights, carried, int(step))
    from mamba2_megatron.kernels.decode.stages import decode_mamba

    if not all(t.is_contiguous() for t in (projected, *weights, *carried)):
        raise ValueError("mamba_step: every tensor must be contiguous")
    gated = empty(projected, b, H * P)
    decode_mamba(projected, list(weights), list(carried), step, gated)
    return gated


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
    """Add `update` to the fp32 `x` (b, K), normalise each group, and project by `matrix` (M, K).

    Returns the projection (b, M) in the matrix's dtype, and the sum.
    """
    b, K = x.shape
    check_shapes(
        "normed_projection",
        update=(update, (b, K)),
        norm_weight=(norm_weight, (K,)),
        matrix=(matrix, (len(matrix), K)),
    )
    if not use_triton("normed_projection", backend, matrix):
        return reference.normed_projection(x, update, norm_weight, matrix, groups, eps)
    from mamba2_megatron.kernels.decode.stages import decode_projection
    from mamba2_megatron.kernels.norm.stages import norm_forward

    if not all(t is None or t.is_contiguous() for t in (x, update, norm_weight, matrix)):
        raise ValueError("normed_projection: every tensor must be contiguous")
    total = None if update is None else empty(x, b, K)
    if b == groups == 1:
        y = matrix.new_empty(1, len(matrix))
        decode_projection(x, update, norm_weight, matrix, y, total, eps)
    else:
        normalised = matrix.new_empty(b, K)
        norm_forward(x, None, update, norm_weight, normalised, total, None, [], groups, eps)
        y = F.linear(normalised, matrix)
    return y, x if total is None else total
