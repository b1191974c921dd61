"""Refusing a resume that would quietly turn the run into another one."""

import logging
import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from fractions import Fraction
from operator import attrgetter
from typing import Any, NamedTuple

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.names import flatten, is_within
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import MEMORY_SETTINGS, PHASE_SETTINGS, OptimConfig
from mamba2_megatron.data.source import match_sources
from mamba2_megatron.data.training_data import sources_of
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.training.schedule import Schedule

logger = logging.getLogger(__name__)

# The `train` settings that only a first launch has to give. Every checkpoint records them.
ORIGINS = "init_from", "branch_from"

# Paths, libraries and limits, which do not decide what is learnt.
_FREE_TO_CHANGE = {
    "data.train",
    "data.valid",
    "data.max_builtin_epochs",
    "model.plugins",
    "optim.backend",
    "optim.plugins",
}


# `PhaseData.records`, or `Manifest.phases`
PhaseRecords = Sequence[dict[str, Any]]


def check_changes(
    saved: Manifest, config: Config, data_identity: dict[str, Any], phases: PhaseRecords = ()
) -> None:
    """Raise unless `run.allow_changes` names each difference, or a group that holds it.

    `config` and `data_identity` are those of the phase that the next step belongs to.
    """
    refuse_another_origin(saved, config)
    changes = _changes(saved, config, data_identity, phases)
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
    changes = _changes(parent, config, data_identity, phases)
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


def _changes(
    saved: Manifest, config: Config, identity: dict[str, Any], phases: PhaseRecords
) -> dict[str, str]:
    """From what the checkpoint had planned for its next step and after, by the setting's name."""
    planned = _as_planned_next(saved)
    before = _what_defines_a_run(planned.config, planned.data)
    after = _what_defines_a_run(asdict(config), identity)
    changes = _changes_of_sources(
        planned.config["data"]["train"], planned.data, config.data.train, identity
    )
    changes |= {
        name: f"{name} was {before.get(name)}, and is now {value}"
        for name, value in after.items()
        if before.get(name) != value
    }
    return changes | _changes_of_later_phases(saved, config, phases)


def _as_planned_next(saved: Manifest) -> Manifest:
    """A checkpoint has the settings of its last step, and a new phase may begin with the next."""
    begun = [phase for phase in saved.phases if phase["at_tokens"] <= saved.state["tokens"]]
    if not begun:
        return saved
    config = deepcopy(saved.config)
    for name, value in begun[-1]["settings"].items():
        group, key = name.split(".")
        config[group][key] = value
    return replace(saved, config=config, data=begun[-1]["data"])


def _changes_of_later_phases(
    saved: Manifest, config: Config, phases: PhaseRecords
) -> dict[str, str]:
    def ahead(given: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in phase.items() if value and key not in MEMORY_SETTINGS}
            for phase in given
            if phase["at_tokens"] > saved.state["tokens"]
        ]

    def but_for_paths(phase: dict[str, Any]) -> dict[str, Any]:
        return phase | {"mix": "mix" in phase}

    before = ahead(saved.config["train"].get("phases", []))
    after = ahead(map(asdict, config.train.phases))
    if [*map(but_for_paths, before)] != [*map(but_for_paths, after)]:
        return {"train.phases": f"train.phases had {before} still to come, and now has {after}"}
    old_data, new_data = ({p["at_tokens"]: p["data"] for p in ps} for ps in (saved.phases, phases))
    for old, new in zip(before, after, strict=True):
        at = int(new["at_tokens"])
        if "mix" in new:
            for change in _changes_of_sources(
                old["mix"], old_data[at], new["mix"], new_data[at]
            ).values():
                return {"train.phases": f"in train.phases, from {at:,} tokens, {change}"}
    return {}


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


def _changes_of_sources(
    old_entries: list[Any],
    old_identity: dict[str, Any],
    entries: list[Any],
    identity: dict[str, Any],
) -> dict[str, str]:
    """Sources are compared by content, so their paths and their order in the list may change."""
    before = sources_of(old_identity, DataConfig(old_entries))
    after = sources_of(identity, DataConfig(entries))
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

    old_shares = [old_identity["weights"][matches[i]] for i in range(len(after))]
    # Shares that follow from the sources' sizes move a little with the length.
    by_size = all(isinstance(entry, str) for entry in (*old_entries, *entries))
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
