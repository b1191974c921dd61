"""The largest value of each size, so that a slip of the finger is refused before it fills memory.

Each is far beyond any published run. docs/configuration.md lists them.
"""

from operator import attrgetter
from typing import TYPE_CHECKING

from mamba2_megatron.errors import UserError

if TYPE_CHECKING:
    from mamba2_megatron.config.schema import Config

MOST_LAYERS = 1024
MOST_PHASES = 256
MOST_TOKENS_PER_STEP = 2**30
MOST_MODEL_PARALLEL_RANKS = 2**16

LIMITS = {
    256: ("model.expand", "model.d_conv", "model.attn_conv"),
    2**10: ("model.moe.experts",),
    2**14: ("model.d_state", "model.head_dim", "model.mamba_heads", "model.attn_heads"),
    2**16: ("model.d_model", "model.moe.latent_width"),
    2**18: ("model.moe.expert_width", "model.moe.shared_width"),
    2**20: ("model.mlp_width", "train.global_batch", "train.micro_batch"),
    2**22: ("model.vocab_size",),
    2**24: ("data.seq_len", "model.ablation.horizon"),
    10**9: ("train.steps", "optim.warmup_steps", "run.log_every"),
    10**6: ("guard.step_timeout", "guard.io_timeout", "guard.join_timeout"),
}


def check_limits(config: "Config") -> None:
    for limit, names in LIMITS.items():
        for name in names:
            _at_most(limit, name, attrgetter(name)(config) or 0)
    _at_most(MOST_LAYERS, "The number of layers in model.pattern", len(config.model.pattern))
    _at_most(MOST_TOKENS_PER_STEP, "train.global_batch x data.seq_len", config.tokens_per_step)
    _at_most(MOST_PHASES, "The number of entries in train.phases", len(config.train.phases))
    layout = config.parallel
    _at_most(MOST_MODEL_PARALLEL_RANKS, "parallel.tp x cp x pp", layout.tp * layout.cp * layout.pp)


def _at_most(limit: int, what: str, value: float) -> None:
    if value > limit:
        raise UserError(f"{what} is {value:,}, and the limit is {limit:,}. Lower it.")
