import json
import math
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from matplotlib.backends.backend_agg import FigureCanvasAgg

from mamba2_megatron.cli.main import main
from mamba2_megatron.cli.plot import PANELS
from mamba2_megatron.plotting.comparison import compare
from mamba2_megatron.plotting.figure import draw
from mamba2_megatron.plotting.history import read_histories
from tests.checkpoint.test_format_1 import FIXTURE
from tests.training.runs import rows, snapshot


def write_run(folder, losses=(4, 3, 2, 1), valid=("web",), steps=4, **model):
    """Steps of 1,000 tokens that take half an hour. The even ones validate at the loss plus 1."""
    folder.mkdir(parents=True)
    (folder / "run.json").write_text('{"format_version": 1, "id": "0"}')
    model = {"pattern": "-", "d_model": 8, "mlp_width": 10, "vocab_size": 20} | model
    config = {"model": model, "data": {"seq_len": 10}, "train": {"steps": steps}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with (folder / "metrics.jsonl").open("w") as file:
        for step, loss in enumerate(losses, 1):
            row = {"step": step, "loss": loss, "tokens": 1000 * step, "tokens_per_s": 1000 / 1800}
            if step % 2 == 0:
                row |= {f"valid_loss/{name}": loss and loss + 1 for name in valid}
            print(json.dumps(row), file=file)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_long_run(folder, **at_step_50_123):
    """100,000 steps, with statistics at every 100th and at one that went wrong."""
    write_run(folder)
    row = {"loss": 2, "grad_norm": 1, "tokens_per_s": 9}
    steps = range(1000, 100_001, 1000)
    write_rows(folder / "metrics.jsonl", [row | {"step": n, "tokens": n} for n in steps])
    usual = {f"{name}/layers.0": 1 for name in ("grad_norm", "weight_norm", "load_min")}
    odd = usual | {f"{name}/layers.0": value for name, value in at_step_50_123.items()}
    steps = sorted([*range(100, 100_001, 100), 50_123])
    write_rows(folder / "stats.jsonl", [(odd if n % 100 else usual) | {"step": n} for n in steps])
    return folder


def lines(folders, panel, source=None):
    (axes,) = draw(compare(read_histories(folders), source), [panel]).axes
    return [pytest.approx(line.get_xydata().flatten().tolist()) for line in axes.lines]


def plot(capsys, *arguments, expect=0):
    assert main(["plot", *map(str, arguments)]) == expect
    return "".join(capsys.readouterr())


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_panel_draws_the_runs_own_numbers(tmp_path):
    runs = [write_run(tmp_path / "a")]
    assert lines(runs, "loss") == [[1000, 4, 2000, 3, 3000, 2, 4000, 1], [2000, 4, 4000, 2]]
    assert lines(runs, "hours") == [[1, math.exp(4), 2, math.exp(2)], [2, math.exp(2)]]
    flops = 6 * (3 * 8 * 10 + 8 * 20)  # a token: six for each weight of the MLP and the head
    assert lines(runs, "flops")[0] == [2000 * flops, math.exp(4), 4000 * flops, math.exp(2)]


def test_a_scaling_curve_joins_the_finished_sizes_of_one_architecture(tmp_path):
    attention = {"pattern": "*-", "attn_head_dim": 8}
    write_run(tmp_path / "large", (4, 3, 2, 1, 1, 0.5), steps=6, d_model=16, **attention)
    write_run(tmp_path / "small", **attention)
    write_run(tmp_path / "unfinished", steps=9, d_model=32, **attention)
    write_run(tmp_path / "seed0")
    write_run(tmp_path / "seed1")
    curves = compare(read_histories([tmp_path]), None).scaling_curves()
    assert {kind: [run.name for run in runs] for kind, runs in curves.items()} == {
        "Transformer++": ["small", "large"]
    }
    assert lines([tmp_path], "hours")[-1] == [2, math.exp(2), 3, math.exp(1.5)]


def test_perplexities_on_different_texts_are_never_mixed(tmp_path, capsys):
    for name, valid in {"a": ["code", "web"], "b": ["web"], "c": []}.items():
        write_run(tmp_path / name, valid=valid)
    output = plot(capsys, tmp_path)
    assert "No validation on web, so only a loss curve: c." in output
    assert [line.split()[-1] for line in output.splitlines()[1:4]] == ["7.3891", "7.3891", "none"]
    assert "so only a loss curve: b, c." in plot(capsys, tmp_path, "--valid", "code")
    assert "These runs have: code, web." in plot(capsys, tmp_path, "--valid", "x", expect=2)


def test_a_run_in_format_1_with_no_validation_shows_its_training_perplexity(tmp_path, capsys):
    before = snapshot(FIXTURE)
    header, row, _ = plot(capsys, FIXTURE / "run").splitlines()
    assert header.endswith("training perplexity")
    assert float(row.split()[-1]) == pytest.approx(
        math.exp(rows(FIXTURE / "run")[-1]["loss"]), 1e-4
    )
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert snapshot(FIXTURE) == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("losses", [[5], [None, None], [5, None, 4, 3], [5, 1e30]])
def test_a_short_or_diverged_run_is_still_drawn(losses, tmp_path, capsys):
    plot(capsys, write_run(tmp_path / "a", losses))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")  # matplotlib warns when it gives up the layout
def test_no_panels_or_labels_overlap_in_a_long_watched_run(tmp_path):
    run = write_long_run(tmp_path / "a")
    write_rows(run / "scores.jsonl", [{"step": 1000, "rollbacks": 0, "acc/piqa": 0.5}])
    figure = draw(compare(read_histories([run]), None), PANELS)
    FigureCanvasAgg(figure).draw()
    for axes in figure.axes:
        assert not any(
            axes.bbox.overlaps(other.get_tightbbox()) for other in figure.axes if other is not axes
        )
        low, high = axes.get_xlim()
        labels = [text for text in axes.get_xticklabels() if low <= text.get_position()[0] <= high]
        boxes = [label.get_window_extent() for label in labels]
        assert not any(left.overlaps(right) for left, right in pairwise(boxes))


@pytest.mark.parametrize(
    ("name", "value"), [("grad_norm", None), ("weight_norm", 5), ("load_min", 0)]
)
def test_one_odd_step_of_a_long_run_is_pixels_wide(name, value, tmp_path):
    run = write_long_run(tmp_path / "a", **{name: value})
    canvas = FigureCanvasAgg(draw(compare(read_histories([run]), None), ["layers"], "", [name]))
    canvas.draw()
    box = canvas.figure.axes[0].bbox
    across = np.asarray(canvas.buffer_rgba())[200, int(box.x0) + 5 : int(box.x1) - 5]
    assert 2 <= (across != across[0]).any(axis=1).sum() <= 4


def test_of_many_sources_the_one_that_jumped_is_named(tmp_path):
    run = write_run(tmp_path / "a")
    usual = {f"train_loss/s{n}": 2 for n in range(22)}
    jump = [{}, {}, {"train_loss/s9": 7}, {}]
    write_rows(run / "metrics.jsonl", [a | usual | b for a, b in zip(rows(run), jump, strict=True)])
    loss = draw(compare(read_histories([run]), None), ["steps"]).axes[0]
    assert {"train_loss/s9", "16 other source(s)"} <= {
        t.get_text() for t in loss.get_legend().texts
    }


def test_a_live_or_resaved_run_reads_as_a_clean_one(tmp_path, capsys):
    run = write_run(tmp_path / "runs/a")
    clean = compare(read_histories([run]), None).table()
    for name, tail in ("config.yaml", ""), ("metrics.jsonl", '\n{"step": 5, "lo'):
        text = (run / name).read_text() + tail
        (run / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    write_run(tmp_path / "runs/queued", losses=[])
    (tmp_path / "runs/slurm-1.out").touch()
    output = plot(capsys, *(tmp_path / "runs").iterdir(), run)
    assert output.startswith(clean)
    assert "queued has not taken a step" in output


def test_names_and_the_title_stay_text(tmp_path, capsys, monkeypatch):
    import matplotlib

    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    names = ["_x/run", "$\\a$ <b>/run"]
    folders = [write_run(tmp_path / name) for name in names]
    plot(capsys, *folders, "--title", "$1 or $2", "--output", "new/plot.SVG")
    texts = set(ElementTree.parse(tmp_path / "new/plot.SVG").getroot().itertext())
    assert {*names, "$1 or $2"} <= texts


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        ({}, ["b"], "b does not exist"),
        ({}, ["a/metrics.jsonl"], "is a file. Name run folders"),
        ({}, ["a", "--output", "a/metrics.jsonl"], "must end in .png"),
        ({}, ["a", "--output", "s3://bucket/a.png"], "is a URL"),
        ({"run.json": '{"format_version": 99, "id": "0"}'}, ["a"], "Upgrade"),
        ({"metrics.jsonl": ""}, ["a"], "None of these runs has taken a step"),
        ({"metrics.jsonl": "\nstep,loss\n"}, ["a"], "Line 2 of"),
        ({"config.yaml": "model: {new: 1}"}, ["a"], "Cannot read the run's settings"),
    ],
)
def test_a_mistake_is_named(damage, arguments, message, tmp_path, capsys):
    run = write_run(tmp_path / "a")
    for name, text in damage.items():
        (run / name).write_text(text)
    assert message in plot(capsys, *arguments, expect=2)
    assert not (tmp_path / "plot.png").exists()
