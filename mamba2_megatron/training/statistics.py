"""The extra losses and the layers' statistics, added up over a step's micro-batches and ranks."""

import math
import re
from collections.abc import Mapping
from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.model.language_model import LanguageModel

AUX_LOSS = "aux_loss"
Z_LOSS = "z_loss"
MOST_ENTRIES_LOGGED = 16


class LayerStatistics:
    """They lie in one buffer at a fixed address. A model that has none pays nothing.

    Attributes:
        values: by name. After `finish`, they are means over the tokens of the global batch.
        totals: all of those, end to end.
    """

    def __init__(self, model: LanguageModel, device: torch.device, has_z_loss: bool) -> None:
        shapes = {
            f"{block.prefix}.{name}": shape
            for block in model.blocks
            for name, shape in block.mixer.statistic_shapes.items()
        }
        has_aux_loss = any(block.mixer.has_aux_loss for block in model.blocks)
        losses = [AUX_LOSS] * has_aux_loss + [Z_LOSS] * has_z_loss
        self._loss_count = len(losses)
        shapes = dict.fromkeys(losses, ()) | shapes
        sizes = [math.prod(shape) for shape in shapes.values()]
        self.totals = torch.zeros(sum(sizes), device=device)
        runs = self.totals.split(sizes) if shapes else ()
        self.values = {name: run.view(shapes[name]) for name, run in zip(shapes, runs, strict=True)}
        # Without sequence parallelism, each tensor-parallel rank counts the same tokens.
        self._copies = 1 if model.tp.sequence else model.tp.size

    def begin(self) -> None:
        if self.values:
            self.totals.zero_()

    def add(self, aux_loss: Tensor | None, statistics: Mapping[str, Tensor] | None) -> None:
        """Of one micro-batch. The loss is weighted already, and the rest are plain sums."""
        if aux_loss is not None:
            self.values[AUX_LOSS].add_(aux_loss.detach())
        for name, value in (statistics or {}).items():
            self.values[name].add_(value)

    def add_z_loss(self, z_loss: Tensor) -> None:
        """Weighted, and summed over this rank's tokens of one micro-batch."""
        self.values[Z_LOSS].add_(z_loss)

    def finish(self, own_tokens: int, data_ranks: int) -> None:
        """Each of the `data_ranks` data- and context-parallel ranks has seen `own_tokens`."""
        if not self.values:
            return
        self.totals[self._loss_count :] /= own_tokens
        if dist.is_initialized():
            dist.all_reduce(self.totals)
        self.totals /= data_ranks * self._copies

    def of_layer(self, prefix: str) -> dict[str, Tensor]:
        ours = (name for name in self.values if name.startswith(f"{prefix}."))
        return {name.removeprefix(f"{prefix}."): self.values[name] for name in ours}

    def as_floats(self) -> dict[str, float]:
        """This waits for the device."""
        return self.named(self.totals.tolist())

    def named(self, totals: list[float]) -> dict[str, float]:
        """A vector gives NAME.min and NAME.max, and a short one its entries too, as NAME.0."""
        row = {}
        remaining = iter(totals)
        for name, value in self.values.items():
            entries = list(islice(remaining, value.numel()))
            if value.shape == ():
                row[name] = entries[0]
                continue
            if len(entries) <= MOST_ENTRIES_LOGGED:
                row |= {f"{name}.{number}": entry for number, entry in enumerate(entries)}
            row |= {f"{name}.min": min(entries), f"{name}.max": max(entries)}
        return row


def by_layer(row: Mapping[str, float]) -> dict[str, float]:
    """A result of `named`, with the keys of stats.jsonl: layers.3.load.max as load_max/layers.3."""
    matches = (re.fullmatch(r"(layers\.\d+)\.(?!.*\.\d+$)(.*)", key) for key in row)
    return {f"{m[2].replace('.', '_')}/{m[1]}": row[m[0]] for m in matches if m}
