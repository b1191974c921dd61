"""The built-in kinds of layer, one to a file. They are listed just as a plugin's are."""

from mamba2_megatron.model.layers.ablated import AblatedKind
from mamba2_megatron.model.layers.attention import AttentionKind
from mamba2_megatron.model.layers.mamba2 import Mamba2Kind
from mamba2_megatron.model.layers.mlp import MlpKind
from mamba2_megatron.model.layers.moe import MoeKind

LAYER_KINDS = [Mamba2Kind, AblatedKind, AttentionKind, MlpKind, MoeKind]
