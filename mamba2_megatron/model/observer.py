"""The sizes of the tensors inside each layer, from a forward pass that trains nothing.

Of each tensor it keeps the sum of squares, the count and the largest magnitude. Ranks that hold
copies add to both the sum and the count, so the results are the same on every layout.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.kernels.fp8 import E4M3
from mamba2_megatron.parallel.linear import ParallelLinear
from mamba2_megatron.parallel.piece_norms import summing_dtype

if TYPE_CHECKING:
    from mamba2_megatron.model.block import Block, Hidden
    from mamba2_megatron.model.language_model import LanguageModel

E4M3_OCTAVES = math.log2(torch.finfo(E4M3).max / torch.finfo(E4M3).smallest_normal)


class Size(NamedTuple):
    rms: float
    max: float


class Observer:
    """One layer's, which its mixer finds as `context.observer`."""

    def __init__(self, block: "Block") -> None:
        modules = block.mixer.named_modules()
        self.fp8_linears = {
            module: f"{name}.input"
            for name, module in modules
            if isinstance(module, ParallelLinear) and module.compute.fp8
            if name not in block.mixer.unobserved
        }
        self.names = ["residual", "output", *block.mixer.observed]
        # For each tensor seen: its count, its norm and its largest magnitude.
        self.seen: dict[str, list[tuple[int, Tensor, Tensor]]] = {
            name: [] for name in (*self.names, *self.fp8_linears.values())
        }

    def record(self, name: str, values: Tensor) -> None:
        """Give this rank's share of a tensor, once for each forward pass."""
        if name not in self.seen:
            raise ValueError(f"{name} must be declared in the mixer's `observed`")
        if values.numel():
            wide = summing_dtype(values.device)
            norm, largest = (torch.linalg.vector_norm(values, p, dtype=wide) for p in (2, math.inf))
            self.seen[name].append((values.numel(), norm, largest))

    def record_input(self, linear: Any, inputs: tuple[Tensor, ...]) -> None:
        """A hook on each of the `fp8_linears`."""
        self.record(self.fp8_linears[linear], inputs[0])


@contextmanager
def observing(model: "LanguageModel") -> Iterator[dict[str, Observer]]:
    """Around eager forward passes. Gives each layer's observer, by the layer's name."""
    observers = {block.prefix: Observer(block) for block in model.blocks}
    with ExitStack() as hooks:
        for block, observer in zip(model.blocks, observers.values(), strict=True):
            after = partial(_after_layer, observer, model.config.residual_multiplier)
            hooks.enter_context(block.register_forward_pre_hook(partial(_before_layer, observer)))
            hooks.enter_context(block.register_forward_hook(after, prepend=True))
            for linear in observer.fp8_linears:
                hooks.enter_context(linear.register_forward_pre_hook(observer.record_input))
        yield observers


def _before_layer(observer: Observer, _block: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    context, *hidden = inputs
    return replace(context, observer=observer), *hidden


def _after_layer(
    observer: Observer, multiplier: float, _block: object, _inputs: object, output: Any
) -> "Hidden":
    hidden = output.whole()
    observer.record(
        "residual", hidden.residual if multiplier == 1 else hidden.residual * multiplier
    )
    scale = hidden.update_scale
    observer.record("output", hidden.update if scale is None else hidden.update * scale[..., None])
    return hidden


def summarise(observers: dict[str, Observer], device: torch.device) -> dict[str, float]:
    """Over all ranks, under keys such as output_rms/layers.3. Collective."""
    sizes = _sizes(observers, device)
    row: dict[str, float] = {}
    for layer, observer in observers.items():
        for name in observer.names:
            if size := sizes.get((layer, name)):
                row |= {f"{name}_rms/{layer}": size.rms, f"{name}_max/{layer}": size.max}
        casts = (sizes.get((layer, name)) for name in observer.fp8_linears.values())
        if saturations := [_fp8_saturation(size) for size in casts if size]:
            row[f"fp8_saturation/{layer}"] = torch.tensor(saturations).max().item()  # keeps a NaN
    return row


def _fp8_saturation(size: Size) -> float:
    """The share of E4M3's normal range that lies between a typical value and the largest.

    The scale follows the largest value, so nothing overflows. Instead, near 1, outliers push the
    typical values down to where they lose their digits.
    """
    return math.log2(size.max / size.rms) / E4M3_OCTAVES if size.rms else 0.0


def _sizes(observers: dict[str, Observer], device: torch.device) -> dict[tuple[str, str], Size]:
    seen = {(layer, name): its for layer, o in observers.items() for name, its in o.seen.items()}
    scalars = [scalar for its in seen.values() for _, *pair in its for scalar in pair]
    values = iter(torch.stack(scalars).tolist() if scalars else ())
    own = []
    for its in seen.values():
        pairs = [(next(values), next(values)) for _ in its]
        squares = sum(norm * norm for norm, _ in pairs)
        own.append([sum(n for n, *_ in its), squares, max((top for _, top in pairs), default=0)])
    table = torch.tensor(own, dtype=torch.float64, device=device).T.contiguous()
    if dist.is_initialized():
        dist.all_reduce(table[:2])
        dist.all_reduce(table[2], dist.ReduceOp.MAX)
    return {
        # A maximum may lose a NaN, which a sum keeps.
        key: Size(math.sqrt(squares / count), largest if math.isfinite(squares) else math.nan)
        for key, (count, squares, largest) in zip(seen, table.T.tolist(), strict=True)
        if count
    }
