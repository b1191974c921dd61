"""Making what has been written survive a power cut."""

import errno
import os
from pathlib import Path

# A full disk, a quota, or a limit on the size of one file.
NO_SPACE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def sync(*paths: Path) -> None:
    """Files or folders. A folder's entries are not made durable by syncing the files in it."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
