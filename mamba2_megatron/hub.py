"""Which names of data sets and models may be sent to the Hugging Face hub, and fetching files."""

import re
from pathlib import Path

from mamba2_megatron.errors import UserError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")  # OWNER/NAME


def fetch(name: str, *patterns: str) -> Path:
    """The cache's folder for a model, after downloading those of its files that match."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"{name} is not a folder, and the hub did not give it: {reason}."
        ) from error
