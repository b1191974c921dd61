"""The paper's initialisation, and the specs of the weights that several layers share."""

import math
from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor, nn

from mamba2_megatron.parallel.param_spec import Fill, ParamSpec, Role, by_parameter
from mamba2_megatron.parallel.tensor import TensorParallel

A_RANGE = 1, 16
DT_MIN, DT_MAX, DT_FLOOR = 0.001, 0.1, 1e-4

# Each fills `out`. Layers bind the rest with `partial`, which unlike a closure can be pickled.
Random = torch.Generator | None


def ones(out: Tensor, random: Random) -> Tensor:
    return out.fill_(1)


def zeros(out: Tensor, random: Random) -> Tensor:
    return out.zero_()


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
    role: Role,
    shared: Collection[str] = (),
    scalar_outputs: Collection[str] = (),
) -> list[ParamSpec]:
    """Parts that are divided among ranks by rows, but for the `shared` ones, which all hold."""
    return [
        ParamSpec(
            parameter,
            (count, *rest),
            fill,
            role=role,
            dtype="compute" if role == Role.LINEAR else "fp32",
            part=part,
            split=None if part in shared else 0,
            partial_gradient=part in shared,
            scalar_outputs=part in scalar_outputs,
        )
        for part, count in rows.items()
    ]


def linear(
    parameter: str,
    rows: dict[str, int],
    in_features: int,
    shared: Collection[str] = (),
    scalar_outputs: Collection[str] = (),
) -> list[ParamSpec]:
    """The weight of a `ColumnParallelLinear`, as parts with those names and numbers of rows."""
    fill = by_fan_in(in_features)
    return stacked(parameter, rows, (in_features,), fill, Role.LINEAR, shared, scalar_outputs)


def input_projection(
    rows: dict[str, int],
    d_model: int,
    shared: Collection[str] = (),
    scalar_outputs: Collection[str] = (),
) -> list[ParamSpec]:
    return linear("in_proj.weight", rows, d_model, shared, scalar_outputs)


def output_projection(d_model: int, d_inner: int, residual_branches: int) -> list[ParamSpec]:
    """The weight of a `RowParallelLinear` named `out_proj`."""
    shape = d_model, d_inner
    fill = by_fan_in(d_inner * residual_branches)
    return [ParamSpec("out_proj.weight", shape, fill, role=Role.LINEAR, dtype="compute", split=1)]


def convolution(
    rows: dict[str, int], width: int, shared: Collection[str], bound: float | None = None
) -> list[ParamSpec]:
    taps = by_fan_in(width) if bound is None else partial(uniform, bound=bound)
    return [
        *stacked("conv1d.weight", rows, (1, width), taps, Role.CONVOLUTION, shared),
        *stacked("conv1d.bias", rows, (), by_fan_in(width), Role.BIAS, shared),
    ]


def norm_scale(parameter: str, width: int) -> ParamSpec:
    return ParamSpec(parameter, (width,), ones, role=Role.NORM, dtype="fp32")


def recurrence(
    heads: int,
    A_range: tuple[float, float] = A_RANGE,
    dt_min: float = DT_MIN,
    dt_max: float = DT_MAX,
    dt_floor: float = DT_FLOOR,
) -> list[ParamSpec]:
    fills: dict[str, Fill] = {
        "dt_bias": partial(step_bias, low=dt_min, high=dt_max, floor=dt_floor),
        "A_log": partial(log_of_uniform, between=A_range),
        "D": ones,
    }
    return [
        ParamSpec(name, (heads,), fill, role=Role.RECURRENCE, dtype="fp32")
        for name, fill in fills.items()
    ]


@torch.no_grad()
def assemble(
    module: nn.Module,
    specs: list[ParamSpec],
    tp: TensorParallel,
    whole: Callable[[ParamSpec], Tensor],
) -> None:
    """Fill the module's parameters and buffers from whole tensors."""
    for name, parts in by_parameter(specs).items():
        tensor = attrgetter(name)(module)
        if not tensor.is_meta:
            tensor.copy_(torch.cat([p.piece(whole(p), tp.rank, tp.size) for p in parts]))
