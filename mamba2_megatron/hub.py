"""Hugging Face's files: which names may be sent to the hub, fetching, and reading settings."""

import json
import re
import socket
from pathlib import Path
from typing import Any

from mamba2_megatron.errors import TransientError, UserError, is_transient

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")  # OWNER/NAME
USUAL_FOLDERS = "data", "exports", "runs"  # where the commands and the manual put things


class HubUnreachable(UserError):
    """The network or the hub's server failed, which may pass. The name may well be right."""


def may_ask_hub(name: str) -> bool:
    """Of a name that is no file. A mistyped path, such as runs/frist, must stay on this machine."""
    owner = name.partition("/")[0]
    is_folder = owner in USUAL_FOLDERS or Path(owner).is_dir()
    return bool(HUB_NAME.fullmatch(name)) and not is_folder


def fetch(name: str, *patterns: str) -> Path:
    """The cache's folder for a model, after downloading those of its files that match."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        kind = HubUnreachable if _is_outage(error) else UserError
        raise kind(f"{name} is not a folder, and the hub did not give it: {reason}.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        kind = TransientError if is_transient(error) else UserError
        raise kind(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"Cannot read {path}: it must hold one JSON object.")
    return content


def _is_outage(error: BaseException | None) -> bool:
    """By the first cause that says: a server's answer, or a connection that failed."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    while error is not None and not isinstance(error, OfflineModeIsEnabled):
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return status == 429 or status >= 500
        if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
            return True
        error = error.__cause__ or error.__context__
    return False
