"""A family of experiments is a folder of conf/experiment, whose runs are meant to be compared."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from mamba2_megatron.config.files import CONF_DIR
from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import UserError


class Member(NamedTuple):
    name: str  # such as scaling/mamba2_125m
    overrides: list[str]  # all that `m2m train` needs
    config: Config


def load_family(
    choice: str, overrides: Sequence[str] = (), plugins: Sequence[str] = ()
) -> list[Member]:
    """The checked members of FAMILY or FAMILY/PATTERN. A run.dir holds a folder for each."""
    shared = {override.lstrip("+").partition("=")[0]: override for override in overrides}
    if "experiment" in shared:
        raise UserError("A sweep chooses the experiments. To train one, use m2m train.")
    parent = load_config([shared.pop("run.dir")]).run.dir if "run.dir" in shared else None
    members = []
    for name in member_names(choice):
        folder = [f"run.dir={Path(parent, Path(name).name)}"] if parent else []
        own = [f"experiment={name}", *shared.values(), *folder]
        try:
            config = load_config(own, plugins=plugins)
            # Only the launcher knows how many ranks there will be, so this takes the fewest.
            layout = config.parallel
            ranks = max(1, layout.tp * math.lcm(layout.cp, layout.ep) * layout.pp)
            members.append(Member(name, own, config.for_ranks(ranks)))
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
    return members


def member_names(choice: str) -> list[str]:
    family, _, pattern = choice.partition("/")
    paths = sorted(CONF_DIR.glob("experiment/*/*.yaml"))
    if not (names := [path.stem for path in paths if path.parent.name == family]):
        families = ", ".join(dict.fromkeys(path.parent.name for path in paths))
        raise UserError(f"There is no family {family!r}. Choose from: {families}.")
    if not (chosen := [name for name in names if fnmatchcase(name, pattern or "*")]):
        raise UserError(f"No experiment matches {choice}. {family} has: {', '.join(names)}.")
    return [f"{family}/{name}" for name in chosen]
