"""What a kind of layer tells the rest of the system about itself."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.conv import MOST_TAPS
from mamba2_megatron.model.cost import LayerCost, LocalShape
from mamba2_megatron.model.decoding import Cache
from mamba2_megatron.model.mixer import Mixer
from mamba2_megatron.parallel.compute import ComputeConfig
from mamba2_megatron.parallel.param_spec import ParamSpec
from mamba2_megatron.plugins import read_options


@dataclass(frozen=True)
class Supports:
    """What a kind has been written for. A run that needs anything else is refused.

    Data and pipeline parallelism, and full recomputation, need nothing of a kind.
    """

    tensor_parallel: bool = False  # and sequence parallelism
    context_parallel: bool = False
    packed_documents: bool = False  # no token sees another document
    fp8: bool = False
    cuda_graphs: bool = False  # without it the step runs eagerly, and is not refused
    zero: bool = False  # DeepSpeed's engine


EVERYTHING = Supports(
    tensor_parallel=True,
    context_parallel=True,
    packed_documents=True,
    fp8=True,
    cuda_graphs=True,
    zero=True,
)


class LayerKind(ABC):
    """One letter of `model.pattern`, in one model. Only the abstract methods must be written."""

    letter: ClassVar[str]
    name: ClassVar[str]
    supports: ClassVar[Supports] = Supports()
    recomputes_selectively: ClassVar[bool] = False  # it keeps less at train.recompute=selective
    outside_fp8: ClassVar[str] = ""  # any matmuls that an FP8 run leaves out, for the log
    settings: ClassVar[tuple[str, ...]] = ()  # the built-in kinds' `model` settings that it reads
    trial_settings: ClassVar[tuple[str, ...]] = ()  # their values in the small model of `m2m check`

    @dataclass
    class Options:
        """A plugin's own settings, with defaults. Users set them as `model.options.NAME`."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.options = read_options("model.options", self.Options, config.options)

    @classmethod
    def applies(cls, config: ModelConfig) -> bool:
        """Kinds may share a letter, if just one of them applies to any model."""
        return True

    # The layer.

    @abstractmethod
    def build(self, index: int, compute: ComputeConfig) -> Mixer:
        """The mixer of layer `index`. This is called on the meta device."""

    @abstractmethod
    def multiply_adds(self, seq_len: int) -> int:
        """For one token's forward pass: what the model needs, whatever a kernel spends."""

    def nondeterministic_multiply_adds(self, seq_len: int) -> int:
        """Of those, the ones whose gradients on a GPU repeat only with `train.deterministic`."""
        return 0

    def new_cache(self, rows: int, capacity: int, like: Tensor) -> Cache | None:
        """What a layer keeps while generating `capacity` tokens, or None if it needs nothing."""
        raise UserError(
            f"A model with {self.description} has no cache to generate with. `m2m export` it, and "
            "generate in transformers."
        )

    def cost(self, shape: LocalShape) -> LayerCost | None:
        """For the planner, which makes no estimate without it."""
        return None

    # Its limits. The checks raise a `UserError` that names the setting and the fix.

    def check(self) -> None:  # noqa: B027
        """Refuse a shape that cannot be built."""

    def check_length(self, seq_len: int) -> None:  # noqa: B027
        """Refuse sequences of a length that it cannot take."""

    def check_for_gpu(self) -> None:  # noqa: B027
        """Refuse a shape that only a CPU can run. The planner calls this with no GPU."""

    def self_check(self, tp: int, dtype: torch.dtype, device: torch.device, packed: bool) -> None:  # noqa: B027
        """Compare its kernels with their references on this GPU, before a run."""

    def trial_weight(self, spec: ParamSpec, initial: Tensor) -> Tensor:
        """For `m2m check`: values under which a fault would show, if the initial ones hide it."""
        return initial

    def divided_by_tp(self) -> dict[str, int]:
        """The counts that tensor parallelism must divide, by what they count."""
        return {}

    def expert_count(self) -> int:
        """How many a layer has for expert parallelism to divide."""
        return 0

    def halo(self) -> int:
        """How many tokens it reads from the context-parallel rank before."""
        return 0

    def can_replay(self, precision: str, packed: bool) -> bool:
        """Whether a CUDA graph of one micro-batch is right for every other."""
        return self.supports.cuda_graphs

    # Words.

    @property
    def description(self) -> str:
        """Completes "A model with"."""
        return f"{self.name} layers"

    def architecture(self) -> str | None:
        """The usual name of models with these layers. Plots use it if all of a model's agree."""
        return None

    def variations(self) -> list[str]:
        """What sets these layers apart from others of their name. For plots."""
        return [f"{key}={value}" for key, value in asdict(self.options).items()]


def check_divides(name: str, value: int, total: int, things: str) -> None:
    """The setting `model.NAME` must divide that `total` of `things`."""
    if total % value:
        divisors = [n for n in range(1, min(total, 4096) + 1) if total % n == 0]
        nearest = sorted(sorted(divisors, key=lambda n: abs(n - value))[:3])
        raise UserError(
            f"model.{name} is {value}, which does not divide the {total} {things}. "
            f"The nearest values that do: {', '.join(map(str, nearest))}."
        )


def check_taps(setting: str, taps: int) -> None:
    """For `check_for_gpu`, in a kind that has a convolution."""
    if taps > MOST_TAPS:
        raise UserError(f"{setting} is {taps}. On a GPU it must be {MOST_TAPS} or less.")
