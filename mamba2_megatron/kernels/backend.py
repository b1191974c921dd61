"""Choose between the Triton kernels and their PyTorch references."""

import logging
import os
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
        if backend == "triton":
            _check_triton_can_run(op, like)
        _log_once(backend, like.device.type)
    return backend == "triton"


def check_shapes(op: str, **expected: tuple[Tensor | None, tuple[int, ...]]) -> None:
    """Kernels trust their sizes, so a wrong one would read the wrong memory."""
    for name, (tensor, shape) in expected.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{op}: {name} must have shape {shape}, not {tuple(tensor.shape)}")


def _check_triton_can_run(op: str, like: Tensor) -> None:
    dtypes = [torch.float32, torch.float16, torch.bfloat16]
    if not like.is_cuda:
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(
                f"{op}: the Triton backend needs tensors on a GPU. Use backend='torch', or set "
                "TRITON_INTERPRET=1 before starting Python to run the kernels slowly on the CPU"
            )
        dtypes.remove(torch.bfloat16)  # the interpreter's bf16 arithmetic is wrong
    if like.dtype not in dtypes:
        raise ValueError(
            f"{op}: the Triton backend on {like.device.type} takes {dtypes}, not {like.dtype}. "
            "Cast the input, or use backend='torch'"
        )


@cache
def _log_once(backend: str, device: str) -> None:
    logger.info("The kernels run on the %s backend (%s).", backend, device)
