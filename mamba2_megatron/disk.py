"""Writing to disk: telling a URL from a path, and surviving a power cut."""

import os
import re
from pathlib import Path


def is_url(path: str | Path) -> bool:
    """Also s3:/bucket, which is what pathlib makes of one. Either would become a local folder."""
    return bool(re.match(r"[A-Za-z][\w+.-]*:/", str(path)))


def sync(*paths: Path) -> None:
    """Files or folders. A folder's entries are not made durable by syncing the files in it."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
