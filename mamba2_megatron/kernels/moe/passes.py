"""The forward and the backward pass of some experts, outside autograd and on either backend.

The routing weight multiplies the narrow activation, not the output. So nothing of the size
rows x d is kept for the backward pass.
"""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, use_triton
from mamba2_megatron.kernels.moe.routes import Routes


def stages_for(like: Tensor, backend: Backend | None = None) -> ModuleType:
    """`stages` or `reference`, which have the same functions."""
    name = "stages" if use_triton("routed_experts", backend, like) else "reference"
    return import_module(f"mamba2_megatron.kernels.moe.{name}")


class ExpertWeights(NamedTuple):
    """Or their gradients."""

    in_proj: Tensor  # (E, w, d) for the squared ReLU; (E, 2, w, d) for SwiGLU, the gate first
    out_proj: Tensor  # (E, d, w)


class ExpertsPass:
    """Tokens `x` (T, d) on their `routes`, with their routing `weights` (T, k)."""

    def __init__(
        self,
        x: Tensor,
        weights: Tensor,
        routes: Routes,
        experts: ExpertWeights,
        backend: Backend | None = None,
    ) -> None:
        self._stages = stages_for(x, backend)
        self._x = x
        self._weights = weights
        self._routes = routes
        self._gated = experts.in_proj.ndim == 4
        self._in_proj = experts.in_proj.flatten(1, -2)
        self._out_proj = experts.out_proj

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output (T, d), and `hidden`, which the backward pass can use."""
        hidden, activated = self._project_in()
        rows = self._stages.grouped_matmul(activated, self._out_proj.mT, self._routes.ends)
        return self._stages.combine(rows, self._routes), hidden

    def input_gradients(self, dy: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """Of `x` and `weights`. Without `hidden`, it is computed again."""
        stages, routes = self._stages, self._routes
        hidden = self._project_in()[0] if hidden is None else hidden
        d_hidden, d_weights, activated = stages.project_back(
            dy, self._out_proj, hidden, self._weights, routes
        )
        self._factors = dy, d_hidden, activated
        rows = stages.grouped_matmul(d_hidden, self._in_proj, routes.ends)
        return stages.combine(rows, routes), d_weights

    def weight_gradients(self, into: ExpertWeights, *, add: bool, scale: float = 1.0) -> None:
        """After `input_gradients`, so that those can travel meanwhile."""
        dy, d_hidden, activated = self._factors
        del self._factors
        settings = self._routes, scale, add
        self._stages.sum_outer_products(into.out_proj.mT, activated, dy, *settings)
        self._stages.sum_outer_products(into.in_proj.flatten(1, -2), d_hidden, self._x, *settings)

    def _project_in(self) -> tuple[Tensor, Tensor]:
        return self._stages.project_in(
            self._x, self._in_proj, self._weights, self._routes, self._gated
        )
