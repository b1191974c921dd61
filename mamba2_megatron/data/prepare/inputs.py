"""Which files the names on the command line stand for, and which of them are this job's."""

import glob
import os
from collections import Counter
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import fsspec

from mamba2_megatron.data.prepare import folders, held_out
from mamba2_megatron.data.prepare.folders import FORMAT
from mamba2_megatron.data.prepare.options import Options
from mamba2_megatron.data.prepare.report import list_passed_over, say
from mamba2_megatron.errors import UserError, is_transient
from mamba2_megatron.hub import may_ask_hub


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
    """All that the command names. Whatever it passes over on the way, it lists."""
    locations = [location for name in options.inputs for location in _expand(name, options)]
    real = Counter(where if "://" in where else os.path.realpath(where) for where in locations)
    if twice := [where for where, count in real.items() if count > 1]:
        raise UserError(f"{twice[0]} is among the inputs twice. Name it once.")
    inputs = [describe(location) for location in locations]

    kinds = {input.kind for input in inputs}
    if options.txt_lines and "txt" not in kinds:
        raise UserError("--txt-lines is for .txt files, and no input is one. Leave it out.")
    if options.text_key != Options.text_key and kinds == {"txt"}:
        raise UserError(
            "--text-key names a field, and .txt files have none. Leave it out, or if their lines "
            "are JSON, rename them to .jsonl."
        )
    return inputs


def are_held_out(inputs: list[Input], options: Options) -> bool:
    """Whether they are for validation and not for training. A mixture of both is refused."""
    if options.include_held_out:
        return False
    if held_out.looks_held_out(options.split or ""):
        return True
    locations = [input.location for input in inputs]
    if held_out.refuse_mixture(locations):
        return True
    return all(held_out.names_a_split(Path(location).parent.name) for location in locations)


def share_of(inputs: list[Input], part: int, parts: int) -> list[Input]:
    """Consecutive files for each job or, with more jobs than files, turns at one file's rows."""
    count = len(inputs)
    if parts <= count:
        return inputs[part * count // parts : (part + 1) * count // parts]
    file = part * count // parts
    sharers = [other for other in range(parts) if other * count // parts == file]
    return [replace(inputs[file], turn=sharers.index(part), turns=len(sharers))]


def _expand(name: str, options: Options) -> list[str]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for ~notes.txt)
    if path.is_dir():
        if options.split or options.subset:
            return _local_split_files(path.resolve(), options)
        return _folder_files(path, options)
    if matches := folders.matches(glob.escape(str(path)) if os.path.lexists(path) else str(path)):
        if options.split or options.subset:
            raise UserError(
                f"--split and --subset choose among a data set's files, and {name} would be read "
                "whole. Name the data set's folder, or leave them out."
            )
        return [
            location
            for match in matches
            for location in (_folder_files(match, options) if match.is_dir() else [str(match)])
        ]
    if may_ask_hub(name) and not FORMAT.search(name):
        return _hub_split_files(name, options)
    raise UserError(f"{name} does not exist. Give files, folders or a hub data set's owner/name.")


def _folder_files(folder: Path, options: Options) -> list[str]:
    listing = folders.walk(folder)
    files = _data_among(listing.files, listing.passed_over, options)
    if not files:
        raise UserError(f"{folder} holds no .jsonl, .json, .txt or .parquet files of text.")
    # Who names a folder may not know what is in it, so held-out files are refused even if alone.
    names = [os.path.relpath(file, folder) for file in files]
    suspects = list(compress(files, held_out.which_are_held_out(names)))
    asked_for = suspects == files and held_out.looks_held_out(folder.resolve().name)
    if suspects and not (asked_for or options.include_held_out):
        raise held_out.refusal(suspects)
    return files


def _hub_split_files(name: str, options: Options) -> list[str]:
    files = []
    for url in _chosen_split(name, _splits(name, options), options):
        if folders.describes_the_data(url.rpartition("/")[2]):
            say(f"Passed over: {url} (describes the data)")
        else:
            files.append(url)
    if not files:
        raise UserError(f"That split of {name} holds no files of text.")
    return files


def _local_split_files(folder: Path, options: Options) -> list[str]:
    splits = _splits(str(folder), options)
    listing = folders.walk(folder)
    in_any_split = {file for files in splits.values() for file in files}
    is_training = (options.split or "train") == "train"
    if is_training and "train" not in splits and not options.subset:
        # As with 00.jsonl beside val.jsonl: `datasets` sees only the splits that names give.
        splits["train"] = [str(path) for path in listing.files if str(path) not in in_any_split]
        in_any_split.update(splits["train"])
    chosen = _chosen_split(str(folder), splits, options)
    if is_training and not options.include_held_out:
        # It also takes files for training whose names it does not know, such as Holdout.jsonl.
        names = [os.path.relpath(name, folder) for name in chosen]
        others = set(compress(chosen, held_out.which_are_of_another_split(names)))
        listing.passed_over |= {Path(name): "held out" for name in others}
        chosen = [name for name in chosen if name not in others]
    formats = {Path(name).suffix for name in chosen}
    # `datasets` keeps only the names that its patterns know, and only the commonest format.
    for path in listing.files:
        if str(path) in in_any_split:
            continue
        reason = folders.reason_to_pass_over(path, options)
        in_split = (options.split or "train") in held_out.words(str(path.relative_to(folder)))
        if not reason and in_split and path.suffix not in formats and not options.subset:
            raise UserError(
                f"{path} is named as part of the split, but `datasets` leaves it out, as its "
                "format differs from the others'. Name the split's files, without --split."
            )
        listing.passed_over[path] = reason or "data, but in no split that `datasets` lists"
    files = _data_among([Path(name) for name in chosen], listing.passed_over, options)
    if not files:
        raise UserError(f"That split of {folder} holds no files of text. Name the files.")
    return files


def _data_among(paths: list[Path], passed_over: dict[Path, str], options: Options) -> list[str]:
    """The files of data. The others are listed, together with `passed_over`."""
    reasons = {path: folders.reason_to_pass_over(path, options) for path in paths}
    list_passed_over(passed_over | {path: reason for path, reason in reasons.items() if reason})
    return [str(path) for path, reason in reasons.items() if reason is None]


def _splits(name: str, options: Options) -> dict[str, list[str]]:
    """`datasets` knows which files make up a subset's splits. We read them, to count lines."""
    from datasets import load_dataset_builder

    try:
        splits = load_dataset_builder(name, options.subset).config.data_files
    except Exception as error:  # the errors of datasets and the hub share no base class
        if is_transient(error):
            raise
        raise UserError(
            f"Cannot open the data set {name}: {error}\nCheck its name and --subset, "
            "or download its files and name those."
        ) from error
    return {str(split): list(files) for split, files in splits.items()}


def _chosen_split(name: str, splits: dict[str, list[str]], options: Options) -> list[str]:
    split = options.split or "train"
    if split not in splits:
        raise UserError(f"{name} has no split {split}. Give --split one of: {', '.join(splits)}.")
    if others := [other for other in splits if other != split]:
        say(f"Passed over: the other splits of {name} ({', '.join(others)})")
    return splits[split]


def describe(location: str) -> Input:
    match = FORMAT.search(location)
    if not match:
        raise UserError(
            f"Cannot tell the format of {location}. Inputs end in .jsonl, .json or .txt (each may "
            "be followed by .gz or .zst), or in .parquet. Rename or convert it, or leave it out "
            "by naming the other files."
        )
    is_local = "://" not in location
    if is_local and not Path(location).is_file():
        raise UserError(f"{location} is a broken link, a pipe or a device. Give a file.")
    kind = (match[1] or match[3]).lower()
    compression = {"gz": "gzip", "zst": "zstd"}.get((match[2] or "").lower())
    info = file_system(location).info(location)
    if info["size"] == 0 and (compression or kind == "parquet"):
        raise UserError(
            f"Cannot read {location}: it has 0 bytes, so it was cut short. Get it again."
        )
    return Input(
        str(Path(location).absolute()) if is_local else location,
        kind if kind in ("txt", "parquet") else "jsonl",
        compression,
        info["size"],
        info.get("mtime", info.get("blob_id")),
    )


def file_system(location: str) -> fsspec.AbstractFileSystem:
    return fsspec.filesystem(location.partition("://")[0] if "://" in location else "file")
