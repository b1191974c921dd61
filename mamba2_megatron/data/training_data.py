"""All that a run reads: the training sources with their weights, and the validation sets."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from mamba2_megatron.config.data import DataConfig, parse_sources
from mamba2_megatron.data.builtin import BUILTIN_NAME, builtin_corpora
from mamba2_megatron.data.corpus import Corpus
from mamba2_megatron.data.mixture import Mixture
from mamba2_megatron.data.order import ORDER_VERSION, whole_weights
from mamba2_megatron.data.samples import Batch, Samples, gather
from mamba2_megatron.data.source import SourceRecord, equal_pairs, short_names
from mamba2_megatron.data.token_files import INDEX, as_prefix, open_corpus
from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.errors import UserError


class TrainingData:
    """The open files. It holds no place in them: a `Mixture` says which samples to read."""

    def __init__(self, config: DataConfig, seed: int, vocab_size: int) -> None:
        weights = parse_sources("data.train", config.train)
        _refuse_weights_that_name_files(config.train)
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
        self._corpora = train + valid
        self.sources = [Samples(corpus, config, vocab_size) for corpus in train]
        self.validation = {
            name: Samples(corpus, config, vocab_size)
            for name, corpus in zip(short_names([c.name for c in valid]), valid, strict=True)
        }
        records = [SourceRecord.of(corpus) for corpus in train]
        _refuse_validating_on(records, valid)
        _refuse_unused_end_token(config.end_token, self._corpora)

        # With no weights, sources count by size, and so finish each epoch together.
        amounts = [w for w in weights.values() if w] or [Fraction(len(s)) for s in self.sources]
        # The order of a new run that has read nothing yet.
        self.mixture = Mixture.from_start(records, whole_weights(amounts), config.seq_len, seed)

    def read(self, samples: range, mixture: Mixture | None = None) -> Batch:
        """The run's `samples`, by a mixture of these sources. By default it is a new run's."""
        mixture = mixture or self.mixture
        index_of = {source.corpus.name: i for i, source in enumerate(self.sources)}
        rows = [
            (index_of[mixture.cursors[cursor].source.prefix], sample)
            for cursor, sample in mixture.locate(samples)
        ]
        batch = gather([(self.sources[i], sample) for i, sample in rows], self._config)
        sources = torch.tensor([i for i, _ in rows], dtype=torch.int64)
        return replace(batch, sources=sources, source_count=len(self.sources))

    def epochs(self, samples: int) -> dict[str, float]:
        """How many times the first `samples` samples of a new run go through each source."""
        return self.mixture.advanced_to(samples).epochs()

    def identity(self) -> dict[str, Any]:
        """What a resumed run must find unchanged, wherever the files have moved."""
        weights = self.mixture.weights
        return {
            "order_version": ORDER_VERSION,
            "tokenizer": self.tokenizer and self.tokenizer.fingerprint,
            "weights": [str(Fraction(weight, sum(weights))) for weight in weights],
            "sources": [
                {key: getattr(source, key) for key in ("tokens", "documents", "content", "digest")}
                for source in self.mixture.sources
            ],
        }

    def check_unchanged(self) -> None:
        """Raise if a token file has changed since it was opened."""
        for corpus in self._corpora:
            corpus.check_unchanged()


def sources_of(identity: dict[str, Any], config: DataConfig) -> list[SourceRecord]:
    """The sources in a result of `TrainingData.identity`, with their prefixes from `config`."""
    prefixes = [str(as_prefix(name)) for name in parse_sources("data.train", config.train)]
    pairs = zip(prefixes or [BUILTIN_NAME], identity["sources"], strict=True)
    return [SourceRecord(prefix, None, **content) for prefix, content in pairs]


def _open(setting: str, prefix: str) -> Corpus:
    try:
        return open_corpus(prefix)
    except UserError as error:
        hint = f"\nFor several sources, add brackets: '{setting}=[{prefix}]'." * ("," in prefix)
        raise UserError(f"{setting}: {error}{hint}") from error


def _refuse_weights_that_name_files(entries: Sequence[Any]) -> None:
    """The settings' parser reads a prefix such as 2023, 2023_01 or 2023.10 as a number."""
    weights = [entry for entry in entries if not isinstance(entry, str)]
    for index in sorted(Path().glob(f"[0-9]*{INDEX}")) if weights else ():
        name = index.stem.partition(".part-")[0]
        try:
            number = float(name)
        except ValueError:
            continue
        if number in weights:
            raise UserError(
                f"data.train is {list(entries)}, which is ambiguous: {name} could be a weight, or "
                f"the token files {index.absolute()}. For the files, write ./{name}. For a weight, "
                "multiply all the weights by 10."
            )


def _refuse_validating_on(train: Sequence[SourceRecord], valid: Sequence[Corpus]) -> None:
    if pairs := equal_pairs([SourceRecord.of(corpus) for corpus in valid], train):
        i, j = pairs[0]
        raise UserError(
            f"{valid[i].name} in data.valid holds the same tokens as {train[j].prefix} in "
            "data.train, so its loss would not be a validation loss. Hold text out with "
            "m2m prepare --valid-share, or leave it out of data.valid."
        )


def _refuse_unused_end_token(end_token: int | None, corpora: Sequence[Corpus]) -> None:
    recorded = {corpus.tokenizer and corpus.tokenizer.end_token for corpus in corpora}
    if end_token is not None and not recorded & {None, end_token}:
        raise UserError(
            f"data.end_token is {end_token}, but {corpora[0].name} ends its documents with "
            f"{recorded.pop()}. Leave the setting out: it is for token files from other tools."
        )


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
        if tokenizer.start_tokens != first.start_tokens:
            raise UserError(
                f"The documents of {first_name} and {name} begin with different start tokens. "
                "Prepare both with one --tokenizer and --overwrite. To add data to a run, give "
                "--tokenizer RUN/checkpoints/step_N/tokenizer."
            )
    return first
