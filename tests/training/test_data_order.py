"""What real runs read across resumes, changes and rollbacks, and what `m2m inspect` says of it."""

import json
import os
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.cli.main import main
from mamba2_megatron.config.load import load_config
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.changes import check_changes
from mamba2_megatron.training.data_order import new_history, open_training_data, resumed_history
from tests.data.helpers import jsonl, prepare, write
from tests.training import faults
from tests.training.runs import column, saved_steps, snapshot, train
from tests.training.watched_runs import (
    SPECK,
    counting,
    inspect,
    inspected_tokens,
    refusal,
    watch,
)

pytestmark = pytest.mark.slow

ANY_DATA = "run.allow_changes=[data.train,train.global_batch,train.seed]"


@pytest.fixture
def abc(tmp_path):
    """Three sources of 100 samples, whose tokens start at 0, 1000 and 2000."""
    return [counting(tmp_path / name, 1000 * i) for i, name in enumerate("abc")]


def firsts(batches):
    return [row[0] for batch in batches for row in batch]


def by_source(batches):
    return Counter("abc"[first // 1000] for first in firsts(batches))


def test_resumes_that_change_the_data_repeat_no_sample(run_dir, abc, capsys):
    a, b, c = abc
    settings = [
        (1, f"data.train=[3,{a},1,{b}]"),
        (2, f"data.train=[1,{c},1,{b}]", "train.global_batch=8"),
        (1, f"data.train=[1,{b},2,{a},1,{c}]", "train.seed=5"),
        (2, f"data.train=[1,{c},2,{a},1,{b}]", "train.seed=5", "train.global_batch=12"),
    ]
    launches = []
    for i, (ranks, *overrides) in enumerate(settings, 1):
        stop = f"train.stop_at={5 * i}"
        batches, output = watch(run_dir, *overrides, stop, ANY_DATA, ranks=ranks)
        launches.append(batches)
    assert [by_source(batches) for batches in launches] == [
        {"a": 15, "b": 5},
        {"b": 20, "c": 20},
        {"a": 10, "b": 5, "c": 5},
        {"a": 30, "b": 15, "c": 15},
    ]
    steps = [batch for batches in launches for batch in batches]
    assert len(set(firsts(steps))) == 140
    assert "Epochs: 0.45 of b, 0.55 of a, 0.4 of c" in output
    assert inspected_tokens(capsys, run_dir, range(1, 21)) == steps
    assert inspected_tokens(capsys, run_dir / "checkpoints/step_000015", [1, 15]) == steps[:15:14]
    for row in inspect(capsys, run_dir, 17):
        assert row["tokens"][0] == 1000 * "abc".index(row["source"]) + 8 * row["sample"]
        assert row["text"] is None


def test_init_from_goes_on_in_the_sources_that_the_runs_share(tmp_path, abc, capsys):
    a, b, c = abc
    base, _ = watch(tmp_path / "base", f"data.train=[{a},{b}]")
    overrides = f"data.train=[{c},{a}]", f"train.init_from={tmp_path / 'base'}"
    second, output = watch(tmp_path / "second", *overrides)
    assert "Epochs: 0.4 of c, 0.8 of a" in output
    # The second run never read b, and still hands on the first one's place in it.
    overrides = f"data.train=[{b}]", f"data.valid=[{a}]", f"train.init_from={tmp_path / 'second'}"
    third, output = watch(tmp_path / "third", *overrides, "train.steps=15")
    assert "a in data.valid is not held out: these weights trained on 0.8 epochs" in output
    assert len(set(firsts(base + second + third))) == 220
    assert column(tmp_path / "third", "samples")[0] == 4
    assert inspected_tokens(capsys, tmp_path / "third", range(1, 16)) == third


def test_init_from_an_export_goes_on_as_from_its_run(tmp_path, abc):
    a, b, c = abc
    base, _ = watch(tmp_path / "base", f"data.train=[{a},{b}]")
    assert main(["export", str(tmp_path / "base"), str(tmp_path / "hf"), "--no-check"]) == 0
    assert main(["export", str(tmp_path / "hf"), str(tmp_path / "again"), "--no-check"]) == 0
    assert str(tmp_path) not in (tmp_path / "again/mamba2_megatron.json").read_text()
    from_run, from_export = (
        watch(
            tmp_path / f"{name}-2", f"data.train=[{c},{a}]", f"train.init_from={tmp_path / name}"
        )[0]
        for name in ("base", "again")
    )
    assert from_export == from_run and len(set(firsts(base + from_export))) == 160


def test_a_rollback_past_a_change_keeps_the_new_mix_and_inspect_shows_the_spike(
    tmp_path, run_dir, capsys
):
    a, b = (counting(tmp_path / name, 1000 * i, 124) for i, name in enumerate("ab"))
    guard = "guard.spike_factor=1.5", "guard.rollback_steps=13", "checkpoint.every=10"
    guard += ("train.steps=30",)
    before, _ = watch(run_dir, *guard, f"data.train=[{a}]", "train.stop_at=13")
    # The guard takes ten steps to learn the usual loss of the new mix.
    wreck = partial(faults._after_backward, {11}, blow_up_logits)
    after, output = watch(run_dir, *guard, f"data.train=[{a},{b}]", ANY_DATA, fault=wreck)
    assert "at step 25. Rolled back to step 10" in output
    assert by_source(after[12:]) == {"a": 40, "b": 40}
    assert len(set(firsts(before + after))) == 4 * 45

    assert inspected_tokens(capsys, run_dir, range(1, 31)) == before[:10] + after[12:]
    undone = inspected_tokens(capsys, run_dir, range(11, 26), "--rollbacks=0")
    assert undone == before[10:] + after[:12]
    assert "came after 1" in refusal(capsys, run_dir, 26, "--rollbacks=0")


def blow_up_logits(step, _loss):
    step.parameters["norm_f.weight"].detach().mul_(1e4)


def test_inspect_follows_steps_that_no_checkpoint_holds(run_dir, abc, capsys):
    a, b, _ = abc
    crash = partial(faults.crash, 4)
    saved, _ = watch(run_dir, f"data.train={a}", "train.stop_at=2")
    lost, _ = watch(run_dir, f"data.train={b}", ANY_DATA, fault=crash, expect=1)
    assert inspected_tokens(capsys, run_dir, range(1, 6)) == saved + lost[:3]
    assert "none of step 6" in refusal(capsys, run_dir, 6)

    again, _ = watch(run_dir, f"data.train={a}", "train.stop_at=4", "checkpoint.every=0")
    assert inspected_tokens(capsys, run_dir, range(1, 5)) == saved + again
    assert "none of step 5" in refusal(capsys, run_dir, 5)
    (run_dir / "data_order.json").unlink()
    assert inspected_tokens(capsys, run_dir, [1, 2]) == saved
    assert "none of step 3" in refusal(capsys, run_dir, 3)


def test_inspect_finds_its_files_by_content_and_prints_text_safely(tmp_path, capsys):
    texts = [f"{i} \x1b[2J" for i in range(9)]
    prepare(tmp_path / "project/web", write(tmp_path / "in.jsonl", jsonl(texts)))
    relative = partial(os.chdir, tmp_path / "project")
    run_dir = tmp_path / "project/run"
    overrides = "data.train=web", "train.steps=2", "checkpoint.every=0"
    [_, batch], _ = watch(run_dir, *overrides, fault=relative)
    run_dir = (tmp_path / "project").rename(tmp_path / "moved") / "run"
    before = snapshot(run_dir)
    rows = inspect(capsys, run_dir, 2)
    assert [row["tokens"] for row in rows] == batch
    spelt = ["".join(chr(t) if t < 256 else "<|endoftext|>" for t in row) for row in batch]
    assert [row["text"] for row in rows] == spelt
    assert main(["inspect", str(run_dir), "--step=2"]) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert spelt[0].replace("\x1b", r"\x1b") in printed
    assert snapshot(run_dir) == before

    kept = shutil.copytree(run_dir.parent, tmp_path / "kept")
    write(tmp_path / "in.jsonl", jsonl(texts[::-1]))
    prepare(run_dir.parent / "web", tmp_path / "in.jsonl", "--overwrite")
    assert "holds other tokens" in refusal(capsys, run_dir, 2)
    assert inspect(capsys, run_dir, 2, f"--data={kept / 'web'}") == rows


def test_inspect_refuses_what_is_no_step_of_a_run(tmp_path, halfway, capsys):
    [row, *_] = inspect(capsys, halfway, 8)
    assert (row["source"], len(row["tokens"])) == ("python", 33)
    assert "count from 1" in refusal(capsys, halfway, 0)
    assert "none of step 9" in refusal(capsys, halfway, 9)
    assert "is no run folder" in refusal(capsys, tmp_path, 1)
    order = halfway / "data_order.json"
    order.write_text(order.read_text().replace('"global_batch": 4', '"global_batch": 5'))
    assert "does not tell" in refusal(capsys, halfway, 2)
    order.write_text("{")
    assert "data_order.json is damaged" in refusal(capsys, halfway, 2)
    order.write_text(json.dumps({"format_version": 99}))
    assert "Upgrade" in refusal(capsys, halfway, 2)


def rewrite_in_place(path, _step, _loss):
    np.memmap(path, np.uint16, "r+")[5] += 1
    os.utime(path, ns=(0, 0))  # a coarse clock might not have moved


@pytest.mark.parametrize(("every", "ranks"), [(2, 2), (0, 1)])
def test_a_file_rewritten_during_a_run_stops_it_before_the_next_save(run_dir, abc, every, ranks):
    rewrite = partial(faults._after_backward, {3}, partial(rewrite_in_place, f"{abc[0]}.bin"))
    overrides = f"data.train={abc[0]}", f"checkpoint.every={every}"
    output = train(run_dir, *overrides, base=SPECK, ranks=ranks, faults={0: rewrite}, expect=2)
    assert "a.bin" in output
    assert saved_steps(run_dir) == ([2] if every else [])


def test_nodes_whose_copies_of_a_source_differ_are_refused(tmp_path, run_dir):
    nodes = {}
    for rank in range(2):
        (tmp_path / f"node{rank}").mkdir()
        counting(tmp_path / f"node{rank}/a", first=rank)
        nodes[rank] = partial(os.chdir, tmp_path / f"node{rank}")
    output = train(run_dir, "data.train=a", base=SPECK, ranks=2, faults=nodes, expect=2)
    assert "Ranks 0 and 1 find different tokens" in output


def test_one_changed_word_between_the_probes_of_a_large_source_is_refused(tmp_path, run_dir):
    texts = [f"{i} " + "the same words " * 700 for i in range(450)]

    def prepared():
        prepare(tmp_path / "web", write(tmp_path / "in.jsonl", jsonl(texts)), "--overwrite")
        config = load_config([*SPECK, f"data.train={tmp_path / 'web'}"])
        return config, open_training_data(config).identity()

    prepared()
    train(run_dir, f"data.train={tmp_path / 'web'}", "train.stop_at=1", base=SPECK)
    saved = Manifest.read(run_dir / "checkpoints/step_000001")
    texts[3] = texts[3][:4000] + texts[3][4000:].replace("same", "tame", 1)
    config, identity = prepared()
    assert identity["sources"][0]["content"] == saved.data["sources"][0]["content"]
    with pytest.raises(UserError, match=r"data\.train was .*web \(with other tokens\)"):
        check_changes(saved, config, identity)


def test_a_forgotten_data_train_is_refused_past_ten_epochs():
    with pytest.raises(UserError, match=r"built-in corpus [\d,.]+ times.*data=builtin"):
        open_training_data(load_config(["model=mamba2_2_7b"]))
    data = open_training_data(load_config(["model=mamba2_2_7b", "data=builtin"]))
    settings = ["data.seq_len=2048", f"train.global_batch={len(data.sources[0])}"]
    open_training_data(load_config([*settings, "train.steps=10"]))
    open_training_data(load_config([*settings, "train.steps=11", "train.stop_at=10"]))
    with pytest.raises(UserError, match=r"11\.0 times"):
        open_training_data(load_config([*settings, "train.steps=11"]))


def test_copies_of_a_source_are_refused_unless_the_run_has_them_already(tmp_path):
    copies = [counting(tmp_path / name, 0) for name in ("a", "copy")]
    config = load_config([*SPECK, f"data.train=[{','.join(copies)}]"])
    data = open_training_data(config)
    with pytest.raises(UserError, match=r"a and .*copy in data\.train hold the same tokens"):
        new_history(config, data)
    settings = {"data": vars(config.data), "train": vars(config.train)}
    format_1 = Manifest(2, settings, data.identity(), {"samples": 8, "rollbacks": 0})
    mixture = resumed_history(config, data, format_1).current.mixture
    assert data.read(range(8, 99), mixture).tokens.equal(data.read(range(8, 99)).tokens)
