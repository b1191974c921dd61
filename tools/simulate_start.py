"""Play rank 0 of a large job on a CPU, and report its own work to start, save and resume.

Rank 0 has the most to do. Its tensors, its files, the index, the manifest and the control store
are real. The other ranks' messages are worked out beforehand. Of their files, those that hold its
pieces have real headers and sparse values, and the rest are empty, so reading one would fail.

    python tools/simulate_start.py --ranks 2048 --layers 118
"""

import argparse
import copy
import hashlib
import json
import math
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, astuple, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from echo_group import as_rank
from plan_cases import wide_hybrid

from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.index import INDEX, Index
from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.reader import first_good, open_checkpoint
from mamba2_megatron.checkpoint.shards import Box, shard_header, shard_name
from mamba2_megatron.checkpoint.writer import CheckpointWriter, Tensors
from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Config
from mamba2_megatron.model.size import parameter_count
from mamba2_megatron.parallel.drawing import choose_drawers
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_spec import ParamSpec
from mamba2_megatron.runtime.control_store import ControlStore
from mamba2_megatron.runtime.launch import Launch
from mamba2_megatron.training.choices import settle
from mamba2_megatron.training.engine import TorchEngine

CPU = torch.device("cpu")
GROUPS = "model", "optimizer"


class Job:
    """A `RankGroup` whose messages pass through a real control store on this machine."""

    rank = 0

    def __init__(self, size: int) -> None:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        self.size = size
        self.bytes_sent = 0
        # For each coming round of a topic, the other ranks' values. By default they are rank 0's.
        self.scripts: dict[str, list[Callable[[Any], list[Any]]]] = {}
        self._control = ControlStore(Launch(rank=0, size=size, local_rank=0), timeout=60)

    def gather(self, topic: str, value: Any) -> list[Any]:
        return self.decide(topic, value, list)

    def decide(self, topic: str, value: Any, judge: Callable[[list[Any]], Any]) -> Any:
        script = self.scripts.get(topic)
        others = script.pop(0)(value) if script else [value] * (self.size - 1)
        peer = copy.copy(self._control)
        for peer.rank, their_value in enumerate(others, 1):
            peer._rounds = self._control._rounds.copy()
            _, turn = peer._post(topic, their_value)
        answer = self._control.decide(topic, value, judge)
        for _ in others:
            self.bytes_sent += len(self._control.store.get(f"{topic}/{turn}/answer"))
        return answer


class Meter:
    """Measures what the process does within each `phase`."""

    def __init__(self, job: Job) -> None:
        self.phases: dict[str, dict[str, float]] = {}
        self._job = job
        self._opened: list[str] = []
        sys.addaudithook(self._note_open)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._opened.clear()
        self._job.bytes_sent = 0
        start = time.process_time()
        yield
        self.phases[name] = {
            "cpu_s": round(time.process_time() - start, 2),
            "shard_opens": len(self._opened),
            "shards_opened": len(set(self._opened)),
            "store_sent_mb": round(self._job.bytes_sent / 1e6, 2),
        }

    def _note_open(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith(".safetensors"):
            self._opened.append(Path(arguments[0]).name)


def box_on(rank: int, ranks: int, part: ParamSpec, tp: int) -> Box:
    """Tensor parallelism cuts first, and then FSDP cuts the rows among all the other ranks."""
    shard, tp_rank = divmod(rank, tp)
    shape = list(part.local_shape(tp))
    offset = [tp_rank * size * (dim == part.split) for dim, size in enumerate(shape)]
    rows = -(-shape[0] // (ranks // tp))
    first = min(shard * rows, shape[0])
    offset[0] += first
    shape[0] = min(rows, shape[0] - first)
    return Box(part.shape, tuple(offset), tuple(shape))


def script_the_boxes(job: Job, tensors: Tensors, parts: Mapping[str, ParamSpec], tp: int) -> None:
    for pieces in tensors.values():
        examples = {piece.box: parts[name.partition("/")[0]] for name, piece in pieces}
        assert all(box == box_on(0, job.size, part, tp) for box, part in examples.items())
        boxes = [
            [astuple(box_on(rank, job.size, part, tp)) for part in examples.values()]
            for rank in range(1, job.size)
        ]
        job.scripts.setdefault("boxes", []).append(
            lambda ours, boxes=boxes: [[ours[0], theirs] for theirs in boxes]  # type: ignore[misc]
        )
        job.scripts.setdefault("catalogues", []).append(lambda _: [None] * (job.size - 1))


def script_the_save(job: Job, draft: Path) -> None:
    draft.mkdir(parents=True)
    shares = []
    for rank in range(1, job.size):
        names = [shard_name(group, rank) for group in GROUPS]
        for name in names:
            (draft / name).touch()
        sums = {name: hashlib.sha256(name.encode()).hexdigest() for name in names}
        shares.append([{name: {"bytes": 0, "sha256": sums[name]} for name in names}, None])
    job.scripts["save"] = [lambda _: shares]


def write_sparse_shards(path: Path, tensors: Tensors) -> None:
    """The other ranks' files that hold a piece of these tensors."""
    for group, pieces in tensors.items():
        index = Index.from_json(json.loads((path / INDEX).read_bytes())[group])
        needed = {
            overlap.tile.shard
            for name, piece in pieces
            for overlap in index.tiling_of(name).overlaps(piece.box.offset, piece.box.shape)
        }
        for shard in needed - {0}:
            boxes = {
                name: Box(tiling.whole, tile.offset, tile.shape)
                for name in index.tensors
                if (tile := (tiling := index.tiling_of(name)).by_shard.get(shard))
            }
            with (path / shard_name(group, shard)).open("wb") as file:
                file.write(shard_header(boxes))
                file.truncate(file.tell() + 4 * sum(box.numel() for box in boxes.values()))


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def simulate(config: Config, ranks: int, run_dir: Path) -> dict[str, Any]:
    memory_of_imports = peak_bytes()
    job, folder = Job(ranks), CheckpointFolder(run_dir)
    meter, path = Meter(job), folder.of_step(1)
    with meter.phase("build the engine"):
        engine = TorchEngine(config, Mesh(config.parallel), CPU)
    parts = engine.model.weights.parts
    for _, piece in engine.tensors()["model"]:
        piece.values.zero_()

    script_the_boxes(job, engine.tensors(), parts, config.parallel.tp)
    with meter.phase("agree on who writes what"):
        writer = CheckpointWriter(folder, config.checkpoint, job, engine.tensors(), {})
    script_the_save(job, folder.draft_of_step(1))
    with meter.phase("save"):
        writer.save(Manifest(1, asdict(config), {}, {}), engine.tensors())
        writer.wait()

    write_sparse_shards(path, engine.tensors())
    with meter.phase("resume"):
        engine.restore(first_good([path], job), updates=1)
    with meter.phase("init_from"):
        engine.take_weights(open_checkpoint(path, job))
    held = sum(piece.values.nbytes for pieces in engine.tensors().values() for _, piece in pieces)
    staged = sum((path / shard_name(group, 0)).stat().st_size for group in GROUPS)
    bookkeeping = peak_bytes() - memory_of_imports - held - staged
    drawers = choose_drawers(parts.values(), ranks // config.parallel.tp)
    drawn = sum(math.prod(parts[name].shape) for name, rank in drawers.items() if rank == 0)

    halved = replace(config, parallel=replace(config.parallel, tp=config.parallel.tp // 2))
    engine = TorchEngine(halved, Mesh(halved.parallel), CPU)
    write_sparse_shards(path, engine.tensors())
    with meter.phase("resume at half the tp"):
        engine.restore(first_good([path], job), updates=1)
    return {
        "ranks": ranks,
        "parameters": parameter_count(config.model),
        "values_drawn": drawn,
        "own_tensors_mb": round(held / 1e6),
        "bookkeeping_mb": round(bookkeeping / 1e6),
        "index_mb": round((path / INDEX).stat().st_size / 1e6, 2),
        **meter.phases,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=118)
    parser.add_argument("overrides", nargs="*", help="settings, as for m2m train")
    args = parser.parse_args()
    batch = "train.micro_batch=1", f"train.global_batch={args.ranks}"
    config = load_config([*wide_hybrid(args.layers).split(), *batch, *args.overrides])
    config.check(args.ranks)
    config = settle(config, args.ranks, None)
    with as_rank(0, args.ranks), TemporaryDirectory() as run_dir:
        print(json.dumps(simulate(config, args.ranks, Path(run_dir)), indent=1))


if __name__ == "__main__":
    main()
