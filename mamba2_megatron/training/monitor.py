"""Looking inside the layers: every `run.stats_every` steps, and after a step that went wrong.

The step itself is left as it is, with its CUDA graphs. Activations come from a forward pass of
their own, as validation takes one, and the gradients' norms are those that clipping needs anyway.
"""

import math

import torch

from mamba2_megatron.data.samples import Batch
from mamba2_megatron.model.observer import observing, summarise
from mamba2_megatron.training.diagnosis import blame
from mamba2_megatron.training.engine import Engine, StepResult
from mamba2_megatron.training.layer_norms import LayerNorms
from mamba2_megatron.training.metrics import Row
from mamba2_megatron.training.statistics import by_layer


class Monitor:
    """Every method is collective. Rows have keys such as grad_norm/layers.3."""

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self._engine = engine
        self._device = device
        self._norms = LayerNorms(engine, device)
        self._recorded: Row = {}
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
        """After a rollback."""
        self._recorded = {}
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
            sentence += " The loss was not, so look at the LM head, or for a faulty GPU."
        return row | by_layer(result.statistics), sentence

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
