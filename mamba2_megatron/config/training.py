"""The `train`, `optim`, `run`, `checkpoint` and `guard` settings, each with its own checks."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from omegaconf import MISSING

from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.plugins import provided

if TYPE_CHECKING:
    from mamba2_megatron.optim.kind import OptimizerKind

DEFAULT_OPTIMIZER = "adamw"  # which also takes the weights that another kind leaves
BUILT_IN_OPTIMIZERS = "mamba2_megatron.optim"  # imported only when needed, for it imports torch
# Each `Role` that is trained. This module cannot import those.
TRAINED_ROLES = "bias", "convolution", "embedding", "linear", "lm_head", "norm", "recurrence"


# What a phase may set, and the setting whose place each takes.
PHASE_SETTINGS = {
    "mix": "data.train",
    "seq_len": "data.seq_len",
    "global_batch": "train.global_batch",
    "rotary_base": "model.rotary_base",
    "micro_batch": "train.micro_batch",
    "recompute": "train.recompute",
}
MEMORY_SETTINGS = "micro_batch", "recompute"  # of those, the ones that change only rounding


@dataclass
class PhaseConfig:
    """What changes once the run has trained on `at_tokens`. None keeps a setting as it was."""

    at_tokens: float = MISSING  # a whole number, which may be written as 2e9
    mix: list[Any] | None = None
    seq_len: int | None = None
    global_batch: int | None = None
    rotary_base: float | None = None
    micro_batch: int | None = None
    recompute: str | None = None

    def settings(self) -> dict[str, Any]:
        values = {name: getattr(self, key) for key, name in PHASE_SETTINGS.items()}
        return {name: value for name, value in values.items() if value is not None}

    def check(self, after_tokens: float) -> None:
        at = f"train.phases has at_tokens: {self.at_tokens:.16g}"
        if not (after_tokens < self.at_tokens <= 2**53 and self.at_tokens % 1 == 0):
            raise UserError(
                f"{at}. Give whole numbers of tokens, counted from the run's start, each above 0 "
                "and above the one before. The first phase has the run's own settings."
            )
        if not self.settings():
            raise UserError(
                f"{at}, and sets nothing there. Add one of {', '.join(PHASE_SETTINGS)}."
            )
        if self.mix == []:
            raise UserError(f"{at}, with an empty mix. List token files, as in data.train.")


@dataclass
class TrainConfig:
    steps: int = MISSING  # the schedule's length
    stop_at: int | None = None  # save and stop after this step, leaving the schedule as it is
    global_batch: int = MISSING  # sequences in a step
    micro_batch: int | None = None  # sequences in a forward pass; by default the fastest that fits
    precision: str = "auto"  # bf16 on a GPU, fp32 on a CPU
    # In FP8, this many layers at each end stay in bf16. By default 2, of 16 layers or more.
    first_last_layers_bf16: int | None = None
    recompute: str = "auto"  # on a GPU, the fastest that fits; none on a CPU
    cuda_graphs: bool = True  # replay the passes without Python
    seed: int = 0
    z_loss: float = 0.0  # times the squared log-normaliser of the logits, added to the loss
    # Attention on a GPU needs it to repeat bit for bit. By default, on where that costs under 2%.
    deterministic: bool | None = None
    init_from: str | None = None
    branch_from: str | None = None  # a checkpoint to go on from, in a new run folder
    phases: list[PhaseConfig] = field(default_factory=list)  # those after the first
    valid_every: int = 500  # 0 never validates
    valid_samples: int = 256  # from each source, the same ones each time

    @property
    def last_step(self) -> int:
        """Of this launch."""
        return min(self.steps, self.stop_at or self.steps)

    def check(self) -> None:
        positive = ("steps", "stop_at", "global_batch", "micro_batch", "valid_samples")
        _at_least(1, "train", self, *positive)
        _at_least(0, "train", self, "seed", "z_loss", "valid_every", "first_last_layers_bf16")
        if self.seed >= 2**32:
            raise UserError(f"train.seed must be below 2**32, not {self.seed}.")
        after_tokens = 0.0
        for phase in self.phases:
            phase.check(after_tokens)
            after_tokens = phase.at_tokens
        _one_of("train.precision", self.precision, "auto", "fp32", "bf16", "fp8")
        _one_of("train.recompute", self.recompute, "auto", "none", "selective", "full")


@dataclass
class OptimConfig:
    name: str = DEFAULT_OPTIMIZER
    lr: float = MISSING  # the peak
    min_lr: float = MISSING  # where the schedule ends
    schedule: str = "cosine"  # after the warm-up: cosine, linear, or wsd (warmup-stable-decay)
    decay_share: float = 0.2  # of train.steps, in which wsd falls from its peak
    warmup_share: float = MISSING  # of train.steps
    warmup_steps: int | None = None  # replaces warmup_share
    betas: list[float] = MISSING
    eps: float = MISSING
    weight_decay: float = MISSING
    weight_decay_roles: list[str] = field(
        default_factory=lambda: [role for role in TRAINED_ROLES if role != "recurrence"]
    )
    clip: float | None = MISSING  # the largest global gradient norm; null never clips
    backend: str = "torch"  # the library whose fused kernel makes the update
    plugins: list[str] = field(default_factory=list)  # the module that defines `name`, if any
    options: dict[str, Any] = field(default_factory=dict)  # the settings of that kind alone

    def __post_init__(self) -> None:
        self.weight_decay_roles = sorted(set(self.weight_decay_roles))  # their order is no change

    def kind(self) -> "OptimizerKind":
        """The optimizer that `name` selects."""
        _, kind = self._find(self.plugins)
        return kind(self)

    def fallback(self) -> "OptimizerKind":
        """The optimizer of the weights that `kind` does not claim."""
        return replace(self, name=DEFAULT_OPTIMIZER).kind()

    def warmup_length(self, steps: int) -> int:
        return round(self.warmup_share * steps) if self.warmup_steps is None else self.warmup_steps

    def with_plugins(self, plugins: Sequence[str]) -> Self:
        """Naming the plugin that it needs, and with every option, in case a default changes."""
        if self.name == DEFAULT_OPTIMIZER and not plugins:
            return self
        plugin, kind = self._find([*self.plugins, *plugins])
        options = self.options | asdict(kind(self).options)
        needed = [] if plugin == BUILT_IN_OPTIMIZERS else [plugin]
        return replace(self, plugins=needed, options=options)

    def check_layout(self, parallel: ParallelConfig) -> None:
        """The checks that each kind in use makes for itself."""
        chosen = self.kind()
        declared = asdict(chosen.options)
        if unknown := [key for key in self.options if key not in declared]:
            choices = f"Its options are: {', '.join(declared)}." if declared else "It has none."
            raise UserError(
                f"optim={self.name} has no option optim.options.{unknown[0]}. {choices}"
            )
        for kind in chosen, self.fallback():
            kind.check(parallel)
            if reason := kind.unsupported_reason(parallel):
                raise UserError(f"{reason}.")

    def _find(self, plugins: Sequence[str]) -> tuple[str, type["OptimizerKind"]]:
        """The module that provides the kind, and its class."""
        import_module(BUILT_IN_OPTIMIZERS)
        known = list(provided("OPTIMIZERS", [BUILT_IN_OPTIMIZERS, *plugins]))
        found = [(plugin, kind) for plugin, kind in known if kind.name == self.name]
        if not found:
            raise UserError(
                f"There is no optimizer {self.name}. Choose from: "
                f"{', '.join(kind.name for _, kind in known)}. Or add --plugin with its module."
            )
        if len({kind for _, kind in found}) > 1:
            modules = " and ".join(plugin for plugin, _ in found)
            raise UserError(f"{modules} each define an optimizer {self.name}. Rename one.")
        return found[0]

    def check(self) -> None:
        _at_least(0, "optim", self, "lr", "min_lr", "warmup_share", "warmup_steps", "weight_decay")
        _above(0, "optim", self, "eps", "clip")
        for role in self.weight_decay_roles:
            _one_of("Each of optim.weight_decay_roles", role, *TRAINED_ROLES)
        if self.warmup_share > 1:
            raise UserError(
                f"optim.warmup_share is a share of the steps, so at most 1, not "
                f"{self.warmup_share}. To give a count, set optim.warmup_steps."
            )
        _one_of("optim.schedule", self.schedule, "cosine", "linear", "wsd")
        if not 0 <= self.decay_share <= 1:
            raise UserError(
                f"optim.decay_share is a share of the steps, from 0 to 1, not {self.decay_share}."
            )
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"optim.betas must be two numbers in [0, 1), not {self.betas}.")


@dataclass
class WandbConfig:
    project: str | None = None  # nothing goes to wandb until this is set
    entity: str | None = None
    offline: bool = False


@dataclass
class RunConfig:
    dir: str = ""  # by default runs/EXPERIMENT, or runs/MODEL
    log_every: int = 10  # steps between progress lines; metrics.jsonl has every step
    stats_every: int = 100  # steps between per-layer statistics, in stats.jsonl; 0 takes none
    tensorboard: bool = False
    allow_changes: list[str] = field(default_factory=list)  # what may differ when resuming
    profile_steps: list[int] = field(default_factory=list)
    peak_tflops: float | None = None  # of one GPU, for MFU; known for the common cards
    lock: bool = True
    wandb: WandbConfig = field(default_factory=WandbConfig)

    def check(self) -> None:
        _at_least(1, "run", self, "log_every")
        _at_least(0, "run", self, "stats_every")
        _above(0, "run", self, "peak_tflops")
        if min(self.profile_steps, default=1) < 1:
            raise UserError(f"run.profile_steps is {self.profile_steps}, but steps count from 1.")
        if self.wandb.project == "":  # most likely a shell variable that is not set
            raise UserError("run.wandb.project is empty. Give it a name, or null.")


@dataclass
class CheckpointConfig:
    every: int = 1000  # steps; 0 saves nothing at all
    every_minutes: float | None = 30.0  # also save this long after the last save
    keep: int | None = 3  # the newest so many; null keeps all
    keep_every: int | None = None  # milestones: multiples of this step are saved and stay

    def check(self) -> None:
        _at_least(0, "checkpoint", self, "every")
        _at_least(1, "checkpoint", self, "keep", "keep_every")
        _above(0, "checkpoint", self, "every_minutes")

    def is_milestone(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0


@dataclass
class GuardConfig:
    max_skips: int = 5  # this many non-finite steps in a row stop the run
    spike_factor: float | None = None  # roll back when the loss is this many times the usual
    rollback_steps: int = 20  # to a checkpoint at least this long before the spike
    max_rollbacks: int = 3
    step_timeout: float = 600.0  # seconds for a step
    io_timeout: float = 1800.0  # seconds for start-up, the first step, or a checkpoint
    join_timeout: float = 300.0  # seconds for all ranks to appear
    check_kernels: bool = True

    def check(self) -> None:
        _at_least(1, "guard", self, "max_skips", "rollback_steps")
        _at_least(0, "guard", self, "max_rollbacks")
        _above(1, "guard", self, "spike_factor")
        _above(0, "guard", self, "step_timeout", "io_timeout", "join_timeout")


def _at_least(bound: int, group: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not bound <= value < math.inf:
            raise UserError(f"{group}.{name} must be {bound} or more, and finite, not {value}.")


def _above(bound: int, group: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not bound < value < math.inf:
            raise UserError(f"{group}.{name} must be above {bound}, and finite, not {value}.")


def _one_of(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
