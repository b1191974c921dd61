"""The versions of torch and Triton that this release is tested on."""

import logging

from packaging.version import Version

logger = logging.getLogger(__name__)

TESTED_TORCH = {"cuda": "2.11", "cpu": "2.13"}  # the newest, by the type of device
TESTED_TRITON = "3.6"


def warn_of_untested_torch(installed: str, device_type: str) -> None:
    """A patch release, or a build for another CUDA, counts as the version that it is made from."""
    tested = TESTED_TORCH[device_type]
    if Version(installed).release[:2] > Version(tested).release:
        logger.warning(
            "torch %s is newer than any that this release is tested with on %s (%s). Before a long "
            "run, prove it on these machines with `m2m check`.",
            installed,
            "a GPU" if device_type == "cuda" else "CPUs",
            tested,
        )
