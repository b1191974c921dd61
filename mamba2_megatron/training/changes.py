"""Refusing a resume or a branch that would quietly turn the run into another one."""

import logging
import math
from dataclasses import asdict
from operator import attrgetter
from typing import Any, NamedTuple

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.names import flatten, is_within
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import PHASE_SETTINGS
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.training.differences import PhaseRecords, differences
from mamba2_megatron.training.schedule import Schedule

logger = logging.getLogger(__name__)

# The `train` settings that only a first launch has to give. Every checkpoint records them.
ORIGINS = "init_from", "branch_from"


def check_changes(
    saved: Manifest, config: Config, data_identity: dict[str, Any], phases: PhaseRecords = ()
) -> None:
    """Raise unless `run.allow_changes` names each difference, or a group that holds it.

    `config` and `data_identity` are those of the phase that the next step belongs to.
    """
    refuse_another_origin(saved, config)
    changes = differences(saved, config, data_identity, phases)
    allowed = config.run.allow_changes
    other_phases = saved.config["train"].get("phases", []) != asdict(config.train)["phases"]
    if other_phases and is_allowed("train.phases", allowed):
        allowed = [*allowed, *PHASE_SETTINGS.values()]
    refused = [name for name in changes if not is_allowed(name, allowed)]
    if "train.steps" in refused and Schedule.saved_in(saved).can_extend(saved.step, config):
        refused.remove("train.steps")
    if refusal := _refusal(saved, config, changes, refused, config.run.dir):
        raise UserError(
            f"{config.run.dir} holds a different run, saved at step {saved.step}:\n"
            f"{refusal.changes}To start a new run, choose another run.dir. {refusal.advice}"
        )
    for change in changes.values():
        logger.warning("Resuming with a change: %s.", change)
    _log_change_of_rate(saved, config)
    _log_changes_of_past_phases(saved, config, phases)


def check_branch(
    parent: Manifest, config: Config, data_identity: dict[str, Any], phases: PhaseRecords = ()
) -> None:
    """A branch may train in another way. Only another function or tokenizer needs consent."""
    source = config.train.branch_from
    if config.train.steps <= parent.step:
        raise UserError(
            f"train.branch_from={source} is at step {parent.step}, and train.steps is "
            f"{config.train.steps}. A branch counts on from its parent, so give it more steps."
        )
    if config.train.init_from not in (None, parent.config["train"]["init_from"]):
        raise UserError("train.branch_from and train.init_from both name weights. Give only one.")
    changes = differences(parent, config, data_identity, phases)
    refused = [
        name
        for name in changes
        if is_within(name, "model", "data.tokenizer", "data.order_version")
        and not is_allowed(name, [*config.run.allow_changes, "model.rotary_base"])
    ]
    if refusal := _refusal(parent, config, changes, refused, str(source)):
        raise UserError(
            f"A branch cannot differ like this from train.branch_from={source}:\n"
            f"{refusal.changes}{refusal.advice}"
        )
    for change in changes.values():
        logger.info("Branching with a change: %s.", change)
    _log_change_of_rate(parent, config)
    _log_changes_of_past_phases(parent, config, phases)


class _Refusal(NamedTuple):
    changes: str
    advice: str


def _refusal(
    saved: Manifest, config: Config, changes: dict[str, str], refused: list[str], source: str
) -> _Refusal | None:
    """For the changes that lack consent, or else for those that no consent covers."""
    advice = (
        "To go on with these changes, add\n"
        f"  'run.allow_changes=[{','.join([*config.run.allow_changes, *refused])}]'"
    )
    if not _same_weights(ModelConfig(**saved.config["model"]), config.model):
        refused = list(changes)
        advice = "To go on from it, repeat the settings in its config.yaml."
    elif "optim.name" in changes:
        refused = ["optim.name"]
        advice = (
            "One optimizer cannot go on from another's state, whatever run.allow_changes says. To "
            f"keep the weights and the place in the data, give a new run train.init_from={source}."
        )
    lines = "".join(f"  {changes[name]}\n" for name in refused)
    return _Refusal(lines, advice) if refused else None


def _log_changes_of_past_phases(saved: Manifest, config: Config, phases: PhaseRecords) -> None:
    """Such as a new data.seq_len, once a phase that sets the length has begun."""
    begun = [phase for phase in phases if phase["at_tokens"] <= saved.state["tokens"]]
    before = {phase["at_tokens"]: phase["settings"] for phase in saved.phases}
    had = flatten(saved.config)
    for number, phase in enumerate(begun[:-1], 1):
        for name, value in phase["settings"].items():
            if value not in (before.get(phase["at_tokens"], had)[name], attrgetter(name)(config)):
                logger.warning(
                    "%s=%s has no effect, because phase %d is over. Change it in train.phases, in "
                    "the phase that the run is in.",
                    name,
                    value,
                    number,
                )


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


def refuse_another_origin(saved: Manifest, config: Config) -> None:
    """No consent helps, since a resume loads the run's own weights. It need not repeat them."""
    for key in ORIGINS:
        was = saved.config["train"].get(key)
        now = getattr(config.train, key)
        if now is not None and now != was:
            resume = f"set train.{key}={was}" if was else f"leave out train.{key}"
            raise UserError(
                f"{config.run.dir} holds a run with weights of its own, saved at step "
                f"{saved.step}:\n  train.{key} was {was}, and is now {now}\n"
                f"To start from {now}, choose another run.dir. To resume this run, {resume}."
            )


def _same_weights(before: ModelConfig, after: ModelConfig) -> bool:
    """If not, no consent helps: a weight would be missing, or dropped without a word."""

    def shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
        return {part.name: part.shape for part in param_specs(model)}

    return before == after or shapes(before) == shapes(after)
