"""Refusing a resume that would quietly turn the run into another one."""

import logging
from dataclasses import asdict
from typing import Any

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.training.schedule import learning_rate

logger = logging.getLogger(__name__)


def check_changes(saved: Manifest, config: Config, data_identity: dict[str, Any]) -> None:
    """Raise unless `run.allow_changes` names each difference, or a group that holds it."""
    before = _what_defines_a_run(saved.config, saved.data)
    after = _what_defines_a_run(asdict(config), data_identity)
    if config.train.init_from is None:  # a run that has begun need not repeat it
        del after["train.init_from"]
    changes = {
        name: f"{name} was {before.get(name)}, and is now {value}"
        for name, value in after.items()
        if before.get(name) != value
    }
    allowed = config.run.allow_changes
    refused = [name for name in changes if not is_allowed(name, allowed)]
    advice = (
        "To go on with these changes, add\n"
        f"  'run.allow_changes=[{','.join([*allowed, *refused])}]'"
    )
    if not _same_weights(ModelConfig(**saved.config["model"]), config.model):
        refused = list(changes)
        advice = "To resume, repeat the settings in its config.yaml."
    if refused:
        raise UserError(
            f"{config.run.dir} holds a different run, saved at step {saved.step}:\n"
            + "".join(f"  {changes[name]}\n" for name in refused)
            + f"To start a new run, choose another run.dir. {advice}"
        )
    for change in changes.values():
        logger.warning("Resuming with a change: %s.", change)

    step, old_optim = saved.step + 1, OptimConfig(**saved.config["optim"])
    planned = learning_rate(step, saved.config["train"]["steps"], old_optim)
    actual = learning_rate(step, config.train.steps, config.optim)
    if actual != planned:
        logger.warning(
            "The learning rate jumps at step %d, from %.4g to %.4g.", step, planned, actual
        )


def is_allowed(name: str, allowed: list[str]) -> bool:
    return name in allowed or name.partition(".")[0] in allowed


def _same_weights(before: ModelConfig, after: ModelConfig) -> bool:
    """If not, no consent helps: a weight would be missing, or dropped without a word."""

    def shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
        return {part.name: part.shape for part in param_specs(model)}

    return before == after or shapes(before) == shapes(after)


def _what_defines_a_run(config: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    """Layout, precision, libraries and paths are left out: they change nothing but rounding."""
    # Through the dataclasses, which give settings added since the checkpoint their defaults.
    groups = {
        "model": asdict(ModelConfig(**config["model"])),
        "optim": asdict(OptimConfig(**config["optim"])),
        "data": asdict(DataConfig(**config["data"])) | data,
        "train": {
            key: config["train"][key] for key in ("seed", "global_batch", "steps", "init_from")
        },
    }
    groups["data"]["train"] = groups["data"].pop("sources")  # the files' content, not their paths
    del groups["data"]["valid"], groups["optim"]["backend"]
    return {
        f"{group}.{key}": value for group, values in groups.items() for key, value in values.items()
    }
