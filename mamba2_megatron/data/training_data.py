"""All that a run reads: one endless, weighted order of training samples, and validation sets."""

from collections.abc import Sequence
from fractions import Fraction
from math import lcm
from pathlib import Path
from typing import Any

from mamba2_megatron.config.data import DataConfig, parse_sources
from mamba2_megatron.data.builtin import builtin_corpora
from mamba2_megatron.data.corpus import Corpus
from mamba2_megatron.data.order import ORDER_VERSION, mix
from mamba2_megatron.data.samples import Batch, Samples, gather
from mamba2_megatron.data.token_files import open_corpus
from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.errors import UserError


class TrainingData:
    """Sample k depends on the seed, the data and k alone, so a run's place is one integer."""

    def __init__(self, config: DataConfig, seed: int, vocab_size: int) -> None:
        weights = parse_sources("data.train", config.train)
        train = [_open("data.train", prefix) for prefix in weights]
        valid = [
            _open("data.valid", prefix) for prefix in parse_sources("data.valid", config.valid)
        ]
        if not train:
            corpus, held_out = builtin_corpora()
            train = [corpus]
            if not valid and held_out.token_count > config.seq_len:
                valid = [held_out]
        self.tokenizer = _shared_tokenizer(train + valid)

        self._config = config
        self.sources = [
            Samples(corpus, config, vocab_size, f"{seed}/{i}") for i, corpus in enumerate(train)
        ]
        # Shuffled too, the same way for every seed, so that the first few samples stand for all.
        self.validation = {
            name: Samples(corpus, config, vocab_size)
            for name, corpus in zip(_short_names(valid), valid, strict=True)
        }

        # With no weights, sources count by size, and so finish each epoch together.
        amounts = [w for w in weights.values() if w] or [Fraction(len(s)) for s in self.sources]
        self.shares = [amount / sum(amounts) for amount in amounts]
        period = lcm(*(share.denominator for share in self.shares))
        self._weights = [int(share * period) for share in self.shares]

    def read(self, samples: range) -> Batch:
        places = (mix(sample, self._weights) for sample in samples)
        rows = [(self.sources[source], position) for source, position in places]
        return gather(rows, self._config)

    def epochs(self, samples: int) -> dict[str, float]:
        """How many times the first `samples` samples go through each source."""
        names = _short_names([source.corpus for source in self.sources])
        return {
            name: float(samples * share / len(source))
            for name, source, share in zip(names, self.sources, self.shares, strict=True)
        }

    def identity(self) -> dict[str, Any]:
        """What a resumed run must find unchanged, wherever the files have moved."""
        return {
            "order_version": ORDER_VERSION,
            "tokenizer": self.tokenizer and self.tokenizer.fingerprint,
            "weights": [str(share) for share in self.shares],
            "sources": [
                {
                    "tokens": source.corpus.token_count,
                    "documents": source.corpus.document_count,
                    "content": source.corpus.survey.digest,
                }
                for source in self.sources
            ],
        }


def _open(setting: str, prefix: str) -> Corpus:
    try:
        return open_corpus(prefix)
    except UserError as error:
        raise UserError(f"{setting}: {error}") from error


def _shared_tokenizer(corpora: Sequence[Corpus]) -> TokenizerRecord | None:
    known = [(corpus.name, corpus.tokenizer) for corpus in corpora if corpus.tokenizer]
    if not known:
        return None
    first_name, first = known[0]
    for name, tokenizer in known[1:]:
        if tokenizer != first and tokenizer.fingerprint != first.fingerprint:
            raise UserError(
                f"{first_name} was made with the tokenizer {first.name} and {name} with "
                f"{tokenizer.name}, whose ids differ. Prepare all of data.train and data.valid "
                "with one tokenizer."
            )
    return first


def _short_names(corpora: Sequence[Corpus]) -> list[str]:
    """File names, or whole prefixes if those would clash."""
    names = [Path(corpus.name).name for corpus in corpora]
    return names if len(set(names)) == len(names) else [corpus.name for corpus in corpora]
