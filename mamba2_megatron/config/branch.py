"""A branch has its parent's settings, but for those that the user gives."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import reduce
from typing import Any

from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.names import OPTIONS, flatten, is_within
from mamba2_megatron.config.origins import Origin
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import OptimConfig, PhaseConfig, TrainConfig

# These belong to one launch or to its machines, like all of parallel, run, checkpoint and guard.
_NOT_INHERITED = (
    "train.stop_at",
    "train.init_from",
    "train.branch_from",
    "train.micro_batch",
    "train.recompute",
    "train.precision",
    "train.first_last_layers_bf16",
    "train.cuda_graphs",
    "optim.backend",
)
_DEFAULT_FILES = "model=tiny", "data=default", "optim=adamw"


def settings_to_inherit(saved: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """From a checkpoint's `config`, by their dotted names, for a branch that starts at `tokens`.

    The phases that have begun become the branch's own settings, which the user can then change.
    """
    groups = {"model": ModelConfig, "data": DataConfig, "train": TrainConfig, "optim": OptimConfig}
    # Through the dataclasses, which give settings added since the checkpoint their defaults.
    settings = flatten({name: asdict(group(**saved[name])) for name, group in groups.items()})
    phases = [PhaseConfig(**phase) for phase in settings["train.phases"]]
    for phase in phases:
        if phase.at_tokens <= tokens:
            settings |= phase.settings()
    settings["train.phases"] = [phase for phase in phases if phase.at_tokens > tokens]
    return {name: value for name, value in settings.items() if name not in _NOT_INHERITED}


def inherit_settings(
    config: Config, inherited: Mapping[str, Any], origins: Sequence[Origin], automatic: list[str]
) -> None:
    """Change `config` in place. `automatic` names the recipe, if the user did not choose it."""
    stated: set[str] = set()
    for origin in origins:
        if origin.was_named or origin.name not in (*_DEFAULT_FILES, *automatic):
            stated |= {"model"} if origin.group == "model" else origin.values.keys()
            stated |= {"optim.name"} if origin.group == "optim" else set()
    if "optim.name" in stated and config.optim.name != inherited["optim.name"]:
        stated |= {"optim.options", "optim.plugins"}  # so that the refusal names the optimizer
    for name, value in inherited.items():
        if is_within(name, *stated):
            continue
        *groups, key = name.split(".")
        if is_within(name, *OPTIONS):
            options = getattr(config, groups[0]).options
            reduce(lambda inner, group: inner.setdefault(group, {}), groups[2:], options)[key] = (
                value
            )
        else:
            setattr(reduce(getattr, groups, config), key, value)
