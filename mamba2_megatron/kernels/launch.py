"""How every Triton kernel is launched.

Choosing tiles, taking views, checking descriptors and finding the right binary take Python longer
than most of these kernels run. None of that depends on where a tensor lies or what it holds. So a
launcher does it once for each layout of its arguments, and later calls only put in new addresses.
"""

import inspect
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Generic, ParamSpec

import torch
from torch import Tensor

from mamba2_megatron.kernels.plan import Launch as Launch
from mamba2_megatron.kernels.plan import Plan, UnknownTensorError

# An H100's. It is not read from the device, so that the order of every sum depends on the shapes
# alone.
MULTIPROCESSORS = 132
FULL_GRID = 2 * MULTIPROCESSORS

ALIGNMENT = 16  # bytes: Triton compiles a kernel again for an address that this does not divide


class Scratch:
    """Yield this to get a new tensor that lasts for the launcher's call."""

    def __init__(self, *shape: int, dtype: torch.dtype = torch.float32) -> None:
        self.shape = shape
        self.dtype = dtype


Launches = Generator[Launch | Scratch, Any, None]
Parameters = ParamSpec("Parameters")


class Launcher(Generic[Parameters]):
    """A function that launches kernels to fill some of its arguments. See `launcher`."""

    def __init__(self, launches: Callable[Parameters, Launches], outputs: Sequence[str]) -> None:
        if not inspect.isgeneratorfunction(launches):
            raise TypeError(f"{launches.__name__} must yield its launches")
        self.launches = launches  # another launcher may `yield from` this
        parameters = inspect.signature(launches).parameters.values()
        self._signature = inspect.Signature([p for p in parameters if p.kind != p.KEYWORD_ONLY])

        if any(self._signature.parameters[name].default is None for name in outputs):
            raise TypeError(
                f"torch.compile fails if an output of {launches.__name__} has a default"
            )

        def run(*args: Any, **kwargs: Any) -> None:
            self._run(args, kwargs)

        run.__signature__ = self._signature.replace(return_annotation=None)  # type: ignore[attr-defined]
        name = f"mamba2_megatron::{launches.__name__}"
        self._op = torch.library.custom_op(name, run, mutates_args=outputs)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        if torch.compiler.is_compiling():
            self._op(*args, **kwargs)
        else:
            self._run(args, kwargs)

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if kwargs:
            args = self._signature.bind(*args, **kwargs).args
        if not args[0].is_cuda:
            _launch(self.launches, args)
            return
        device = args[0].get_device()
        with torch.cuda.device(device):
            # Tensor descriptors need a CUDA context, which autograd's thread may lack.
            torch.cuda.set_device(device)
            _launch(self.launches, args)


def launcher(*outputs: str) -> Callable[[Callable[Parameters, Launches]], Launcher[Parameters]]:
    """Turn a generator of launches into a function that fills the arguments named in `outputs`.

    The arguments are tensors, lists of tensors, numbers and None. The generator does not run again
    for a layout that it has seen, so it must do nothing but yield, and may depend only on that
    layout: each number, and each tensor's shape, strides, dtype, device and alignment. Its kernels
    get the arguments, scratch tensors, or views of those. If one gets any other tensor, such as a
    contiguous copy, the generator runs at every call. Keyword-only arguments can be of any type,
    and are only for another launcher that yields from this one's `launches`.

    The kernels run on the device of the first argument. torch.compile sees one opaque op, and eager
    calls skip the dispatcher.
    """
    return partial(Launcher, outputs=outputs)


def _launch(launches: Callable[..., Launches], args: Sequence[Any]) -> None:
    tensors: list[Tensor] = []
    known = _known_plan(launches, _layout(args, tensors))
    if known.plan is None:
        known.plan = _launch_and_plan(launches, args)
    else:
        known.plan.launch(tensors)


def _layout(args: Sequence[Any], tensors: list[Tensor]) -> Hashable:
    """All that a plan may depend on. Collects the tensors on the way."""
    layout: list[Any] = []
    for arg in args:
        if isinstance(arg, Tensor):
            layout += arg.shape, arg.stride(), arg.dtype, arg.device, arg.data_ptr() % ALIGNMENT
            tensors.append(arg)
        elif isinstance(arg, list):
            layout.append(_layout(arg, tensors))
        else:
            layout += type(arg), arg  # since 1 == 1.0 == True
    return tuple(layout)


@dataclass
class _Known:
    plan: Plan | None = None


@lru_cache(maxsize=2048)
def _known_plan(launches: Callable[..., Launches], layout: Hashable) -> _Known:
    return _Known()


def forget_plans() -> None:
    """For tests and benchmarks that change how a launcher chooses its tiles."""
    _known_plan.cache_clear()


def _launch_and_plan(launches: Callable[..., Launches], args: Sequence[Any]) -> Plan | None:
    """Launch in Triton's usual way. Returns None if the launches cannot be repeated."""
    tensors: list[Tensor] = []
    generator = launches(*_with_aliases(args, tensors))
    scratch: list[Tensor] = []
    done: list[tuple[Launch, Any]] = []
    reply = None
    while True:
        try:
            request = generator.send(reply)
        except StopIteration:
            break
        if isinstance(request, Scratch):
            reply = tensors[0].new_empty(request.shape, dtype=request.dtype)
            scratch.append(reply)
        else:
            reply = None
            binary = request.kernel[request.grid](*request.arguments, **request.options)
            done.append((request, binary))
    try:
        return Plan(done, tensors, scratch)
    except UnknownTensorError:
        return None


def _with_aliases(args: Sequence[Any], aliases: list[Tensor]) -> list[Any]:
    """Give each tensor argument an identity: one that is passed twice now may be two next time."""
    replaced: list[Any] = []
    for arg in args:
        if isinstance(arg, Tensor):
            aliases.append(arg.detach())
            replaced.append(aliases[-1])
        else:
            replaced.append(_with_aliases(arg, aliases) if isinstance(arg, list) else arg)
    return replaced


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
