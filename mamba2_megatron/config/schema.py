"""Every setting of a run, and the checks that span several groups."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple, Self

import yaml

from mamba2_megatron.config.data import DataConfig, parse_sources
from mamba2_megatron.config.extras import require_extra
from mamba2_megatron.config.limits import check_limits
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.parallel import Job, ParallelConfig, check_layout
from mamba2_megatron.config.training import (
    CheckpointConfig,
    GuardConfig,
    OptimConfig,
    RunConfig,
    TrainConfig,
)
from mamba2_megatron.errors import UserError

# On a CPU, the default micro-batch keeps tokens x width x layers on a rank below this.
CPU_ACTIVATION_BUDGET = 500_000_000


class Choices(NamedTuple):
    """The settings that trade memory for speed. None and "auto" leave them open."""

    micro_batch: int | None = None
    recompute: str = "auto"
    keep_gathered: bool | None = None

    @classmethod
    def of(cls, config: "Config") -> Self:
        return cls(config.train.micro_batch, config.train.recompute, config.parallel.keep_gathered)

    def __str__(self) -> str:
        text = f"train.micro_batch={self.micro_batch} train.recompute={self.recompute}"
        if self.keep_gathered is None:
            return text
        return f"{text} parallel.keep_gathered={str(self.keep_gathered).lower()}"


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    run: RunConfig = field(default_factory=RunConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)

    @property
    def last_step(self) -> int:
        return self.train.last_step

    @property
    def has_forward_only_passes(self) -> bool:
        """Validation and per-layer statistics need memory beside that of the CUDA graphs."""
        return bool(self.train.valid_every or self.run.stats_every)

    @property
    def tokens_per_step(self) -> int:
        return self.train.global_batch * self.data.seq_len

    @property
    def first_last_layers_bf16(self) -> int:
        """The count in effect at each end. Those layers suffer most from FP8's rounding."""
        if self.train.precision != "fp8":
            return 0
        given = self.train.first_last_layers_bf16
        return (2 if len(self.model.pattern) >= 16 else 0) if given is None else given

    def to_yaml(self) -> str:
        return yaml.safe_dump(asdict(self), sort_keys=False, allow_unicode=True)

    def with_plugins(self, plugins: Sequence[str]) -> Self:
        """These settings, naming those of the imported `plugins` that they need."""
        model = self.model.with_plugins(plugins)
        return replace(self, model=model, optim=self.optim.with_plugins(plugins))

    def with_choices(self, choices: Choices) -> Self:
        train = replace(self.train, micro_batch=choices.micro_batch, recompute=choices.recompute)
        parallel = replace(self.parallel, keep_gathered=choices.keep_gathered)
        return replace(self, train=train, parallel=parallel)

    def check(self, world_size: int) -> None:
        """Refuse settings that a job of `world_size` ranks could not run."""
        self._check()
        check_layout(self._job(world_size), self.parallel)
        self.optim.check_layout(self.parallel)

    def for_ranks(self, world_size: int) -> Self:
        """These settings, checked, and with the choices of a CPU. `settle` makes a GPU's."""
        self.check(world_size)
        micro_batch = self.train.micro_batch or self._cpu_micro_batch(self._job(world_size))
        recompute = "none" if self.train.recompute == "auto" else self.train.recompute
        return self.with_choices(Choices(micro_batch, recompute, self.parallel.keep_gathered))

    def sharded_for(self, world_size: int) -> Self:
        """These settings, which have passed `check`, with the default `parallel.shard_within`."""
        return replace(
            self, parallel=self.parallel.for_experts(self.model.expert_count, world_size)
        )

    def for_device(self, device_type: str) -> Self:
        """These settings, with the precision chosen."""
        if self.train.precision != "auto":
            return self
        precision = "bf16" if device_type == "cuda" else "fp32"
        return replace(self, train=replace(self.train, precision=precision))

    def _check(self) -> None:
        check_limits(self)
        for group in (self.model, self.train, self.optim, self.run, self.checkpoint, self.guard):
            group.check()
        if self.data.seq_len < 1:
            raise UserError(f"data.seq_len must be 1 or more, not {self.data.seq_len}.")
        if not 0 <= (self.data.end_token or 0) < self.model.vocab_size:
            raise UserError(
                f"data.end_token is {self.data.end_token}, outside the model's vocabulary of "
                f"{self.model.vocab_size}. Give the id that ends a document in the token files."
            )
        parse_sources("data.train", self.data.train)
        parse_sources("data.valid", self.data.valid)
        if self.guard.spike_factor and not self.checkpoint.every:
            raise UserError(
                "guard.spike_factor rolls back to a checkpoint. Set checkpoint.every above 0."
            )
        self.model.check_run(self.data.seq_len, self.train.precision, self.data.reset_at_documents)
        if self.parallel.engine == "deepspeed" and self.train.precision == "fp8":
            raise UserError("train.precision=fp8 needs parallel.engine=torch. Or use bf16.")
        if 2 * self.first_last_layers_bf16 >= len(self.model.pattern):
            raise UserError(
                f"train.first_last_layers_bf16={self.first_last_layers_bf16} leaves none of the "
                f"{len(self.model.pattern)} layer(s) in FP8. Lower it, or use train.precision=bf16."
            )
        if self.run.wandb.project:
            require_extra("wandb", "run.wandb.project")
        if self.run.tensorboard:
            require_extra("tensorboard", "run.tensorboard")

    def _job(self, world_size: int) -> Job:
        micro_batch = self.train.micro_batch or 1
        return Job(self.model, world_size, self.data.seq_len, self.train.global_batch, micro_batch)

    def _cpu_micro_batch(self, job: Job) -> int:
        model, layout = self.model, self.parallel
        # Pipelining saves nothing here: the first stage holds a micro-batch for every stage.
        per_sequence = job.seq_len * model.d_model * len(model.pattern) / (layout.tp * layout.cp)
        share = job.global_batch // layout.dp(job.world_size)
        # A pipeline idles for pp - 1 micro-batches in each step, so it needs many.
        most = share if layout.pp == 1 else share // (4 * layout.pp)
        largest = min(most, int(CPU_ACTIVATION_BUDGET / per_sequence))
        sizes = (n for n in range(largest, 0, -1) if share % n == 0)
        return next(
            (n for n in sizes if not replace(job, micro_batch=n).unsupported_reason(layout)), 1
        )
