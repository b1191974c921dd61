"""The mixture-of-experts layer: routed experts, and perhaps a shared one.

Tensor parallelism divides every expert's width. Each of its ranks routes all the tokens, and finds
a term of their update, so the layer needs only the collectives of an MLP.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.kernels.moe import routed_experts, router_logits, top_k
from mamba2_megatron.kernels.moe.passes import ExpertWeights
from mamba2_megatron.model import init
from mamba2_megatron.model.block import AddNorm, Hidden
from mamba2_megatron.model.cost import (
    FP32,
    Collective,
    Kernels,
    LayerCost,
    LocalShape,
    Op,
    Transfer,
)
from mamba2_megatron.model.decoding import Decoding
from mamba2_megatron.model.kind import EVERYTHING, LayerKind
from mamba2_megatron.model.layers.mlp import HIDDEN_PARTS, Mlp, MlpKind
from mamba2_megatron.model.mixer import Mixer, MixerOutput
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.parallel.compute import PLAIN, ComputeConfig
from mamba2_megatron.parallel.context import ContextParallel
from mamba2_megatron.parallel.linear import ColumnParallelLinear
from mamba2_megatron.parallel.param_spec import ParamSpec, Role
from mamba2_megatron.parallel.tensor import NO_TENSOR_PARALLEL

# A load this near to even is even. The difference is rounding, which depends on the layout.
EVEN_WITHIN = 1e-5

# For the planner: the experts' share of an H100's peak, forward and backward; and under expert
# parallelism, an allowance for the fullest rank's load over the mean.
EFFICIENCY = 0.55, 0.49
PLANNED_LOAD = 1.25

# For a weight that every tensor-parallel rank holds, and uses for its own term of the update.
_undivided = partial(ParamSpec, role=Role.LINEAR, split=None, partial_gradient=True)


class Router(nn.Module):
    """Chooses each token's experts, in fp32. The bias moves the choice, but not the weights."""

    expert_bias: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config.moe
        shape = config.moe.experts, config.d_model
        fill = init.by_fan_in(config.d_model)
        self.param_specs = [_undivided("weight", shape, fill, dtype="fp32", scalar_outputs=True)]
        self.weight = nn.Parameter(torch.empty(shape))
        if config.moe.router == "sigmoid":
            self.register_buffer("expert_bias", torch.empty(shape[0]))
            self.param_specs.append(
                ParamSpec(
                    "expert_bias", shape[:1], init.zeros, role=Role.STATE, dtype="fp32", split=None
                )
            )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(n, d) -> the choices and their weights (n, k); the scores, and which won (n, E)."""
        logits = router_logits(x, self.weight)
        if self.config.router == "sigmoid":
            scores = logits.sigmoid()
            keys = scores.detach() + self.expert_bias
        else:
            scores, keys = logits.softmax(-1), logits
        choices, picked, chosen = top_k(keys, scores, self.config.top_k)
        return choices, picked * (self.config.routed_scale / _total(picked)), scores, chosen


class Experts(nn.Module):
    """The routed experts' matrices, in two stacks."""

    def __init__(self, config: ModelConfig, tp: int) -> None:
        super().__init__()
        count, width, d = config.moe.experts, _expert_width(config), _routed_width(config)
        parts = (2,) if config.mlp == "swiglu" else ()
        stack = partial(ParamSpec, role=Role.LINEAR, dtype="compute", per_expert=True)
        # With a latent width, the projection after the experts is the one that ends the branch.
        branches = 1 if config.moe.latent_width else len(config.pattern)
        self.param_specs = [
            stack("in_proj", (count, *parts, width, d), init.by_fan_in(d), split=1 + len(parts)),
            stack("out_proj", (count, d, width), init.by_fan_in(width * branches), split=2),
        ]
        self.in_proj, self.out_proj = (
            nn.Parameter(torch.empty(spec.local_shape(tp))) for spec in self.param_specs
        )


class Moe(Mixer):
    unobserved = ("latent_out",)  # its input is one tensor-parallel rank's term of a sum

    def __init__(self, config: ModelConfig, compute: ComputeConfig) -> None:
        super().__init__()
        moe, d = config.moe, config.d_model
        self.config = moe
        self.compute = compute
        self.has_aux_loss = moe.aux_loss_weight > 0
        self.statistic_shapes = {"load": (moe.experts,)}  # 1 for every expert, if routing is even

        self.router = Router(config)
        self.experts = Experts(config, compute.tp.size)
        self.param_specs = [
            *(spec.under("router") for spec in self.router.param_specs),
            *(spec.under("experts") for spec in self.experts.param_specs),
        ]
        alone = replace(compute, tp=NO_TENSOR_PARALLEL)  # this layer makes their collectives
        self.shared = None
        if moe.shared_width:
            self.shared = Mlp(replace(config, mlp_width=moe.shared_width // compute.tp.size), alone)
            whole = Mlp(replace(config, mlp_width=moe.shared_width), PLAIN)
            self.param_specs += [spec.under("shared") for spec in whole.param_specs]
        self.latent_in: nn.Module = nn.Identity()
        self.latent_out: nn.Module = nn.Identity()
        if latent := moe.latent_width:
            matrix = partial(_undivided, dtype="compute")
            down = matrix("latent_in.weight", (latent, d), init.by_fan_in(d))
            up = matrix(
                "latent_out.weight", (d, latent), init.by_fan_in(latent * len(config.pattern))
            )
            self.latent_in = ColumnParallelLinear([down], alone)
            self.latent_out = ColumnParallelLinear([up], alone)
            self.param_specs += [down, up]

    def forward(self, u: Tensor, context: SequenceContext) -> MixerOutput:
        tp = self.compute.tp
        x = tp.gather_input(u)
        tokens = x.flatten(0, 1)
        choices, weights, scores, chosen = self.router(tokens)
        update = tp.reduce_output(self._mix(tokens, choices, weights).view(x.shape))

        # Of each sequence, scaled so that even routing gives every expert 1 for each token.
        load = chosen.view(*x.shape[:2], -1).sum(1, dtype=scores.dtype)
        statistics = {"load": load.sum(0) * (self._even_load / (tp.size if tp.sequence else 1))}
        aux_loss = None
        if self.has_aux_loss:
            aux_loss = self._balance_loss(scores.view(*x.shape[:2], -1), load, context.cp)
        return MixerOutput(update, aux_loss, statistics)

    def fused_decode(
        self, norm: AddNorm, hidden: Hidden, decoding: Decoding
    ) -> tuple[Tensor, Tensor]:
        """Without the loads and the balance loss, which would add a dozen launches."""
        u, residual = norm(hidden, self.experts.in_proj)
        tokens = u.flatten(0, 1)
        choices, weights, *_ = self.router(tokens)
        return residual, self._mix(tokens, choices, weights).view(u.shape)

    def _mix(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        experts = ExpertWeights(self.experts.in_proj, self.experts.out_proj)
        routing = self.latent_in(tokens), choices, weights, experts
        shared = None
        if self.compute.ep is None:
            routed = routed_experts(*routing, accumulate=self.compute.gradient_accumulation_fusion)
            if self.shared is not None:
                shared = self.shared(tokens, None)
        else:  # half of the shared expert runs while the tokens go, and half while they return
            dispatched = self.compute.ep.dispatch(*routing)
            if self.shared is not None:
                shared = self.shared.activations(tokens)
            dispatched.run_experts()
            if self.shared is not None:
                shared = self.shared.out_proj(shared)
            routed = dispatched.combine()
        routed = self.latent_out(routed)
        return routed if shared is None else routed + shared

    @property
    def _even_load(self) -> float:
        return self.config.experts / self.config.top_k

    def _balance_loss(self, scores: Tensor, counts: Tensor, cp: ContextParallel) -> Tensor:
        """Each token's term of E Σ f P, where f is an expert's share of one sequence's choices and
        P its mean share of the scores. A whole sequence is the same on every layout."""
        if cp.group is not None:
            cp.run_eagerly(partial(dist.all_reduce, group=cp.group), counts)
        scale = self.config.aux_loss_weight * self._even_load / (scores.shape[1] * cp.size)
        loss = (scores * (counts * scale)[:, None]).sum(-1) / _total(scores)[..., 0]
        tp = self.compute.tp
        if tp.sequence or tp.size == 1:
            return tp.local_tokens(loss)
        # Every rank has the same loss, and their gradients will be added.
        return loss.detach() + (loss - loss.detach()) / tp.size

    def update_state(self, statistics: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Each bias takes one step towards an even load (Wang et al., 2024)."""
        shortfall = 1 - statistics["load"]
        direction = shortfall.sign() * (shortfall.abs() > EVEN_WITHIN)
        bias = self.router.expert_bias + self.config.bias_update_rate * direction
        return {"router.expert_bias": bias}


class MoeKind(LayerKind):
    letter = "E"
    name = "mixture-of-experts"
    settings = "moe", "mlp"
    # Each token takes every expert, or rounding would change some choices.
    trial_settings = "moe.experts=4", "moe.top_k=4", "moe.expert_width=128", "moe.shared_width=128"
    supports = replace(EVERYTHING, zero=False)
    outside_fp8 = "the routers, which are in fp32, and the routed experts, which are in bf16"

    def build(self, index: int, compute: ComputeConfig) -> Moe:
        return Moe(self.config, compute)

    def multiply_adds(self, seq_len: int) -> int:
        config, moe = self.config, self.config.moe
        matrices = len(HIDDEN_PARTS[config.mlp]) + 1
        routed = moe.top_k * matrices * _expert_width(config) * _routed_width(config)
        others = moe.experts + matrices * moe.shared_width + 2 * (moe.latent_width or 0)
        return routed + config.d_model * others

    def check(self) -> None:
        MlpKind(self.config).check()
        self.config.moe.check()

    def self_check(self, tp: int, dtype: torch.dtype, device: torch.device, packed: bool) -> None:
        from mamba2_megatron.kernels.selfcheck import check_experts

        config = self.config
        widths = _routed_width(config), _expert_width(config) // tp
        # The reference's fp64 copies of many experts could take more memory than training does.
        check_experts(*widths, config.mlp == "swiglu", min(config.moe.top_k, 2), dtype, device)

    def divided_by_tp(self) -> dict[str, int]:
        return {
            "channels of an expert": _expert_width(self.config),
            "channels of the shared expert": self.config.moe.shared_width,
        }

    def expert_count(self) -> int:
        return self.config.moe.experts

    def new_cache(self, rows: int, capacity: int, like: Tensor) -> None:
        return None

    def cost(self, shape: LocalShape) -> LayerCost:
        config, moe = self.config, self.config.moe
        parts = len(HIDDEN_PARTS[config.mlp])
        d, width = _routed_width(config), _expert_width(config) // shape.tp
        shared, latent = moe.shared_width // shape.tp, moe.latent_width or 0
        elsewhere = moe.experts - moe.experts // shape.ep
        misses_a_rank = math.comb(elsewhere, moe.top_k) / math.comb(moe.experts, moe.top_k)
        copies = shape.ep * (1 - misses_a_rank)  # that are sent of a token, if routing is even
        uneven = PLANNED_LOAD if shape.ep > 1 else 1
        rows = uneven * moe.top_k * shape.column  # the bytes of one value in each row
        received = uneven * copies * shape.column * d

        scores = FP32 * shape.tokens * moe.experts
        saved = rows * parts * width + scores + 4 * FP32 * shape.tokens * moe.top_k
        saved += shape.column * parts * shared + shape.linear_input(shared + latent)
        saved += received if shape.ep > 1 else shape.column * latent
        scratch = rows * ((parts + 1) * width + d) + (3 if shape.ep > 1 else 2) * received

        weights = (parts + 1) * width * d  # of one expert
        flops = 2 * uneven * moe.top_k * shape.tokens * weights
        moved = rows * d + (5 if shape.ep > 1 else 1) * received + 3 * shape.column * shape.d_model
        gradients = FP32 * weights * moe.experts // shape.ep  # half of their traffic hides
        routed = Op(
            Kernels(moved + 12 * scores, 30, flops, EFFICIENCY[0]),
            Kernels(moved + 12 * scores + gradients, 30, 2 * flops, EFFICIENCY[1]),
        )
        trip = Transfer("ep", Collective.ALL_TO_ALL, round(copies * shape.column * d))
        of_shared = 2 * shape.tokens * (parts + 1) * shared * shape.d_model
        return LayerCost(
            saved=round(saved),
            scratch=round(scratch),
            ops=[routed, shape.elementwise((parts + 1) * shared, (2 * parts + 1) * shared)],
            launching=(2e-3, 2.5e-3),
            transfers=[trip] * 2 * (shape.ep > 1),
            flops_beside_ep=(of_shared, 2 * of_shared),
        )

    def variations(self) -> list[str]:
        return [f"top {self.config.moe.top_k} of {self.config.moe.experts} experts"]


def _expert_width(config: ModelConfig) -> int:
    return config.moe.expert_width or config.d_model


def _routed_width(config: ModelConfig) -> int:
    """Of what the routed experts read and write."""
    return config.moe.latent_width or config.d_model


def _total(scores: Tensor) -> Tensor:
    """To divide by. A token's sigmoids may all be zero."""
    return scores.sum(-1, keepdim=True) + 1e-20
