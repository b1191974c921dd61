"""FP8 matrices, with per-tensor scaling.

The scale is the largest power of 4 (of 16, for gradients) under which nothing overflows. It follows
from the matrix alone, so there is no history to save or to go stale. As it moves only exponents,
how a value rounds does not depend on which others share its micro-batch or rank. And as its steps
are coarse it seldom changes, so a kernel can cast with the last one while it finds the new one.
That kernel is the one which computes the matrix, where it can be.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, use_triton
from mamba2_megatron.torch_internals import scaled_mm

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2  # for values, and for gradients
OCTAVES = {E4M3: 2, E5M2: 4}  # between scales
ALIGNMENT = 16  # of the sizes in a matmul


class Fp8(NamedTuple):
    """A matrix (M, K) that is `values * scale_inv`. Matmuls sum along rows, hence two copies."""

    values: Tensor  # (M, K)
    transposed: Tensor  # (K, M), padded with zeros to the alignment
    scale_inv: Tensor  # () fp32

    @classmethod
    def empty_like(cls, x: Tensor, dtype: torch.dtype) -> "Fp8":
        M, K = x.shape
        return cls(
            x.new_empty(M, K, dtype=dtype),
            x.new_empty(K, M + -M % ALIGNMENT, dtype=dtype),
            x.new_empty((), dtype=torch.float32),
        )

    def rows(self, which: slice) -> "Fp8":
        return Fp8(self.values[which], self.transposed[:, which], self.scale_inv)


class Caster:
    """Casts one operand of one matmul, call after call. No result depends on an earlier one."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str) -> None:
        self.dtype = dtype
        self.guess = torch.ones((), device=device)  # the last scale. A right one saves a pass.
        self._drafted: tuple[Tensor, Tensor, Tensor] | None = None

    def draft(self, x: Tensor) -> list[Tensor]:
        """What the kernel that is about to fill `x` (M, K) needs for `stages.write_draft`."""
        values, record = torch.empty_like(x, dtype=self.dtype), self.guess.new_zeros(2)
        self._drafted = x.detach(), values, record
        return [values, self.guess, record]

    def __call__(self, x: Tensor, out: Fp8 | None = None, *, backend: Backend | None = None) -> Fp8:
        """A value that is not finite stays so. `x` must not have changed since its `draft`."""
        drafted, self._drafted = self._drafted, None
        out, octaves = out or Fp8.empty_like(x, self.dtype), OCTAVES[self.dtype]
        if use_triton("quantise", backend, x):
            from mamba2_megatron.kernels.fp8.stages import quantise_pass

            record = None
            if drafted is not None and x.is_set_to(drafted[0]):
                out, record = out._replace(values=drafted[1]), drafted[2]
            quantise_pass(x.contiguous(), self.guess, record, *out, octaves)
            return out
        room = torch.finfo(self.dtype).max / x.abs().max().float().clamp(min=1e-30)
        scale = self.guess.copy_(((room.double().log2() / octaves).floor() * octaves).exp2())
        scaled = x.float() * scale
        out.values.copy_(scaled)
        out.transposed.copy_(torch.nn.functional.pad(scaled.T, (0, -len(x) % ALIGNMENT)))
        out.scale_inv.copy_(1 / scale)
        return out


def product(
    a: Tensor,
    a_scale_inv: Tensor,
    b: Tensor,
    b_scale_inv: Tensor,
    dtype: torch.dtype,
    out: Tensor | None = None,
    *,
    short: bool = False,
) -> Tensor:
    """`a @ b.T`, summed in fp32. A `short` sum may stay in the tensor cores' narrower registers."""
    if out is None or out.is_contiguous():
        return scaled_mm(a, b.T, a_scale_inv, b_scale_inv, dtype, short, out)
    return out.copy_(scaled_mm(a, b.T, a_scale_inv, b_scale_inv, dtype, short))


def accumulate(total: Tensor, term: Tensor, *, backend: Backend | None = None) -> None:
    """`total += term`, both contiguous. torch's own is slow when their dtypes differ."""
    if use_triton("accumulate", backend, total):
        from mamba2_megatron.kernels.fp8.stages import accumulate_pass

        accumulate_pass(total.view(-1), term.view(-1))
    else:
        total += term
