"""A dense mixture of experts, with all that a plugin may do beyond returning its update.

It has a weight of three dimensions, a plain `nn.Linear`, an auxiliary loss, statistics and state.
"""

from dataclasses import dataclass

import torch
from torch import nn

from mamba2_megatron.model import init
from mamba2_megatron.model.kind import EVERYTHING, LayerKind
from mamba2_megatron.model.mixer import Mixer, MixerOutput
from mamba2_megatron.parallel.param_spec import ParamSpec, Role

EXPERTS = 3


class Mixture(Mixer):
    has_aux_loss = True
    statistic_shapes = {"load": (EXPERTS,), "top": ()}  # noqa: RUF012

    def __init__(self, d, balances, compute):
        super().__init__()
        # Every tensor-parallel rank has all of it, and under sp sees a share of the tokens.
        whole = dict(split=None, partial_gradient=compute.tp.sequence)
        matrix = dict(fill=init.by_fan_in(d), role=Role.LINEAR, dtype="compute", **whole)
        self.param_specs = [
            ParamSpec("experts", (EXPERTS, d, d), **matrix),
            ParamSpec("router.weight", (EXPERTS, d), scalar_outputs=True, **matrix),
        ]
        self.experts = nn.Parameter(torch.empty(EXPERTS, d, d))
        self.router = nn.Linear(d, EXPERTS, bias=False)
        self.balances = balances
        if balances:
            self.register_buffer("bias", torch.empty(EXPERTS))
            state = dict(role=Role.STATE, dtype="fp32", split=None)
            self.param_specs.append(ParamSpec("bias", (EXPERTS,), init.zeros, **state))

    def forward(self, u, context):
        logits = self.router(u).float() + (self.bias if self.balances else 0)
        shares = logits.softmax(-1)
        update = torch.einsum("bte,efd,btd->btf", shares.to(u.dtype), self.experts, u)
        statistics = {"load": shares.sum((0, 1)), "top": shares.amax(-1).sum()}
        # Last, and from a weight, so that its backward pass comes before the update's.
        return MixerOutput(update, self.router(u).float().square().sum(-1), statistics)

    def update_state(self, statistics):
        return {"bias": self.bias + 10 * (1 / EXPERTS - statistics["load"])}


class MixtureKind(LayerKind):
    letter = "X"
    name = "mixture"
    supports = EVERYTHING

    @dataclass
    class Options:
        balances: bool = True

    def build(self, index, compute):
        return Mixture(self.config.d_model, self.options.balances, compute)

    def multiply_adds(self, seq_len):
        return EXPERTS * self.config.d_model**2


LAYER_KINDS = [MixtureKind]
