"""Looking inside the layers: every `run.stats_every` steps, and after a step that went wrong.

The step itself is left as it is, with its CUDA graphs. Activations come from a forward pass of
their own, as validation takes one, and the gradients' norms are those that clipping needs anyway.
"""

import math
from collections import deque
from pathlib import Path

import torch

from mamba2_megatron.data.samples import Batch
from mamba2_megatron.errors import with_retries
from mamba2_megatron.model.observer import observing, summarise
from mamba2_megatron.training.diagnosis import blame
from mamba2_megatron.training.engine import Engine, StepResult
from mamba2_megatron.training.layer_norms import LayerNorms
from mamba2_megatron.training.metrics import STATS_FILE, Row, read_rows
from mamba2_megatron.training.statistics import by_layer


class Monitor:
    """Every method is collective. Rows have keys such as grad_norm/layers.3.

    Args:
        run_dir: where to find earlier statistics. Only the rank that logs needs them.
    """

    def __init__(self, engine: Engine, device: torch.device, run_dir: Path | None = None) -> None:
        self._engine = engine
        self._device = device
        self._norms = LayerNorms(engine, device)
        self._run_dir = run_dir
        self._recorded = with_retries(self._last_stored, f"read {STATS_FILE}")
        self._last_good: tuple[int, StepResult] | None = None

    def step(self, batch: Batch, lr: float, sample: Batch) -> tuple[StepResult, Row]:
        """Train on `batch`, and describe the layers. Their activations are those of `sample`."""
        activations = self._activations(sample)
        weights = self._norms.of_weights()
        self._norms.keep_weights()
        result = self._engine.step(batch, lr, with_gradient_norms=True)
        updates = self._norms.of_update()
        ratios = {layer: updates[layer] / norm if norm else 0.0 for layer, norm in weights.items()}
        row = self._gradients(result) | _named("weight_norm", weights)
        row |= _named("update_norm", updates) | _named("update_ratio", ratios)
        return result, row | activations | by_layer(result.statistics)

    def went_well(self, step: int, result: StepResult, row: Row) -> None:
        """Keep what a later step may be compared with. This touches no device."""
        self._last_good = step, result
        if row:
            self._recorded = row | {"step": step}

    def forget(self) -> None:
        """After a rollback, once the undone steps have left the run folder's files."""
        self._recorded = with_retries(self._last_stored, f"read {STATS_FILE}")
        self._last_good = None

    def diagnose(self, batch: Batch | None, result: StepResult) -> tuple[Row, str]:
        """The layers as they now are, on all of a step's batch, and a sentence on what is wrong.

        With no batch it leaves out the activations.
        """
        weights = self._norms.of_weights()
        row = self._gradients(result) | _named("weight_norm", weights)
        row |= self._activations(batch) if batch else {}
        before = {}
        if self._last_good:
            step, good = self._last_good
            before = self._gradients(good) | {"step": step}
        sentence = blame([*weights], row, self._recorded, before)
        if batch and not math.isfinite(result.loss) and all(map(math.isfinite, row.values())):
            sentence += " Only the loss is not finite, so look at the LM head, or for a faulty GPU."
        return row | by_layer(result.statistics), sentence

    def _last_stored(self) -> Row:
        """Not a row of `diagnose`, which has no updates, nor one with a value that was lost."""
        rows = read_rows(self._run_dir, STATS_FILE) if self._run_dir else ()
        updated = (row for row in rows if any(key.startswith("update_norm/") for key in row))
        last = deque((row for row in updated if None not in row.values()), maxlen=1)
        return last[0] if last else {}

    def _activations(self, batch: Batch) -> Row:
        with observing(self._engine.language_model) as observers:
            self._engine.total_loss(batch)
        return summarise(observers, self._device)

    def _gradients(self, result: StepResult) -> Row:
        if result.gradient_norms is None:
            return {}
        return _named("grad_norm", self._norms.of(result.gradient_norms))


def _named(name: str, values: dict[str, float]) -> Row:
    return {f"{name}/{layer}": value for layer, value in values.items()}
