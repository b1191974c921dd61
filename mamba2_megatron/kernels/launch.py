"""What every Triton launcher shares."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, cast

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")

# An H100's. It is not read from the device, so that the order of every sum depends on the shapes
# alone.
MULTIPROCESSORS = 132
FULL_GRID = 2 * MULTIPROCESSORS


def launcher(*outputs: str) -> Callable[[Callable[Arguments, None]], Callable[Arguments, None]]:
    """Mark a function that launches kernels to fill the arguments named in `outputs`.

    It runs on the device of its first argument. torch.compile sees one opaque op, and eager
    calls skip the dispatcher.
    """

    def decorate(launch: Callable[Arguments, None]) -> Callable[Arguments, None]:
        @wraps(launch)
        def on_device(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
            first = cast(Tensor, args[0])
            with torch.cuda.device_of(first):
                if first.is_cuda:
                    # Tensor descriptors need a CUDA context, which autograd's thread may lack.
                    torch.cuda.set_device(first.device)
                launch(*args, **kwargs)

        name = f"mamba2_megatron::{launch.__name__}"
        op = torch.library.custom_op(name, launch, mutates_args=outputs)

        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
            (op if torch.compiler.is_compiling() else on_device)(*args, **kwargs)

        return call

    return decorate


def empty(like: Tensor, *shape: int) -> Tensor:
    """An fp32 buffer on the device of `like`."""
    return like.new_empty(shape, dtype=torch.float32)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(at_least: int) -> int:
    power = 1
    while power < at_least:  # a loop, because torch.compile cannot count a symbolic size's bits
        power *= 2
    return power
