"""Sizes that the GPU kernels refuse. The trainer and the planner give the same reasons."""

from mamba2_megatron.config.model import ATTENTION, MAMBA, ModelConfig
from mamba2_megatron.kernels.conv import MOST_TAPS
from mamba2_megatron.kernels.fp8 import ALIGNMENT


def convolution_obstacle(config: ModelConfig) -> str | None:
    for kind, name in (MAMBA, "d_conv"), (ATTENTION, "attn_conv"):
        if kind in config.pattern and (width := getattr(config, name)) > MOST_TAPS:
            return f"model.{name} is {width}. On a GPU it must be {MOST_TAPS} or less."
    return None


def fp8_obstacle(rows: int, columns: int) -> str | None:
    """For one rank's share of a projection."""
    if rows % ALIGNMENT == columns % ALIGNMENT == 0:
        return None
    return (
        f"train.precision=fp8 needs each side of a projection to be a multiple of {ALIGNMENT} on "
        f"every rank, and one is {rows} x {columns}. "
        "Change the model's widths or parallel.tp, or use bf16."
    )
