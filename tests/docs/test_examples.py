"""Each page's commands and Python examples run, in order, with only sizes and paths changed.

Those that need the network, a GPU or many runs are only checked, and `run_command` says how.
Launchers are replaced by ranks on the CPU: tests/training and tests/slurm test the real ones.
"""

import os
import re
import shutil
import sys
import tomllib
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import torch
import zstandard

from mamba2_megatron.cli.main import _parse, main
from mamba2_megatron.cli.train import load_settings
from mamba2_megatron.data.tokenizer import load_tokenizer
from mamba2_megatron.plugins import import_plugin
from tests.data.helpers import jsonl, some_texts
from tests.docs.pages import FILE_NAME, PAGES, ROOT, blocks, commands, write_files
from tests.training.runs import train

pytestmark = pytest.mark.slow

# These pages start from nothing. The others may use what a reader of these would have.
FROM_SCRATCH = ["README.md", "quickstart.md", "pile.md"]
TEXTS = ["corpus/a", "corpus/b", "pile/train/00", "pile/train/01", "pile/val", "pile/test"]
TEXTS += ["linux-docs", "python-docs"]
SMALL = ["train.steps=3", "train.global_batch=8", "train.micro_batch=2", "data.seq_len=32"]
SMALL += ["train.valid_samples=4"]
SUBSTITUTES = {
    r"EleutherAI/(gpt-neox-20b|pythia-70m)|openai-community/gpt2": "neox",
    r"state-spaces/mamba2-130m": "exports/first",
    r"^0\.0\d+$": "0.2",  # the validation share
    r"^model=hybrid_8b": "model=tiny_hybrid",
    r"^model=mamba2_\w+": "model=tiny",
    r"stop_at=\d+": "stop_at=1",
    r"=/scratch/": "=scratch/",
}
# Each of these has tests of its own, and needs a GPU, an account or a slow import.
ONLY_CHECKED = ("optim.backend=", "run.wandb.", "parallel.engine=deepspeed")


def download():
    """What a reader brings: text, and a tokenizer. `pile` has the layout of the real one."""
    for seed, name in enumerate(TEXTS):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        text = jsonl(some_texts(300, seed=seed))
        Path(f"{name}.jsonl.zst").write_bytes(zstandard.compress(text))
    load_tokenizer("bytes").save(Path("neox"))
    Path("launch").symlink_to(ROOT / "launch")


@pytest.fixture(scope="module")
def earlier_work(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("earlier")):
        download()
        run_m2m("prepare", "corpus", "--output=data/web", "--tokenizer=neox", "--valid-share=0.2")
        train("runs/first", "data.train=data/web", "data.valid=data/web-valid")
        run_m2m("prepare", "linux-docs.jsonl.zst", "--output=data/code", "--tokenizer=neox")
        for name in ("pile", "pile-gpt2"):
            for path in Path("data").glob("web*"):
                shutil.copy(path, str(path).replace("web", name))
        for family in ("scaling", "miniature"):
            shutil.copytree("runs/first", f"runs/{family}/member")
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "bash") or blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_a_page_can_be_followed(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PILE", raising=False)
    monkeypatch.delenv("PILE_GPT2", raising=False)
    Path("sbatch").symlink_to(shutil.which("false"))  # a sweep looks for its launcher
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    if page.name in FROM_SCRATCH:
        download()
    else:
        earlier = request.getfixturevalue("earlier_work")
        shutil.copytree(earlier, tmp_path, symlinks=True, dirs_exist_ok=True)
    write_files(page, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for plugin in tmp_path.glob("*.py"):
        monkeypatch.delitem(sys.modules, plugin.stem, raising=False)  # another test's, so named
        request.addfinalizer(partial(sys.modules.pop, plugin.stem, None))

    for words in commands(page):
        print("$", *words)
        run_command(*words)
    namespace = ssd_arguments() if page.name == "kernels.md" else {}
    for text in blocks(page, "python"):
        if ".cuda()" not in text and not FILE_NAME.match(text):
            exec(compile(text, page.name, "exec"), namespace)


def run_command(*words):
    match words:
        case "m2m", command, *arguments:
            run_m2m(command, *arguments)
        case "python", "train.py", *arguments:
            run_m2m("train", *arguments)
        case "torchrun", "--nproc-per-node", ranks, "train.py", *arguments:
            run_m2m("train", f"--ranks={ranks}", *arguments)
        case "sbatch", _, "slurm/train.sbatch", *arguments:
            run_m2m("train", "--ranks=gpu", *arguments)
        case "sbatch", _, "slurm/prepare.sbatch", *arguments:
            for part in range(2):
                run_m2m("prepare", "--parts=2", f"--part={part}", *arguments)
        case "python", tool, *arguments:  # these take a GPU or minutes
            source = (ROOT / tool).read_text()
            assert [a for a in arguments if a.startswith("--") and f'"{a}"' not in source] == []
        case "launch/install.sh", extras:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert set(extras.split(",")) <= set(project["optional-dependencies"])
        case "hf", "download", *_, "--local-dir", folder:
            assert Path(folder).is_dir()
        case "pytest", *arguments:
            assert all((ROOT / a).exists() for a in arguments if a.startswith("tests/"))
        case _:
            assert words[:2] == ("pip", "install"), "this test does not know that command"


def run_m2m(command, *arguments):
    _, args, unknown = _parse([command, *arguments])
    assert not unknown
    if command == "train" and not args.show:
        run_training(args)
    elif command == "sweep":
        assert main([command, *arguments, "--show"]) == 0
    elif command == "plan":  # at its full size
        assert main([command, *arguments]) == 0
    elif command == "prepare":
        if not args.part:  # the page makes these files itself
            for path in Path().glob(f"{args.output}*"):
                path.unlink()
        assert main([command, *map(shrink, arguments), "--workers=1"]) == 0
    elif command != "eval" or args.data:  # tasks download their data
        assert main([command, *map(shrink, arguments)]) == 0


def run_training(args):
    """Check the settings at their full size, then train a tiny model with them."""
    overrides = [*map(shrink, args.overrides)]
    from_weights = any(override.startswith("train.init_from") for override in overrides)
    plugins = [*map(import_plugin, args.plugin)]
    config = load_settings(overrides if from_weights else args.overrides, args.config_dir, plugins)
    ranks = {None: 1, "gpu": 8}.get(args.ranks) or int(args.ranks)
    config.for_ranks(ranks)
    if any(override.startswith(ONLY_CHECKED) for override in overrides):
        return
    if any(override.startswith("experiment=") for override in overrides):
        overrides.append("model=tiny")
    if args.config_dir:
        overrides.append(f"--config-dir={args.config_dir}")
    overrides += [f"--plugin={Path(plugin).absolute()}" for plugin in args.plugin]
    layout = config.parallel
    ranks = min(ranks, max(2, layout.tp * layout.cp * layout.pp))
    assert "Saved" in train(config.run.dir, *overrides, *SMALL, ranks=ranks, base=())


def shrink(word):
    for pattern, substitute in SUBSTITUTES.items():
        word = re.sub(pattern, substitute, word)
    return word


def ssd_arguments():
    """The tensors that the kernels' page takes as given."""
    b, T, H, P, G, N = 2, 20, 4, 16, 2, 16
    shapes = dict(x=(b, T, H, P), dt=(b, T, H), B=(b, T, G, N), C=(b, T, G, N), state=(b, H, P, N))
    shapes |= dict(D=(H,), dt_bias=(H,))
    return {name: torch.rand(shape) for name, shape in shapes.items()} | {"A": -torch.rand(H)}
