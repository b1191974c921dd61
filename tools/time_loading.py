"""Time loading and exporting a model of tiny layers, so that only the bookkeeping counts.

python tools/time_loading.py --layers 400 --shards 8
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from mamba2_megatron.checkpoint.index import INDEX
from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.shards import Box, Piece, shard_name, write_index, write_shard
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.export import export
from mamba2_megatron.interop.load import load_model
from mamba2_megatron.model.size import param_specs


def write_checkpoint(folder: Path, config: ModelConfig, shards: int) -> None:
    """With each tensor's rows cut among the shards, as FSDP cuts them."""
    pieces: list[dict[str, Piece]] = [{} for _ in range(shards)]
    for part in param_specs(config):
        first = 0
        for shard, rows in enumerate(part.initial(0).chunk(shards)):
            offset = first, *[0] * (rows.ndim - 1)
            pieces[shard][part.name] = Piece(Box(part.shape, offset, tuple(rows.shape)), rows)
            first += len(rows)
    folder.mkdir()
    names = [shard_name("model", shard) for shard in range(shards)]
    files = {name: write_shard(folder / name, own) for name, own in zip(names, pieces, strict=True)}
    files[INDEX] = write_index(folder, files)
    Manifest(0, {"model": asdict(config)}, {}, {}, files).write(folder)


def cpu_seconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return round(time.process_time() - start, 2)


def measure(layers: int, shards: int) -> dict[str, float]:
    config = ModelConfig(pattern="M" * layers, vocab_size=320, d_model=80, d_state=8, head_dim=16)
    with TemporaryDirectory() as temporary:
        checkpoint, exported = Path(temporary, "checkpoint"), Path(temporary, "export")
        write_checkpoint(checkpoint, config, shards)
        return {
            "load_s": cpu_seconds(lambda: load_model(checkpoint)),
            "export_s": cpu_seconds(lambda: export(checkpoint, exported, tokenizer="bytes")),
            "load_export_s": cpu_seconds(lambda: load_model(exported)),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, nargs="+", default=[40, 400])
    parser.add_argument("--shards", type=int, nargs="+", default=[8, 80])
    args = parser.parse_args()
    measure(1, 1)  # pays for the imports
    for layers in args.layers:
        for shards in args.shards:
            print(json.dumps({"layers": layers, "shards": shards, **measure(layers, shards)}))


if __name__ == "__main__":
    main()
