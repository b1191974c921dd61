"""Fitting a model to a class that has rules about its layers, without changing its function.

A filler is a layer whose weights are all zero. It adds nothing to the residual.
"""

import math
from dataclasses import dataclass, replace

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.kinds import ATTENTION, MAMBA, MLP


@dataclass(frozen=True)
class Fitted:
    original: ModelConfig
    config: ModelConfig
    origins: list[int | None]  # each layer's index in the original, or None for a filler

    def origin(self, name: str) -> str | None:
        """The original's tensor that this one holds, or None if it is all zeros."""
        if name == "lm_head.weight" and self.original.tie_embeddings:
            return "embedding.weight"
        if not name.startswith("layers."):
            return name
        _, layer, rest = name.split(".", 2)
        index = self.origins[int(layer)]
        return None if index is None else f"layers.{index}.{rest}"

    @property
    def fillers(self) -> int:
        return self.origins.count(None)

    @property
    def copies_head(self) -> bool:
        return self.original.tie_embeddings and not self.config.tie_embeddings


def fit(
    original: ModelConfig, *, pairs: bool = False, attention: bool = False, untied: bool = False
) -> Fitted:
    """Add what a class needs.

    Args:
        pairs: mixers and MLPs must alternate.
        attention: there must be an attention layer, as transformers' `generate` takes the
            position of a hybrid from its key-value cache. For the same reason, the first layer
            must be no MLP.
        untied: the LM head must be a tensor of its own.
    """
    layers: list[tuple[str, int | None]] = [(kind, i) for i, kind in enumerate(original.pattern)]
    if attention and original.pattern[0] == MLP:
        layers.insert(0, (ATTENTION, None))
    elif attention and ATTENTION not in original.pattern:
        layers.append((ATTENTION, None))
    if pairs:
        layers = _paired(layers, MAMBA if MAMBA in original.pattern else ATTENTION)
    config = replace(
        _with_small_unused_layers(original),
        pattern="".join(kind for kind, _ in layers),
        tie_embeddings=original.tie_embeddings and not untied,
    )
    return Fitted(original, config, [index for _, index in layers])


def _paired(layers: list[tuple[str, int | None]], mixer: str) -> list[tuple[str, int | None]]:
    paired: list[tuple[str, int | None]] = []
    for kind, index in layers:
        mlp_is_due = len(paired) % 2 == 1
        if (kind == MLP) != mlp_is_due:
            paired.append((MLP if mlp_is_due else mixer, None))
        paired.append((kind, index))
    return paired + [(MLP, None)] * (len(paired) % 2)


def _with_small_unused_layers(config: ModelConfig) -> ModelConfig:
    """The settings of a kind of layer that the model lacks were never checked."""
    if MAMBA not in config.pattern:
        config = replace(config, head_dim=math.gcd(config.d_inner, 64), n_groups=1, d_conv=4)
    if ATTENTION not in config.pattern:
        heads = max(config.d_model // 64, 1)
        config = replace(config, attn_head_dim=64, attn_heads=heads, attn_kv_heads=1)
        config = replace(config, attn_conv=0, rotary_fraction=0.5)
    if MLP not in config.pattern:
        config = replace(config, mlp="swiglu", mlp_width=64)
    return config
