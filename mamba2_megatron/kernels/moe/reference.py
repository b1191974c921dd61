"""Each stage of the routed experts in plain PyTorch. `stages` has the same functions in Triton.

`hidden` (rows, parts * w) is an expert's first projection: SwiGLU has two parts, the gate first,
and the squared ReLU one. `activated` (rows, w) is its activation times the routing weight.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.kernels.moe.routes import NOWHERE, Routes


def top_k(keys: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of keys (T, E): the places of the k largest, the scores there, and a mask of those places."""
    choices = keys.argsort(dim=1, descending=True, stable=True)[:, :k]
    chosen = torch.zeros_like(keys, dtype=torch.bool).scatter(1, choices, True)
    return choices.int(), scores.gather(1, choices), chosen


def spread(values: Tensor, choices: Tensor, experts: int) -> Tensor:
    """(T, k) -> (T, experts), with zeros where an expert was not chosen."""
    return values.new_zeros(len(values), experts).scatter(1, choices.long(), values)


def sort(choices: Tensor, experts: int, rows: int) -> Routes:
    """No token may choose an expert twice, and `rows` must be enough for all the choices."""
    is_made = choices != NOWHERE
    keys = choices.where(is_made, experts).flatten()
    order = keys.argsort(stable=True)
    row_of_choice = order.argsort().view(choices.shape).where(is_made, NOWHERE)
    ends = torch.searchsorted(keys[order], torch.arange(1, experts + 1, device=keys.device))
    return Routes(F.pad(order, (0, rows - len(order))).int(), row_of_choice.int(), ends.int())


def project_in(
    x: Tensor, in_proj: Tensor, weights: Tensor, routes: Routes, gated: bool
) -> tuple[Tensor, Tensor]:
    """Tokens (T, d) -> `hidden` and `activated`."""
    hidden = grouped_matmul(_rows_of(x, routes), in_proj.mT, routes.ends)
    activation = _activation(_wide(hidden), gated)
    return hidden, (activation * _weights_of_rows(weights, routes)).to(x.dtype)


def project_back(
    dy: Tensor, out_proj: Tensor, hidden: Tensor, weights: Tensor, routes: Routes
) -> tuple[Tensor, Tensor, Tensor]:
    """From the output's gradient (T, d): those of `hidden` and `weights`, and `activated` again."""
    d_activated = _wide(grouped_matmul(_rows_of(dy, routes), out_proj, routes.ends))
    gated = hidden.shape[1] > out_proj.shape[2]
    hidden = _wide(hidden)
    activation = _activation(hidden, gated)
    row_weights = _weights_of_rows(weights, routes)
    d_activation = d_activated * row_weights
    if gated:
        gate, up = hidden.chunk(2, dim=1)
        sigmoid = gate.sigmoid()
        slopes = up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid
        d_hidden = torch.cat([d_activation * slope for slope in slopes], dim=1)
    else:
        d_hidden = d_activation * 2 * hidden.relu()
    d_weights = _by_choice((d_activated * activation).sum(1, keepdim=True), routes)[..., 0]
    activated = activation * row_weights
    return d_hidden.to(dy.dtype), d_weights.to(weights.dtype), activated.to(dy.dtype)


def combine(rows: Tensor, routes: Routes) -> Tensor:
    """(rows, d) -> (T, d): the sum of each token's rows."""
    return _by_choice(rows, routes).sum(1, dtype=rows.dtype)


def sum_outer_products(
    total: Tensor, rows: Tensor, tokens: Tensor, routes: Routes, scale: float, add: bool
) -> None:
    """Set or add to `total` (E, n, d): each expert's `scale * rows.T @ their tokens`."""
    rows, tokens = _wide(rows), _wide(_rows_of(tokens, routes))
    products = _grouped_outer_products(rows, tokens, routes.ends) * scale
    if add:
        total.add_(products)
    else:
        total.copy_(products)


# These two read `ends` on the host. As operators, they can still be traced or recorded.
@torch.library.custom_op("mamba2_megatron::grouped_matmul", mutates_args=())
def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """(rows, m) @ (E, m, n) -> (rows, n), each row by its own expert's matrix."""
    products = rows.new_zeros(len(rows), matrices.shape[2])
    for matrix, (start, stop) in zip(matrices, pairwise([0, *ends.tolist()]), strict=True):
        if start < stop:
            products[start:stop] = rows[start:stop] @ matrix
    return products


@torch.library.custom_op("mamba2_megatron::grouped_outer_products", mutates_args=())
def _grouped_outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    runs = pairwise([0, *ends.tolist()])
    return torch.stack([left[start:stop].T @ right[start:stop] for start, stop in runs])


@grouped_matmul.register_fake
def _(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


@_grouped_outer_products.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _activation(hidden: Tensor, gated: bool) -> Tensor:
    if not gated:
        return hidden.relu().square()
    gate, up = hidden.chunk(2, dim=1)
    return F.silu(gate) * up


def _rows_of(tokens: Tensor, routes: Routes) -> Tensor:
    return tokens[routes.choice_of_row // routes.row_of_choice.shape[1]]


def _weights_of_rows(weights: Tensor, routes: Routes) -> Tensor:
    return weights.flatten()[routes.choice_of_row, None]


def _by_choice(rows: Tensor, routes: Routes) -> Tensor:
    """(rows, n) -> (T, k, n)."""
    return rows[routes.row_of_choice].where(routes.row_of_choice[..., None] != NOWHERE, 0)


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
