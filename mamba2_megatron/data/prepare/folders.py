"""The files in a folder, or that match a pattern: which are data, and which are passed over."""

import glob
import json
import os
import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from mamba2_megatron.data.prepare.options import Options

FORMAT = re.compile(r"\.(?:(jsonl|ndjson|json|txt)(?:\.(gz|zst))?|(parquet))$", re.IGNORECASE)
# Data that cannot be read. To pass over it would lose part of the corpus, so it is refused by name.
_OTHER_DATA = re.compile(
    r"""
      \.(gz|zstd?|xz|bz2|lz4|lzma|br|snappy|zip|7z|rar|tar|tgz)$
    | \.(csv|tsv|arrow|feather|avro|orc|pq|jsonlines|jl|text|warc|wet)$
    | \.(jsonl|ndjson|json|txt|parquet)\.  # such as an unfinished download, 01.jsonl.gz.part
    | ^[^.]*\d[^.]*$                       # a shard with no suffix, such as part-00000
    """,
    re.IGNORECASE | re.VERBOSE,
)
_ABOUT_THE_DATA = re.compile(
    r"""
      ^(readme|licen[cs]e|copying|copyright|notice|citation|changelog|authors|requirements
        |checksums?|(md5|sha\d+)(sums?)?|manifest)(\.txt)?$
    | ^(readme|licen[cs]e)[-_.]\w{1,12}(-[\d.]+)?\.txt$
    | ^(metadata|manifest|index|stats)\.[ct]sv$
    | \.(md5|sha\d+|crc|sig|asc)(sums?)?(\.txt)?$
    """,
    re.IGNORECASE | re.VERBOSE,
)
_METADATA_NAME = re.compile(r"(^|[-_.])(infos?|meta(data)?|manifest|index|stats)\.json$", re.I)
_LARGEST_METADATA_BYTES = 1 << 26


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    passed_over: dict[Path, str] = field(default_factory=dict)  # each with the reason


def walk(root: Path) -> Listing:
    """All that is below `root` and not hidden, once each, however many links lead to it.

    Unlike `glob`, this ends when links form a loop, and raises if a folder cannot be listed.
    """
    listing = Listing()
    first_names: dict[str, Path] = {}
    # Links wait at the back, so that a file goes by its own name if it has one here.
    waiting = deque([(root, os.path.realpath(root), True)])
    while waiting:
        path, real_path, is_folder = waiting.popleft()
        if (first := first_names.setdefault(real_path, path)) != path:
            listing.passed_over[path] = f"the same as {first}"
        elif not is_folder:
            listing.files.append(path)
        else:
            listing.folders.append(path)
            for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
                child = path / entry.name
                if entry.name.startswith("."):
                    listing.passed_over[child] = "hidden"
                elif entry.is_symlink():
                    waiting.append((child, os.path.realpath(child), child.is_dir()))
                else:
                    waiting.appendleft((child, f"{real_path}/{entry.name}", entry.is_dir()))
    listing.files.sort(key=str)
    return listing


def matches(pattern: str) -> list[Path]:
    """As `glob` finds them, but `**` is safe from loops and stands for files alone."""
    steps = pattern.split("/")
    if "**" not in steps:
        return [Path(name) for name in sorted(glob.glob(pattern))]  # noqa: PTH207 (may be absolute)
    i = steps.index("**")
    roots = matches("/".join(steps[:i]) or "/") if i else [Path()]
    rest = "/".join(steps[i + 1 :]) or "*"
    found = {
        path
        for root in filter(Path.is_dir, roots)
        for folder in walk(root).folders
        for path in matches(f"{glob.escape(str(folder))}/{rest}")
    }
    return sorted((path for path in found if not path.is_dir()), key=str)


def reason_to_pass_over(path: Path, options: Options) -> str | None:
    """None for a file of data, whether or not its format can be read."""
    if _is_output(path, options.output):
        return "this command's own output"
    if describes_the_data(path.name):
        return "describes the data; name it to have it read"
    if path.suffix.lower() == ".json" and _is_metadata(path, options.text_key):
        return f'metadata, with no field "{options.text_key}"'
    if FORMAT.search(path.name) or _OTHER_DATA.search(path.name):
        return None
    return "not .jsonl, .json, .txt or .parquet"


def describes_the_data(file_name: str) -> bool:
    return bool(_ABOUT_THE_DATA.search(file_name))


def _is_output(path: Path, output: Path) -> bool:
    """A run that is resumed or repeated must find the same inputs as the first."""
    own = (
        r"(-valid)?(\.part-\d+-of-\d+)?\.(unfinished/.*|(record|tokenizer)\.json|bin|idx|checksums)"
    )
    start, name = os.path.abspath(output), os.path.abspath(path)  # noqa: PTH100 (keeps links)
    return name.startswith(start) and bool(re.fullmatch(own, name[len(start) :]))


def _is_metadata(path: Path, text_key: str) -> bool:
    """A .json file holds rows, as C4's do, unless it is one object with no text or is so named."""
    if not path.is_file() or path.stat().st_size > _LARGEST_METADATA_BYTES:
        return False
    with path.open("rb") as file:
        first_line = file.readline()
        first_row = _json_object(first_line)
        whole = first_row if first_row and not file.peek().strip() else None
        if first_row is None:
            whole = _json_object(first_line + file.read())
    if text_key.lower() in map(str.lower, first_row or whole or ()):
        return False
    return whole is not None or bool(_METADATA_NAME.search(path.name))


def _json_object(text: bytes) -> dict | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
