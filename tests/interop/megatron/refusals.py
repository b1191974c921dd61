"""Mistakes that a Megatron user can make, as jobs for `Ranks`."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mamba2_megatron.errors import UserError
from tests.interop.megatron.host import build, configure


def message_of(case, mistake):
    with pytest.raises(UserError) as caught:
        mistake(case)
    return str(caught.value)


def one_group(case):
    build(replace(case, groups=1))


def odd_heads(case):
    build(replace(case, head_dim=24))


def another_backend(case):
    config = configure(case)
    config.mamba_kernel_backend = "cudnn"
    build(case, config)


def _build_mixer(config, **options):
    from megatron.core.process_groups_config import ProcessGroupCollection

    from mamba2_megatron.interop.megatron import stack_spec

    mixer = replace(stack_spec.submodules.mamba_layer.submodules.mixer, params=options)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    mixer(config, d_model=config.hidden_size, pg_collection=groups)


def mixer_options(case):
    _build_mixer(configure(case), rmsnorm=True, D_has_hdim=True, headdim=4)


def unaligned_fp8(case):
    config = configure(case)
    config.fp8 = "hybrid"
    _build_mixer(config)


def another_mixer(case):
    from mamba2_megatron.interop.megatron import stack_spec, with_our_mixer

    layer = stack_spec.submodules.mamba_layer
    layer = replace(layer, submodules=type(layer.submodules)())
    with_our_mixer(replace(stack_spec, submodules=type(stack_spec.submodules)(mamba_layer=layer)))


def experts(case):
    case = replace(case, pattern="ME")
    build(case, configure(case, num_moe_experts=2))


def _call(case, length, rows=1, offsets=None, **arguments):
    from megatron.core.packed_seq_params import PackedSeqParams

    packed = offsets and PackedSeqParams("thd", torch.tensor(offsets, dtype=torch.int32))
    mixer = build(case).decoder.layers[0].mixer
    mixer(torch.zeros(length, rows, case.d_model), packed_seq_params=packed, **arguments)


def short_pieces(case):
    _call(case, 4)


def unpadded_documents(case):
    _call(case, 8, offsets=[0, 6, 16])


def packed_rows(case):
    _call(case, 8, rows=2, offsets=[0, 8])


def numbers_without_offsets(case):
    packed = SimpleNamespace(cu_seqlens_q=None, cu_seqlens_q_padded=None, seq_idx=torch.zeros(1, 8))
    build(case).decoder.layers[0].mixer(torch.zeros(8, 1, case.d_model), packed_seq_params=packed)


def dynamic_batching(case):
    _call(case, 8, inference_context=SimpleNamespace(is_static_batching=lambda: False))


def static_batching(case):
    from megatron.core.inference.contexts import StaticInferenceContext

    _call(case, 8, inference_context=StaticInferenceContext(1, 16))
