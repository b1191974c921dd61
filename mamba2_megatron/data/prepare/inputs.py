"""Which files the names on the command line stand for, and which of them are this job's."""

import glob
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import fsspec

from mamba2_megatron.data.prepare.options import Options
from mamba2_megatron.errors import UserError
from mamba2_megatron.hub import HUB_NAME

_FORMAT = re.compile(r"\.(?:(jsonl|ndjson|json|txt)(?:\.(gz|zst))?|(parquet))$", re.IGNORECASE)
# In a folder these are refused by name, as passing over them would lose part of the corpus.
_UNREADABLE = re.compile(r"\.(jsonl|ndjson|json|txt)\.(zstd|xz|bz2|lz4)$", re.IGNORECASE)
_HELD_OUT = re.compile(r"(^|/)(val|valid|validation|test)[-./]", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    location: str  # a path, or a hub URL that pins the commit
    kind: str  # jsonl, txt or parquet
    compression: str | None
    size: int
    version: float | str  # the time of the last change, or on the hub a hash
    # A job that shares the file with others takes the rows where row % turns == turn.
    turn: int = 0
    turns: int = 1


def find_inputs(options: Options) -> list[Input]:
    locations = [location for name in options.inputs for location in _expand(name, options)]
    real = Counter(where if "://" in where else Path(where).resolve() for where in locations)
    if twice := [where for where, count in real.items() if count > 1]:
        raise UserError(f"{twice[0]} is among the inputs twice. Name it once.")
    return [_describe(location) for location in locations]


def share_of(inputs: list[Input], part: int, parts: int) -> list[Input]:
    """Consecutive files for each job or, with more jobs than files, turns at one file's rows."""
    count = len(inputs)
    if parts <= count:
        return inputs[part * count // parts : (part + 1) * count // parts]
    file = part * count // parts
    sharers = [other for other in range(parts) if other * count // parts == file]
    return [replace(inputs[file], turn=sharers.index(part), turns=len(sharers))]


def _expand(name: str, options: Options) -> list[str]:
    path = Path(name).expanduser()
    if path.is_dir():
        if options.split or options.subset:
            return _data_set_files(str(path.resolve()), options)
        return _folder_files(path)
    pattern = glob.escape(str(path)) if path.exists() else str(path)
    if matches := sorted(glob.glob(pattern, recursive=True)):  # noqa: PTH207 (may be absolute)
        if options.split or options.subset:
            raise UserError(
                f"--split and --subset choose among a data set's files, and {name} would be read "
                "whole. Name the data set's folder, or leave them out."
            )
        return matches
    # What looks like a mistyped path is not sent to the hub.
    if HUB_NAME.fullmatch(name) and not _FORMAT.search(name) and not path.parent.exists():
        return _data_set_files(name, options)
    raise UserError(f"{name} does not exist. Give files, folders or a hub data set's owner/name.")


def _folder_files(folder: Path) -> list[str]:
    # Unlike Path.rglob, this follows links to folders, and passes over hidden names.
    found = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207
    names = sorted(
        name
        for name in found
        if (_FORMAT.search(name) or _UNREADABLE.search(name))
        # Beside data, a plain .json file is nearly always metadata.
        and not name.lower().endswith(".json")
        and not (folder / name).is_dir()
    )
    if not names:
        raise UserError(f"{folder} holds no .jsonl, .txt or .parquet files. Name the files.")
    if held_out := next(filter(_HELD_OUT.search, names), None):
        raise UserError(
            f"{folder} holds {held_out}, which looks held out from training. Choose with "
            "--split train, or name the files that you want."
        )
    return [str(folder / name) for name in names]


def _data_set_files(name: str, options: Options) -> list[str]:
    """`datasets` knows which files make up a subset and a split. We read them, to count lines."""
    from datasets import load_dataset_builder

    try:
        splits = load_dataset_builder(name, options.subset).config.data_files
    except Exception as error:  # the errors of datasets and the hub share no base class
        raise UserError(
            f"Cannot open the data set {name}: {error}\nCheck its name and --subset, "
            "or download its files and name those."
        ) from error
    split = options.split or "train"
    if split not in splits:
        known = ", ".join(map(str, splits))
        raise UserError(f"{name} has no split {split}. Give --split one of: {known}.")
    return list(splits[split])


def _describe(location: str) -> Input:
    match = _FORMAT.search(location)
    if not match:
        raise UserError(
            f"Cannot tell the format of {location}. Inputs end in .jsonl or .txt (either may be "
            "followed by .gz or .zst), or in .parquet."
        )
    kind = (match[1] or match[3]).lower()
    info = file_system(location).info(location)
    return Input(
        location if "://" in location else str(Path(location).absolute()),
        kind if kind in ("txt", "parquet") else "jsonl",
        {"gz": "gzip", "zst": "zstd"}.get((match[2] or "").lower()),
        info["size"],
        info.get("mtime", info.get("blob_id")),
    )


def file_system(location: str) -> fsspec.AbstractFileSystem:
    return fsspec.filesystem(location.partition("://")[0] if "://" in location else "file")
