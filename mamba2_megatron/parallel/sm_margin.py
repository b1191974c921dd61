"""Keeping some of a GPU's multiprocessors (SMs) free for a collective.

NCCL's collectives are kernels too. cuBLAS puts one block on every SM for the whole of a matmul, so
a collective that is not already running cannot start until that ends, whatever its priority.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from mamba2_megatron.errors import UserError
from mamba2_megatron.torch_internals import set_sm_carveout

NVLINK_SMS = 24  # that NCCL takes within a node of H100s
# The margin makes a matmul a quarter slower. In a layer of more features on a rank than this, that
# is more than its collectives take. Chunks let less of a wide matmul run beside them.
MOST_FEATURES = 12_000
MOST_FEATURES_IN_CHUNKS = 18_000


def sm_margin_on(device: torch.device, asked: int | None, features: float, chunks: int) -> int:
    """`parallel.tp_sm_margin`. By default, no more than a fifth of a small card."""
    if device.type != "cuda":
        return 0
    sms = _sms(device)
    if asked is None:
        pays = features <= (MOST_FEATURES if chunks == 1 else MOST_FEATURES_IN_CHUNKS)
        return min(NVLINK_SMS, sms // 10 * 2) if pays else 0
    if asked > sms // 2:
        raise UserError(
            f"parallel.tp_sm_margin is {asked}, and this GPU has {sms} multiprocessors. "
            f"It must be {sms // 2} or less."
        )
    return asked


@contextmanager
def leave_sms_free(margin: int) -> Iterator[None]:
    """For the matmuls launched meanwhile. A CUDA graph that records them keeps their width."""
    if not margin:
        yield
        return
    _set_margin(margin)
    try:
        yield
    finally:
        _set_margin(0)


def _set_margin(margin: int) -> None:
    set_sm_carveout(margin)  # reaches FP8 matmuls, but not those that use cuBLAS's own handle
    target = _sms(torch.device("cuda")) - margin if margin else 0
    handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
    if status := _cublas().cublasSetSmCountTarget(handle, target):
        raise RuntimeError(f"cublasSetSmCountTarget({target}) failed with status {status}")


def _sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def _cublas() -> ctypes.CDLL:
    """torch has loaded it already, so this name finds torch's copy."""
    assert torch.version.cuda is not None
    return ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}")
