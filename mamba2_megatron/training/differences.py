"""How the settings and the data of a launch differ from those of a checkpoint."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from fractions import Fraction
from typing import Any

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import MEMORY_SETTINGS, OptimConfig
from mamba2_megatron.data.source import match_sources
from mamba2_megatron.data.training_data import sources_of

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


def differences(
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
    return replace(saved, config=saved.config_of_phase(len(begun) - 1), data=begun[-1]["data"])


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
