"""`m2m merge`."""

import shutil

import numpy as np
import pytest
import torch

from mamba2_megatron.checkpoint.reader import open_checkpoint
from mamba2_megatron.cli.main import main
from mamba2_megatron.config.moe import MoeConfig
from mamba2_megatron.interop import merge
from mamba2_megatron.interop.load import find_tokenizer, load_model
from mamba2_megatron.interop.save import save_model
from tests.interop.models import scrambled
from tests.training.runs import snapshot, train
from tests.training.watched_runs import counting, watch

pytestmark = pytest.mark.slow


def merged(out, *arguments):
    assert main(["merge", *map(str, arguments), f"--output={out}"]) == 0
    return open_checkpoint(out)


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Three checkpoints of one run on the built-in corpus, each in the shards of two ranks."""
    run_dir = tmp_path_factory.mktemp("merge") / "run"
    train(run_dir, "train.steps=6", "optim.lr=0.02", ranks=2)
    return sorted(run_dir.glob("checkpoints/step_*"))


@pytest.mark.parametrize("weights", [None, [1, 0.5, 6]])
def test_a_merge_is_the_weighted_mean_in_pieces_of_any_size(steps, tmp_path, monkeypatch, weights):
    if weights:
        monkeypatch.setattr(merge, "VALUES_IN_A_FILE", 5000)
        monkeypatch.setattr(merge, "VALUES_IN_A_BLOCK", 1700)
    before = snapshot(steps[0].parent)
    result = merged(tmp_path / "out", *steps, *(["--weights", *weights] if weights else []))
    inputs = [open_checkpoint(path) for path in steps]
    assert result.weights.shapes == inputs[0].weights.shapes
    for name in result.weights.shapes:
        mean = np.average([c.read(name).double().numpy() for c in inputs], 0, weights)
        torch.testing.assert_close(
            result.read(name), torch.tensor(mean).float(), rtol=2e-7, atol=1e-12
        )
    if weights:
        assert max(path.stat().st_size for path in result.path.glob("model-*")) < 4 * 5000 + 2000
    assert [parent["step"] for parent in result.manifest.parents] == [2, 4, 6]
    assert snapshot(steps[0].parent) == before


def test_routers_biases_are_averaged_too_however_they_were_balanced(tmp_path):
    name, paths = "layers.0.mixer.router.expert_bias", [tmp_path / "a", tmp_path / "b"]
    for path, value in zip(paths, (1.0, 4.0), strict=True):
        model = scrambled(pattern="E", moe=MoeConfig(bias_update_rate=value))
        model.get_buffer(name).copy_(torch.arange(8) * value)
        save_model(model, path)
    assert load_model(merged(tmp_path / "out", *paths).path).get_buffer(name).tolist() == [
        2.5 * expert for expert in range(8)
    ]


def test_a_merge_is_a_source_with_its_tokenizer(steps, tmp_path):
    (out := tmp_path / "out").mkdir()
    result = merged(out, *steps)
    assert (
        find_tokenizer(result).fingerprint == find_tokenizer(open_checkpoint(steps[0])).fingerprint
    )
    assert main(["export", str(out), str(tmp_path / "export")]) == 0
    tokens = torch.arange(12)[None]
    torch.testing.assert_close(load_model(tmp_path / "export")(tokens), load_model(out)(tokens))
    assert "use train.init_from" in train(tmp_path / "run", f"train.branch_from={out}", expect=2)


def test_training_from_a_merge_repeats_nothing_that_any_of_its_parts_read(tmp_path):
    a, b = counting(tmp_path / "a", 0), counting(tmp_path / "b", 1000)
    fed, _ = watch(tmp_path / "parent", f"data.train={a}", "train.stop_at=2")
    for name, mix, last in ("one", a, 5), ("two", b, 7):
        settings = (
            f"train.branch_from={tmp_path}/parent",
            f"data.train={mix}",
            f"train.steps={last}",
        )
        fed += watch(tmp_path / name, *settings, base=())[0]
    out = merged(tmp_path / "out", tmp_path / "one", tmp_path / "two").path
    settings = f"train.init_from={out}", f"data.train=[{a},{b}]", "train.steps=40"
    fed += watch(tmp_path / "next", *settings)[0]
    assert sorted(row[0] % 1000 for batch in fed for row in batch) == sorted(
        [*range(0, 800, 8)] * 2
    )


def test_what_cannot_be_merged_is_refused_and_nothing_is_written(steps, tmp_path, capsys):
    train(other := tmp_path / "other", "train.steps=1", "model.norm_eps=0.01")
    damaged = shutil.copytree(steps[1], tmp_path / "damaged")
    (damaged / "model-00001.safetensors").write_bytes(b"")
    out = tmp_path / "out"
    for arguments, message in [
        ([steps[0], other], "model.norm_eps is 1e-05 in"),
        ([steps[0], damaged], "is damaged"),
        ([steps[2], steps[2].parents[1]], "is named twice"),
        ([*steps, "--weights", 1, 2], "3 checkpoints and 2 --weights"),
        ([steps[0], tmp_path / "none"], "There is no checkpoint in"),
        ([*steps, f"--output={other}"], "Name a new or empty folder"),
        ([*steps, f"--output={other}/checkpoints/step_000009"], "outside the run's checkpoints/"),
    ]:
        assert main(["merge", f"--output={out}", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
        assert not out.exists()
