"""Giving memory to this rank's share of a model that was built on the meta device."""

import math
import os
from collections.abc import Sequence
from functools import partial

import torch

from mamba2_megatron.errors import UserError
from mamba2_megatron.model.block import Block, ChunkedHidden, Hidden
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.parallel.fsdp import ShardedWeights
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_spec import ParamSpec
from mamba2_megatron.parallel.transfer import RunEagerly
from mamba2_megatron.parallel.weights import Weights


def allocate_weights(
    model: LanguageModel,
    stage_layers: list[range],
    own_stages: Sequence[int],
    mesh: Mesh,
    dtype: torch.dtype,
    device: torch.device,
    run_eagerly: RunEagerly,
) -> Weights:
    blocks = model.blocks
    layers = {
        index: [part.under(blocks[index].prefix) for part in blocks[index].param_specs]
        for stage in own_stages
        for index in stage_layers[stage]
    }
    ends = {"embedding.weight"} if 0 in own_stages else set()
    if len(stage_layers) - 1 in own_stages:
        ends |= {"norm_f.weight", model.head_name}
    others = [part for part in model.param_specs if part.name in ends]
    _check_memory([part for parts in (others, *layers.values()) for part in parts], mesh, device)

    tied = model.head_name if model.config.tie_embeddings else None
    if mesh.fsdp is None:
        return Weights(model, layers, others, tied, mesh, dtype, device)
    untied_head = None if tied else model.head_name
    weights = ShardedWeights(model, layers, others, tied, mesh, dtype, device, untied_head)
    for run in weights.buckets:
        _gather_around(blocks[run[0]], blocks[run[-1]], run, weights, run_eagerly)
    if layers and weights.untied_head is not None:

        def before_head(*_: object) -> None:
            run_eagerly(weights.before_head)

        blocks[max(layers)].register_forward_hook(before_head)
    return weights


def _gather_around(
    first: Block, last: Block, run: range, weights: ShardedWeights, run_eagerly: RunEagerly
) -> None:
    """As FSDP's own hooks would, but outside the CUDA graphs."""

    def before_forward(*_: object) -> None:
        run_eagerly(partial(weights.before_forward, run))

    def before_backward() -> None:
        run_eagerly(partial(weights.before_backward, run))

    def after_forward(block: Block, _inputs: object, output: Hidden | ChunkedHidden) -> None:
        block.on_backward(output, before_backward)

    first.register_forward_pre_hook(before_forward)
    last.register_forward_hook(after_forward)


def _check_memory(parts: list[ParamSpec], mesh: Mesh, device: torch.device) -> None:
    """A CPU would take the pages one by one, until the kernel killed the process."""
    ranks = mesh.config.tp * mesh.config.shards(mesh.world_size)
    needed = 8 * sum(math.prod(part.shape) for part in parts) / ranks
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    if needed > memory:
        raise UserError(
            f"The model's fp32 weights and gradients alone take {needed / 2**30:,.0f} GiB on each "
            f"rank, and its {device.type} device has {memory / 2**30:,.0f}. Choose a smaller model "
            "or more ranks. `m2m plan` lists the layouts that fit."
        )
