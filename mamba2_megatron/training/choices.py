"""The settings that a run leaves open: chosen for its card, or kept from its checkpoint.

They change the order of sums, so a resume repeats its bits only if it repeats them.
"""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.manifest import DamagedCheckpoint, Manifest
from mamba2_megatron.config.parallel import Job, ParallelConfig
from mamba2_megatron.config.phases import Phase
from mamba2_megatron.config.schema import Choices, Config
from mamba2_megatron.errors import with_retries
from mamba2_megatron.estimation.choice import choose
from mamba2_megatron.estimation.estimate import fullest
from mamba2_megatron.estimation.hardware import GIB, Card, Cluster, card_named
from mamba2_megatron.estimation.workload import Workload
from mamba2_megatron.model.cost import FP32
from mamba2_megatron.runtime.distributed import DistributedRuntime
from mamba2_megatron.runtime.preflight import node_name

logger = logging.getLogger(__name__)


class RecordedRun(NamedTuple):
    """How the launch that wrote a checkpoint was laid out."""

    config: dict[str, Any]  # as in `Manifest.config`
    ranks: int  # up to the last that wrote a file. A few more may have had nothing to write

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        shards = (
            Path(name) for name in manifest.files if name.startswith(("model-", "optimizer-"))
        )
        return cls(manifest.config, 1 + max(int(shard.stem.split("-")[1]) for shard in shards))

    @classmethod
    def of_phase(cls, manifest: Manifest | None, phase: Phase) -> Self | None:
        """A checkpoint's choices were made for the phase of its last step, and for no other."""
        if manifest is None:
            return None
        size = manifest.config["train"]["global_batch"] * manifest.config["data"]["seq_len"]
        return cls.of(manifest) if max(manifest.state["tokens"] - size, 0) in phase else None

    def has_layout_of(self, config: Config, ranks: int) -> bool:
        train = self.config["train"]
        layout = ParallelConfig(**self.config["parallel"])
        sizes = config.data.seq_len, config.train.global_batch, train["micro_batch"]
        return (
            self.ranks <= ranks < 2 * self.ranks
            and replace(layout, keep_gathered=config.parallel.keep_gathered) == config.parallel
            and train["precision"] == config.train.precision
            and train["global_batch"] == config.train.global_batch
            and self.config["data"]["seq_len"] == config.data.seq_len
            and not Job(config.model, ranks, *sizes).unsupported_reason(layout)
        )


def settle(
    config: Config, ranks: int, card: Card | None, recorded: RecordedRun | None = None
) -> Config:
    """`config`, which has passed `Config.check`, with nothing left open. A CPU has no `card`."""
    config = config.sharded_for(ranks)
    if card is None:
        return config.for_device("cpu").for_ranks(ranks)
    config = with_bf16_layers(config.for_device("cuda"), recorded.config if recorded else None)
    if recorded is None or not recorded.has_layout_of(config, ranks):
        return config.with_choices(choose(config, ranks, card))

    kept = _with_recorded_choices(config, ranks, card, recorded)
    if fullest(kept).total <= card.memory_gib * GIB:
        return kept.config
    chosen = choose(config, ranks, card)
    if chosen != Choices.of(kept.config):
        logger.warning(
            "The checkpoint's %s would need about %.1f GiB on a GPU that has %g. The run goes on "
            "with %s, which may change its rounding.",
            Choices.of(kept.config),
            fullest(kept).total / GIB,
            card.memory_gib,
            chosen,
        )
    return config.with_choices(chosen)


def with_bf16_layers(config: Config, saved: dict[str, Any] | None) -> Config:
    """An FP8 run keeps the count of its `saved` settings, on any layout, unless one is given."""
    if config.train.precision != "fp8" or config.train.first_last_layers_bf16 is not None:
        return config
    count = config.first_last_layers_bf16
    if saved and saved["train"]["precision"] == "fp8":
        count = saved["train"].get("first_last_layers_bf16") or 0  # format 1 had no such layers
    return replace(config, train=replace(config.train, first_last_layers_bf16=count))


def card_of(device: torch.device) -> Card:
    """With the memory that this process may use."""
    properties = torch.cuda.get_device_properties(device)
    share = torch.cuda.get_per_process_memory_fraction(device)
    return card_named(properties.name, round(share * properties.total_memory / GIB, 1))


def smallest_card(runtime: DistributedRuntime) -> Card | None:
    """The same on every rank. Ranks that share a GPU each get a part of its memory."""
    if runtime.device.type != "cuda":
        return None
    own = card_of(runtime.device)
    place = f"{node_name()} {torch.cuda.get_device_properties(runtime.device).uuid}"
    cards = runtime.gather("card", [place, own.device_name, own.memory_gib])
    users = Counter(place for place, _, _ in cards)
    memory_gib, name = min((memory / users[place], name) for place, name, memory in cards)
    return card_named(name, memory_gib)


def newest_manifest(run_dir: Path) -> Manifest | None:
    folder = CheckpointFolder(run_dir)
    for path in map(folder.of_step, folder.steps()):
        with suppress(DamagedCheckpoint):  # a resume too goes back to an older one
            return with_retries(partial(Manifest.read, path), f"read {path}")
    return None


def _with_recorded_choices(
    config: Config, ranks: int, card: Card, recorded: RecordedRun
) -> Workload:
    """What the user gives now still comes first."""
    given, train = Choices.of(config), recorded.config["train"]
    choices = Choices(
        given.micro_batch or train["micro_batch"],
        train["recompute"] if given.recompute == "auto" else given.recompute,
        given.keep_gathered,
    )
    work = Workload(config.with_choices(choices), ranks, Cluster(card))
    if given.keep_gathered is not None or not work.has_keep_gathered:
        return work
    keep_gathered = recorded.config["parallel"]["keep_gathered"]
    if keep_gathered is None:
        keep_gathered = _format_1_kept_gathered(work)
    return work.with_choices(choices._replace(keep_gathered=keep_gathered))


def _format_1_kept_gathered(work: Workload) -> bool:
    """Those checkpoints do not say. Their runs did if the copies took under a third of the card."""
    needed = max(
        (work.itemsize + FP32) * (rank.held.blocks + rank.held.ends) + 2 * FP32 * rank.held.small
        for rank in work.ranks
    )
    return 3 * needed < work.cluster.card.memory_gib * GIB
