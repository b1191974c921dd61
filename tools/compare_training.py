"""Train mamba_ssm's model from the same weights and batches as a run of ours, and compare losses.

    python train.py OVERRIDES
    python tools/compare_training.py train OVERRIDES
    python tools/compare_training.py report RUN --plot curve.png

The peer has fp32 weights under bf16 autocast, and torch's own loss, clipping and AdamW. Its losses
go to mamba_ssm.jsonl in the run folder, with each step's seconds apart from reading its batch.
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from peer import peer_model
from torch import Tensor, nn

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.training.schedule import learning_rate

PEER_FILE = "mamba_ssm.jsonl"
LAST_STEPS = 20


def train_peer(config: Config) -> None:
    if set(config.model.pattern) != {"M"} or config.data.reset_at_documents:
        raise SystemExit("Use a pure Mamba-2 model, without data.reset_at_documents.")
    model, optim, train = peer_model(config.model, torch.float32), config.optim, config.train
    model.backbone.load_state_dict(LanguageModel(config.model, seed=train.seed).state_dict())
    data = TrainingData(config.data, train.seed, config.model.vocab_size)
    exempt = [p for p in model.parameters() if getattr(p, "_no_weight_decay", False)]
    decayed = [p for p in model.parameters() if not getattr(p, "_no_weight_decay", False)]
    groups = [
        {"params": decayed, "weight_decay": optim.weight_decay},
        {"params": exempt, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=tuple(optim.betas), eps=optim.eps, fused=True)

    def shares_of_loss(tokens: Tensor) -> Iterator[Tensor]:
        for rows in tokens.cuda().split(train.micro_batch):
            with torch.autocast("cuda", torch.bfloat16):
                logits = model(rows[:, :-1]).logits.flatten(0, 1)
            yield F.cross_entropy(logits.float(), rows[:, 1:].flatten()) * len(rows) / len(tokens)

    Path(config.run.dir).mkdir(parents=True, exist_ok=True)
    with Path(config.run.dir, PEER_FILE).open("w", buffering=1) as log:
        for step in range(1, train.steps + 1):
            row = {"step": step, "loss": 0.0}
            samples = range((step - 1) * train.global_batch, step * train.global_batch)
            tokens = data.read(samples).tokens
            start = time.perf_counter()
            for loss in shares_of_loss(tokens):
                loss.backward()
                row["loss"] += loss.item()
            row["grad_norm"] = nn.utils.clip_grad_norm_(model.parameters(), optim.clip).item()
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step, train.steps, optim)
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
            row["seconds"] = time.perf_counter() - start
            for name, source in data.validation.items() if step == train.steps else ():
                tokens = source.read(range(min(len(source), train.valid_samples))).tokens
                with torch.no_grad():
                    row[f"valid_loss/{name}"] = sum(shares_of_loss(tokens)).item()
            log.write(json.dumps(row) + "\n")


def report(run: Path, plot: Path | None) -> None:
    curves = {
        label: [json.loads(line) for line in (run / name).read_text().splitlines()]
        for label, name in (("mamba2-megatron", "metrics.jsonl"), ("mamba_ssm", PEER_FILE))
    }
    ours, peer = curves.values()
    gaps = [100 * (a["loss"] / b["loss"] - 1) for a, b in zip(ours, peer, strict=True)]
    figures = {
        "first loss": (ours[0]["loss"], peer[0]["loss"]),
        "first gradient norm": (ours[0]["grad_norm"], peer[0]["grad_norm"]),
        f"mean of the last {LAST_STEPS} losses": tuple(
            statistics.mean(row["loss"] for row in rows[-LAST_STEPS:]) for rows in (ours, peer)
        ),
        **{key: (ours[-1][key], peer[-1][key]) for key in peer[-1] if "loss" in key},
    }
    for name, (a, b) in figures.items():
        print(f"{name}: ours {a:.4f}, mamba_ssm {b:.4f}, {a / b - 1:+.3%}")
    print(f"largest gap at any step: {max(gaps, key=abs):+.3f}%")
    if plot is None:
        return

    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    steps = [row["step"] for row in ours]
    for (label, rows), style in zip(curves.items(), ("-", "--"), strict=True):
        top.plot(steps, [row["loss"] for row in rows], style, label=label, linewidth=1.2)
    top.set(ylabel="training loss")
    top.legend()
    bottom.plot(steps, gaps, color="gray", linewidth=1)
    bottom.set(xlabel="step", ylabel="gap, %")
    figure.savefig(plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train").add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    reporting = commands.add_parser("report")
    reporting.add_argument("run", type=Path)
    reporting.add_argument("--plot", type=Path, help="an image file to write")
    args = parser.parse_args()
    if args.command == "train":
        train_peer(load_config(args.overrides).for_ranks(1))
    else:
        report(args.run, args.plot)


if __name__ == "__main__":
    main()
