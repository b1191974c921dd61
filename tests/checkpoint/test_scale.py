"""What a rank opens, reads and is sent does not grow with the whole job. Ranks here are threads."""

import errno
import gc
import json
import os
import random
import resource
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from mamba2_megatron import errors
from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.manifest import DamagedCheckpoint, Manifest
from mamba2_megatron.checkpoint.reader import Checkpoint, first_good, open_checkpoint
from mamba2_megatron.checkpoint.shards import Box, Piece
from mamba2_megatron.checkpoint.sharing import share_to_write
from mamba2_megatron.checkpoint.writer import CheckpointWriter
from mamba2_megatron.config.training import CheckpointConfig
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.runtime import control_store
from mamba2_megatron.runtime.control_store import ControlStore
from mamba2_megatron.runtime.launch import Launch
from tests.checkpoint.test_checkpoints import Saver, rewrite_manifest
from tests.checkpoint.test_shards import cut


class CountingClient:
    def __init__(self, client):
        self.client = client
        self.bytes = Counter()

    def __getattr__(self, name):
        return getattr(self.client, name)

    def append(self, key, value):
        self.bytes["sent"] += len(value)
        self.client.append(key, value)

    def get(self, key):
        value = self.client.get(key)
        self.bytes["received"] += len(value)
        return value


class Rank:
    def __init__(self, rank, size):
        self.rank, self.size = rank, size
        self.control = ControlStore(Launch(rank, size), timeout=60)
        self.client = self.control._client = CountingClient(self.control._client)
        self.decide = self.control.decide

    def gather(self, topic, value):
        return list(self.control.gather(topic, value).values())


@pytest.fixture
def job(monkeypatch):
    """`job(n)` gives ranks that are connected to one control store."""

    def connect(size):
        store = torch.distributed.HashStore()
        monkeypatch.setattr(control_store, "_connect", lambda *_: store)
        return [Rank(rank, size) for rank in range(size)]

    return connect


def on_each(ranks, action):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(action, ranks))


@pytest.fixture
def opened(monkeypatch):
    """The names of the shards that are opened for reading from now on."""
    names, original = [], os.open

    def counting(path, *arguments, **options):
        if str(path).endswith(".safetensors"):
            names.append(Path(path).name)
        return original(path, *arguments, **options)

    monkeypatch.setattr(os, "open", counting)
    return names


def weights(layers, rows=24):
    return {f"layer{n}": torch.arange(rows * 2.0).view(rows, 2) + 1000 * n for n in range(layers)}


def rows_of(wholes, rank, ranks):
    pieces = {}
    for name, whole in wholes.items():
        rows = whole.chunk(ranks)[rank].clone()
        pieces[name] = Piece(Box(tuple(whole.shape), (rank * len(rows), 0), (len(rows), 2)), rows)
    return pieces


def save(run_dir, ranks, pieces_of):
    folder = CheckpointFolder(run_dir)

    def write(rank):
        tensors = dict.fromkeys(("model", "optimizer"), pieces_of(rank.rank).items())
        writer = CheckpointWriter(folder, CheckpointConfig(), rank, tensors, {})
        writer.save(Manifest(1, {}, {}, {}), tensors)
        writer.wait()

    on_each(ranks, write)
    return folder.of_step(1)


def assert_fills(stored, expected):
    blank = {name: Piece(p.box, torch.full_like(p.values, -1)) for name, p in expected.items()}
    for name, piece in blank.items():  # one at a time, as DeepSpeed's ranks do
        stored.fill({name: piece})
        assert torch.equal(piece.values, expected[name].values)


@pytest.fixture
def six_shards(tmp_path, job):
    return save(tmp_path, job(6), lambda rank: rows_of(weights(5), rank, 6))


class OneOf:
    """A rank whose peers agree with it."""

    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    def gather(self, topic, value):
        return [value] * self.size


@pytest.mark.parametrize(
    ("rank", "ranks", "shards"), [(4, 6, [4]), (0, 1, range(6)), (7, 12, [3]), (1, 3, [1, 2, 3, 4])]
)
def test_a_rank_opens_only_the_shards_that_it_verifies_or_needs_once_each(
    six_shards, opened, rank, ranks, shards
):
    checkpoint = first_good([six_shards], OneOf(rank, ranks))
    for stored in (checkpoint.weights, checkpoint.moments):
        assert_fills(stored, rows_of(weights(5), rank, ranks))
    groups = "model", "optimizer"
    assert sorted(opened) == [f"{group}-{n:05d}.safetensors" for group in groups for n in shards]


@pytest.mark.parametrize("ranks", [1, 4, 6, 9])
def test_some_rank_verifies_each_file_and_every_rank_the_index(six_shards, ranks):
    for name in Manifest.read(six_shards).files:
        good = (six_shards / name).read_bytes()
        (six_shards / name).write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
        finders = 0
        for rank in range(ranks):
            try:
                Checkpoint(six_shards).verify(rank, ranks)
            except DamagedCheckpoint:
                finders += 1
        assert finders == (ranks if name == "index.json" else 1)
        (six_shards / name).write_bytes(good)


def test_reading_every_weight_reads_each_byte_once(six_shards, opened, monkeypatch):
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    checkpoint = open_checkpoint(six_shards)
    for name, whole in weights(5).items():
        assert torch.equal(checkpoint.read(name), whole)
    files = [*six_shards.glob("model-*"), six_shards / "index.json"]
    assert sum(counts) == sum(file.stat().st_size for file in files)
    assert len(opened) == 6


def test_without_an_index_the_headers_serve(six_shards, opened):
    files = dict(Manifest.read(six_shards).files)
    del files["index.json"]
    (six_shards / "index.json").unlink()
    rewrite_manifest(six_shards, files=files)
    assert_fills(open_checkpoint(six_shards).weights, rows_of(weights(5), 2, 4))
    assert len(opened) == 6


def test_an_index_that_the_headers_contradict_is_refused(six_shards):
    index = (six_shards / "index.json").read_text()
    swapped = index.replace("[0,[0,0]", "[1,[0,0]").replace("[1,[4,0]", "[0,[4,0]")
    (six_shards / "index.json").write_text(swapped)
    with pytest.raises(UserError, match="index is wrong about the shards of layer0"):
        Checkpoint(six_shards).read("layer0")


@pytest.mark.parametrize("seed", range(6))
def test_each_value_is_written_once_whoever_holds_it(tmp_path, job, seed):
    """Each tensor has its own cut, and each box its own holders."""
    rng, size = random.Random(seed), 5
    wholes = {f"w{n}": torch.randn([rng.randint(1, 5)] * rng.randint(0, 2)) for n in range(12)}
    held = [{} for _ in range(size)]
    for name, whole in wholes.items():
        while len(pieces := list(cut(whole, rng))) > size:
            pass
        holders = rng.sample(range(size), rng.randint(len(pieces), size))
        for turn, rank in enumerate(holders):
            held[rank][name] = pieces[turn % len(pieces)]
    path = save(tmp_path, job(size), held.__getitem__)
    stored = 0
    for file in path.glob("model-*"):
        with safe_open(file, "pt") as shard:
            stored += sum(shard.get_tensor(name).numel() for name in shard.keys())  # noqa: SIM118
    assert stored == sum(whole.numel() for whole in wholes.values())
    checkpoint = open_checkpoint(path)
    assert all(torch.equal(checkpoint.read(name), whole) for name, whole in wholes.items())


def test_replicas_share_the_writing_and_the_names_travel_once(job):
    def share(layers):
        ranks = job(8)
        held = [rows_of(weights(layers), rank % 2, 2) for rank in range(8)]
        shares = on_each(
            ranks, lambda r: share_to_write({n: p.box for n, p in held[r.rank].items()}, r)
        )
        assert [len(boxes) for boxes, _ in shares] == [layers // 4] * 8
        tiles = sum(len(tiling.tiles) for tiling in shares[0][1].tilings)
        return tiles, [rank.client.bytes["sent"] for rank in ranks[1:]]

    assert share(layers=8) == share(layers=80)


def test_a_rank_is_sent_no_more_in_a_larger_job(tmp_path, job):
    def received(size):
        ranks = job(size)
        writers = {}

        def prepare(rank):
            tensors = {"model": rows_of(weights(2, rows=60), rank.rank, size).items()}
            folder = CheckpointFolder(tmp_path / str(size))
            writers[rank] = CheckpointWriter(folder, CheckpointConfig(), rank, tensors, {}), tensors
            rank.client.bytes.clear()

        def save_and_verify(rank):
            writer, tensors = writers[rank]
            writer.save(Manifest(1, {}, {}, {}), tensors)
            writer.wait()
            first_good([CheckpointFolder(tmp_path / str(size)).of_step(1)], rank)

        on_each(ranks, prepare)
        on_each(ranks, save_and_verify)
        return ranks[1].client.bytes["received"]

    assert received(20) < 1.5 * received(2)


def test_the_store_forgets_old_rounds_and_gives_what_came_in_time(job):
    ranks = job(3)
    sizes = []
    for turn in range(4):
        values = on_each(ranks, lambda rank: rank.gather("topic", f"{rank.rank}\n{turn}"))  # noqa: B023
        assert values == [[f"{rank}\n{turn}" for rank in range(3)]] * 3
        sizes.append(ranks[0].control.store.num_keys())
    assert len(set(sizes)) == 1
    assert ranks[2].control.gather("late", "c", timeout=0) == {2: "c"}
    assert ranks[0].control.gather("late", "a", timeout=0) == {0: "a", 2: "c"}


def test_ranks_that_see_different_checkpoints_load_neither(tmp_path, job):
    paths = [Saver(tmp_path / str(step)).save(step) for step in (1, 2)]
    with pytest.raises(TransientError, match="different checkpoints"):
        on_each(job(2), lambda rank: first_good([paths[rank.rank]], rank))


def test_a_shard_that_is_first_opened_after_a_rollback_is_still_the_old_one(tmp_path):
    path = Saver(tmp_path).save(1)
    checkpoint = Checkpoint(path, hold=True)
    CheckpointFolder(tmp_path).set_aside_after(0, "rolled_back")
    Saver(tmp_path / "other").save(7).rename(path)
    assert checkpoint.read("w").tolist() == [1, 1, 1]


def test_a_stale_handle_while_loading_is_replaced(six_shards, monkeypatch):
    checkpoint = open_checkpoint(six_shards)
    stale, preadv = [], os.preadv

    def first_handle_is_stale(descriptor, *arguments):
        stale.append(descriptor)
        if descriptor == stale[0]:
            raise OSError(errno.ESTALE, "Stale file handle")
        return preadv(descriptor, *arguments)

    monkeypatch.setattr(errors, "RETRY_WAITS", [0])
    stored = checkpoint.weights
    monkeypatch.setattr(os, "preadv", first_handle_is_stale)
    assert_fills(stored, rows_of(weights(5), 0, 1))


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 20)])
def test_a_shard_that_goes_after_another_rank_verified_it_is_named(six_shards, damage):
    checkpoint = first_good([six_shards], OneOf(0, 6))
    damage(six_shards / "model-00003.safetensors")
    with pytest.raises(TransientError, match=r"model-00003\.safetensors is missing or cut short"):
        checkpoint.read("layer0")


def test_files_are_not_kept_open_near_the_limit_nor_after_use(six_shards, monkeypatch):
    def descriptors():
        return len(list(Path("/dev/fd").iterdir()))

    gc.collect()
    before = descriptors()
    checkpoint = open_checkpoint(six_shards)
    assert descriptors() > before + 6
    del checkpoint
    assert descriptors() <= before

    monkeypatch.setattr(resource, "getrlimit", lambda _: (2, 2))
    checkpoint = open_checkpoint(six_shards)
    assert_fills(checkpoint.weights, rows_of(weights(5), 0, 1))
    assert descriptors() <= before + 2  # the folder, and the lock


def test_the_index_is_as_the_manual_describes_it(six_shards):
    tiles = [[shard, [4 * shard, 0], [4, 2]] for shard in range(6)]
    group = {
        "tensors": dict.fromkeys(weights(5), 0),
        "tilings": [{"whole": [24, 2], "tiles": tiles}],
    }
    index = json.loads((six_shards / "index.json").read_text())
    assert index == {"model": group, "optimizer": group}


@pytest.mark.slow
def test_the_tool_plays_a_rank_that_opens_each_shard_once():
    tool = Path(__file__).parents[2] / "tools/simulate_start.py"
    small = "model.d_model=1024", "model.mlp_width=64", "model.vocab_size=512", "model.d_state=16"
    command = [sys.executable, tool, "--ranks=64", "--layers=8", *small]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    # The eight tensor-parallel ranks take turns to write the norms that they all hold.
    assert found["resume"]["shard_opens"] == found["resume"]["shards_opened"] == 16
    assert found["init_from"]["shard_opens"] == 8


def test_the_frozen_index_of_format_2_loads_on_any_layout(opened):
    """Two shards, each on two replicas. Never regenerate it: users' runs are stored like this."""
    checkpoint = Checkpoint(Path(__file__).with_name("format_2_indexed"))
    assert_fills(checkpoint.weights, rows_of(weights(3), 1, 2))
    assert sorted(opened) == ["model-00001.safetensors", "model-00003.safetensors"]
    checkpoint.verify()
    for stored in (checkpoint.weights, checkpoint.moments):
        for rank in range(3):
            assert_fills(stored, rows_of(weights(3), rank, 3))
