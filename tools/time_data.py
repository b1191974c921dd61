"""Time the data path, and print JSON.

python tools/time_data.py read FOLDER                      a sparse stand-in for the Pile
python tools/time_data.py prepare FILE.jsonl TOKENIZER N   m2m prepare with N workers
"""

import argparse
import json
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

from mamba2_megatron.data.prepare.encode import Encoder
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
    """The whole command, start-up included."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "mamba2_megatron", "prepare", str(source)]
        command += ["--output", f"{scratch}/out", "--tokenizer", tokenizer, f"--workers={workers}"]
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - began
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        corpus = open_corpus(f"{scratch}/out")

    return {
        "tokens": corpus.token_count,
        "wall_s": seconds,
        "cpu_s": usage.ru_utime + usage.ru_stime,
        "largest_process_mb": usage.ru_maxrss / 1024,
    } | _time_worker(Options([str(source)], Path(), tokenizer))


def _time_worker(options: Options) -> dict:
    """In turns, block by block, so that other load on the machine weighs on both alike."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    encoder = Encoder(load_tokenizer(options.tokenizer), options)
    whole = bare = 0.0
    for block in islice(read_blocks(find_inputs(options)[0], options), 100):
        texts = [json.loads(line)["text"] for _, line in block.rows]
        began = time.process_time()
        encoder(block)
        between = time.process_time()
        encoder.tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
        whole += between - began
        bare += time.process_time() - between
    return {"tokenizer_share_of_worker": bare / whole}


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
