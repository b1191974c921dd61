"""From Hydra overrides and YAML files to a `Config`."""

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import MarkedYAMLError, YAMLError

from mamba2_megatron.config.branch import inherit_settings
from mamba2_megatron.config.files import (
    CONF_DIR,
    GLOBAL_GROUPS,
    GROUPS,
    copy_for_hydra,
    find_user_files,
    read_settings,
)
from mamba2_megatron.config.limits import check_limits
from mamba2_megatron.config.model import TRAINING_SETTINGS, ModelConfig
from mamba2_megatron.config.names import OPTIONS, flatten, is_setting, is_within, no_such_setting
from mamba2_megatron.config.origins import Origin
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import DEFAULT_OPTIMIZER, PHASE_SETTINGS, PhaseConfig
from mamba2_megatron.config.unused import check_unused
from mamba2_megatron.disk import is_url
from mamba2_megatron.errors import UserError
from mamba2_megatron.plugins import provided

logger = logging.getLogger(__name__)

# What run.allow_changes may name besides settings: properties of the data.
OTHER_CONSENTS = "data.tokenizer", "data.weights", "data.order_version"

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
    inherited: Mapping[str, Any] | None = None,
) -> Config:
    """Compose the settings. `Config.for_ranks` then checks them against each other.

    `config_dir` holds more of the user's own groups. `architecture` is that of `train.init_from`,
    and takes the place of the default model. `plugins` names the modules that `--plugin` imported.
    `inherited` holds a branch's settings from its parent, which take the place of the defaults.
    """
    overrides = [_prepare(override) for override in overrides]
    user_files = find_user_files(config_dir) if config_dir else {}
    optimizers = [kind.name for _, kind in provided("OPTIMIZERS", plugins)]
    with _hydra(user_files, optimizers):
        if user_files:
            _origins(overrides, user_files)  # whose errors name the file, as Hydra's do not
        tree, choices = _compose(overrides)
        width = architecture.d_model if architecture else tree.model.d_model
        if automatic := _recipes_by_size(choices["recipe"], width, user_files):
            tree, _ = _compose([*overrides, *automatic])
        origins = _origins(overrides, user_files, *automatic)
        if "${now:" in str(cast(dict, OmegaConf.to_container(tree.run))["dir"]):
            raise UserError(
                "run.dir must not depend on the clock: each rank, and a requeued job, would get "
                "another folder. Give the run a fixed name."
            )
        config = cast(Config, OmegaConf.to_object(tree))

    if choices["optim"] in optimizers and config.optim.name == DEFAULT_OPTIMIZER:
        config.optim.name = choices["optim"]  # also if the user's file for it does not say so
    if architecture:
        _adopt(config, architecture, origins)
    if inherited:
        inherit_settings(config, inherited, origins, automatic)
    train = config.train
    name = "branch" if train.branch_from else "continued" if train.init_from else choices["model"]
    config.run.dir = _run_folder(config.run.dir or f"runs/{choices['experiment'] or name}")
    check_limits(config)
    _check_consents(config.run.allow_changes)
    if (train.init_from or train.branch_from) and not (architecture or inherited):
        return config  # for the caller to read that source, and come again
    config = config.with_plugins(plugins)
    check_unused(config, origins)
    _log_unused_arguments(config, origins, config_dir, plugins)
    return config


def _recipes_by_size(chosen: str | None, width: int, user_files: dict[str, Path]) -> list[str]:
    """The overrides that the width adds. Hydra takes the last, whose file includes any other."""
    size = RECIPES[max(start for start in RECIPES if start <= max(width, 0))]
    if chosen is None:
        return [f"recipe={size}"]
    chosen = chosen.removesuffix(".yaml")
    if (CONF_DIR / "recipe" / chosen).is_dir() and f"recipe/{chosen}" not in user_files:
        return [f"recipe={size}", f"recipe={chosen}/{size}"]
    return []


@contextmanager
def _hydra(user_files: dict[str, Path], optimizers: list[str]) -> Iterator[None]:
    """Hydra, on a copy of the user's files, with its errors explained."""
    ConfigStore.instance().store("schema", Config)
    # Hydra takes the first file of a name that it finds, so the user's groups come before ours.
    with TemporaryDirectory() as temporary, initialize_config_dir(temporary, version_base="1.3"):
        first = Path(temporary).resolve()
        shutil.copy(CONF_DIR / "config.yaml", first)
        default_optimizer = CONF_DIR / f"optim/{DEFAULT_OPTIMIZER}.yaml"
        copy_for_hydra({f"optim/{name}": default_optimizer for name in optimizers}, first)
        copy_for_hydra(user_files, first)
        try:
            try:
                yield
            except MarkedYAMLError as error:
                for name, path in user_files.items():
                    if (
                        error.problem_mark
                        and Path(error.problem_mark.name) == first / f"{name}.yaml"
                    ):
                        OmegaConf.load(path)  # fails likewise, but names the user's file and line
                raise
        except UserError:
            raise
        except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
            raise UserError(_explain(error, user_files)) from None


def _with_our_groups(overrides: Sequence[str]) -> list[str]:
    return [*overrides, f"hydra.searchpath=[{_quote(f'file://{CONF_DIR}')}]"]


def _compose(overrides: list[str]) -> tuple[DictConfig, dict[str, Any]]:
    tree = compose("config", _with_our_groups(overrides), return_hydra_config=True)
    with open_dict(tree):
        choices = dict(tree.pop("hydra").runtime.choices)
    return tree, choices


def _origins(overrides: list[str], user_files: dict[str, Path], *automatic: str) -> list[Origin]:
    """The files that Hydra merges, in its order, and last the command line."""
    loader = GlobalHydra.instance().config_loader()
    merged = loader.compute_defaults_list(
        "config", _with_our_groups([*overrides, *automatic]), RunMode.RUN
    )
    named = [override.replace("=", "/", 1).removesuffix(".yaml") for override in overrides]
    origins = []
    for entry in merged.defaults:
        name, package = (entry.config_path or "").removesuffix(".yaml"), entry.package or ""
        group, ours = name.partition("/")[0], CONF_DIR / f"{name}.yaml"
        shipped = read_settings(ours, package) if group in GROUPS and ours.exists() else {}
        if path := user_files.get(name):
            values = read_settings(path, package)
            origins.append(Origin(str(path), group, values, True, name in named, shipped))
        elif shipped:
            origins.append(Origin(name.replace("/", "=", 1), group, shipped, False, name in named))
    values = {}
    for override in OverridesParser.create().parse_overrides(overrides):
        key, value = override.key_or_group, override.value()
        if isinstance(value, dict) or key not in GROUPS:
            values |= flatten({key: value})
    return [*origins, Origin("the command line", "", values, is_users=True)]


def _adopt(config: Config, architecture: ModelConfig, origins: list[Origin]) -> None:
    """Take the architecture of `train.init_from`, unless the settings ask for another."""
    stated: set[str] = set()
    for origin in origins:
        if origin.name == "model=tiny" and not origin.was_named:
            continue  # the default
        stated |= {"model"} if origin.group == "model" else origin.values.keys()
    actual = flatten(asdict(architecture), "model.")
    for name, asked in flatten(asdict(config.model), "model.").items():
        if not is_within(name, *stated) or name == "model.plugins" or asked == actual.get(name):
            continue
        if (
            name.removeprefix("model.") in TRAINING_SETTINGS
            and "moe" not in architecture.unread_settings()
        ):
            moe = replace(architecture.moe, **{name.removeprefix("model.moe."): asked})
            architecture = replace(architecture, moe=moe)
        else:
            raise UserError(
                f"{name} is {asked}, but train.init_from={config.train.init_from} has "
                f"{actual.get(name)}. Leave out the model settings: the architecture comes from "
                "there."
            )
    config.model = architecture


def _run_folder(given: str) -> str:
    if is_url(given):
        raise UserError(
            f"run.dir={given} is a URL. Give a folder on a file system that every node mounts, and "
            "copy checkpoints from there."
        )
    try:
        return str(Path(given).expanduser())
    except RuntimeError:
        raise UserError(
            f"run.dir={given} is in no known home folder. Give its full path."
        ) from None


def _check_consents(names: list[str]) -> None:
    for name in names:
        if not is_setting(name) and name not in OTHER_CONSENTS:
            raise UserError(f"run.allow_changes names {name}. {no_such_setting(name)}")


def _log_unused_arguments(
    config: Config, origins: list[Origin], config_dir: Path | None, plugins: Sequence[str]
) -> None:
    if config_dir and not any(origin.is_users and origin.group for origin in origins):
        logger.warning(
            "No file in --config-dir %s is read. Choose one, as experiment=NAME chooses %s.",
            config_dir,
            config_dir / "experiment/NAME.yaml",
        )
    if config_dir and (path := config_dir / "config.yaml").exists():
        logger.warning("%s is not read. Put your settings in an experiment.", path)
    for plugin in plugins:
        if plugin not in (*config.model.plugins, *config.optim.plugins):
            logger.warning(
                "--plugin %s has no effect, because neither model.pattern nor optim= chooses "
                "anything of it.",
                plugin,
            )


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
    if not is_setting(key) and key not in GLOBAL_GROUPS:
        raise UserError(no_such_setting(key))
    if key in GROUPS and (value == "null" or value.startswith("[")):
        raise UserError(f"{override}: name one file of that group, or leave this out.")
    if is_within(key, *OPTIONS):
        return f"++{override}"
    if value == "null" or value.startswith(("'", '"')):
        return override
    if key in ("run.dir", "train.init_from", "train.branch_from"):
        if not value:  # most likely a shell variable that is not set
            raise UserError(f"{key} is empty. Give it a path.")
        return f"{key}={_quote(value)}"
    if key in ("data.train", "data.valid") and not value.startswith("["):
        return f"{key}=[{_quote(value)}]"
    return override


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _explain(error: BaseException, user_files: dict[str, Path]) -> str:
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the override {error.override!r}. Put quotes, inside the "
            """shell's, around any text with special characters: 'data.train=["a=1,b"]'."""
        )
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = (error.missing_cfg_file or "").partition("/")
        nested = [f"{path.parent.name}/{path.stem}" for path in CONF_DIR.glob(f"{group}/*/*.yaml")]
        nested += [own.partition("/")[2] for own in user_files if own.startswith(f"{group}/")]
        choices = ", ".join(dict.fromkeys([*error.options, *sorted(nested)]))
        plugin = " Or add --plugin with its module." if group == "optim" else ""
        return f"There is no {group}={name}. Choose from: {choices}.{plugin}"
    if isinstance(error, HydraException) and isinstance(error.__context__, OmegaConfBaseException):
        error = error.__context__
    if isinstance(error, OmegaConfBaseException) and (
        error.object_type is PhaseConfig or str(error.full_key).startswith("train.phases")
    ):
        key = f"{error.key} in " if error.object_type is PhaseConfig and error.key else ""
        return (
            f"{key}train.phases: {str(error).splitlines()[0].rstrip('.')}. Give a list, as in "
            "'train.phases=[{at_tokens:2e9,mix:[0.7,web,0.3,code]}]'. Each phase has at_tokens, "
            f"and any of {', '.join(PHASE_SETTINGS)}."
        )
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return no_such_setting(str(error.full_key))
    if isinstance(error, OmegaConfBaseException):
        if OmegaConf.is_list(error.child_node) and not isinstance(error.value, list | ListConfig):
            return f"{error.full_key} is a list. Put it in brackets: '{error.full_key}=[...]'."
        return f"{error.full_key or 'A setting is wrong'}: {str(error).splitlines()[0]}"
    return " ".join(str(error).split())
