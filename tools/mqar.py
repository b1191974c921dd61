"""Multi-query associative recall: train two-layer models, and record how much they recall.

    python tools/mqar.py runs/mqar                          the paper's sweep, on a GPU
    python tools/mqar.py runs/mqar --lengths 256 --widths 64 --models 16 attention
    python tools/mqar_plot.py runs/mqar mqar.png

Each run leaves one JSON file in FOLDER, and is skipped once that exists. So the same command goes
on after an interruption, and processes that take different runs can share a folder.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba2_megatron.checkpoint.files import replace_file
from mamba2_megatron.cli.options import positive
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.sequence import SequenceContext

FORMAT_VERSION = 1
CURRICULUM = (32, 16, 8, 4)  # a sequence of T tokens holds T/32 pairs, then T/16, and so on
TEST_QUERIES = 2**15
BASELINES: dict[str, dict[str, Any]] = {
    "attention": {"rotary_fraction": 0},  # the paper's, which learns a vector for each position
    "attention_conv": {"attn_conv": 4},  # as in the hybrid models: rotary, and a convolution
}


class Batch(NamedTuple):
    tokens: Tensor  # (b, T)
    places: Tensor  # (b, pairs): where each key is asked for
    answers: Tensor  # (b, pairs)


def draw(rows: int, length: int, pairs: int, vocab_size: int, device: torch.device) -> Batch:
    """`key value key value ...`, then random tokens, among which each key stands once more.

    Keys come from the lower half of the vocabulary and values from the upper, with no repeats.
    """

    def distinct(choices: int) -> Tensor:
        return torch.rand(rows, choices, device=device).topk(pairs).indices

    half = vocab_size // 2
    keys, values = distinct(half), half + distinct(half)
    # A race: the nth free place has a weight of 1/n, so few queries tend to come soon.
    slowness = torch.arange(1, length // 2 - pairs + 1, device=device)
    times = torch.empty(rows, len(slowness), device=device).exponential_() * slowness
    winners = times.topk(pairs, largest=False).indices
    places = 2 * (pairs + winners.gather(1, distinct(pairs)))  # in no particular order
    tokens = torch.randint(vocab_size, (rows, length), device=device)
    tokens[:, : 2 * pairs] = torch.stack([keys, values], dim=2).flatten(1)
    return Batch(tokens.scatter_(1, places, keys), places, values)


@dataclass(frozen=True)
class Run:
    model: str  # a baseline, or Mamba-2's state size
    length: int
    width: int
    lr: float
    seed: int
    vocab_size: int
    batch_tokens: int
    steps: int
    cycles: int

    @property
    def name(self) -> str:
        return f"T{self.length}-d{self.width}-{self.model}-lr{self.lr:g}-seed{self.seed}"

    def architecture(self) -> ModelConfig:
        shared: dict[str, Any] = dict(vocab_size=self.vocab_size, d_model=self.width)
        if self.model not in BASELINES:
            head = min(2 * self.width, 64)
            return ModelConfig("MM", d_state=int(self.model), head_dim=head, **shared)
        return ModelConfig(
            "**", attn_head_dim=min(self.width, 64), **BASELINES[self.model], **shared
        )

    def batch(self, pairs: int, device: torch.device) -> Batch:
        return draw(self.batch_tokens // self.length, self.length, pairs, self.vocab_size, device)

    def pairs_at(self, step: int) -> int:
        stage = step * self.cycles * len(CURRICULUM) // self.steps
        return self.length // CURRICULUM[stage % len(CURRICULUM)]

    def rate_at(self, step: int) -> float:
        """A rise over the first 2% of the steps, then a straight fall."""
        return self.lr * min(50 * (step + 1) / self.steps, 1 - step / self.steps)


class Recaller(nn.Module):
    """The language model, with logits for the queries alone."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.model = LanguageModel(run.architecture(), seed=run.seed)
        self.positions = None
        if run.model == "attention":
            self.positions = nn.Parameter(0.02 * torch.randn(run.length, run.width))

    def forward(self, batch: Batch) -> Tensor:
        """(b pairs, V)"""
        model, on_gpu = self.model, batch.tokens.is_cuda
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            residual = model.embed(batch.tokens)
            if self.positions is not None:
                residual = residual + self.positions
            hidden = model.head_input(model.run_layers(residual, SequenceContext()))
            asked = hidden.take_along_dim(batch.places[..., None], dim=1)
            return F.linear(asked.flatten(0, 1), model.head_weight)


def train(run: Run, device: torch.device) -> dict[str, float]:
    """Every batch is new, so the model is scored on sequences that it has never seen."""
    torch.manual_seed(run.seed)
    model, on_gpu = Recaller(run).to(device), device.type == "cuda"
    rate, last_loss = torch.zeros((), device=device), torch.zeros((), device=device)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, rate, (0.9, 0.95), fused=True, capturable=on_gpu)

    def update(pairs: int) -> None:
        batch = run.batch(pairs, device)
        loss = F.cross_entropy(model(batch), batch.answers.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        last_loss.copy_(loss.detach())

    updates: dict[int, Callable[[], None]] = {}
    for step in range(run.steps):
        rate.fill_(run.rate_at(step))
        if (pairs := run.pairs_at(step)) in updates:
            updates[pairs]()
        else:
            update(pairs)
            updates[pairs] = (recorded if on_gpu else partial)(update, pairs)
    return {"accuracy": accuracy(model, run, device), "last_loss": last_loss.item()}


def recorded(update: Callable[[int], None], pairs: int) -> Callable[[], None]:
    """A CUDA graph of the whole step, data included: Python takes far longer than these kernels."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        update(pairs)
    return graph.replay


@torch.no_grad()
def accuracy(model: Callable[[Batch], Tensor], run: Run, device: torch.device) -> float:
    """The share of queries, at T/4 pairs, whose likeliest token is their value."""
    shares = []
    for _ in range(math.ceil(4 * TEST_QUERIES / run.batch_tokens)):
        batch = run.batch(run.length // 4, device)
        shares.append((model(batch).argmax(1) == batch.answers.flatten()).float().mean())
    return torch.stack(shares).mean().item()


def check(run: Run, path: Path) -> None:
    run.architecture().check()
    if run.length % 32 or run.batch_tokens < run.length or run.vocab_size < run.length // 2:
        raise UserError(
            f"--lengths has {run.length}. Each must be a multiple of 32, at most --batch-tokens, "
            "and at most twice --vocab-size."
        )
    if run.steps < run.cycles * len(CURRICULUM):
        raise UserError(f"--steps must be at least {len(CURRICULUM)} times --cycles.")
    if path.exists() and json.loads(path.read_bytes())["run"] != asdict(run):
        raise UserError(f"{path} was trained with other settings. Choose another folder.")


def sweep(runs: dict[Path, Run]) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    hardware = "CPU"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name()
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be recorded
    for path, run in runs.items():
        if path.exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        started = time.perf_counter()
        scores = train(run, device)
        seconds = time.perf_counter() - started
        result = {"format_version": FORMAT_VERSION, "run": asdict(run), **scores}
        replace_file(path, json.dumps(result | {"seconds": seconds, "hardware": hardware}).encode())
        print(f"{run.name}: accuracy {scores['accuracy']:.4f} in {seconds:.1f} s", flush=True)


def model_name(text: str) -> str:
    return text if text in BASELINES else str(int(text))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    count = positive(int)

    def add(name: str, kind: Callable[[str], object], default: object, meaning: str) -> None:
        many = "+" if isinstance(default, list) else None
        text = f"{meaning} (default: %(default)s)"
        parser.add_argument(name, type=kind, default=default, nargs=many, metavar="X", help=text)

    add("--models", model_name, ["16", "64", "256", "attention"], f"N, {' or '.join(BASELINES)}")
    add("--lengths", count, [256, 512, 1024], "T; the test has T/4 pairs")
    add("--widths", count, [32, 64, 128, 256], "d_model")
    add("--lrs", positive(float), [1e-2, 3.2e-3, 3.2e-4], "peak rates; the plot takes the best")
    add("--seeds", int, [0], "the plot takes their mean")
    add("--vocab-size", count, 8192, "half keys and half values")
    add("--batch-tokens", count, 2**18, "in a step")
    add("--steps", count, 2**15, "in a run")
    add("--cycles", count, 8, "passes through T/32, T/16, T/8 and T/4 pairs")
    args = parser.parse_args(argv)

    budget = args.vocab_size, args.batch_tokens, args.steps, args.cycles
    grid = product(args.seeds, args.lengths, args.lrs, args.widths, args.models)
    runs = [Run(model, T, width, lr, seed, *budget) for seed, T, lr, width, model in grid]
    by_path = {args.folder / f"{run.name}.json": run for run in runs}
    try:
        for path, run in by_path.items():
            check(run, path)
    except UserError as error:
        parser.error(str(error))
    sweep(by_path)


if __name__ == "__main__":
    main()
