"""This data-parallel rank's rows of each batch, and of the validation sets."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from mamba2_megatron.data.samples import Batch, Samples
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.parallel.mesh import Mesh


class Batches:
    def __init__(self, data: TrainingData, global_batch: int, mesh: Mesh) -> None:
        self._data, self._global_batch = data, global_batch
        self._rank, self._ranks = mesh.dp_rank, mesh.dp_size
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="batches")
        self._ahead: dict[int, Future[Batch]] = {}

    def at(self, sample: int) -> Batch:
        """The batch that starts at `sample`. The one after it is read while the device works."""
        batch = (self._ahead.get(sample) or self._start_reading(sample)).result()
        following = sample + self._global_batch
        self._ahead = {following: self._start_reading(following)}
        return batch

    def of_validation(self, source: Samples, samples: int) -> Iterator[Batch]:
        """The first `samples`, a global batch at a time. The last may leave a rank no rows."""
        for start in range(0, samples, self._global_batch):
            yield source.read(self._share(start, min(self._global_batch, samples - start)))

    def _start_reading(self, sample: int) -> Future[Batch]:
        return self._thread.submit(self._data.read, self._share(sample, self._global_batch))

    def _share(self, start: int, count: int) -> range:
        first, stop = (count * rank // self._ranks for rank in (self._rank, self._rank + 1))
        return range(start + first, start + stop)
