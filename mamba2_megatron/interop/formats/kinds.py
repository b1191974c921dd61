"""The kinds of layer that other libraries have too.

A format must list what it can express, so it names kinds: only by these letters.
"""

from mamba2_megatron.model.kind import LayerKind
from mamba2_megatron.model.layers.attention import AttentionKind
from mamba2_megatron.model.layers.mamba2 import Mamba2Kind
from mamba2_megatron.model.layers.mlp import MlpKind
from mamba2_megatron.model.layers.moe import MoeKind

_STANDARD = Mamba2Kind, AttentionKind, MlpKind, MoeKind
MAMBA, ATTENTION, MLP, EXPERTS = (kind.letter for kind in _STANDARD)


def is_standard(kind: LayerKind) -> bool:
    """A subclass, or another kind under the same letter, may compute something else."""
    return type(kind) in _STANDARD


def mixers(layers: int, attention: list[int]) -> list[str]:
    return [ATTENTION if index in attention else MAMBA for index in range(layers)]


def attention_indices(pattern: str) -> list[int]:
    return [index for index, letter in enumerate(pattern) if letter == ATTENTION]
