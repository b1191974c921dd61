"""The settings' dotted names, such as `run.wandb.project`."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from mamba2_megatron.config.schema import Config

# A plugin declares the keys of these, and they are checked against it.
OPTIONS = "model.options", "optim.options"


def setting_names(schema: Any = Config, prefix: str = "") -> Iterator[str]:
    """Of every setting, and of every group of them."""
    for field in fields(schema):
        yield prefix + field.name
        if is_dataclass(field.type):
            yield from setting_names(field.type, f"{prefix}{field.name}.")


def is_within(name: str, *groups: str) -> bool:
    return any(name == group or name.startswith(f"{group}.") for group in groups)


def is_setting(name: str) -> bool:
    return name in setting_names() or is_within(name, *OPTIONS)


def no_such_setting(name: str) -> str:
    known = [*setting_names(), "recipe", "experiment"]
    last = name.rpartition(".")[2]
    close = [other for other in known if other.endswith(f".{name}")]
    close += difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.8)
    close += [other for other in known if other.endswith(f".{last}")]
    close += difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"Did you mean {close[0]}?" if close else "`m2m train --show` lists them all."
    return f"There is no setting {name}. {hint}"


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
