"""Making what has been written survive a power cut."""

import os
from pathlib import Path


def sync(*paths: Path) -> None:
    """Files or folders. A folder's entries are not made durable by syncing the files in it."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
