"""Inputs for the data tests, and megatron-core's own builder and reader as the oracle."""

import argparse
import json
import random
import warnings

import numpy as np

from mamba2_megatron.cli import prepare as command
from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.data.training_data import TrainingData


def megatron():
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets import indexed_dataset
    return indexed_dataset


def write_with_megatron(prefix, documents, dtype=np.uint16):
    """A document is a list of tokens, or a tuple of such lists: its sequences."""
    builder = megatron().IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for document in documents:
        sequences = document if isinstance(document, tuple) else (document,)
        builder.add_document([t for s in sequences for t in s], [len(s) for s in sequences])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def read_with_megatron(prefix):
    dataset = megatron().IndexedDataset(str(prefix))
    return [dataset[i].tolist() for i in range(len(dataset))]


def read_texts(prefix):
    """The documents of files that the byte tokenizer made."""
    documents = read_with_megatron(prefix)
    assert all(document[-1] == 256 for document in documents)
    return [bytes(document[:-1]).decode() for document in documents]


def load(train, valid=(), seed=0, vocab_size=65_536, seq_len=8, **settings):
    train = [entry if isinstance(entry, int | float) else str(entry) for entry in train]
    config = DataConfig(train, [str(prefix) for prefix in valid], seq_len, **settings)
    return TrainingData(config, seed, vocab_size)


def some_texts(count, words=12, seed=0):
    rng = random.Random(seed)
    vocabulary = ["state", "space", "naïve", "模型", "🐍", "\n", '"', "\u2028", "  "]
    return [
        f"{i} " + " ".join(rng.choices(vocabulary, k=rng.randint(1, words))) for i in range(count)
    ]


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def prepare(output, *arguments):
    """`m2m prepare`, with the byte tokenizer and one worker unless the arguments say otherwise."""
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    defaults = ["--output", output, "--tokenizer", "bytes", "--workers", "1"]
    command.run(parser.parse_args(map(str, [*defaults, *arguments])))
    return output
