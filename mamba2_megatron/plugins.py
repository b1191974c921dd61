"""Finding the layer kinds and optimizers that a module provides.

A plugin is a module with a list `LAYER_KINDS` or `OPTIMIZERS`. Only the user's own actions import
one: `--plugin`, an `import` statement, or installing a package with the entry point. A checkpoint
merely names the plugins that it needs.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mamba2_megatron.errors import UserError

ENTRY_POINTS = "mamba2_megatron.plugins"


def import_plugin(given: str) -> str:
    """Import what `--plugin` names, and return the module's name.

    That is a .py file, or a module that is installed or in the current folder.
    """
    path = Path(given).expanduser().absolute()
    is_file = path.suffix == ".py"
    name, folder = (path.stem, path.parent) if is_file else (given, Path.cwd())
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"--plugin {given} is no module's name. Give one such as my_layers.")
    if is_file and not path.exists():
        raise UserError(f"--plugin {given}: there is no file {path}.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that its other files shadow no library
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"--plugin {given}: {error}. Install it, or name its .py file.") from None
    if is_file and not (module.__file__ and path.samefile(module.__file__)):
        raise UserError(f"--plugin {given}: the name {name} belongs to {module}. Rename the file.")
    if not (hasattr(module, "LAYER_KINDS") or hasattr(module, "OPTIMIZERS")):
        raise UserError(f"--plugin {given} adds nothing. Define LAYER_KINDS or OPTIMIZERS in it.")
    return name


def provided(listing: str, plugins: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each class in the list `listing` of `plugins` and of the installed plugins, by plugin."""
    modules = {name: import_module(name) for name in _installed()}
    for name in plugins:
        if name not in sys.modules:
            raise UserError(
                f"This needs the plugin {name}, which is not loaded. Add --plugin {name}, or in "
                "Python, import it first."
            )
        modules[name] = sys.modules[name]
    for name, module in modules.items():
        for kind in getattr(module, listing, ()):
            yield name, kind


@cache
def _installed() -> list[str]:
    return [entry.module for entry in entry_points(group=ENTRY_POINTS)]


def read_options(setting: str, schema: type, given: Mapping[str, Any]) -> Any:
    """A plugin's dataclass of options, with those of `given` that it declares, type-checked."""
    if not fields(schema):
        return schema()
    own = {field.name: given[field.name] for field in fields(schema) if field.name in given}
    try:
        return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), own))
    except OmegaConfBaseException as error:
        raise UserError(f"{setting}.{error.full_key}: {str(error).splitlines()[0]}.") from None
