"""A family of experiments is a folder of conf/experiment, whose runs are meant to be compared."""

import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from mamba2_megatron.config.files import CONF_DIR
from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.unused import UnusedSetting
from mamba2_megatron.errors import UserError

logger = logging.getLogger(__name__)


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
    refusals: dict[str, list[UnusedSetting]] = {}  # of each shared override, by some members
    for name in member_names(choice):
        folder = {"run.dir": f"run.dir={Path(parent, Path(name).name)}"} if parent else {}
        try:
            member, unused = _load_member(name, shared | folder, plugins)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        members.append(member)
        for refusal in unused:
            refusals.setdefault(refusal.setting, []).append(refusal)
    for setting, errors in refusals.items():
        if len(errors) == len(members):
            raise errors[0]
        logger.warning("%s is left out of the %d run(s) that do not read it.", setting, len(errors))
    return members


def _load_member(
    name: str, shared: dict[str, str], plugins: Sequence[str]
) -> tuple[Member, list[UnusedSetting]]:
    """Without the shared overrides that it would refuse, as a Transformer does model.d_state."""
    overrides = [f"experiment={name}", *shared.values()]
    try:
        config = load_config(overrides, plugins=plugins)
    except UnusedSetting as error:
        if error.setting not in shared:
            raise
        rest = {key: override for key, override in shared.items() if key != error.setting}
        member, unused = _load_member(name, rest, plugins)
        return member, [error, *unused]
    # Only the launcher knows how many ranks there will be, so this takes the fewest.
    ranks = max(1, config.parallel.tp * config.parallel.cp * config.parallel.pp)
    return Member(name, overrides, config.for_ranks(ranks)), []


def member_names(choice: str) -> list[str]:
    family, _, pattern = choice.partition("/")
    paths = sorted(CONF_DIR.glob("experiment/*/*.yaml"))
    if not (names := [path.stem for path in paths if path.parent.name == family]):
        families = ", ".join(dict.fromkeys(path.parent.name for path in paths))
        raise UserError(f"There is no family {family!r}. Choose from: {families}.")
    if not (chosen := [name for name in names if fnmatchcase(name, pattern or "*")]):
        raise UserError(f"No experiment matches {choice}. {family} has: {', '.join(names)}.")
    return [f"{family}/{name}" for name in chosen]
