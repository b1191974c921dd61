"""The letters of the layer kinds that other libraries have too."""

from mamba2_megatron.model.layers.attention import AttentionKind
from mamba2_megatron.model.layers.mamba2 import Mamba2Kind
from mamba2_megatron.model.layers.mlp import MlpKind
from mamba2_megatron.model.layers.moe import MoeKind

MAMBA = Mamba2Kind.letter
ATTENTION = AttentionKind.letter
MLP = MlpKind.letter
EXPERTS = MoeKind.letter


def mixers(layers: int, attention: list[int]) -> list[str]:
    return [ATTENTION if index in attention else MAMBA for index in range(layers)]


def attention_indices(pattern: str) -> list[int]:
    return [index for index, letter in enumerate(pattern) if letter == ATTENTION]
