"""Where each setting came from, and so whether the user asked for it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from mamba2_megatron.config.names import flatten
from mamba2_megatron.config.schema import Config


@dataclass(frozen=True)
class Origin:
    """One YAML file, or the command line. A list of them has the one that wins last."""

    name: str  # for messages
    group: str  # of a file; empty for the command line
    values: dict[str, Any]  # by dotted name
    is_users: bool
    was_named: bool = True  # by the user; otherwise it is a default, or another file included it
    replaced: dict[str, Any] = field(default_factory=dict)  # the values in our file of that name

    @property
    def is_in_a_family(self) -> bool:
        """As experiment=maps/relu is: see family.py."""
        return self.group == "experiment" and not self.is_users and "/" in self.name

    @property
    def is_for_many_runs(self) -> bool:
        """A model's file may serve several patterns, and a run's config.yaml has every setting."""
        groups = {name.partition(".")[0] for name in self.values}
        return self.group == "model" or (bool(self.group) and groups == asdict(Config()).keys())


def asked_for(origins: Sequence[Origin]) -> dict[str, int]:
    """The user's settings that are in force, each with the index of its origin.

    A value that only repeats the default asks for nothing. Nor does one in a file that only
    repeats what would hold without it.
    """
    defaults = flatten(asdict(Config()))
    in_force = dict(defaults)
    asked: dict[str, int] = {}
    for index, origin in enumerate(origins):
        for name, value in origin.values.items():
            if value != in_force.get(name):
                asked.pop(name, None)
            unasked = [defaults.get(name)]
            if origin.group:
                unasked += [in_force.get(name), origin.replaced.get(name, defaults.get(name))]
            if origin.is_users and value not in unasked:
                asked[name] = index
            in_force[name] = value
    return asked


def overruled(origins: Sequence[Origin]) -> Iterator[tuple[str, Origin, Origin]]:
    """Each setting that the user chose, with its origin and the file of ours that undoes it."""
    winners = {name: origin for origin in origins for name in origin.values}
    for origin in origins:
        for name, value in origin.values.items():
            winner = winners[name]
            chosen = origin.is_users or (origin.was_named and origin.group == "model")
            undone = not winner.is_users and winner.values[name] != value
            if chosen and undone and winner.group != origin.group:
                yield name, origin, winner
