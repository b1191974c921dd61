"""Resume on a GPU. The CPU cases run the same logic wherever the tests run."""

import signal
from functools import partial

import pytest

from tests.training import faults
from tests.training.runs import CPU_ENV, GPU_ENV, assert_same_run, column, train

# One Mamba-2 shape for both patterns, so that the kernels compile once.
SHAPE = "model.d_model=256", "model.d_state=128", "model.head_dim=64", "model.attn_head_dim=64"
HYBRID = "model.pattern=M*-", "train.deterministic=true"
RUN = "train.global_batch=4", "train.micro_batch=2", "train.steps=6"
VALIDATION = "train.valid_samples=2", "train.valid_every=3"  # between two replays


@pytest.mark.parametrize(
    ("env", "size"),
    [
        pytest.param(GPU_ENV, (*SHAPE, "data.seq_len=1024"), marks=pytest.mark.gpu, id="cuda"),
        pytest.param(CPU_ENV, ("data.seq_len=32",), marks=pytest.mark.slow, id="cpu"),
    ],
)
@pytest.mark.parametrize(
    ("model", "ranks"),
    [
        pytest.param(["model.pattern=MM"], 1, id="pure"),
        pytest.param(["model.pattern=MM"], 2, id="two_ranks"),
        pytest.param(["model.pattern=MM", "parallel.keep_gathered=false"], 2, id="regathered"),
        pytest.param(HYBRID, 1, id="hybrid"),
        pytest.param([*HYBRID, "data.reset_at_documents=true", "parallel.pp=2"], 2, id="pipeline"),
    ],
)
def test_bf16_resumes_with_the_same_bits_after_a_skip_and_a_signal(
    tmp_path, env, size, model, ranks
):
    options = {
        "base": (*size, *model, *RUN, *VALIDATION, "train.precision=bf16"),
        "env": env,
        "ranks": ranks,
    }
    skip = partial(faults.poison_gradient, {2})
    output = train(tmp_path / "unbroken", faults={0: skip}, **options)
    assert ("The kernels agree" in output) == (env is GPU_ENV)
    assert column(tmp_path / "unbroken", "skipped") == [False, True, False, False, False, False]

    both = partial(faults.several, skip, partial(faults.send_signal, 3, signal.SIGTERM))
    train(tmp_path / "resumed", "guard.check_kernels=false", faults={0: both}, expect=75, **options)
    train(tmp_path / "resumed", "guard.check_kernels=false", **options)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
