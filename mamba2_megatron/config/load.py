"""From Hydra overrides to a `Config`. OmegaConf goes no further than this file."""

import difflib
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import MarkedYAMLError, YAMLError

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import DEFAULT_OPTIMIZER
from mamba2_megatron.errors import UserError
from mamba2_megatron.plugins import provided

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

# The paper's recipes go by size. Each one here serves from this model.d_model upwards.
RECIPES = {
    0: "tiny",
    512: "125m",
    1024: "350m",
    1536: "760m",
    2048: "1_3b",
    2560: "2_7b",
    4096: "8b",
}


def load_config(
    overrides: Sequence[str] = (),
    config_dir: Path | None = None,
    architecture: ModelConfig | None = None,
    plugins: Sequence[str] = (),
) -> Config:
    """Compose the settings. `Config.for_ranks` then checks them against each other.

    `config_dir` holds more of the user's own groups. `architecture` is that of `train.init_from`,
    and takes the place of the default model. `plugins` names the modules that `--plugin` imported.
    """
    overrides = [_prepare(override) for override in overrides]
    if config_dir and not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    optimizers = [kind.name for _, kind in provided("OPTIMIZERS", plugins)]
    try:
        tree, choices = _compose(overrides, config_dir, optimizers)
        if choices["recipe"] is None:
            width = architecture.d_model if architecture else tree.model.d_model
            recipe = RECIPES[max(start for start in RECIPES if start <= max(width, 0))]
            tree, _ = _compose([*overrides, f"recipe={recipe}"], config_dir, optimizers)
        if "${now:" in str(cast(dict, OmegaConf.to_container(tree.run))["dir"]):
            raise UserError(
                "run.dir must not depend on the clock: each rank, and a requeued job, would get "
                "another folder. Give the run a fixed name."
            )
        config = cast(Config, OmegaConf.to_object(tree))
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        raise UserError(_explain(error)) from None

    if choices["optim"] in optimizers and config.optim.name == DEFAULT_OPTIMIZER:
        config.optim.name = choices["optim"]  # also if the user's file for it does not say so
    if architecture:
        keys = {".".join(re.split("[.=]", override.lstrip("+"))[:2]) for override in overrides}
        whole = "model.tiny" in keys or choices["model"] != "tiny"
        chosen = [key for key in asdict(architecture) if whole or f"model.{key}" in keys]
        _adopt(config, architecture, chosen)
    name = choices["experiment"] or ("continued" if config.train.init_from else choices["model"])
    config.run.dir = str(Path(config.run.dir or f"runs/{name}").expanduser())
    return config.with_plugins(plugins)


def _compose(
    overrides: list[str], config_dir: Path | None, optimizers: list[str]
) -> tuple[DictConfig, dict[str, Any]]:
    ConfigStore.instance().store("schema", Config)
    # Hydra takes the first file of a name that it finds, so the user's groups come before ours.
    with TemporaryDirectory() as first, initialize_config_dir(first, version_base="1.3"):
        shutil.copy(CONF_DIR / "config.yaml", first)
        Path(first, "optim").mkdir()
        for name in optimizers:  # a plugin's starts from the default's settings
            shutil.copy(CONF_DIR / f"optim/{DEFAULT_OPTIMIZER}.yaml", f"{first}/optim/{name}.yaml")
        originals = _copy_groups(config_dir, Path(first)) if config_dir else {}
        search = f"hydra.searchpath=[{_quote(f'file://{CONF_DIR}')}]"
        try:
            tree = compose("config", [*overrides, search], return_hydra_config=True)
        except MarkedYAMLError as error:
            if error.problem_mark and (path := originals.get(Path(error.problem_mark.name))):
                OmegaConf.load(path)  # fails likewise, but names the user's own file and line
            raise
    with open_dict(tree):
        choices = dict(tree.pop("hydra").runtime.choices)
    return tree, choices


def _copy_groups(source: Path, target: Path) -> dict[Path, Path]:
    """Copy a user's files into the form that Hydra needs, and return each copy's original."""
    header = "# @package _global_\n"  # an experiment's very first line, with no byte-order mark
    originals = {}
    for path in source.glob("*/[!.]*"):
        if path.suffix.lower() in (".yaml", ".yml"):
            group, text = path.parent.name, path.read_text("utf-8-sig")
            if group in ("experiment", "recipe") and not text.startswith(header):
                text = header + text
            copy = target.resolve() / group / f"{path.stem}.yaml"
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(text, "utf-8")
            originals[copy] = path
    return originals


def _adopt(config: Config, architecture: ModelConfig, chosen: list[str]) -> None:
    for key in chosen:
        asked, actual = getattr(config.model, key), getattr(architecture, key)
        if key == "options":  # those that are left out come from the architecture
            asked = actual | asked
        if asked != actual and key != "plugins":
            raise UserError(
                f"model.{key} is {asked}, but train.init_from={config.train.init_from} has "
                f"{actual}. Leave out the model settings: the architecture comes from there."
            )
    config.model = architecture


def _prepare(override: str) -> str:
    """Check the key, and spare users Hydra's quoting where they can only mean one path."""
    # Every setting exists already, so Hydra's +key=value could only add one that nothing reads.
    override = override.lstrip("+")
    key, equals, value = override.partition("=")
    if not equals:
        raise UserError(
            f"{override!r} is not of the form KEY=VALUE. If it is the end of a value with a space, "
            "put quotes around the whole override."
        )
    if key.split(".")[:2] in (["model", "options"], ["optim", "options"]):
        return f"++{override}"  # a plugin declares these, and they are checked against it
    if key not in _known_keys():
        raise UserError(_no_such_setting(key))
    if value == "null" or value.startswith(("'", '"')):
        return override
    if key in ("run.dir", "train.init_from"):
        if not value:  # most likely a shell variable that is not set
            raise UserError(f"{key} is empty. Give it a path.")
        return f"{key}={_quote(value)}"
    if key in ("data.train", "data.valid") and not value.startswith("["):
        return f"{key}=[{_quote(value)}]"
    return override


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _explain(error: BaseException) -> str:
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the override {error.override!r}. Put quotes, inside the "
            """shell's, around any text with special characters: 'data.train=["a=1,b"]'."""
        )
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = (error.missing_cfg_file or "").partition("/")
        nested = [f"{path.parent.name}/{path.stem}" for path in CONF_DIR.glob(f"{group}/*/*.yaml")]
        choices = ", ".join([*error.options, *sorted(nested)])
        plugin = " Or add --plugin with its module." if group == "optim" else ""
        return f"There is no {group}={name}. Choose from: {choices}.{plugin}"
    if isinstance(error, HydraException) and isinstance(error.__context__, OmegaConfBaseException):
        error = error.__context__
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return _no_such_setting(str(error.full_key))
    if isinstance(error, OmegaConfBaseException):
        if "is not a ListConfig" in str(error):
            return f"{error.full_key} is a list. Put it in brackets: '{error.full_key}=[...]'."
        return f"{error.full_key or 'A setting is wrong'}: {str(error).splitlines()[0]}"
    return " ".join(str(error).split())


def _no_such_setting(key: str) -> str:
    close = [name for name in _known_keys() if name.endswith(f".{key}")]
    close += difflib.get_close_matches(key, _known_keys(), n=1)
    hint = f"Did you mean {close[0]}?" if close else "`m2m train --show` lists them all."
    return f"There is no setting {key}. {hint}"


def _known_keys() -> list[str]:
    return [*_setting_names(Config), "recipe", "experiment"]


def _setting_names(schema: Any, prefix: str = "") -> Iterator[str]:
    for field in fields(schema):
        yield prefix + field.name
        if is_dataclass(field.type):
            yield from _setting_names(field.type, f"{prefix}{field.name}.")
