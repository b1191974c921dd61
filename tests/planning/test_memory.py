"""The planner's bytes against the tensors that the real step allocates.

If these fail after a change to a layer or a kernel, mend its kind's `cost`.
"""

import random

import pytest

from mamba2_megatron.estimation import hardware
from mamba2_megatron.estimation.activations import activations
from mamba2_megatron.estimation.memory import memory_by_rank
from tests.planning.dry_gpu import saved_by_second_layer, watch_step
from tests.planning.jobs import workload


def assert_saved_bytes_match(settings):
    work = workload(settings)
    planned = activations(work)[work.model.pattern[0]].saved
    assert planned == pytest.approx(saved_by_second_layer(work), rel=0.015), settings


@pytest.mark.parametrize("kind", "M*-")
@pytest.mark.parametrize("variant", ["", "recompute=selective", "recompute=full", "precision=fp8"])
def test_a_layer_saves_the_planned_bytes(kind, variant):
    assert_saved_bytes_match(f"pattern={kind * 3} {variant}")


@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_so_does_a_shared_group_in_fp8(recompute):
    assert_saved_bytes_match(f"pattern=MMM tp=2 precision=fp8 recompute={recompute}")


@pytest.mark.parametrize("pattern", ["MMMM d_model=1024", "----"])
def test_so_does_a_recomputed_layer_whose_tokens_come_in_chunks(pattern):
    assert_saved_bytes_match(f"pattern={pattern} tp=2 sp=true tp_chunks=4 recompute=full")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_random_layers_save_the_planned_bytes():
    choices = {
        "pattern": ["MMM", "MMM", "***", "***", "---"],
        "tp": [1, 2],
        "sp": ["false", "true"],
        "cp": [1, 1, 2, 4],
        "precision": ["bf16", "fp8", "fp32"],
        "recompute": ["none", "none", "selective", "full"],
        "micro_batch": [1, 3],
        "reset_at_documents": ["false", "true"],
        "n_groups": [1, 2],
        "d_state": [32, 128],
        "attn_heads": [4, 12],
        "attn_kv_heads": [1, 2, 4],
        "attn_conv": [0, 4],
        "rotary_fraction": [0, 1],
        "mlp": ["swiglu", "relu2"],
    }
    pick = random.Random(0).choice
    for _ in range(60):
        settings = " ".join(f"{name}={pick(values)}" for name, values in choices.items())
        assert_saved_bytes_match(f"{settings} seq_len=1024")


def assert_peaks_match(settings):
    work = workload(settings)
    for index, memory in enumerate(memory_by_rank(work)):
        peak = watch_step(work, rank=index * work.gpus // work.layout.pp).peak
        assert memory.allocated - hardware.WORKSPACE_BYTES == pytest.approx(peak, rel=0.06), index


def test_the_peak_of_a_step_on_one_gpu():
    assert_peaks_match("")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "recompute=selective",
        "recompute=full pattern=MMMMMM seq_len=2048",
        "precision=fp8",
        "precision=fp8 first_last_layers_bf16=2",
        "precision=fp8 first_last_layers_bf16=1 dp=4 keep_gathered=false seq_len=32",
        "precision=fp32",
        "vocab_size=16384 seq_len=4096 pattern=M",  # the logits, which come in chunks
        "vocab_size=16384 seq_len=32",  # the embedding's weights
        "dp=4",
        "dp=2 seq_len=32",  # the shards of the gradients
        "dp=4 keep_gathered=false",
        "dp=4 keep_gathered=false seq_len=32 precision=fp8",
        "dp=4 keep_gathered=false shard_within=2 seq_len=32",
        "dp=2 shard_within=1 tie_embeddings=false",
        "tp=2",
        "tp=2 sp=true dp=2 n_groups=2",
        "cp=4 seq_len=2048 reset_at_documents=true",
        "tp=2 sp=true cp=2 seq_len=2048 recompute=full",
        "pp=3 micro_batches=8 pattern=MMMMMMMMM",
        "pp=2 interleave=2 dp=2 micro_batches=6 pattern=M-M*M-M-",
        "pp=2 interleave=2 micro_batches=2 pattern=MMMMMMMM",
    ],
)
def test_the_peak_of_a_step(settings):
    assert_peaks_match(settings)
