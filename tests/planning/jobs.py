"""Small runs, written as "tp=2 dp=2 recompute=full pattern=M-", and the planner's view of them."""

from copy import deepcopy
from functools import cache

from mamba2_megatron.config.load import load_config
from mamba2_megatron.estimation.hardware import Cluster
from mamba2_megatron.estimation.workload import Workload

SMALL = (
    "pattern=M-M*M- d_model=256 vocab_size=1024 d_state=128 head_dim=64 attn_head_dim=32 "
    "mlp_width=768 seq_len=512 micro_batch=2 micro_batches=2 dp=1 precision=bf16"
)


@cache
def _defaults():
    return load_config()


def workload(settings, cluster=None):
    pairs = (setting.split("=") for setting in f"{SMALL} {settings}".split())
    words = {"true": True, "false": False}
    values = {name: int(v) if v.isdigit() else words.get(v, v) for name, v in pairs}
    dp, micro_batches = values.pop("dp"), values.pop("micro_batches")
    config = deepcopy(_defaults())
    groups = config.parallel, config.train, config.data, config.model
    groups += config.model.ablation, config.model.moe
    for name, value in values.items():
        setattr(next(group for group in groups if hasattr(group, name)), name, value)
    config.train.global_batch = dp * micro_batches * config.train.micro_batch
    gpus = dp * config.parallel.tp * config.parallel.cp * config.parallel.pp
    return Workload(config.for_ranks(gpus), gpus, cluster or Cluster())
