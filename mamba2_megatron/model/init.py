"""The paper's initialisation, and the stored form of the weights that several layers share."""

import math
from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor, nn

from mamba2_megatron.parallel.stored import Fill, Stored, by_parameter
from mamba2_megatron.parallel.tensor import TensorParallel

A_RANGE = 1, 16
DT_MIN, DT_MAX, DT_FLOOR = 0.001, 0.1, 1e-4

# Each fills `out`. Layers bind the rest with `partial`, which unlike a closure can be pickled.
Random = torch.Generator | None


def ones(out: Tensor, random: Random) -> Tensor:
    return out.fill_(1)


def normal(out: Tensor, random: Random, *, std: float) -> Tensor:
    return out.normal_(0, std, generator=random)


def uniform(out: Tensor, random: Random, *, bound: float) -> Tensor:
    return out.uniform_(-bound, bound, generator=random)


def log_of_uniform(out: Tensor, random: Random, *, between: tuple[float, float]) -> Tensor:
    return out.uniform_(*between, generator=random).log_()


def step_bias(out: Tensor, random: Random, *, low: float, high: float, floor: float) -> Tensor:
    """A bias whose softplus is log-uniform between `low` and `high`."""
    step = out.uniform_(math.log(low), math.log(high), generator=random).exp_()
    return step.clamp_(min=floor).expm1_().log_()


def by_fan_in(fan_in: int) -> Fill:
    """torch's default for linear maps and convolutions."""
    return partial(uniform, bound=fan_in**-0.5)


def stacked(
    parameter: str,
    rows: dict[str, int],
    rest: tuple[int, ...],
    fill: Fill,
    shared: Collection[str] = (),
) -> list[Stored]:
    """Parts that are divided among ranks by rows, but for the `shared` ones, which all hold."""
    return [
        Stored(
            parameter,
            (count, *rest),
            fill,
            part,
            split=None if part in shared else 0,
            partial_gradient=part in shared,
        )
        for part, count in rows.items()
    ]


def input_projection(
    rows: dict[str, int], d_model: int, shared: Collection[str] = ()
) -> list[Stored]:
    return stacked("in_proj.weight", rows, (d_model,), by_fan_in(d_model), shared)


def output_projection(d_model: int, d_inner: int, residual_branches: int) -> Stored:
    fill = by_fan_in(d_inner * residual_branches)
    return Stored("out_proj.weight", (d_model, d_inner), fill, split=1)


def convolution(
    rows: dict[str, int], width: int, shared: Collection[str], bound: float | None = None
) -> list[Stored]:
    taps = by_fan_in(width) if bound is None else partial(uniform, bound=bound)
    return [
        *stacked("conv1d.weight", rows, (1, width), taps, shared),
        *stacked("conv1d.bias", rows, (), by_fan_in(width), shared),
    ]


def recurrence(
    heads: int,
    A_range: tuple[float, float] = A_RANGE,
    dt_min: float = DT_MIN,
    dt_max: float = DT_MAX,
    dt_floor: float = DT_FLOOR,
) -> list[Stored]:
    fills: dict[str, Fill] = {
        "dt_bias": partial(step_bias, low=dt_min, high=dt_max, floor=dt_floor),
        "A_log": partial(log_of_uniform, between=A_range),
        "D": ones,
    }
    return [Stored(name, (heads,), fill, weight_decay=False) for name, fill in fills.items()]


def local_rows(stored: list[Stored], parameter: str, tp: TensorParallel) -> list[int]:
    """How many rows this rank holds of each part of a parameter."""
    return [part.local_shape(tp.size)[0] for part in by_parameter(stored)[parameter]]


@torch.no_grad()
def assemble(
    module: nn.Module, stored: list[Stored], tp: TensorParallel, whole: Callable[[Stored], Tensor]
) -> None:
    """Fill the module's parameters from whole stored tensors."""
    for name, parts in by_parameter(stored).items():
        parameter = module.get_parameter(name)
        if not parameter.is_meta:
            parameter.copy_(torch.cat([p.piece(whole(p), tp.rank, tp.size) for p in parts]))
