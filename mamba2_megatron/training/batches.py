"""This data-parallel rank's rows of each batch, and of the validation sets."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event

from mamba2_megatron.data.history import Segment
from mamba2_megatron.data.samples import Batch, Samples
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.parallel.mesh import Mesh

# The GPU idles until a step's first kernels are launched, so the reader leaves Python to that.
HEAD_START_SECONDS = 0.005
MOST_OBSERVED_ROWS = 8


def observed_rows(global_batch: int) -> int:
    """How many rows give the per-layer statistics their activations."""
    return math.gcd(global_batch, MOST_OBSERVED_ROWS)


class Batches:
    def __init__(self, data: TrainingData, global_batch: int, mesh: Mesh) -> None:
        self._data = data
        self._global_batch = global_batch
        self._rank = mesh.dp_rank
        self._ranks = mesh.dp_size
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="batches")
        self._ahead: dict[tuple[Segment, int], Future[Batch]] = {}
        self._is_wanted = Event()  # which ends the head start

    def at(self, segment: Segment, step: int) -> Batch:
        """The batch of `step`. The one after it is read while the device works."""
        self._is_wanted.set()
        batch = (self._ahead.get((segment, step)) or self._start_reading(segment, step)).result()
        self._is_wanted.clear()
        self._ahead = {(segment, step + 1): self._start_reading(segment, step + 1)}
        return batch

    def to_observe(self, segment: Segment, step: int) -> Batch:
        """A share of the first few rows of `step`. Which those are does not depend on the layout.

        Every rank needs as many rows as the others, so each share goes to equally many ranks.
        """
        rows = observed_rows(self._global_batch)
        shares = math.gcd(rows, self._ranks)
        start = segment.samples_of(step).start + rows // shares * (self._rank % shares)
        samples = range(start, start + rows // shares)
        self._is_wanted.set()
        return self._thread.submit(self._read, samples, segment).result()

    def of_validation(self, source: Samples, samples: int) -> Iterator[Batch]:
        """The first `samples`, a global batch at a time. The last may leave a rank no rows."""
        for start in range(0, samples, self._global_batch):
            yield source.read(self._share(start, min(self._global_batch, samples - start)))

    def _start_reading(self, segment: Segment, step: int) -> Future[Batch]:
        samples = segment.samples_of(step)
        share = self._share(samples.start, len(samples))
        return self._thread.submit(self._read, share, segment)

    def _read(self, share: range, segment: Segment) -> Batch:
        self._is_wanted.wait(HEAD_START_SECONDS)
        return self._data.read(share, segment.mixture)

    def _share(self, start: int, count: int) -> range:
        first, stop = (count * rank // self._ranks for rank in (self._rank, self._rank + 1))
        return range(start + first, start + stop)
