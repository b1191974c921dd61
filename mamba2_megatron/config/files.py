"""The YAML files of the groups: ours in conf/, and a user's in `--config-dir`."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from mamba2_megatron.config.names import flatten, is_setting, no_such_setting, setting_names
from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

GLOBAL_GROUPS = "recipe", "experiment"  # whose files may hold any setting
GROUPS = (*(field.name for field in fields(Config)), *GLOBAL_GROUPS)


def find_user_files(config_dir: Path) -> dict[str, Path]:
    """Each file by Hydra's name for it, such as experiment/heads/multi_query."""
    if not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    files: dict[str, Path] = {}
    for folder in sorted(filter(Path.is_dir, config_dir.glob("[!.]*"))):
        # Any other folder may be large, and holds at most files that an experiment includes.
        for path in _yaml_files(folder, recurse=folder.name in GROUPS, seen=set()):
            name = path.relative_to(config_dir).with_suffix("").as_posix()
            if name in files:
                raise UserError(f"{files[name]} and {path} are both {name}. Remove one.")
            files[name] = path
    if not files:
        raise UserError(
            f"--config-dir {config_dir} has no group's YAML file. Put each in its group's folder, "
            f"such as {config_dir}/experiment/NAME.yaml, and choose it with experiment=NAME."
        )
    return files


def _yaml_files(folder: Path, recurse: bool, seen: set[Path]) -> Iterator[Path]:
    """Unlike `rglob`, this follows links to folders."""
    seen.add(folder.resolve())
    for path in sorted(folder.glob("[!.]*"), key=lambda path: (path.is_symlink(), path)):
        if not path.is_dir():
            if path.suffix.lower() in (".yaml", ".yml"):
                yield path
        elif recurse and path.resolve() not in seen:
            yield from _yaml_files(path, recurse, seen)


def copy_for_hydra(files: Mapping[str, Path], target: Path) -> None:
    header = "# @package _global_\n"  # Hydra needs it first, with no byte-order mark
    for name, path in files.items():
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8, or move it.") from None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        copy = target / f"{name}.yaml"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(header + text if name.split("/")[0] in GLOBAL_GROUPS else text, "utf-8")


def read_settings(path: Path, package: str) -> dict[str, Any]:
    """The settings in one file, whose keys lie under `package`, by their dotted names."""
    tree = cast(dict, OmegaConf.to_container(OmegaConf.load(path)))
    if not isinstance(tree, dict) or not path.read_text("utf-8-sig").strip():
        raise UserError(f"{path} must hold settings, as lines of the form `key: value`.")
    tree.pop("defaults", None)
    _refuse_dotted_keys(path, tree)
    settings = flatten(tree, f"{package}." if package else "")
    for name, value in settings.items():
        if not is_setting(name):
            raise UserError(f"{path}: {no_such_setting(name)}")
        if any(other.startswith(f"{name}.") for other in setting_names()):
            choose = f", or choose a file with `defaults: [override /{name}: {value}]`"
            raise UserError(
                f"{path}: {name} is a group. Indent its settings below it"
                f"{choose if value and name in GROUPS else ''}."
            )
    return settings


def _refuse_dotted_keys(path: Path, tree: Mapping[Any, Any]) -> None:
    for key, value in tree.items():
        if "." in str(key):
            nested = "".join(f"\n{'  ' * n}{part}:" for n, part in enumerate(key.split("."), 1))
            raise UserError(
                f"{path} has the key {key}. A dot nests keys only on the command line. In YAML, "
                f"indent them:{nested} {value}"
            )
        if isinstance(value, Mapping):
            _refuse_dotted_keys(path, value)
