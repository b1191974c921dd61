"""The jobs that tools/check_plan.py simulates."""

from dataclasses import replace
from typing import NamedTuple

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Config
from mamba2_megatron.estimation.choice import choose
from mamba2_megatron.estimation.hardware import FITTED_CARD


class Case(NamedTuple):
    gpus: int
    rank: int
    overrides: str
    name: str = ""
    most_cost: float | None = None  # the target: what the links may add to a step, as a share

    def config(self) -> Config:
        """With nothing left open, so that the case is the same on any card."""
        config = load_config(self.overrides.split()).for_device("cuda")
        if self.most_cost:  # a target is for the trainer's defaults
            config = config.with_choices(choose(config, self.gpus, FITTED_CARD))
        config = config.for_ranks(self.gpus)
        keep_gathered = config.parallel.keep_gathered is not False
        return replace(
            config,
            train=replace(config.train, first_last_layers_bf16=0, valid_every=0),
            run=replace(config.run, stats_every=0),
            parallel=replace(config.parallel, keep_gathered=keep_gathered),
        )


def wide_hybrid(layers: int = 118) -> str:
    """With 118 layers, it has 56B parameters."""
    pattern = ("M-M-M-M*-M-" * layers)[:layers]
    return (
        f"model=hybrid_8b model.pattern='{pattern}' model.d_model=8192 model.mlp_width=32768 "
        "model.d_state=256 model.vocab_size=131072 parallel.tp=8"
    )


LINKS = [
    Case(512, 0, "model=hybrid_8b parallel.tp=4 parallel.sp=true", "8B, tp 4", 0.05),
    Case(512, 0, "model=hybrid_8b", "8B, dp alone", 0.05),
    Case(64, 0, "model=mamba2_2_7b parallel.tp=2 parallel.sp=true", "2.7B, tp 2", 0.05),
    # A rank with two neighbours. One sequence a step is the hardest case, and the quickest to run.
    Case(
        64,
        3,
        "model=hybrid_8b data.seq_len=131072 train.global_batch=8 parallel.cp=8",
        "8B, cp 8",
        0.05,
    ),
    Case(
        2048,
        0,
        f"{wide_hybrid()} parallel.sp=true data.seq_len=8192 train.global_batch=768",
        "56B, tp 8",
        0.10,
    ),
]

HELD_OUT = [
    Case(1, 0, "model=transformerpp_2_7b train.global_batch=6 train.micro_batch=2"),
    Case(
        8,
        0,
        "model=mamba2_370m data.reset_at_documents=true train.micro_batch=16 "
        "train.recompute=selective",
    ),
    Case(32, 0, "model=mamba2_attn_2_7b train.micro_batch=4 train.precision=fp8"),
    Case(256, 1, "model=hybrid_8b parallel.tp=2 parallel.sp=true train.micro_batch=2"),
    Case(64, 16, "model=mamba2_2_7b parallel.pp=4 parallel.interleave=2 train.micro_batch=4"),
    Case(16, 3, "model=mamba2_780m data.seq_len=131072 train.global_batch=4 parallel.cp=8"),
    Case(128, 0, "model=mamba2_2_7b parallel.keep_gathered=false train.micro_batch=2"),
]


def launch_bound(pattern: str, gpus: int = 1, overrides: str = "", micro_batches: int = 2) -> Case:
    """So few tokens that the time is the host's. Each case differs from another in one thing."""
    return Case(
        gpus,
        0,
        f"model=mamba2_130m model.pattern='{pattern}' data.seq_len=256 train.micro_batch=1 "
        f"train.global_batch={micro_batches * gpus} train.cuda_graphs=false {overrides}",
    )


FITTING = [
    *(launch_bound(pattern) for pattern in ("M", "M" * 12, "-" * 12, "*" * 12)),
    launch_bound("M" * 12, micro_batches=1),
    launch_bound("M" * 12, 1, "train.recompute=selective"),
    launch_bound("M" * 12, 1, "train.recompute=full"),
    launch_bound("-" * 12, 1, "train.recompute=full"),
    launch_bound("M" * 12, 1, "train.precision=fp8"),
    launch_bound("M" * 12, 8),
    launch_bound("M" * 12, 8, "train.cuda_graphs=true"),
    launch_bound("M" * 12, 8, "parallel.keep_gathered=false"),
    launch_bound("-" * 12, 8, "parallel.keep_gathered=false"),
    launch_bound("M" * 12, 8, "parallel.keep_gathered=false train.cuda_graphs=true"),
    launch_bound("-" * 12, 8, "parallel.keep_gathered=false train.cuda_graphs=true"),
    launch_bound("M" * 12, 2, "parallel.tp=2 parallel.sp=true", micro_batches=1),
    launch_bound("-" * 12, 2, "parallel.tp=2 parallel.sp=true", micro_batches=1),
    launch_bound("M" * 12, 8, "parallel.tp=2 parallel.sp=true", micro_batches=1),
    launch_bound("M" * 12, 2, "parallel.cp=2", micro_batches=1),
    launch_bound("M" * 24, 2, "parallel.pp=2", micro_batches=1),
    Case(1, 0, "model=mamba2_130m train.global_batch=32 train.micro_batch=16"),
    Case(512, 0, "model=hybrid_8b parallel.tp=4 parallel.sp=true train.micro_batch=2"),
    Case(1, 0, "model=mamba2_780m train.global_batch=24 train.micro_batch=8"),
    Case(
        1,
        0,
        "model=mamba2_mlp_attn_2_7b data.reset_at_documents=true train.global_batch=6 "
        "train.micro_batch=2 train.recompute=selective",
    ),
    Case(64, 0, "model=mamba2_2_7b parallel=per_node train.micro_batch=4 train.precision=fp8"),
    Case(
        256,
        0,
        "model=hybrid_8b train.micro_batch=2 train.recompute=full parallel.keep_gathered=false",
    ),
    Case(
        512,
        128,
        "model=hybrid_8b parallel.tp=2 parallel.sp=true parallel.pp=4 train.micro_batch=2",
    ),
    Case(
        32,
        2,
        "model=mamba2_1_3b data.seq_len=65536 train.global_batch=8 train.micro_batch=1 "
        "parallel.tp=2 parallel.sp=true parallel.cp=4 train.recompute=selective",
    ),
    Case(128, 1, "model=mamba2_1_3b parallel.tp=2 parallel.sp=true train.micro_batch=2"),
    Case(64, 0, "model=mamba2_1_3b parallel.keep_gathered=false train.micro_batch=2"),
]
