"""A strict way to read a config.json."""

import json
import math
from collections.abc import Mapping
from typing import Any

from mamba2_megatron.errors import UserError

Key = tuple[str, Any]  # a setting's name in config.json, and the default of its class


class Settings:
    """The content of a config.json, over the defaults of the class that it is for."""

    def __init__(self, values: dict[str, Any], prefix: str = "") -> None:
        self.values = values
        self.prefix = prefix

    def get(self, key: str, default: Any) -> Any:
        """`default` also gives the type. A null means the default, as it does to transformers."""
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise self.refusal(key, f"a value like {json.dumps(default)}")
        return type(default)(value)

    def size(self, key: str, default: int) -> int:
        if (value := self.get(key, default)) < 1:
            raise self.refusal(key, "1 or more")
        return value

    def read(self, keys: Mapping[str, Key]) -> dict[str, Any]:
        """By our names. A whole number must be a size."""
        return {
            ours: self.size(*key) if type(key[1]) is int else self.get(*key)
            for ours, key in keys.items()
        }

    def letters(self, key: str, known: Mapping[str, str]) -> str:
        """A list of layer types, as a pattern."""
        types = self.get(key, [])
        if not all(isinstance(name, str) and name in known for name in types):
            raise self.refusal(key, ", ".join(known))
        return "".join(known[name] for name in types)

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, {}), f"{self.prefix}{key}.")

    def require(self, **only: Any) -> None:
        """Refuse other values of settings for which our model has only their default."""
        for key, value in only.items():
            if self.values.get(key) not in (None, value):
                raise self.refusal(key, json.dumps(value))

    def require_no_step_limit(self, key: str) -> None:
        # transformers 5 spells infinity as an object, to keep the file valid JSON.
        if self.values.get(key) not in (None, [0, math.inf], [0, {"__float__": "Infinity"}]):
            raise self.refusal(key, "[0, Infinity]")

    def refusal(self, key: str, supported: str) -> UserError:
        found = json.dumps(self.values[key]) if key in self.values else "not set"
        return UserError(f"{self.prefix}{key} is {found}, and this package supports {supported}.")
