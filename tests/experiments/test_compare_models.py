import json
from importlib import import_module
from types import SimpleNamespace

import pytest

from mamba2_megatron.plotting.history import read_histories
from tests.training.runs import ROOT, SMALL, rows, train


@pytest.mark.slow
def test_a_model_gets_the_steps_that_its_pace_allows(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    tool = import_module("compare_models")
    monkeypatch.setattr(tool, "PACE_STEPS", 6)

    def history(own):
        """A real run, at a planted pace: a step takes 2 s, but the first compiles for 100."""
        run = tmp_path / own[-1].partition("=")[2]
        train(run, *own, base=[s for s in SMALL if not s.startswith(("model", "train.steps"))])
        paced = (row | {"tokens_per_s": 128 / (2 if row["step"] > 1 else 100)} for row in rows(run))
        (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in paced))
        return read_histories([run])[0]

    found = tool.train_for(SimpleNamespace(history=history), "model=tiny_moe model.pattern=EE", 20)
    assert (found["steps"], found["tokens"], found["seconds"]) == (10, 1280, pytest.approx(20))
    written = rows(tmp_path / "10")
    assert found["valid_loss"] == written[-1]["valid_loss/python"]
    least = [min(row["layers.0.load.min"], row["layers.1.load.min"]) for row in written]
    assert found["least_loads"] == pytest.approx(
        [sum(least[i : i + 2]) / 2 for i in range(0, 10, 2)]
    )
