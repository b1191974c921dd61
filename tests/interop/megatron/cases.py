"""A small hybrid under the names of a stock Megatron checkpoint, and how it must train."""

from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F

from mamba2_megatron.config.model import ModelConfig
from tests.model import oracle

LR, ADAM_EPS, VOCAB = 3e-3, 1e-4, 64


@dataclass(frozen=True)
class Case:
    pattern: str = "M-M"
    d_model: int = 32
    head_dim: int = 8
    d_state: int = 8
    groups: int = 2
    heads: int = 0  # by default, as many as double the width
    length: int = 48
    documents: tuple[int, ...] = ()  # their lengths. Any tokens left over are padding.
    steps: int = 1
    # None of the rest may change the result.
    bf16: bool = False
    fp8: str = ""  # Transformer Engine's recipe
    stock: bool = False  # Megatron's own mixer
    plain: bool = False  # Megatron's plain layers, even where Transformer Engine is installed
    tp: int = 1
    sp: bool = False
    cp: int = 1
    pp: int = 1
    dp: int = 1
    sharded: bool = False  # the distributed optimizer, with both of its overlaps
    contiguous: bool = False  # linear_cp_layout
    dynamic: bool = False  # the data-parallel ranks act as context ranks, as each batch says

    @property
    def ranks(self):
        return self.tp * self.cp * self.pp * self.dp

    def on(self, layout):
        pairs = (setting.split("=") for setting in layout.split())
        return replace(self, **{k: type(getattr(self, k))(int(v)) for k, v in pairs})

    @property
    def all_documents(self):
        rest = self.length - sum(self.documents)
        return [*self.documents, rest] if rest else list(self.documents)

    def tokens(self, step):
        generator = torch.Generator().manual_seed(step)
        return torch.randint(VOCAB, (4, self.length + 1), generator=generator)

    def weights(self):
        d, BC = self.d_model, self.groups * self.d_state
        inner = self.heads * self.head_dim or 2 * d
        H, convolved = inner // self.head_dim, {"x": inner, "B": BC, "C": BC}
        projected = {"z": inner, **convolved, "dt": H}
        layers = {
            "M": {
                "mixer.in_proj.layer_norm_weight": (d,),
                **{f"mixer.in_proj.weight.{part}": (n, d) for part, n in projected.items()},
                **{f"mixer.conv1d.weight.{part}": (n, 1, 4) for part, n in convolved.items()},
                **{f"mixer.conv1d.bias.{part}": (n,) for part, n in convolved.items()},
                **{f"mixer.{name}": (H,) for name in ("dt_bias", "A_log", "D")},
                "mixer.norm.weight": (inner,),
                "mixer.out_proj.weight": (d, inner),
            },
            "-": {
                "mlp.linear_fc1.layer_norm_weight": (d,),
                "mlp.linear_fc1.weight": (2 * d, d),
                "mlp.linear_fc2.weight": (d, 2 * d),
            },
            "*": {
                "self_attention.linear_qkv.layer_norm_weight": (d,),
                "self_attention.linear_qkv.weight": (3 * d, d),
                "self_attention.linear_proj.weight": (d, d),
            },
        }
        shapes = {
            "embedding.word_embeddings.weight": (VOCAB, d),
            "decoder.final_norm.weight": (d,),
            "output_layer.weight": (VOCAB, d),
        }
        for index, letter in enumerate(self.pattern):
            shapes |= {f"decoder.layers.{index}.{k}": v for k, v in layers[letter].items()}
        generator = torch.Generator().manual_seed(0)
        return {name: _draw(name, shape, generator) for name, shape in shapes.items()}


def _draw(name, shape, generator):
    """Exact in bf16. The decay is slow, so that a state that is passed wrongly shows."""
    noise = torch.randn(shape, generator=generator)
    centres = {"A_log": -2, "dt_bias": -2, "D": 0.5, "norm_weight": 1, "norm.weight": 1}
    centre = sum(value for ending, value in centres.items() if name.endswith(ending))
    return (centre + noise * (shape[-1] ** -0.5 if len(shape) > 1 else 0.3)).bfloat16().float()


def logits(case, weights, tokens):
    """By the token-by-token oracle."""
    renamed = {
        "embedding.weight": weights["embedding.word_embeddings.weight"],
        "norm_f.weight": weights["decoder.final_norm.weight"],
        "lm_head.weight": weights["output_layer.weight"],
    }
    own_names = {"linear_fc1.weight": "in_proj.weight.up"}
    own_names |= dict.fromkeys(["linear_fc2.weight", "linear_proj.weight"], "out_proj.weight")
    for name, tensor in weights.items():
        if not name.startswith("decoder.layers."):
            continue
        _, _, index, _, rest = name.split(".", 4)
        if rest.endswith("layer_norm_weight"):
            renamed[f"layers.{index}.norm.weight"] = tensor
        elif rest == "linear_qkv.weight":  # of four heads, each holding its q, k and v together
            for part, rows in zip("qkv", tensor.unflatten(0, (4, 3, -1)).unbind(1), strict=True):
                renamed[f"layers.{index}.mixer.in_proj.weight.{part}"] = rows.flatten(0, 1)
        else:
            renamed[f"layers.{index}.mixer.{own_names.get(rest, rest)}"] = tensor
    config = ModelConfig(
        case.pattern,
        tie_embeddings=False,
        d_state=case.d_state,
        head_dim=case.head_dim,
        n_groups=case.groups,
        attn_head_dim=case.d_model // 4,
        rotary_fraction=0,
        mlp="relu2",
    )
    documents = None
    if case.documents:
        documents = torch.repeat_interleave(torch.tensor(case.all_documents)).expand_as(tokens)
    return oracle.logits(config, renamed, tokens, documents)


def exact(case):
    model = case.pattern, case.d_model, case.head_dim, case.d_state, case.groups, case.heads
    return _exact(Case(*model, case.length, case.documents, case.steps))


@cache
def _exact(case):
    """Every step's loss, and the first step's gradients and their norm, in fp64."""
    weights = {name: t.double().requires_grad_() for name, t in case.weights().items()}
    optimizer, report = torch.optim.Adam(weights.values(), LR, eps=ADAM_EPS), {"losses": []}
    for step in range(case.steps):
        tokens = case.tokens(step)
        loss = F.cross_entropy(logits(case, weights, tokens[:, :-1]).mT, tokens[:, 1:])
        loss.backward()
        report["losses"].append(loss.item())
        gradients = report.setdefault("gradients", {name: t.grad for name, t in weights.items()})
        optimizer.step()
        optimizer.zero_grad()
    return report | {"norm": torch.cat([g.flatten() for g in gradients.values()]).norm().item()}


def gradient_errors(case, reports):
    """Each tensor's relative error. Ranks that hold the same piece must agree."""
    expected = exact(case)["gradients"]
    whole = {name: torch.full_like(t, torch.nan) for name, t in expected.items()}
    for report in reports:
        for name, where, piece in report["gradients"]:
            held = whole[name][where]
            assert held.isnan().all() or torch.equal(held, piece.double()), name
            held.copy_(piece)
    return {name: oracle.relative_error(whole[name], expected[name]) for name in expected}


def assert_trains_exactly(case, reports):
    """Up to rounding."""
    tolerance, expected = 0.1 if case.bf16 else 1e-4, exact(case)
    errors = gradient_errors(case, reports)
    wrong = {name: error for name, error in errors.items() if not error < tolerance}
    assert not wrong, wrong
    for report in reports:
        assert abs(report["norm"] / expected["norm"] - 1) < tolerance / 10, report["norm"]
    losses = torch.tensor([report["losses"] for report in reports if report["losses"]]).mean(0)
    torch.testing.assert_close(losses.tolist(), expected["losses"], rtol=0, atol=tolerance / 10)
