"""The `model` settings: the function that is trained, whatever the layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from mamba2_megatron.config.ablation import AblationConfig
from mamba2_megatron.errors import UserError

MAMBA, ATTENTION, MLP = "M", "*", "-"


@dataclass
class ModelConfig:
    pattern: str = "MMMM"  # one letter a layer: M is Mamba-2, * attention, - MLP
    vocab_size: int = 272
    d_model: int = 64
    tie_embeddings: bool = True
    norm_eps: float = 1e-5

    d_state: int = 128
    head_dim: int = 64
    n_groups: int = 1
    expand: int = 2
    d_conv: int = 4

    attn_head_dim: int = 64
    attn_heads: int | None = None  # by default, d_model / attn_head_dim
    attn_kv_heads: int | None = None  # by default, one for each query head
    attn_conv: int = 0  # width of the convolution on q, k and v; 0 for none
    rotary_fraction: float = 0.5  # of each head; 0 for no position encoding
    rotary_base: float = 10000.0

    mlp: str = "swiglu"  # or relu2, the squared ReLU
    mlp_width: int | None = None  # by default, the width that gives about 8 d_model² weights

    ablation: AblationConfig = field(default_factory=AblationConfig)

    plugins: list[str] = field(default_factory=list)  # the modules that define the other letters
    options: dict[str, Any] = field(default_factory=dict)  # the settings of those layers

    def __post_init__(self) -> None:
        if isinstance(self.ablation, dict):  # as a checkpoint or an export holds it
            self.ablation = AblationConfig(**self.ablation)

    @property
    def is_ablated(self) -> bool:
        return MAMBA in self.pattern and self.ablation != AblationConfig()

    @property
    def d_inner(self) -> int:
        return self.expand * self.d_model

    @property
    def mamba_heads(self) -> int:
        return self.d_inner // self.head_dim

    @property
    def query_heads(self) -> int:
        return self.attn_heads or self.d_model // self.attn_head_dim

    @property
    def kv_heads(self) -> int:
        return self.attn_kv_heads or self.query_heads

    @property
    def rotary_dim(self) -> int:
        return round(self.rotary_fraction * self.attn_head_dim)

    @property
    def d_mlp(self) -> int:
        gated_width = math.ceil(8 * self.d_model / 3 / 256) * 256
        return self.mlp_width or (gated_width if self.mlp == "swiglu" else 4 * self.d_model)

    def with_plugins(self, plugins: Sequence[str]) -> Self:
        return replace(self, plugins=[*self.plugins, *plugins])

    def check(self) -> None:
        """Refuse a shape that cannot be built."""
        if not self.pattern or set(self.pattern) - {MAMBA, ATTENTION, MLP}:
            raise UserError(
                f"model.pattern is {self.pattern!r}. Give one letter a layer: "
                "M for Mamba-2, * for attention, - for an MLP."
            )
        for name in (setting.name for setting in fields(self)):
            value = getattr(self, name)
            may_be_zero = name in ("attn_conv", "rotary_fraction")
            if type(value) in (int, float) and not (
                0 < value < math.inf or (may_be_zero and value == 0)
            ):
                least = "zero or more" if may_be_zero else "above zero"
                raise UserError(f"model.{name} is {value}. It must be {least}.")
        if self.mlp not in ("swiglu", "relu2"):
            raise UserError(f"model.mlp is {self.mlp!r}. Choose swiglu or relu2.")
        if MAMBA in self.pattern:
            self._check_mamba()
        if ATTENTION in self.pattern:
            self._check_attention()

    def _check_mamba(self) -> None:
        _divides("head_dim", self.head_dim, self.d_inner, "channels (model.expand x model.d_model)")
        _divides("n_groups", self.n_groups, self.mamba_heads, "Mamba-2 heads")
        if self.d_conv < 2:
            raise UserError(f"model.d_conv is {self.d_conv}. It must be 2 or more.")
        self.ablation.check(self.d_state)

    def _check_attention(self) -> None:
        if self.attn_heads is None:
            _divides("attn_head_dim", self.attn_head_dim, self.d_model, "channels (model.d_model)")
        _divides("attn_kv_heads", self.kv_heads, self.query_heads, "query heads")
        if self.attn_head_dim % 8 or self.attn_head_dim > 256:
            raise UserError(
                f"model.attn_head_dim is {self.attn_head_dim}. "
                "Fused attention needs a multiple of 8, up to 256."
            )
        if self.attn_conv == 1:
            raise UserError("model.attn_conv is 1. Give a width of 2 or more, or 0 for none.")
        rotated = self.rotary_fraction * self.attn_head_dim
        if self.rotary_fraction > 1 or self.rotary_dim % 2 or abs(rotated - self.rotary_dim) > 1e-6:
            raise UserError(
                f"model.rotary_fraction is {self.rotary_fraction}. It must select an even number "
                f"of a head's {self.attn_head_dim} dimensions, as 0, 0.5 and 1 do."
            )


def _divides(name: str, value: int, total: int, things: str) -> None:
    if total % value:
        divisors = [n for n in range(1, min(total, 4096) + 1) if total % n == 0]
        nearest = sorted(sorted(divisors, key=lambda n: abs(n - value))[:3])
        raise UserError(
            f"model.{name} is {value}, which does not divide the {total} {things}. "
            f"The nearest values that do: {', '.join(map(str, nearest))}."
        )
