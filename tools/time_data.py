"""Time the data path, and print JSON.

python tools/time_data.py read FOLDER                      a sparse stand-in for the Pile
python tools/time_data.py prepare FILE.jsonl TOKENIZER N   m2m prepare with N workers
"""

import argparse
import json
import multiprocessing
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from mamba2_megatron.data.prepare.inputs import find_inputs
from mamba2_megatron.data.prepare.options import Options
from mamba2_megatron.data.prepare.rows import read_blocks
from mamba2_megatron.data.token_files import open_corpus
from mamba2_megatron.data.tokenizer import load_tokenizer


def time_reading(folder: Path, documents: int = 210_000_000, length: int = 1429) -> dict:
    """300B tokens, whose .bin takes no disk space. The index takes 4.2 GB."""
    from mamba2_megatron.config.data import DataConfig
    from mamba2_megatron.data.training_data import TrainingData

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        prefix = Path(scratch, "pile")
        with prefix.with_suffix(".idx").open("wb") as index:
            index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1))
            starts = range(0, documents, 100_000)
            for _ in starts:
                np.full(starts.step, length, np.int32).tofile(index)
            for scale in (2 * length, 1):
                for start in starts:
                    (np.arange(start, start + starts.step) * scale).tofile(index)
            index.write(struct.pack("<q", documents))
            index.flush()
            os.fsync(index.fileno())
            os.posix_fadvise(index.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # start cold
        with prefix.with_suffix(".bin").open("wb") as tokens:
            tokens.truncate(2 * documents * length)

        results: dict = {"tokens": documents * length, "documents": documents}
        configs = {
            "plain": DataConfig([str(prefix)]),
            "end_token": DataConfig([str(prefix)], reset_at_documents=True, end_token=0),
            "index": DataConfig([str(prefix)], reset_at_documents=True),
        }
        for seed, (name, config) in enumerate(configs.items()):
            memory, began = _private_megabytes(), time.perf_counter()
            data = TrainingData(config, seed, vocab_size=50_277)
            opened = time.perf_counter()
            for step in range(100_000, 100_020):
                data.read(range(step * 256, (step + 1) * 256))
            results[name] = {
                "open_s": opened - began,
                "tokens_per_s": 20 * 256 * config.seq_len / (time.perf_counter() - opened),
                "added_private_mb": _private_megabytes() - memory,
            }
    return results


def time_preparing(source: Path, tokenizer: str, workers: int) -> dict:
    """The whole command, start-up included, against the tokenizer alone on the same texts."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "mamba2_megatron", "prepare", str(source)]
        command += ["--output", f"{scratch}/out", "--tokenizer", tokenizer, f"--workers={workers}"]
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=sys.stderr)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        seconds, parent = time.perf_counter() - began, _own_cpu_seconds(process.pid)
        if process.wait():
            sys.exit(process.returncode)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        corpus = open_corpus(f"{scratch}/out")

    # As many processes, since cores that share a cache or a die slow each other.
    alone = partial(_time_tokenizer, Options([str(source)], Path(), tokenizer, workers=workers))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        bare_walls, bare_cpus = zip(*pool.map(alone, range(workers)), strict=True)
    cpu = usage.ru_utime + usage.ru_stime
    return {
        "tokens": corpus.token_count,
        "wall_s": seconds,
        "cpu_s": cpu,
        "cpu_s_outside_workers": parent,  # reading and writing, which more workers do not share
        "bare_tokenizer_wall_s": max(bare_walls),
        "bare_tokenizer_cpu_s": sum(bare_cpus),
        "largest_process_mb": usage.ru_maxrss / 1024,
    }


def _own_cpu_seconds(pid: int) -> float:
    """Of a process that has ended, without its children's."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _time_tokenizer(options: Options, worker: int) -> tuple[float, float]:
    """Wall and CPU seconds for one worker's share, which is read and parsed beforehand."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    backend = load_tokenizer(options.tokenizer).backend
    blocks = islice(read_blocks(find_inputs(options)[0], options), worker, None, options.workers)
    batches = [
        [json.loads(line)["text"] for _, line in block.rows if isinstance(line, str | bytes)]
        for block in blocks
    ]
    wall, cpu = time.perf_counter(), time.process_time()
    for texts in batches:
        backend.encode_batch_fast(texts, add_special_tokens=False)
    return time.perf_counter() - wall, time.process_time() - cpu


def _private_megabytes() -> float:
    """Without the mapped index, whose pages the kernel shares between ranks and can drop."""
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    read = commands.add_parser("read")
    read.add_argument("folder", type=Path)
    read.set_defaults(measure=time_reading)
    prepare = commands.add_parser("prepare")
    prepare.add_argument("source", type=Path)
    prepare.add_argument("tokenizer")
    prepare.add_argument("workers", type=int)
    prepare.set_defaults(measure=time_preparing)
    arguments = vars(parser.parse_args())
    print(json.dumps(arguments.pop("measure")(**arguments), indent=2))
