"""The paper's initialisation, and the stored form of the weights that several layers share."""

import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from mamba2_megatron.parallel.stored import Fill, Stored, by_parameter
from mamba2_megatron.parallel.tensor import TensorParallel


def ones(out: Tensor, generator: torch.Generator | None) -> Tensor:
    return out.fill_(1)


def normal(std: float) -> Fill:
    return lambda out, generator: out.normal_(0, std, generator=generator)


def uniform(bound: float) -> Fill:
    return lambda out, generator: out.uniform_(-bound, bound, generator=generator)


def log_of_uniform(low: float, high: float) -> Fill:
    return lambda out, generator: out.uniform_(low, high, generator=generator).log_()


def step_bias(low: float, high: float, floor: float) -> Fill:
    """A bias whose softplus is log-uniform between `low` and `high`."""

    def fill(out: Tensor, generator: torch.Generator | None) -> Tensor:
        step = out.uniform_(math.log(low), math.log(high), generator=generator).exp_()
        return step.clamp_(min=floor).expm1_().log_()

    return fill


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
    return stacked("in_proj.weight", rows, (d_model,), uniform(d_model**-0.5), shared)


def output_projection(d_model: int, d_inner: int, residual_branches: int) -> Stored:
    fill = uniform((d_inner * residual_branches) ** -0.5)
    return Stored("out_proj.weight", (d_model, d_inner), fill, split=1)


def convolution(
    rows: dict[str, int], width: int, shared: Collection[str], bound: float | None = None
) -> list[Stored]:
    return [
        *stacked("conv1d.weight", rows, (1, width), uniform(bound or width**-0.5), shared),
        *stacked("conv1d.bias", rows, (), uniform(width**-0.5), shared),
    ]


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
