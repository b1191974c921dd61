"""Importing the optional libraries, or saying how to install them."""

import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from packaging.version import Version

from mamba2_megatron.errors import UserError

OLDEST_DEEPSPEED = "0.19.9"
OLDEST_TO_OFFLOAD = "0.20.4"  # 0.19.9 carries a skipped step's gradient into the next


class Library(NamedTuple):
    module: str  # that holds FusedAdam
    extension: str  # with its kernel
    advice: str


FUSED_ADAMS = {
    "apex": Library(
        "apex.optimizers",
        "amp_C",
        "NVIDIA's Apex with its CUDA extension. The `apex` on PyPI is another project: use one of "
        "NVIDIA's PyTorch containers, or clone https://github.com/NVIDIA/apex and there run\n"
        "  APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation .",
    ),
    "transformer_engine": Library(
        "transformer_engine.pytorch.optimizers",
        "transformer_engine_torch",
        "Transformer Engine. Use one of NVIDIA's PyTorch containers, or run\n"
        "  pip install --no-build-isolation 'transformer_engine[pytorch]'",
    ),
}


def import_fused_adam(backend: str) -> type[torch.optim.Adam]:
    """The library's optimizer, whose arguments and state are named as in torch's."""
    module, extension, advice = FUSED_ADAMS[backend]
    try:
        fused_adam = import_module(module).FusedAdam
        import_module(extension)
    except (ImportError, OSError, RuntimeError) as error:  # the last two, from a broken build
        raise UserError(
            f"optim.backend={backend} needs {advice}\nThe import said: {error}"
        ) from None
    return fused_adam


def import_deepspeed(device: torch.device, offload: bool = False) -> None:
    """DeepSpeed picks its device from the environment, so this comes before any other import."""
    setting, oldest = "parallel.engine=deepspeed", OLDEST_DEEPSPEED
    if offload:
        setting, oldest = "parallel.offload_optimizer", OLDEST_TO_OFFLOAD
    advice = f"{setting} needs DeepSpeed {oldest} or later: pip install 'deepspeed>={oldest}'"
    if not find_spec("deepspeed"):
        raise UserError(advice)
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(device.index or 0)  # which it takes for the GPU's number
    import deepspeed

    if Version(deepspeed.__version__) < Version(oldest):
        raise UserError(f"DeepSpeed {deepspeed.__version__} is too old. {advice}")
    # It calls collectives by their old names, which every rank would report at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    if device.type == "cpu":
        # Or it would compile an all-reduce that only inference uses, and leave files in /dev/shm.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
