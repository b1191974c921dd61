"""The folder that an export goes to: whether it may, and filling it without losing anything."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError

from mamba2_megatron.checkpoint.reader import is_run_or_checkpoint
from mamba2_megatron.disk import is_url, sync
from mamba2_megatron.errors import TransientError, UserError, is_transient
from mamba2_megatron.interop.pretrained import NOTE, read_note

logger = logging.getLogger(__name__)

DRAFT = ".export-"
# What a run makes, renames and removes in its checkpoints/ folder.
MANAGED = re.compile(r"step_\d{6,}|\.step_\d{6,}\..*|set_aside")


def check_place(path: Path) -> None:
    """Refuse a URL, and a place that a run will move or remove with whatever was put there."""
    if is_url(path):
        raise UserError(f"{path} is a URL. Write to a local folder, and upload that.")
    for spelling in (Path(os.path.normpath(path.absolute())), path.resolve()):
        for folder in (spelling, *spelling.parents):
            if not MANAGED.fullmatch(folder.name):
                continue
            # A run's checkpoints/ may be a link to a folder of another name.
            in_run = folder.parent.name == "checkpoints" and is_run_or_checkpoint(folder.parents[1])
            if in_run or is_run_or_checkpoint(folder):
                raise UserError(
                    f"{path} lies in {folder}, which its run may move or remove to make room for "
                    "later checkpoints. Name a place outside the run's checkpoints/ folder."
                )


def is_free(folder: Path) -> bool:
    """New, or empty but for the drafts of killed exports."""
    return not folder.exists() or (folder.is_dir() and not _names_in(folder))


def check_destination(out: Path, overwrite: bool) -> Path:
    """The full path of `out`, if an export may go there."""
    check_place(out.expanduser())
    out = out.expanduser().resolve()
    if is_free(out):
        return out
    if not (out / NOTE).exists():
        raise UserError(f"{out} exists, and is no earlier export. Name a new or empty folder.")
    # With a note but no config.json, an export was killed while its files were being moved in.
    if not overwrite and (out / "config.json").exists():
        raise UserError(f"{out} holds an export already. Name another folder, or add --overwrite.")
    return out


@contextmanager
def draft_of(out: Path) -> Iterator[Path]:
    """A hidden folder, whose files go to `out` unless there is an error."""
    home = next(folder for folder in (out, *out.parents) if folder.exists())
    prefix = f"{DRAFT}{hashlib.sha256(bytes(out)).hexdigest()[:8]}-"
    state = _names_in(out)
    try:
        _remove_leftovers(out, prefix)
        with TemporaryDirectory(prefix=prefix, dir=home) as hidden:
            draft = Path(hidden, "draft")
            draft.mkdir()
            yield draft
            sync(*draft.iterdir(), draft)
            if _names_in(out) != state:
                raise UserError(f"Something else wrote to {out} meanwhile, so it was left alone.")
            _publish(draft, out)
    except (OSError, SafetensorError) as error:
        kind = TransientError if is_transient(error) else UserError
        raise kind(f"Cannot write {out}: {error}") from error


def _remove_leftovers(out: Path, prefix: str) -> None:
    """The drafts of killed exports to `out`. A parent may also hold live drafts of others."""
    above = [path for parent in out.parents for path in parent.glob(f"{prefix}*")]
    for leftover in [*out.glob(f"{DRAFT}*"), *above]:
        # Renamed first, so that an export which is still running fails, and publishes no remnant.
        shutil.rmtree(leftover.rename(f"{leftover}.old"))
        logger.info("Removed %s, the draft of an export that did not finish.", leftover)


def _publish(draft: Path, out: Path) -> None:
    if not out.exists():
        out.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(out)
        sync(out.parent)
        return
    earlier = _names_in(out).intersection(read_note(out).get("files", []))
    if clashes := (_names_in(out) - earlier - {NOTE}) & _names_in(draft):
        raise UserError(
            f"{out / min(clashes)} is no part of the earlier export, and the new one would replace "
            "it. Move it away, or name another folder."
        )
    # With no config.json, a half-replaced folder cannot load.
    for name in sorted(earlier, key=lambda name: name != "config.json"):
        (out / name).unlink()
    for name in sorted(_names_in(draft), key=lambda name: (name == "config.json", name != NOTE)):
        (draft / name).replace(out / name)
    sync(out)


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*") if not path.name.startswith(DRAFT)}
