"""Pretrain Mamba-2 and hybrid language models on Triton SSD kernels."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that `m2m --help` and configuration errors do not wait for torch.
_HOMES = {
    "Mamba2": "mamba2_megatron.interop.drop_in",
    "export": "mamba2_megatron.interop.export",
    "load_model": "mamba2_megatron.interop.load",
    "save_model": "mamba2_megatron.interop.save",
    "ssd": "mamba2_megatron.kernels.ssd",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
