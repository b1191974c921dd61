"""Fitting a model to a class that has rules about its layers, without changing its function.

A filler is a layer whose weights are all zero. It adds nothing to the residual.
"""

import math
from dataclasses import dataclass, replace

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.kinds import ATTENTION, EXPERTS, MAMBA, MLP

FEED_FORWARD = MLP, EXPERTS
FILLER_WIDTH = 64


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
        if index is None or (self.adds_shared_expert and rest.startswith("mixer.shared.")):
            return None
        return f"layers.{index}.{rest}"

    @property
    def fillers(self) -> int:
        return self.origins.count(None)

    @property
    def adds_shared_expert(self) -> bool:
        return self.config.moe.shared_width != self.original.moe.shared_width

    @property
    def copies_head(self) -> bool:
        return self.original.tie_embeddings and not self.config.tie_embeddings


def fit(
    original: ModelConfig, *, pairs: bool = False, attention: bool = False, untied: bool = False
) -> Fitted:
    """Add what a class needs. All that have experts need a shared one.

    Args:
        pairs: mixers must alternate with MLPs, or with experts.
        attention: there must be an attention layer, as transformers' `generate` takes the
            position of a hybrid from its key-value cache. For the same reason, the first layer
            must be a mixer.
        untied: the LM head must be a tensor of its own.
    """
    layers: list[tuple[str, int | None]] = [(kind, i) for i, kind in enumerate(original.pattern)]
    if attention and original.pattern[0] in FEED_FORWARD:
        layers.insert(0, (ATTENTION, None))
    elif attention and ATTENTION not in original.pattern:
        layers.append((ATTENTION, None))
    if pairs:
        mixer = MAMBA if MAMBA in original.pattern else ATTENTION
        layers = _paired(layers, mixer, EXPERTS if EXPERTS in original.pattern else MLP)
    config = replace(
        _with_small_unused_layers(original),
        pattern="".join(kind for kind, _ in layers),
        tie_embeddings=original.tie_embeddings and not untied,
    )
    if EXPERTS in config.pattern and not config.moe.shared_width:
        config = replace(config, moe=replace(config.moe, shared_width=FILLER_WIDTH))
    return Fitted(original, config, [index for _, index in layers])


def _paired(
    layers: list[tuple[str, int | None]], mixer: str, mlp: str
) -> list[tuple[str, int | None]]:
    paired: list[tuple[str, int | None]] = []
    for kind, index in layers:
        mlp_is_due = len(paired) % 2 == 1
        if (kind == mlp) != mlp_is_due:
            paired.append((mlp if mlp_is_due else mixer, None))
        paired.append((kind, index))
    return paired + [(mlp, None)] * (len(paired) % 2)


def _with_small_unused_layers(config: ModelConfig) -> ModelConfig:
    """The settings of a kind of layer that the model lacks were never checked."""
    if MAMBA not in config.pattern:
        config = replace(config, mamba_heads=None)
        config = replace(config, head_dim=math.gcd(config.d_inner, 64), n_groups=1, d_conv=4)
    if ATTENTION not in config.pattern:
        heads = max(config.d_model // 64, 1)
        config = replace(config, attn_head_dim=64, attn_heads=heads, attn_kv_heads=1)
        config = replace(config, attn_conv=0, rotary_fraction=0.5)
    if MLP not in config.pattern:
        activation = config.mlp if EXPERTS in config.pattern else "swiglu"
        config = replace(config, mlp=activation, mlp_width=FILLER_WIDTH)
    return config
