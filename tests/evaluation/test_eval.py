import json
import math

import pytest
import torch
import torch.nn.functional as F

from mamba2_megatron.cli import eval as command
from mamba2_megatron.cli.main import main
from tests.interop.models import TEXT, trained

WORDS = TEXT.decode().split()
ROWS = [
    {
        "question": " ".join(WORDS[: i + 1]) * (1 + i % 3) if i else "",
        "choices": [WORDS[i + 1], "é" + WORDS[i], WORDS[i - 3]],
        "answer": WORDS[i + 1][:1],
        "text": " ".join(WORDS[i:]) * i + "end",
    }
    for i in range(9)
]
TASKS = {
    "choice": dict(output_type="multiple_choice", doc_to_choice="choices", doc_to_target=0),
    "word": dict(output_type="loglikelihood", doc_to_target=" {{answer}}"),
    "whole": dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text"),
    "write": dict(
        output_type="generate_until",
        doc_to_text="{{question}} ",
        doc_to_target="text",
        generation_kwargs=dict(until=["e "], max_gen_toks=12, do_sample=False),
        metric_list=[dict(metric="chrf", aggregation="chrf", higher_is_better=True)],
    ),
}


def scores(tmp_path, source, *arguments):
    output = tmp_path / f"scores-{len(list(tmp_path.iterdir()))}.json"
    assert main(["eval", str(source), "--device=cpu", "--output", str(output), *arguments]) == 0
    return json.loads(output.read_text())


def prepared(tmp_path, name, tokenizer="bytes"):
    text = tmp_path / "text.jsonl"
    text.write_text(json.dumps({"text": TEXT.decode() * 3}))
    arguments = [str(text), "--output", str(tmp_path / name), "--tokenizer", tokenizer]
    assert main(["prepare", *arguments, "--workers=1"]) == 0
    return str(tmp_path / name)


@pytest.mark.slow
def test_perplexity_is_that_of_the_rows(exported, tmp_path, capsys):
    model, prefix = trained(pattern="M*"), prepared(tmp_path, "data")
    folder, tokens = exported(model), torch.tensor([*TEXT * 3, 256])
    for options, length in (
        ([], 64),
        (["--seq-len=10", "--batch-size=4"], 10),
        (["--seq-len=999"], 234),
    ):
        rows = tokens.unfold(0, length + 1, length)
        loss = F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).item()
        expected = dict(
            loss=loss, perplexity=math.exp(loss), tokens=len(rows) * length, seq_len=length
        )
        found = scores(tmp_path, folder, "--data", prefix, *options)
        assert found["data"][prefix] == pytest.approx(expected, rel=1e-5) and not found["tasks"]

    path = folder / "tokenizer.json"
    definition = json.loads(path.read_text())
    definition["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    path.write_text(json.dumps(definition))
    assert main(["eval", str(folder), "--data", prefix]) == 2
    assert "was made with the tokenizer" in capsys.readouterr().err


@pytest.mark.slow
def test_scores_equal_those_of_the_harness_on_our_export(exported, tmp_path, capsys, monkeypatch):
    lm_eval = pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    files = dict(data_files={"test": str(tasks / "rows.jsonl")}, cache_dir=str(tmp_path / "cache"))
    for name, settings in TASKS.items():
        task = dict(task=name, dataset_path="json", dataset_kwargs=files, test_split="test")
        (tasks / f"{name}.yaml").write_text(
            json.dumps(task | {"doc_to_text": "question"} | settings)
        )
    folder = exported(trained(pattern="M-*-"))

    ours = scores(tmp_path, folder, "--include-path", str(tasks), "--tasks", *TASKS)["tasks"]
    assert "acc_norm" in capsys.readouterr().out
    manager = TaskManager(include_path=tasks, include_defaults=False)
    backend = HFLM(str(folder), device="cpu")
    theirs = lm_eval.simple_evaluate(backend, tasks=list(TASKS), task_manager=manager)["results"]
    for name in TASKS:
        metrics = {key: value for key, value in theirs[name].items() if key.endswith(",none")}
        metrics = {key: value for key, value in metrics.items() if "stderr" not in key}
        assert any(metrics.values())
        assert {key: ours[name][key] for key in metrics} == pytest.approx(metrics, rel=1e-4)


@pytest.mark.slow
def test_the_harness_knows_the_papers_tasks():
    pytest.importorskip("lm_eval")
    from mamba2_megatron.evaluation.harness import find_tasks

    assert set(find_tasks(command.PAPER_TASKS, None).all_subtasks) > set(command.PAPER_TASKS)


def test_mistakes_are_refused_before_any_work(tmp_path, monkeypatch, capsys):
    (kept := tmp_path / "scores.json").write_text("mine")
    assert main(["eval", "nowhere", "--data", "x", "--output", str(kept)]) == 2
    assert "must be a new file" in capsys.readouterr().err and kept.read_text() == "mine"
    monkeypatch.setattr(command, "find_spec", lambda _: None)
    assert main(["eval", "nowhere"]) == 2
    assert "mamba2-megatron[eval]" in capsys.readouterr().err
