"""Importing DeepSpeed, or saying how to install it."""

import os
import warnings
from importlib.util import find_spec

import torch
from packaging.version import Version

from mamba2_megatron.errors import UserError

OLDEST_DEEPSPEED = "0.20.4"  # earlier offload carries a skipped step's gradient into the next


def import_deepspeed(device: torch.device) -> None:
    """DeepSpeed picks its device from the environment, so this comes before any other import."""
    advice = (
        f"parallel.engine=deepspeed needs DeepSpeed {OLDEST_DEEPSPEED} or later: "
        f"pip install 'deepspeed>={OLDEST_DEEPSPEED}'"
    )
    if not find_spec("deepspeed"):
        raise UserError(advice)
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(device.index or 0)  # which it takes for the GPU's number
    import deepspeed

    if Version(deepspeed.__version__) < Version(OLDEST_DEEPSPEED):
        raise UserError(f"DeepSpeed {deepspeed.__version__} is too old. {advice}")
    # It calls collectives by their old names, which every rank would report at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    if device.type == "cpu":
        # Or it would compile an all-reduce that only inference uses, and leave files in /dev/shm.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
