"""FP8 matrices, with per-tensor scaling.

The scale is the largest power of 4 (of 16, for gradients) under which nothing overflows. It follows
from the matrix alone, so there is no history to save or to go stale. As it moves only exponents,
how a value rounds does not depend on which others share its micro-batch or rank. And as its steps
are coarse it seldom changes, so a kernel can cast with the last one while it finds the new one.
That kernel is the one which computes the matrix, where it can be. The gated norm goes further:
its weight bounds its result, so it takes a scale from that bound and writes nothing but FP8.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, use_triton

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2  # for values, and for gradients
OCTAVES = {E4M3: 2, E5M2: 4}  # between scales
ALIGNMENT = 16  # of the sizes in a matmul

Operand = tuple[Tensor, Tensor]  # an FP8 matrix, and the fp32 scalar that multiplies it


class Fp8(NamedTuple):
    """A matrix (M, K) that is `values * scale_inv`. Matmuls sum along rows, hence two copies."""

    values: Tensor  # (M, K)
    transposed: Tensor | None  # (K, M), padded with zeros to the alignment
    scale_inv: Tensor  # () fp32

    @classmethod
    def empty_like(cls, x: Tensor, dtype: torch.dtype, transpose: bool = True) -> "Fp8":
        M, K = x.shape
        return cls(
            x.new_empty(M, K, dtype=dtype),
            x.new_empty(K, M + -M % ALIGNMENT, dtype=dtype) if transpose else None,
            x.new_empty((), dtype=torch.float32),
        )

    def rows(self, which: slice) -> "Fp8":
        return Fp8(self.values[which], None, self.scale_inv)

    def operand(self, transposed: bool = False) -> Operand:
        if not transposed:
            return self.values, self.scale_inv
        assert self.transposed is not None
        return self.transposed, self.scale_inv


class _Draft(NamedTuple):
    source: Tensor
    columns: int
    values: Tensor
    record: Tensor


class Caster:
    """Casts one operand of one matmul, call after call. No result depends on an earlier one."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str) -> None:
        self.dtype = dtype
        self.guess = torch.ones((), device=device)  # the last scale. A right one saves a pass.
        self._drafted: _Draft | None = None
        self._finished: tuple[Tensor, Fp8] | None = None

    def draft(self, x: Tensor, columns: int | None = None) -> list[Tensor]:
        """What the kernels that are about to fill `x` (M, K) need for `stages.write_draft`.

        They must draft all of it, or just its first `columns`.
        """
        values, record = torch.empty_like(x, dtype=self.dtype), self.guess.new_zeros(2)
        self._drafted = _Draft(x.detach(), columns or x.shape[1], values, record)
        return [values, self.guess, record]

    def stand_in(self, like: Tensor, rows: int, columns: int) -> tuple[Tensor, Fp8]:
        """For a kernel that knows a bound on its result, and so writes it in FP8 alone.

        It fills the second of these. The first goes to the next call in the result's place. It
        takes no memory, and is NaN so that no other use of it can pass unseen.
        """
        x = like.new_full((), torch.nan).expand(rows, columns)
        self._finished = x, Fp8.empty_like(x, self.dtype, transpose=False)
        return self._finished

    def __call__(
        self,
        x: Tensor,
        out: Fp8 | None = None,
        *,
        transpose: bool = True,
        backend: Backend | None = None,
    ) -> Fp8:
        """A value that is not finite stays so. `x` must not have changed since its `draft`."""
        drafted, self._drafted = self._drafted, None
        finished, self._finished = self._finished, None
        if finished and (x.data_ptr(), x.shape) == (finished[0].data_ptr(), finished[0].shape):
            cast = finished[1]
            return cast._replace(transposed=transposed_copy(cast.values)) if transpose else cast
        out, octaves = out or Fp8.empty_like(x, self.dtype, transpose), OCTAVES[self.dtype]
        if use_triton("quantise", backend, x):
            from mamba2_megatron.kernels.fp8.stages import finish_cast

            if x.element_size() != 2:  # Triton 3.6 miscompiles fp32's transposed copy on Hopper
                raise ValueError(f"quantise: the Triton backend takes 16-bit floats, not {x.dtype}")
            if drafted is None or not x.is_set_to(drafted.source):
                drafted = _Draft(x, 0, out.values, self.guess.new_zeros(2))
            draft = [drafted.values, self.guess, drafted.record]
            finish_cast(x.contiguous(), draft, *out[1:], octaves, drafted.columns)
            return out._replace(values=drafted.values)
        room = torch.finfo(self.dtype).max / x.abs().max().float().clamp(min=1e-30)
        scale = self.guess.copy_(((room.double().log2() / octaves).floor() * octaves).exp2())
        out.values.copy_(x.float() * scale)
        if out.transposed is not None:
            out.transposed.copy_(pad_rows(out.values, ALIGNMENT).T)
        out.scale_inv.copy_(1 / scale)
        return out


def transposed_copy(values: Tensor) -> Tensor:
    if not values.is_cuda:
        return pad_rows(values, ALIGNMENT).T.contiguous()
    from mamba2_megatron.kernels.fp8.stages import transpose_pass

    M, K = values.shape
    transposed = values.new_empty(K, M + -M % ALIGNMENT)
    transpose_pass(values, transposed)
    return transposed


def pad_rows(values: Tensor, multiple: int) -> Tensor:
    if len(values) % multiple == 0:
        return values
    return F.pad(values.view(torch.uint8), (0, 0, 0, -len(values) % multiple)).view(values.dtype)
