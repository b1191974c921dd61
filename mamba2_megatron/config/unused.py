"""No setting is accepted and then ignored.

One that can have no effect is refused. One that is merely moot in this run, as when one script
serves several scales, gets a line in the log.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mamba2_megatron.config.names import flatten, is_within
from mamba2_megatron.config.origins import Origin, asked_for, overruled
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import DEFAULT_OPTIMIZER
from mamba2_megatron.errors import UserError

logger = logging.getLogger(__name__)


class Unused(NamedTuple):
    settings: Sequence[str]  # or groups of them
    cause: str  # the setting that leaves them unread
    reason: str
    fix: str | None = None  # the alternative to leaving them out; None if they are merely moot


def check_unused(config: Config, origins: Sequence[Origin]) -> None:
    """Refuse, or else log, each setting that the user asked for and that nothing will read."""
    asked = asked_for(origins)
    last_set = {name: index for index, origin in enumerate(origins) for name in origin.values}
    in_a_family = any(origin.is_in_a_family for origin in origins)
    for unused in _unused(config, list(asked)):
        for name in (name for name in asked if is_within(name, *unused.settings)):
            origin = origins[asked[name]]
            place = f", from {origin.name}," if origin.group else ""
            problem = f"{name}{place} has no effect, because {unused.reason}."
            superseded = last_set.get(unused.cause, -1) > asked[name]
            # A family's models differ, and one command line serves them all.
            shared = origin.is_for_many_runs or (in_a_family and is_within(name, "model"))
            if unused.fix is None or superseded or shared:
                logger.warning(problem)
            else:
                _refuse(config, name, problem, f"Leave it out, or {unused.fix}.")
    for name, origin, winner in overruled(origins):
        problem = f"{name}, from {origin.name}, has no effect, because {winner.name} sets it too."
        if winner.group == "recipe" and not winner.was_named:
            _refuse(config, name, problem, "Give it in an experiment, or on the command line.")
        else:
            logger.warning(problem)


def _refuse(config: Config, name: str, problem: str, fix: str) -> None:
    """But a run that has begun with this value goes on: it would take another for a change."""
    if _recorded_settings(config).get(name, NotImplemented) != flatten(asdict(config))[name]:
        raise UserError(f"{problem} {fix}")
    logger.warning(problem)


def _recorded_settings(config: Config) -> dict[str, Any]:
    try:
        recorded = yaml.safe_load(Path(config.run.dir, "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return flatten(recorded) if isinstance(recorded, dict) else {}


def _unused(config: Config, asked: list[str]) -> Iterator[Unused]:
    # The architecture of train.init_from is compared with the model's settings instead.
    if not config.train.init_from and any(is_within(name, "model") for name in asked):
        yield from _unused_by_model(config)
    yield from _unused_by_optimizer(config)
    yield from _unused_by_trainer(config)


def _unused_by_model(config: Config) -> Iterator[Unused]:
    model = config.model
    yield Unused(
        [f"model.{name}" for name in model.unread_settings()],
        "model.pattern",
        f"no layer of model.pattern={model.pattern} reads it",
        "add it to the `settings` of the plugin's kind" if model.plugins else "add one that does",
    )
    if model.mamba_heads is not None:
        cause = "model.mamba_heads"
        yield Unused(["model.expand"], cause, f"{cause} replaces it", f"set {cause}=null")
    if model.rotary_fraction == 0:
        cause = "model.rotary_fraction"
        yield Unused(["model.rotary_base"], cause, f"{cause} is 0", "raise that")
    if model.moe.router != "sigmoid":
        cause = "model.moe.router"
        reason = "only the sigmoid router has a bias"
        yield Unused(["model.moe.bias_update_rate"], cause, reason, f"set {cause}=sigmoid")
    if model.ablation.feature_map != "cosformer":
        cause = "model.ablation.feature_map"
        reason = "only cosformer reads it"
        yield Unused(["model.ablation.horizon"], cause, reason, f"set {cause}=cosformer")


def _unused_by_optimizer(config: Config) -> Iterator[Unused]:
    optim, steps = config.optim, config.train.steps
    if optim.warmup_steps is not None:
        cause = "optim.warmup_steps"
        yield Unused(["optim.warmup_share"], cause, f"{cause} replaces it", f"set {cause}=null")
    if optim.min_lr > optim.lr:
        reason = f"it is above the peak, optim.lr={optim.lr:g}"
        yield Unused(["optim.min_lr"], "optim.lr", reason, "lower it")
    if optim.schedule != "wsd":
        cause = "optim.schedule"
        yield Unused(["optim.decay_share"], cause, "only wsd reads it", f"set {cause}=wsd")
    elif optim.decay_share == 0:
        cause = "optim.decay_share"
        yield Unused(["optim.min_lr"], cause, f"{cause}=0 never decays", "raise that")
    if optim.warmup_length(steps) >= steps:
        settings = ["optim.min_lr", "optim.schedule", "optim.decay_share"]
        yield Unused(settings, "train.steps", "the warm-up takes all of train.steps")
    if optim.weight_decay == 0:
        cause = "optim.weight_decay"
        yield Unused(["optim.weight_decay_roles"], cause, f"{cause} is 0", "raise that")
    elif not optim.weight_decay_roles:
        cause = "optim.weight_decay_roles"
        yield Unused(["optim.weight_decay"], cause, f"{cause} is empty", "name a role there")
    if optim.name != DEFAULT_OPTIMIZER and (kind := optim.kind()).claims_everything:
        unread = [f"optim.{name}" for name in optim.fallback().reads if name not in kind.reads]
        reason = f"optim={optim.name} does not read it"
        yield Unused(unread, "optim.name", reason, "use one of its optim.options")


def _unused_by_trainer(config: Config) -> Iterator[Unused]:
    train, checkpoint = config.train, config.checkpoint
    past_the_end = f"the run ends at train.steps={train.steps}"
    if (train.stop_at or 0) > train.steps:
        yield Unused(["train.stop_at"], "train.steps", past_the_end)
    if (checkpoint.keep_every or 0) > train.steps:
        yield Unused(["checkpoint.keep_every"], "train.steps", past_the_end)

    if train.valid_every == 0:
        reason = "train.valid_every=0 never validates"
        yield Unused(["data.valid", "train.valid_samples"], "train.valid_every", reason)
    elif config.data.train and not config.data.valid:
        settings = ["train.valid_every", "train.valid_samples"]
        yield Unused(settings, "data.valid", "there is no data.valid to validate on")
    if config.data.train:
        reason = "data.train replaces the built-in corpus"
        yield Unused(["data.max_builtin_epochs"], "data.train", reason, "leave out data.train")
    if train.precision != "fp8":
        settings = ["train.first_last_layers_bf16"]
        yield Unused(settings, "train.precision", "no layer is in FP8", "set train.precision=fp8")
    settings = ["parallel.tp_chunks", "parallel.tp_sm_margin"]
    if not config.parallel.tp_overlap:
        cause = "parallel.tp_overlap"
        yield Unused(settings, cause, f"{cause} is false", f"set {cause}=true")
    if config.parallel.tp == 1:
        yield Unused(["parallel.tp_overlap", *settings], "parallel.tp", "parallel.tp is 1")
    if config.parallel.engine == "deepspeed" and config.parallel.zero == 3 and train.cuda_graphs:
        yield Unused(["train.cuda_graphs"], "parallel.zero_stage", "ZeRO 3 uses no CUDA graphs")

    if checkpoint.every == 0:
        settings = ["checkpoint.keep", "checkpoint.keep_every"]
        if checkpoint.every_minutes is not None:
            settings.append("checkpoint.every_minutes")
        reason = "checkpoint.every=0 saves nothing at all"
        yield Unused(settings, "checkpoint.every", reason, "set checkpoint.every above 0")
    if config.guard.spike_factor is None:
        settings = ["guard.rollback_steps", "guard.max_rollbacks"]
        reason = "nothing is rolled back without guard.spike_factor"
        yield Unused(settings, "guard.spike_factor", reason, "set guard.spike_factor=1.5")
    if config.run.wandb.project is None:
        reason = "nothing goes to wandb without a project"
        yield Unused(["run.wandb"], "run.wandb.project", reason, "set run.wandb.project")


def log_moot_settings(config: Config, world_size: int) -> None:
    """Once, as a job starts: what was asked for and does not come about at this scale."""
    layout, steps = config.parallel, config.train.steps
    stage_ranks = world_size // layout.pp
    if layout.sp and layout.tp == 1:
        logger.warning("parallel.sp has no effect, because parallel.tp is 1.")
    if layout.keep_gathered is not None and stage_ranks == layout.tp:
        logger.warning("parallel.keep_gathered has no effect, because no ranks share the weights.")
    if (layout.shard_within or 0) > stage_ranks:
        logger.warning(
            "parallel.shard_within has no effect, because there are only %d rank(s) to shard over.",
            stage_ranks,
        )
    if late := [step for step in config.run.profile_steps if step > steps]:
        logger.warning("run.profile_steps names %s, but the run ends at step %d.", late, steps)
    kinds = config.model.kinds.values()
    if config.train.recompute == "selective" and not any(k.recomputes_selectively for k in kinds):
        logger.warning(
            "train.recompute=selective has no effect, because no layer of model.pattern has a "
            "part to recompute. To save memory, use full."
        )
    for kind in kinds:
        if config.train.precision == "fp8" and kind.outside_fp8:
            logger.warning("train.precision=fp8 has no effect on %s.", kind.outside_fp8)
    if (warmup := config.optim.warmup_length(steps)) > steps:
        logger.warning(
            "optim.lr is never reached, because the warm-up takes %d steps and train.steps is %d.",
            warmup,
            steps,
        )
