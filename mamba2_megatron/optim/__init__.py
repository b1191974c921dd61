"""The optimizers. Each kind describes itself in one file, and `kind.py` says how."""

from mamba2_megatron.optim.adamw import AdamW
from mamba2_megatron.optim.kind import OptimizerKind, Slot, UpdateCost

OPTIMIZERS = [AdamW]  # listed just as a plugin lists its own

__all__ = ["OPTIMIZERS", "OptimizerKind", "Slot", "UpdateCost"]
