"""The `model.ablation` settings: the paper's departures from the Mamba-2 layer."""

import math
from dataclasses import dataclass

from mamba2_megatron.errors import UserError

# Which of x, B and C each head has for itself. The heads of a group share the others.
HEAD_PATTERNS = {
    "multi_value": ("x",),
    "multi_query": ("C",),
    "multi_key": ("B",),
    "multi_head": ("x", "B", "C"),
    "multi_state": (),
}
FEATURE_MAPS = (
    "silu",
    "none",
    "exp",
    "relu",
    "layernorm",
    "cosformer",
    "random_features",
    "performer",
    "based",
    "rebased",
)


@dataclass
class AblationConfig:
    """The defaults are Mamba-2 itself."""

    sequential: bool = False  # project dt, B and C from the convolved x, as Mamba-1 does
    norm: bool = True  # before out_proj
    heads: str = "multi_value"
    feature_map: str = "silu"  # applied to B and C
    denominator: bool = False  # divide each output by the sum of its attention weights
    horizon: int = 2048  # the distance at which cosformer's weight reaches zero

    def key_width(self, d_state: int) -> int:
        """Of B and C before the map. A map that widens them starts narrower."""
        if self.feature_map in ("based", "rebased"):
            return math.isqrt(d_state)
        return d_state // 2 if self.feature_map == "cosformer" else d_state

    def state_size(self, d_state: int) -> int:
        """Of B and C after the map."""
        return d_state + (1 + self.key_width(d_state) if self.feature_map == "based" else 0)

    def check(self, d_state: int) -> None:
        for name, choices in ("heads", HEAD_PATTERNS), ("feature_map", FEATURE_MAPS):
            if (value := getattr(self, name)) not in choices:
                raise UserError(
                    f"model.ablation.{name} is {value!r}. Choose from: {', '.join(choices)}."
                )
        if self.horizon < 1:
            raise UserError(f"model.ablation.horizon is {self.horizon}. It must be above zero.")
        needs = (
            f"model.d_state is {d_state}, and model.ablation.feature_map={self.feature_map} needs"
        )
        if self.feature_map in ("based", "rebased") and math.isqrt(d_state) ** 2 != d_state:
            raise UserError(f"{needs} a square, such as 16, 64 or 256.")
        if self.feature_map in ("cosformer", "random_features") and d_state % 2:
            raise UserError(f"{needs} an even number.")

    def check_length(self, length: int) -> None:
        if self.feature_map == "cosformer" and length > self.horizon:
            raise UserError(
                f"cosformer's weights turn negative past model.ablation.horizon={self.horizon}, "
                f"and sequences have {length} tokens. Shorten them, or train with a longer horizon."
            )
