"""A checkpoint's table of contents: what the run was, how far it got, and each file's checksum."""

import hashlib
import json
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any, Self

from mamba2_megatron.checkpoint.files import FileRecord, write_file
from mamba2_megatron.errors import UserError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
MANIFEST_SUM = "manifest.sha256"


class DamagedCheckpoint(UserError):
    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {fault}.")


@dataclass(frozen=True)
class Manifest:
    step: int
    config: dict[str, Any]  # every setting of the run
    data: dict[str, Any]  # what identifies the training data, wherever its files are
    state: dict[str, Any]  # the trainer's counters
    files: dict[str, FileRecord] = field(default_factory=dict)  # by path inside the checkpoint
    # The segments of the data's order, as `data.history` stores them. Format 1 has none.
    data_order: list[dict[str, Any]] = field(default_factory=list)
    # What the learning rate depends on besides `config`, once a run has been made longer.
    schedule: dict[str, Any] = field(default_factory=dict)
    phases: list[dict[str, Any]] = field(default_factory=list)  # if there are several
    parents: list[dict[str, Any]] = field(default_factory=list)  # of a branch, or of a merge

    def config_of_phase(self, index: int) -> dict[str, Any]:
        """`config` is that of the last step's phase. A run with one phase has no other."""
        config = deepcopy(self.config)
        for name, value in self.phases[index]["settings"].items() if self.phases else ():
            group, key = name.split(".")
            config[group][key] = value
        return config

    def write(self, folder: Path) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1).encode()
        write_file(folder / MANIFEST, [text])
        write_file(folder / MANIFEST_SUM, [_sum_line(text)])

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            text = (folder / MANIFEST).read_bytes()
            sum_line = (folder / MANIFEST_SUM).read_bytes()
        except FileNotFoundError as error:
            raise DamagedCheckpoint(folder, f"{Path(error.filename).name} is missing") from None
        # Checked before the version, so that a flipped byte cannot pass for a newer format.
        if sum_line != _sum_line(text):
            raise DamagedCheckpoint(folder, f"{MANIFEST} does not match its checksum")
        content = json.loads(text)
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"The checkpoint {folder} has format version {content['format_version']}, and this "
                f"release reads up to {FORMAT_VERSION}. Upgrade mamba2-megatron."
            )
        for name in map(PurePosixPath, content["files"]):
            if name.is_absolute() or ".." in name.parts:
                raise DamagedCheckpoint(folder, f"it lists {name}, which lies outside it")
        return cls(**{key.name: content[key.name] for key in fields(cls) if key.name in content})


def _sum_line(text: bytes) -> bytes:
    """As `sha256sum` writes it."""
    return f"{hashlib.sha256(text).hexdigest()}  {MANIFEST}\n".encode()
