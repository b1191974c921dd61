"""Refusing a resume that would quietly turn the run into another one."""

import logging
import math
from dataclasses import asdict
from fractions import Fraction
from typing import Any

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.data.source import match_sources
from mamba2_megatron.data.training_data import sources_of
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.training.schedule import Schedule

logger = logging.getLogger(__name__)

# Paths, libraries and limits, which do not decide what is learnt.
_FREE_TO_CHANGE = {
    "data.train",
    "data.valid",
    "data.max_builtin_epochs",
    "model.plugins",
    "optim.backend",
    "optim.plugins",
}


def check_changes(saved: Manifest, config: Config, data_identity: dict[str, Any]) -> None:
    """Raise unless `run.allow_changes` names each difference, or a group that holds it."""
    _refuse_another_origin(saved, config)
    before = _what_defines_a_run(saved.config, saved.data)
    after = _what_defines_a_run(asdict(config), data_identity)
    changes = _changes_of_sources(saved, config.data, data_identity) | {
        name: f"{name} was {before.get(name)}, and is now {value}"
        for name, value in after.items()
        if before.get(name) != value
    }
    allowed = config.run.allow_changes
    refused = [name for name in changes if not is_allowed(name, allowed)]
    if "train.steps" in refused and Schedule.saved_in(saved).can_extend(saved.step, config):
        refused.remove("train.steps")
    advice = (
        "To go on with these changes, add\n"
        f"  'run.allow_changes=[{','.join([*allowed, *refused])}]'"
    )
    if not _same_weights(ModelConfig(**saved.config["model"]), config.model):
        refused = list(changes)
        advice = "To resume, repeat the settings in its config.yaml."
    elif "optim.name" in changes:
        refused = ["optim.name"]
        advice = (
            "One optimizer cannot go on from another's state, whatever run.allow_changes says. To "
            "keep the weights and the place in the data, give that new run "
            f"train.init_from={config.run.dir}."
        )
    if refused:
        raise UserError(
            f"{config.run.dir} holds a different run, saved at step {saved.step}:\n"
            + "".join(f"  {changes[name]}\n" for name in refused)
            + f"To start a new run, choose another run.dir. {advice}"
        )
    for change in changes.values():
        logger.warning("Resuming with a change: %s.", change)

    _log_change_of_rate(saved, config)


def _log_change_of_rate(saved: Manifest, config: Config) -> None:
    before, after = Schedule.saved_in(saved), Schedule.resumed(saved, config)
    step = saved.step + 1
    if not 1 < step <= after.steps or after.rate(step) == before.rate(step):
        return
    if after.rewarmup and after.rewarmup.after_step == saved.step:
        _, rate, length = after.rewarmup
        logger.warning("The learning rate warms up again from %.4g, over %d steps.", rate, length)
    elif not math.isclose(after.rate(saved.step), before.rate(saved.step)):
        jump = "The learning rate jumps at step %d, from %.4g to %.4g."
        if after.optim.schedule == "wsd" and after.stable_until < saved.step <= before.stable_until:
            share = 1 - saved.step / after.steps
            jump += f" To begin the decay here, set optim.decay_share={share:.9g}."
        logger.warning(jump, step, before.rate(step), after.rate(step))


def is_allowed(name: str, allowed: list[str]) -> bool:
    if name == "data.weights" and "data.train" in allowed:  # the setting that holds them
        return True
    return name in allowed or name.partition(".")[0] in allowed


def _refuse_another_origin(saved: Manifest, config: Config) -> None:
    """No consent helps, since a resume loads the run's own weights. It need not repeat them."""
    was = saved.config["train"]["init_from"]
    now = config.train.init_from
    if now is not None and now != was:
        resume = f"set train.init_from={was}" if was else "leave out train.init_from"
        raise UserError(
            f"{config.run.dir} holds a run with weights of its own, saved at step {saved.step}:\n"
            f"  train.init_from was {was}, and is now {now}\n"
            f"To start from {now}, choose another run.dir. To resume this run, {resume}."
        )


def _changes_of_sources(
    saved: Manifest, settings: DataConfig, identity: dict[str, Any]
) -> dict[str, str]:
    """Sources are compared by content, so their paths and their order in the list may change."""
    old_settings = DataConfig(**saved.config["data"])
    before = sources_of(saved.data, old_settings)
    after = sources_of(identity, settings)
    matches = match_sources(after, before)
    old_prefixes = [source.prefix for source in before]
    if not len(before) == len(matches) == len(after):
        now = [
            f"{source.prefix} (with other tokens)"
            if i not in matches and source.prefix in old_prefixes
            else source.prefix
            for i, source in enumerate(after)
        ]
        change = f"data.train was [{', '.join(old_prefixes)}], and is now [{', '.join(now)}]"
        return {"data.train": change}

    old_shares = [saved.data["weights"][matches[i]] for i in range(len(after))]
    # Shares that follow from the sources' sizes move a little with the length.
    by_size = all(isinstance(entry, str) for entry in (*old_settings.train, *settings.train))
    if by_size or old_shares == identity["weights"]:
        return {}

    def listed(shares: list[str]) -> str:
        pairs = zip(shares, after, strict=True)
        return ", ".join(f"{float(Fraction(share)):.4g} of {s.prefix}" for share, s in pairs)

    change = f"data.weights was {listed(old_shares)}, and is now {listed(identity['weights'])}"
    return {"data.weights": change}


def _same_weights(before: ModelConfig, after: ModelConfig) -> bool:
    """If not, no consent helps: a weight would be missing, or dropped without a word."""

    def shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
        return {part.name: part.shape for part in param_specs(model)}

    return before == after or shapes(before) == shapes(after)


def _what_defines_a_run(config: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    """Apart from its sources. The layout and the precision change nothing but rounding."""
    # Through the dataclasses, which give settings added since the checkpoint their defaults.
    groups = {
        "model": asdict(ModelConfig(**config["model"])),
        "optim": asdict(OptimConfig(**config["optim"])),
        "data": asdict(DataConfig(**config["data"]))
        | {key: data[key] for key in ("order_version", "tokenizer")},
        "train": {key: config["train"][key] for key in ("seed", "global_batch", "steps")}
        | {"z_loss": config["train"].get("z_loss", 0.0)},
    }
    return {
        f"{group}.{key}": value
        for group, values in groups.items()
        for key, value in values.items()
        if f"{group}.{key}" not in _FREE_TO_CHANGE
    }
