"""One source's place in its own endless order of samples."""

from dataclasses import dataclass, replace
from typing import Self

from mamba2_megatron.data.order import shuffle
from mamba2_megatron.data.source import SourceRecord


@dataclass(frozen=True)
class Cursor:
    """Each epoch is a new shuffle of all the samples. Positions count on through the epochs.

    Checkpoints and run folders store these fields by name.
    """

    source: SourceRecord
    seq_len: int
    stream: int  # gives sources that share a seed different shuffles
    seeds: tuple[tuple[int, int], ...]  # each seed after the position from which it holds
    position: int = 0  # of the next sample to read

    @property
    def epoch_size(self) -> int:
        return self.source.sample_count(self.seq_len)

    @property
    def epochs(self) -> float:
        return self.position / self.epoch_size

    @property
    def seed(self) -> int:
        return self.seeds[-1][1]

    def sample_at(self, position: int) -> int:
        """The number, within the source, of the sample at `position` of its order."""
        size = self.epoch_size
        epoch, place = divmod(position, size)
        for since, seed in reversed(self.seeds):
            if since > position:
                continue
            key = f"{seed}/{self.stream}/{epoch}"
            read = since - epoch * size
            if read <= 0:
                break
            # This seed came in mid-epoch, and shuffles only what the earlier ones had left unread.
            place = read + shuffle(place - read, size - read, f"{key}/{read}")
        return shuffle(place, size, key)

    def with_seed(self, seed: int) -> Self:
        """The same samples are left in this epoch, in another order."""
        if seed == self.seed:
            return self
        return replace(self, seeds=(*self.seeds, (self.position, seed)))

    def with_seq_len(self, seq_len: int) -> Self:
        """As far into the same epoch. The samples are cut anew, so some text will come again."""
        if seq_len == self.seq_len:
            return self
        epoch, place = divmod(self.position, self.epoch_size)
        size = self.source.sample_count(seq_len)
        position = epoch * size + min(convert_length(place, self.seq_len, seq_len), size)
        return replace(self, seq_len=seq_len, seeds=((0, self.seed),), position=position)


def convert_length(samples: int, old_seq_len: int, new_seq_len: int) -> int:
    """How many samples of the new length hold as many tokens, rounded up."""
    return -(-samples * old_seq_len // new_seq_len)
