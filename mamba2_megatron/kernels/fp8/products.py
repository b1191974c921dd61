"""Matmuls of FP8 operands."""

import torch
from torch import Tensor

from mamba2_megatron.kernels.backend import check_shapes
from mamba2_megatron.kernels.fp8 import ALIGNMENT, Operand, pad_rows, transposed_copy
from mamba2_megatron.torch_internals import scaled_mm, sm_carveout


def product(
    a: Operand, b: Operand, dtype: torch.dtype, out: Tensor | None = None, *, short: bool = False
) -> Tensor:
    """`a @ b.T`, summed in fp32. A `short` sum may stay in the tensor cores' narrower registers."""
    if out is None or out.is_contiguous():
        return scaled_mm(a[0], b[0].T, a[1], b[1], dtype, short, out)
    return out.copy_(product(a, b, dtype, short=short))


def _is_hopper(device: torch.device) -> bool:
    from mamba2_megatron.kernels.ssd.tiles import capability  # which imports Triton

    return capability(device) == 90


def add_token_product(total: Tensor, wide: Operand, narrow: Operand) -> None:
    """`total += wide.T @ narrow.T`, which sums over M tokens, as a weight's gradient does.

    Args:
        total: (R, C) in fp32. It or its transpose is contiguous.
        wide: (M, R), the `values` of an `Fp8`.
        narrow: (C, M), the `transposed` copy of another.
    """
    (values, scale_inv), (R, C) = wide, total.shape
    padded_M = len(values) + -len(values) % ALIGNMENT
    check_shapes(
        "add_token_product", wide=(values, (len(values), R)), narrow=(narrow[0], (C, padded_M))
    )
    if not total.is_cuda:
        total += product((transposed_copy(values), scale_inv), narrow, total.dtype)
    elif _is_hopper(total.device):
        from mamba2_megatron.kernels.fp8.weight_gradient import add_product_pass

        add_product_pass(total, pad_rows(values, 4), scale_inv, *narrow, sm_carveout())
    else:
        add_in_passes(total, wide, narrow)


def add_in_passes(total: Tensor, wide: Operand, narrow: Operand) -> None:
    """`add_token_product` on any GPU. The term is rounded to bf16, which spares bytes."""
    from mamba2_megatron.kernels.fp8.stages import accumulate_pass

    left, right = (transposed_copy(wide[0]), wide[1]), narrow
    if not total.is_contiguous():
        total, left, right = total.T, right, left
    accumulate_pass(total.view(-1), product(left, right, torch.bfloat16).view(-1))
