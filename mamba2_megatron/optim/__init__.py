"""The optimizers. Each kind describes itself in one file, and `kind.py` says how."""

from mamba2_megatron.optim.adamw import AdamW
from mamba2_megatron.optim.kind import MatrixKind, OptimizerKind, Slot, UpdateCost
from mamba2_megatron.optim.muon import Muon

OPTIMIZERS = [AdamW, Muon]  # listed just as a plugin lists its own

__all__ = ["OPTIMIZERS", "MatrixKind", "OptimizerKind", "Slot", "UpdateCost"]
