"""A variant trains, resumes, scores and exports as any model does, or is refused by name."""

import re
from dataclasses import replace

import pytest
import torch

from mamba2_megatron import load_model
from mamba2_megatron.cli.main import main
from mamba2_megatron.config.ablation import AblationConfig
from mamba2_megatron.config.load import load_config
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import param_specs
from tests.parallel import jobs
from tests.ranks import Ranks
from tests.training.runs import assert_same_run, tensors, train

VARIANT = (
    "model.ablation.sequential=true",
    "model.ablation.heads=multi_query",
    "model.ablation.feature_map=performer",
    "model.ablation.denominator=true",
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("variant")
    train(run_dir, *VARIANT)
    return run_dir


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.ablation.heads=mqa", "Choose from: multi_value, multi_query"),
        ("model.ablation.feature_map=swish", "Choose from: silu, none"),
        ("model.ablation.nrom=false", "Did you mean model.ablation.norm?"),
        ("model.ablation.feature_map=based model.d_state=32", "needs a square"),
        ("model.ablation.feature_map=cosformer model.d_state=9", "needs an even number"),
        ("model.ablation.feature_map=cosformer data.seq_len=4096", "horizon=2048"),
        ("model.ablation.norm=false parallel.tp=2", "cannot run at parallel.tp=2"),
        ("model.ablation.norm=false train.precision=fp8", "cannot run at train.precision=fp8"),
    ],
)
def test_what_cannot_work_is_refused_with_the_settings(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(overrides.split()).for_ranks(2)


def test_an_initial_model_cannot_be_turned_into_a_variant():
    overrides = ["train.init_from=x", "model.ablation.feature_map=relu"]
    with pytest.raises(UserError, match="Leave out the model settings"):
        load_config(overrides, architecture=load_config().model)


@pytest.mark.slow
def test_it_resumes_with_the_same_bits_and_only_as_itself(trained, tmp_path):
    train(tmp_path, *VARIANT, "train.stop_at=3")
    refusal = train(tmp_path, *VARIANT, "model.ablation.denominator=false", expect=2)
    assert "holds a different run" in refusal
    train(tmp_path, *VARIANT)
    assert_same_run(tmp_path, trained)


@pytest.mark.slow
def test_training_moves_every_weight_but_the_random_directions(trained):
    final, parts = tensors(trained), param_specs(load_model(trained).config)
    unmoved = [part.name for part in parts if final[part.name].equal(part.initial(0))]
    assert unmoved == [f"layers.{index}.mixer.features.directions" for index in range(2)]


@pytest.mark.slow
def test_it_exports_to_transformers_and_generates_only_there(trained, tmp_path, capsys):
    from transformers import AutoModelForCausalLM

    assert main(["generate", str(trained), "--prompt", "a"]) == 2
    assert "generate in transformers" in capsys.readouterr().err
    assert main(["export", str(trained), str(tmp_path / "out"), "--format", "mamba_ssm"]) == 2
    assert "cannot express model.ablation" in capsys.readouterr().err

    assert main(["export", str(trained), str(tmp_path / "out")]) == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    tokens = torch.arange(40)[None]
    logits = load_model(trained)(tokens)
    torch.testing.assert_close(exported(tokens).logits, logits)
    torch.testing.assert_close(load_model(tmp_path / "out")(tokens), logits)
    assert exported.generate(tokens, max_new_tokens=1)[0, -1] == logits[0, -1].argmax()


@pytest.mark.slow
def test_data_context_and_pipeline_parallelism_give_the_one_process_run():
    layouts = {
        "cp=2": AblationConfig(feature_map="cosformer", horizon=32, heads="multi_key", norm=False),
        "cp=2 recompute=full": AblationConfig(feature_map="exp", denominator=True),
        "dp=2 keep_gathered=0 recompute=selective": AblationConfig(sequential=True),
        "pp=2": AblationConfig(feature_map="layernorm", heads="multi_state"),
    }
    with Ranks() as ranks:
        for layout, ablation in layouts.items():
            run = jobs.Run(replace(jobs.HYBRID, ablation=ablation))
            reports = ranks.run(2, jobs.train, run.on(layout))
            jobs.assert_same_run(run.model, reports, jobs.train(run), tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "ablation",
    [
        AblationConfig(feature_map="based", denominator=True, norm=False),  # odd P and N
        AblationConfig(feature_map="cosformer", heads="multi_query", sequential=True),
    ],
)
def test_on_a_gpu_it_replays_the_cpus_step_to_the_accuracy_of_bf16(ablation):
    model = replace(jobs.HYBRID, pattern="M", d_model=128, d_state=64, head_dim=64)
    run = jobs.Run(replace(model, ablation=ablation), seq_len=256)
    on_gpu = jobs.train(run.on("device=cuda precision=bf16"))
    jobs.assert_as_accurate(
        run.model, [on_gpu], jobs.train(run.on("precision=bf16")), jobs.train(run)
    )
    assert on_gpu["replayed"]
