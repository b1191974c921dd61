"""The two errors that the command line prints without a traceback, and telling them apart."""

import errno
import logging
import time
from collections.abc import Callable
from typing import TypeVar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# What NFS, Lustre and GPFS report while a server restarts or a link is down, and what a busy node
# reports. A missing file, a refused permission or a full disk is not here: those need a person.
TRANSIENT_ERRNOS = {
    errno.ESTALE,
    errno.EIO,
    errno.EAGAIN,
    errno.EBUSY,
    errno.EINTR,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.ESHUTDOWN,
    errno.ECONNABORTED,
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENFILE,
    errno.ENOBUFS,
}

# A full disk, a quota, or a limit on the size of one file.
NO_SPACE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
NOT_ALLOWED = {errno.EACCES, errno.EPERM, errno.EROFS}
BAD_PATH = {errno.ENAMETOOLONG, errno.ELOOP}

# Seconds between the tries of `with_retries`.
RETRY_WAITS = (0.1, 1.0, 4.0, 15.0)


class UserError(ValueError):
    """Something that a person must mend. The message names it and says how. Exit status 2."""


class TransientError(Exception):
    """A fault of a node, the network or the file system, which may be gone at the next try.

    Exit status 1, so slurm/train.sbatch requeues the job.
    """


def is_transient(error: BaseException) -> bool:
    return isinstance(error, TransientError) or (
        isinstance(error, OSError) and error.errno in TRANSIENT_ERRNOS
    )


def with_retries(action: Callable[[], Result], what: str) -> Result:
    """Call `action`, and again after each transient fault. It must be safe to repeat.

    `what` completes "Could not ...". A fault that lasts becomes a TransientError, and any other
    exception passes through unchanged.
    """
    waits = list(RETRY_WAITS)
    while True:
        try:
            return action()
        except (OSError, TransientError) as error:
            if not is_transient(error):
                raise
            if not waits:
                raise TransientError(
                    f"Could not {what} in {len(RETRY_WAITS) + 1} tries: {error}. If it happens "
                    "again, look for a fault in the file system or the network."
                ) from error
            logger.warning("Could not %s: %s. Trying again in %g s.", what, error, waits[0])
            time.sleep(waits.pop(0))
