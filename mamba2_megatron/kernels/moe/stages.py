"""The stages of `reference`, in Triton. None uses an atomic or waits for the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.kernels.launch import ceil_div
from mamba2_megatron.kernels.moe import products, routing
from mamba2_megatron.kernels.moe.routes import Routes
from mamba2_megatron.kernels.moe.tiles import tiles_for
from mamba2_megatron.kernels.ssd.tiles import is_tuned


def top_k(keys: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    choices = keys.new_empty(len(keys), k, dtype=torch.int32)
    picked = scores.new_empty(len(keys), k)
    chosen = keys.new_empty(keys.shape, dtype=torch.bool)
    routing.choose_experts(keys.contiguous(), scores.contiguous(), choices, picked, chosen)
    return choices, picked, chosen


def spread(values: Tensor, choices: Tensor, experts: int) -> Tensor:
    by_expert = values.new_empty(len(values), experts)
    routing.spread_choices(values.contiguous(), choices, by_expert)
    return by_expert


def sort(choices: Tensor, experts: int, rows: int) -> Routes:
    """A counting sort. Each block of tokens counts its choices, and then numbers them."""
    choices = choices.contiguous()
    counts = choices.new_empty(experts, ceil_div(len(choices), routing.tokens_to_sort(experts)))
    routing.count_choices(choices, counts)
    totals = counts.flatten().cumsum(0, dtype=torch.int32).view(counts.shape)
    routes = Routes(choices.new_empty(rows), torch.empty_like(choices), choices.new_empty(experts))
    routing.number_choices(choices, totals, *routes)
    return routes


def project_in(
    x: Tensor, in_proj: Tensor, weights: Tensor, routes: Routes, gated: bool
) -> tuple[Tensor, Tensor]:
    rows, width = len(routes.choice_of_row), in_proj.shape[1]
    hidden = x.new_empty(rows, width)
    activated = x.new_empty(rows, width // 2 if gated else width)
    inputs = x.contiguous(), in_proj.contiguous(), weights.contiguous()
    products.project_in(*inputs, routes.choice_of_row, routes.ends, hidden, activated)
    return hidden, activated


def project_back(
    dy: Tensor, out_proj: Tensor, hidden: Tensor, weights: Tensor, routes: Routes
) -> tuple[Tensor, Tensor, Tensor]:
    width = out_proj.shape[2]
    d_hidden = torch.empty_like(hidden)
    activated = hidden.new_empty(len(hidden), width)
    tiles = ceil_div(width, tiles_for(hidden, len(out_proj)).columns)
    d_weights = weights.new_zeros(tiles, *weights.shape, dtype=torch.float32)  # a term from each
    inputs = dy.contiguous(), out_proj.contiguous(), hidden, weights.contiguous()
    products.project_back(
        *inputs, routes.choice_of_row, routes.ends, d_hidden, d_weights, activated
    )
    return d_hidden, d_weights.sum(0).to(weights.dtype), activated


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    # On other cards, and in other dtypes, the library reads `ends` on the host.
    fits = len(ends) < 1024 and not any(side % 8 for side in matrices.shape[1:])
    if rows.is_cuda and is_tuned(rows) and fits:
        return F.grouped_mm(rows, matrices, offs=ends)
    out = rows.new_empty(len(rows), matrices.shape[2])
    transposed = matrices.mT.is_contiguous()
    stored = matrices.mT if transposed else matrices.contiguous()
    products.multiply_rows(rows, stored, transposed, ends, out)
    return out


def combine(rows: Tensor, routes: Routes) -> Tensor:
    sums = rows.new_empty(len(routes.row_of_choice), rows.shape[1])
    routing.combine_rows(rows, routes.row_of_choice, sums)
    return sums


def sum_outer_products(
    total: Tensor, rows: Tensor, tokens: Tensor, routes: Routes, scale: float, add: bool
) -> None:
    k = routes.row_of_choice.shape[1]
    products.sum_outer_products(
        total, rows, tokens.contiguous(), routes.choice_of_row, routes.ends, k, scale, add
    )
