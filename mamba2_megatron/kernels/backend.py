"""Choose between the Triton kernels and their PyTorch references."""

import logging
from functools import cache
from typing import Literal

import torch
from torch import Tensor

Backend = Literal["triton", "torch"]

logger = logging.getLogger(__name__)


def use_triton(op: str, backend: Backend | None, like: Tensor) -> bool:
    """Triton on a GPU and PyTorch elsewhere, unless `backend` says. Nothing ever falls back."""
    if backend is None:
        backend = "triton" if like.is_cuda else "torch"
    elif backend not in ("triton", "torch"):
        raise ValueError(f"backend must be 'triton', 'torch' or None, not {backend!r}")
    if not torch.compiler.is_compiling():
        _log_once(op, backend, like.device.type)
    return backend == "triton"


@cache
def _log_once(op: str, backend: str, device: str) -> None:
    logger.info("%s runs on the %s backend (%s)", op, backend, device)
