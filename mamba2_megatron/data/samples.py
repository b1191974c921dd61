"""A corpus cut into samples of one length, and samples gathered into batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.data.corpus import Corpus
from mamba2_megatron.data.order import shuffle
from mamba2_megatron.data.source import sample_count, sample_stride
from mamba2_megatron.errors import UserError


@dataclass(frozen=True)
class Batch:
    tokens: torch.Tensor  # (n, T + 1) int64: inputs are [:, :-1], targets [:, 1:]
    documents: torch.Tensor | None  # (n, T) int32: each input's document, from 0 in each row
    sources: torch.Tensor | None = None  # (n,) int64: each row's index in data.train, in training
    source_count: int = 1  # in data.train


@dataclass(frozen=True)
class Samples:
    """Sample i is the T + 1 tokens from i * T on, so each token is a target once."""

    corpus: Corpus
    config: DataConfig
    vocab_size: int

    def __post_init__(self) -> None:
        name = self.corpus.name
        tokenizer = self.corpus.tokenizer
        config = self.config
        if self.corpus.token_count <= config.seq_len:
            raise UserError(
                f"{name} has {self.corpus.token_count:,} tokens, too few for one sample of "
                f"{config.seq_len:,} and its next token. Lower data.seq_len or give it more text."
            )
        if tokenizer and tokenizer.vocab_size > self.vocab_size:
            # As in the presets. An odd size would rule out tensor parallelism, and llama.cpp.
            padded = tokenizer.vocab_size + -tokenizer.vocab_size % 16
            raise UserError(
                f"{name} was made with the tokenizer {tokenizer.name}, whose token ids run to "
                f"{tokenizer.vocab_size - 1}, outside the model's vocabulary of {self.vocab_size}. "
                f"Set model.vocab_size to {padded}, choose a larger preset, or prepare the data "
                "with the model's tokenizer."
            )
        if self.corpus.row_length and config.reset_at_documents and config.end_token is None:
            raise UserError(
                f"The index of {name} marks no documents, which data.reset_at_documents needs. "
                "Set data.end_token to the id that ends them: 0 for Pythia's files."
            )
        self._check_ids(self.corpus.survey.lowest_id, self.corpus.survey.highest_id)

    def __len__(self) -> int:
        return sample_count(self.corpus.token_count, self.corpus.row_length, self.config.seq_len)

    def read(self, positions: range) -> Batch:
        """For validation: one shuffle for every seed, so that the first few stand for all."""
        size = len(self)
        samples = (shuffle(i % size, size, f"fixed/{i // size}") for i in positions)
        return gather([(self, sample) for sample in samples], self.config)

    def start_of(self, sample: int) -> int:
        """Where in the corpus a sample begins."""
        return sample * sample_stride(self.corpus.row_length, self.config.seq_len)

    def tokens_from(self, start: int) -> np.ndarray:
        tokens = self.corpus.read(start, start + self.config.seq_len + 1)
        # The survey saw only some of a large corpus, and a sharded embedding would not complain.
        self._check_ids(tokens.min(), tokens.max())
        return tokens

    def documents_from(self, start: int, inputs: np.ndarray) -> np.ndarray:
        """End tokens mark documents where the id is known, which spares a search of the index."""
        tokenizer = self.corpus.tokenizer
        end_token = tokenizer.end_token if tokenizer else self.config.end_token
        if not self.corpus.end_token_marks_documents:  # it also stands inside them, as in chats
            end_token = None
        is_first = np.zeros(len(inputs), dtype=bool)
        if end_token is not None:
            is_first[1:] = inputs[:-1] == end_token
        if end_token is None or self.corpus.row_length:
            is_first[self.corpus.indexed_starts(start, start + len(inputs))] = True
        is_first[0] = False
        return is_first.cumsum()

    def _check_ids(self, lowest: int, highest: int) -> None:
        if lowest < 0:
            raise UserError(
                f"{self.corpus.name} holds the token id {lowest}, which no vocabulary has. "
                "Copy or prepare it again."
            )
        if highest >= self.vocab_size:
            raise UserError(
                f"{self.corpus.name} holds the token id {highest}, outside the model's vocabulary "
                f"of {self.vocab_size}. Set model.vocab_size to its tokenizer's size (at least "
                f"{highest + 1}), or prepare the data again with the model's tokenizer."
            )


def gather(rows: Sequence[tuple[Samples, int]], config: DataConfig) -> Batch:
    """The batch whose rows are each a source and the number of one of its samples."""
    n = len(rows)
    T = config.seq_len
    tokens = np.empty((n, T + 1), np.int64)
    documents = np.empty((n, T), np.int32) if config.reset_at_documents else None
    for row, (source, sample) in enumerate(rows):
        start = source.start_of(sample)
        tokens[row] = source.tokens_from(start)
        if documents is not None:
            documents[row] = source.documents_from(start, tokens[row, :-1])
    return Batch(
        torch.from_numpy(tokens), None if documents is None else torch.from_numpy(documents)
    )
