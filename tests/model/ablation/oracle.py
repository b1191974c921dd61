"""Each variant as masked attention, in fp64. It shares no code with the package.

A map on B and C appears only as the score that it stands for: no features are ever built.
"""

import math

import torch
import torch.nn.functional as F

from tests.model.oracle import project, rms_norm


def layer_norm(t, weight, bias):
    return rms_norm(t - t.mean(-1, keepdim=True), weight) + bias


def scores(q, k, w, settings):
    """Of one head: q and k (T, K) -> (T, T)."""
    kind, (T, K) = settings.feature_map, q.shape
    if kind in ("layernorm", "rebased"):
        k = layer_norm(k, w["features.weight"][:K], w["features.bias"][:K])
        q = layer_norm(q, w["features.weight"][K:], w["features.bias"][K:])
        return (q @ k.T) ** (2 if kind == "rebased" else 1)
    if kind == "random_features":
        gaps = (q / q.norm(dim=1, keepdim=True))[:, None] - k / k.norm(dim=1, keepdim=True)
        return (gaps @ w["features.directions"][:, 0].detach().T).cos().mean(-1)
    if kind == "performer":
        sums = (q[:, None] + k) / K**0.25 @ w["features.directions"][:, 0].detach().T
        lengths = q.square().sum(1)[:, None] + k.square().sum(1)
        return sums.exp().mean(-1) * (-lengths / 2 / K**0.5).exp()

    activations = {"none": torch.clone, "exp": torch.exp, "relu": F.relu, "cosformer": F.relu}
    activation = activations.get(kind, F.silu)
    products = activation(q) @ activation(k).T
    if kind == "cosformer":
        distance = torch.arange(T, dtype=q.dtype)[:, None] - torch.arange(T)
        return products * (math.pi / 2 * distance / settings.horizon).cos()
    return 1 + products + products**2 / 2 if kind == "based" else products


def mixer(u, w, config):
    """One document: u (T, d) -> (T, d)."""
    settings, T, H, G = config.ablation, len(u), len(w["D"]), config.n_groups
    x = F.silu(project(u, w, "x"))
    if settings.sequential:
        B, C, dt = (x @ w[f"x_proj.weight.{part}"].T for part in ("B", "C", "dt"))
    else:
        B, C, dt = (project(u, w, part) for part in ("B", "C", "dt"))
    dt = F.softplus(dt + w["dt_bias"])
    copies = {
        "multi_value": (H, G, G),
        "multi_key": (G, H, G),
        "multi_query": (G, G, H),
        "multi_head": (H, H, H),
        "multi_state": (G, G, G),
    }[settings.heads]

    heads = []
    for h in range(H):
        v, k, q = (t.chunk(n, 1)[h * n // H] for t, n in zip((x, B, C), copies, strict=True))
        elapsed = dt[:, h].cumsum(0)
        mask = (-w["A_log"][h].exp() * (elapsed[:, None] - elapsed).tril()).exp().tril()
        weights = mask * scores(q, k, w, settings) * dt[:, h]
        if settings.denominator:
            total = weights.sum(1, keepdim=True)
            weights = weights / torch.where(total < 0, total - 1e-6, total + 1e-6)
        heads.append(weights @ v + w["D"][h] * v)
    y = torch.cat(heads, 1) * F.silu(project(u, w, "z"))
    if settings.norm:
        y = rms_norm(y.view(T, G, -1), w["norm.weight"].view(G, -1)).flatten(1)
    return y @ w["out_proj.weight"].T
