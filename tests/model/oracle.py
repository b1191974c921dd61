"""The model from its definition: one document and one token at a time, in fp64.

It reads the weights by their checkpoint names, and shares no code with the package.
"""

import torch
import torch.nn.functional as F


def rms_norm(x, weight, eps=1e-5):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def project(u, w, part):
    """u (T, d), through one part of the input projection and of the convolution, if it has one."""
    x = u @ w[f"in_proj.weight.{part}"].T
    if f"conv1d.weight.{part}" not in w:
        return x
    taps, bias = w[f"conv1d.weight.{part}"], w[f"conv1d.bias.{part}"]
    return F.conv1d(F.pad(x.T, (taps.shape[-1] - 1, 0)), taps, bias, groups=len(taps)).T


def mamba(u, w, config):
    T, G = len(u), config.n_groups
    x = F.silu(project(u, w, "x")).reshape(T, -1, config.head_dim)
    H = x.shape[1]
    B, C = (F.silu(project(u, w, part)).reshape(T, G, -1) for part in "BC")
    dt = F.softplus(project(u, w, "dt") + w["dt_bias"])
    group = torch.arange(H) // (H // G)
    state, ys = u.new_zeros(H, config.head_dim, config.d_state), []
    for t in range(T):
        decay = (-dt[t] * w["A_log"].exp()).exp()
        written = (dt[t, :, None] * x[t])[:, :, None] * B[t, group][:, None, :]
        state = decay[:, None, None] * state + written
        ys.append((state * C[t, group][:, None, :]).sum(-1) + w["D"][:, None] * x[t])
    gated = torch.stack(ys).reshape(T, G, -1) * F.silu(project(u, w, "z")).reshape(T, G, -1)
    return rms_norm(gated, w["norm.weight"].view(G, -1)).flatten(1)


def attention(u, w, config):
    T, P = len(u), config.attn_head_dim
    q, k, v = (project(u, w, part).reshape(T, -1, P) for part in "qkv")
    half = int(config.rotary_fraction * P) // 2
    exponents = -torch.arange(half, dtype=u.dtype) / max(half, 1)
    turns = (1j * torch.arange(T)[:, None, None] * config.rotary_base**exponents).exp()

    def rotate(x):
        pairs = torch.complex(x[..., :half], x[..., half : 2 * half]) * turns
        return torch.cat([pairs.real, pairs.imag, x[..., 2 * half :]], dim=-1)

    kv = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    scores = torch.einsum("ihp,jhp->hij", rotate(q), rotate(k)[:, kv])
    scores = scores * (config.attention_multiplier or P**-0.5)
    scores = scores.masked_fill(torch.ones(T, T).triu(1).bool(), -torch.inf)
    return torch.einsum("hij,jhp->ihp", scores.softmax(-1), v[:, kv]).flatten(1)


def mlp(u, w, config):
    up = project(u, w, "up")
    return up.relu() ** 2 if config.mlp == "relu2" else up * F.silu(project(u, w, "gate"))


def document_logits(config, weights, tokens):
    h = weights["embedding.weight"][tokens] * config.embedding_multiplier
    for index, letter in enumerate(config.pattern):
        prefix = f"layers.{index}.mixer."
        w = {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}
        mixer = {"M": mamba, "*": attention, "-": mlp}[letter]
        u = rms_norm(h, weights[f"layers.{index}.norm.weight"])
        h = h + config.residual_multiplier * mixer(u, w, config) @ w["out_proj.weight"].T
    head = weights["embedding.weight" if config.tie_embeddings else "lm_head.weight"]
    return rms_norm(h, weights["norm_f.weight"]) @ head.T / config.logits_scaling


def logits(config, weights, tokens, documents=None):
    documents = torch.zeros_like(tokens) if documents is None else documents
    rows = []
    for row, numbers in zip(tokens, documents, strict=True):
        pieces = row.split(numbers.unique_consecutive(return_counts=True)[1].tolist())
        rows.append(torch.cat([document_logits(config, weights, piece) for piece in pieces]))
    return torch.stack(rows)


def loss_and_gradients(config, weights, tokens, documents=None):
    weights = {name: t.detach().double().requires_grad_() for name, t in weights.items()}
    scores = logits(config, weights, tokens[:, :-1], documents)
    loss = F.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())
    gradients = torch.autograd.grad(loss, list(weights.values()))
    return loss.detach(), dict(zip(weights, gradients, strict=True))


def relative_error(ours, exact):
    return ((ours.detach().cpu().double() - exact.cpu()).norm() / exact.norm()).item()
