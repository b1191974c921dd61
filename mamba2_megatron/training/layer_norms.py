"""The norm of each layer's weights, gradient and update, from the ranks' pieces of them."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.parallel.piece_norms import PieceNorms
from mamba2_megatron.training.engine import Engine

CHUNK = 2**24  # values, which bounds the scratch memory


def layer_of(weight: str) -> str:
    """layers.N, embedding, norm_f or lm_head."""
    words = weight.split(".")
    return ".".join(words[: 2 if words[0] == "layers" else 1])


class LayerNorms:
    """Every method is collective. The results are by layer, in the order of the forward pass."""

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self._engine = engine
        self._device = device
        specs = engine.language_model.param_specs
        self._layers = {spec.name: layer_of(spec.name) for spec in specs if spec.trainable}
        self._before: dict[str, Tensor] = {}

    def keep_weights(self) -> None:
        """Before a step, for `of_update` after it."""
        place = self._place_for_copies
        self._before = {name: piece.to(place, copy=True) for name, piece in self._pieces()}

    def of_update(self) -> dict[str, float]:
        return self.of(PieceNorms.of_each(self._differences()))

    def of_weights(self) -> dict[str, float]:
        return self.of(PieceNorms.of_each(self._pieces()))

    def of(self, pieces: Iterable[PieceNorms]) -> dict[str, float]:
        squares = dict.fromkeys(self._layers.values(), 0.0)
        for names, norms, counts in pieces:
            for name, norm in zip(names, norms.tolist(), strict=True):
                if name in self._layers:
                    squares[self._layers[name]] += norm * norm * counts
        totals = torch.tensor([*squares.values()], dtype=torch.float64, device=self._device)
        if dist.is_initialized():
            dist.all_reduce(totals)
        return dict(zip(squares, map(math.sqrt, totals.tolist()), strict=True))

    def _pieces(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, piece.flatten()) for name, piece in self._engine.own_weights())

    def _differences(self) -> Iterator[tuple[str, Tensor]]:
        for name, piece in self._pieces():
            chunks = zip(piece.split(CHUNK), self._before.pop(name).split(CHUNK), strict=True)
            yield from ((name, now - before.to(now.device)) for now, before in chunks)

    @cached_property
    def _place_for_copies(self) -> torch.device:
        """The host is slower, but a run that fills its GPU must not fail for this."""
        if self._device.type != "cuda":
            return self._device
        free, _ = torch.cuda.mem_get_info(self._device)
        needed = sum(piece.nbytes for _, piece in self._pieces())
        return self._device if needed < free / 2 else torch.device("cpu")
