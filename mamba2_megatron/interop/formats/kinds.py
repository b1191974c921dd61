"""The layer kinds that other libraries have too, and the settings that their classes share."""

from mamba2_megatron.model.layers.attention import AttentionKind
from mamba2_megatron.model.layers.mamba2 import Mamba2Kind
from mamba2_megatron.model.layers.mlp import MlpKind

MAMBA = Mamba2Kind.letter
ATTENTION = AttentionKind.letter
MLP = MlpKind.letter

# Spelt out, and not taken from the kinds: a setting that a kind gains must not count as written.
MODEL_SETTINGS = frozenset({"pattern", "vocab_size", "d_model", "tie_embeddings", "plugins"})
MAMBA_SETTINGS = frozenset({"d_state", "head_dim", "n_groups", "expand", "d_conv"})
ATTENTION_SETTINGS = frozenset({"attn_head_dim", "attn_heads", "attn_kv_heads", "rotary_base"})
