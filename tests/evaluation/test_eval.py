import json
import math
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from mamba2_megatron import load_model
from mamba2_megatron.cli import eval as command
from mamba2_megatron.cli.main import main
from mamba2_megatron.data.tokenizer import load_tokenizer
from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.limits import check_logits, check_residual
from tests.data.tokenizers import TEMPLATE, edit_json, from_hub, save_tokenizer
from tests.interop.models import TEXT, config, scrambled, trained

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


def write_tasks(tmp_path):
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    files = dict(data_files={"test": str(tasks / "rows.jsonl")}, cache_dir=str(tmp_path / "cache"))
    for name, settings in TASKS.items():
        task = dict(task=name, dataset_path="json", dataset_kwargs=files, test_split="test")
        (tasks / f"{name}.yaml").write_text(
            json.dumps(task | {"doc_to_text": "question"} | settings)
        )
    return tasks


@pytest.mark.slow
@pytest.mark.parametrize("case", ["bytes", "start token", "chat"])
def test_scores_equal_those_of_the_harness_on_our_export(
    exported, tmp_path, capsys, monkeypatch, case
):
    lm_eval = pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    tasks, chat = write_tasks(tmp_path), case == "chat"
    if case == "bytes":
        folder = exported(trained(pattern="M-*-"))
    else:
        generation = {"repetition_penalty": 1.5}
        tokenizer = save_tokenizer(
            tmp_path / "tokenizer", "unigram", generation=generation, chat_template=TEMPLATE + " "
        )
        folder = exported(scrambled(pattern="M-*-"), tokenizer=str(tokenizer))
    names = [name for name in TASKS if not (chat and name == "whole")]

    options = ["--include-path", str(tasks), *["--chat"] * chat, "--tasks", *names]
    ours = scores(tmp_path, folder, *options)["tasks"]
    assert "acc_norm" in capsys.readouterr().out
    manager = TaskManager(include_path=tasks, include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        HFLM(str(folder), device="cpu"),
        tasks=names,
        task_manager=manager,
        apply_chat_template=chat,
        bootstrap_iters=0,
    )["results"]
    for name in names:
        metrics = {key: value for key, value in theirs[name].items() if key.endswith(",none")}
        metrics = {key: value for key, value in metrics.items() if "stderr" not in key}
        assert any(metrics.values())
        assert {key: ours[name][key] for key in metrics} == pytest.approx(metrics, rel=1e-4)
    if case == "bytes":
        assert main(["eval", str(folder), "--device=cpu", "--num-fewshot=99", *options]) == 2
        assert "--num-fewshot 99" in capsys.readouterr().err


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_real_model_gets_the_harnesss_own_answers(tmp_path):
    pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM

    from mamba2_megatron.evaluation.harness import Harness

    folder = tmp_path / "model"
    shutil.copytree(
        from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"),
        folder,
        copy_function=lambda source, link: Path(link).symlink_to(source),
    )
    # So that <|im_end|> stops the reply only as a stop string, as for a base model.
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    tokenizer = load_tokenizer(str(folder), "<|endoftext|>")
    assert tokenizer.stop_tokens == [0]
    ours = Harness(load_model(folder), tokenizer, 48, 2)
    theirs = HFLM(str(folder), device="cpu", dtype="float32", max_length=48)

    asked = "<|im_start|>user\nWhat is 2 + 2? Be brief.<|im_end|>\n<|im_start|>assistant\n"
    pairs = requests(("The capital of France is", " Paris"), ("", "Hello"), (asked, "4"))
    for found, expected in zip(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), strict=True):
        assert found == (pytest.approx(expected[0], abs=1e-3), expected[1])
    texts = requests((TEXT.decode() * 3,), ("naïve 🙂",))
    expected = theirs.loglikelihood_rolling(texts)
    assert ours.loglikelihood_rolling(texts) == pytest.approx(expected, rel=1e-4)
    writing = requests(
        (asked, dict(until=["<|im_end|>"], max_gen_toks=20)),
        ("One, two, three,", dict(until=["five"], max_gen_toks=8)),
    )
    replies = ours.generate_until(writing)
    assert replies == theirs.generate_until(writing) and replies[0].endswith(".")


@pytest.mark.slow
def test_a_token_that_spans_the_context_and_the_answer_is_scored(tmp_path):
    pytest.importorskip("lm_eval")
    from mamba2_megatron.evaluation.harness import Harness

    tokenizer = load_tokenizer(str(save_tokenizer(tmp_path, "unigram")))
    model = scrambled(pattern="M")
    backend = Harness(model, tokenizer, 64, 2)
    tokens = torch.tensor(tokenizer.encode_with_start("the station a"))
    assert len(tokens) == 4
    each = -F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:], reduction="none")
    found = backend.loglikelihood(
        requests(("the sta", "tion"), ("the sta", "tion a"), (" ", "the"))
    )
    expected = [each[1].item(), each[1:].sum().item(), each[0].item()]
    assert [score for score, _ in found] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(UserError, match="has no tokens"):
        backend.loglikelihood(requests(("the", "")))


@pytest.mark.slow
def test_perplexity_counts_from_the_start_token(exported, tmp_path, capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = save_tokenizer(tmp_path / "tokenizer", "unigram")
    folder = exported(scrambled(pattern="M"), tokenizer=str(tokenizer))
    prefix = prepared(tmp_path, "data", str(folder))
    tokens = torch.tensor(
        [[*AutoTokenizer.from_pretrained(tokenizer).encode(TEXT.decode() * 3), 2]]
    )
    loss = AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss.item()
    found = scores(tmp_path, folder, "--data", prefix, "--seq-len=999")["data"][prefix]
    assert tokens[0, 0] == 1 and found["loss"] == pytest.approx(loss, rel=1e-5)
    edit_json(folder / "tokenizer.json", post_processor=None)
    assert main(["eval", str(folder), "--data", prefix]) == 2
    assert "begin with no start token" in capsys.readouterr().err


def test_a_run_that_has_yet_to_start_is_not_asked_of_the_hub(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mamba2_megatron.interop.load.download", pytest.fail)
    assert main(["eval", "runs/first", "--data", "x"]) == 2
    assert "runs/first does not exist" in capsys.readouterr().err


def test_batches_that_cannot_fit_are_refused():
    with pytest.raises(UserError, match=r"limit is the memory of cpu.*--batch-size or --seq-len"):
        check_logits(config(pattern="M"), 10**6, 10**6, "cpu", torch.float32)
    with pytest.raises(UserError, match=r"activations of.*--batch-size or --seq-len"):
        check_residual(config(pattern="M"), 10**6, 10**6, "cpu")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_harness_knows_the_papers_tasks():
    pytest.importorskip("lm_eval")
    from mamba2_megatron.evaluation.harness import find_tasks

    assert set(find_tasks(command.PAPER_TASKS, None).all_subtasks) > set(command.PAPER_TASKS)


def test_mistakes_are_refused_before_any_work(tmp_path, monkeypatch, capsys):
    (kept := tmp_path / "scores.json").write_text("mine")
    assert main(["eval", "nowhere", "--data", "x", "--output", str(kept)]) == 2
    assert "must be a new file" in capsys.readouterr().err and kept.read_text() == "mine"
    for option in ("--num-fewshot=0", "--include-path=.", "--chat"):
        assert main(["eval", "nowhere", "--data", "x", option]) == 2
        assert f"{option.partition('=')[0]} is for tasks" in capsys.readouterr().err
    assert main(["eval", "nowhere", "--tasks", ",", "--tasks", "a", "--tasks", ","]) == 2
    assert "only empty names" not in capsys.readouterr().err  # every --tasks counts
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert main(["eval", "nowhere"]) == 2
    assert "mamba2-megatron[eval]" in capsys.readouterr().err
