"""The ablated layer's maps on B and C.

Under the duality these are attention's keys and queries, so a map is a kernel.
Each takes (b, T, copies, K) to (b, T, copies, N), where K and N are the settings' `key_width` and
`state_size`. The comments give the score that the product of two mapped vectors, u and v, makes.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba2_megatron.config.ablation import AblationConfig
from mamba2_megatron.model import init
from mamba2_megatron.parallel.param_spec import ParamSpec, Role


class FeatureMap(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter
    directions: nn.Parameter

    def __init__(self, settings: AblationConfig, d_state: int, eps: float) -> None:
        super().__init__()
        self.kind, self.horizon, self.eps = settings.feature_map, settings.horizon, eps
        K = settings.key_width(d_state)
        self.param_specs = []
        if self.kind in ("layernorm", "rebased"):
            # B's, then C's.
            self.param_specs = [
                init.norm_scale("weight", 2 * K),
                ParamSpec("bias", (2 * K,), init.zeros, role=Role.BIAS, dtype="fp32"),
            ]
        elif self.kind in ("random_features", "performer"):
            count = d_state if self.kind == "performer" else d_state // 2
            gaussian = partial(init.normal, std=1.0)
            self.param_specs = [
                ParamSpec("directions", (count, 1, K), gaussian, role=Role.CONSTANT, dtype="fp32")
            ]
        for part in self.param_specs:
            self.register_parameter(part.parameter, nn.Parameter(torch.empty(part.shape)))

    def forward(self, B: Tensor, C: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """`start` is the position of the first token."""
        wide = torch.promote_types(B.dtype, torch.float32)
        with torch.autocast(B.device.type, enabled=False):
            keys, queries = (self._map(t.to(wide), side, start) for side, t in enumerate((B, C)))
        return keys.to(B.dtype), queries.to(C.dtype)

    def _map(self, t: Tensor, side: int, start: int) -> Tensor:
        match self.kind:
            case "none":
                return t
            case "silu":
                return F.silu(t)
            case "exp":
                return t.exp()
            case "relu":
                return t.relu()
            case "layernorm":
                return self._layer_norm(t, side)
            case "cosformer":  # u.v cos(pi (i - j) / 2 horizon), after ReLU
                positions = torch.arange(t.shape[1], dtype=t.dtype, device=t.device) + start
                angles = positions[:, None, None] * (math.pi / 2 / self.horizon)
                return torch.cat([t.relu() * angles.cos(), t.relu() * angles.sin()], dim=-1)
            case "random_features":  # on average exp(u.v - 1), after scaling each to length 1
                phases = self._along_directions(F.normalize(t, dim=-1))
                return torch.cat([phases.cos(), phases.sin()], dim=-1) / phases.shape[-1] ** 0.5
            case "performer":  # on average exp(u.v / sqrt(K))
                t = t / t.shape[-1] ** 0.25
                exponents = self._along_directions(t) - t.square().sum(-1, keepdim=True) / 2
                return exponents.exp() / exponents.shape[-1] ** 0.5
            case "based":  # 1 + u.v + (u.v)² / 2, after SiLU
                t = F.silu(t)
                return torch.cat([torch.ones_like(t[..., :1]), t, _square(t) / 2**0.5], dim=-1)
            case "rebased":  # (u.v)², after LayerNorm
                return _square(self._layer_norm(t, side))
        raise ValueError(f"no feature map {self.kind!r}")

    def _layer_norm(self, t: Tensor, side: int) -> Tensor:
        weight, bias = (p.chunk(2)[side].to(t.dtype) for p in (self.weight, self.bias))
        return F.layer_norm(t, weight.shape, weight, bias, self.eps)

    def _along_directions(self, t: Tensor) -> Tensor:
        return F.linear(t, self.directions.detach().squeeze(1).to(t.dtype))


def _square(t: Tensor) -> Tensor:
    """Every product of two entries."""
    return (t[..., :, None] * t[..., None, :]).flatten(-2)
