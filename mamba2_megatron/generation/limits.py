"""Refusing work that cannot fit, before any memory is taken for it."""

import os

import torch

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError


def require_memory(needed: int, device: torch.device | str, what: str, remedy: str) -> None:
    """`needed` bytes for `what` must be less than all that the device has."""
    if (device := torch.device(device)).type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > total:
        raise UserError(
            f"{what} would take {needed // 2**30:,} GiB, and the limit is the memory of {device}: "
            f"{total / 2**30:.0f} GiB. {remedy}"
        )


def check_kv_cache(
    config: ModelConfig, rows: int, capacity: int, device: torch.device | str, dtype: torch.dtype
) -> None:
    """With the other kinds of cache. A kind of layer that cannot generate is refused here too."""
    like = torch.empty(0, dtype=dtype, device="meta")
    needed = sum(
        config.pattern.count(letter) * _bytes_in(kind.new_cache(rows, capacity, like))
        for letter, kind in config.kinds.items()
    )
    what = f"The KV cache and states of {rows} x {capacity:,} tokens"
    remedy = "Ask for fewer new tokens, or give fewer prompts at once."
    require_memory(needed, device, what, remedy)


def _bytes_in(cache: object) -> int:
    if isinstance(cache, torch.Tensor):
        return cache.nbytes
    parts = cache if isinstance(cache, tuple | list) else getattr(cache, "__dict__", {}).values()
    return sum(_bytes_in(part) for part in parts if not isinstance(part, type))


def check_logits(
    config: ModelConfig, rows: int, length: int, device: torch.device | str, dtype: torch.dtype
) -> None:
    """For scoring, which holds the logits of a whole batch."""
    what = f"The logits of {rows} x {length:,} tokens"
    needed = rows * length * config.vocab_size * dtype.itemsize
    require_memory(needed, device, what, "Lower --batch-size or --seq-len.")


def check_residual(config: ModelConfig, rows: int, length: int, device: torch.device | str) -> None:
    """For perplexity, which holds at least the fp32 residual before and after a layer."""
    what = f"The activations of {rows} x {length:,} tokens"
    needed = 2 * rows * length * config.d_model * torch.float32.itemsize
    require_memory(needed, device, what, "Lower --batch-size or --seq-len.")
