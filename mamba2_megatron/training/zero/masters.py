"""Between DeepSpeed's fp32 partitions and the named tensors of a checkpoint.

A partition cuts through rows, so no box describes it. Each parameter passes through its whole
form on every rank instead, one at a time. `key` names a tensor of the optimizer's state, or is None
for the weights.
"""

from collections.abc import Callable, Iterator, Mapping

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils
from torch import Tensor, nn

from mamba2_megatron.checkpoint.shards import Box, Piece, StoredTensors
from mamba2_megatron.optim.groups import OptimizerGroup
from mamba2_megatron.parallel.param_spec import ParamSpec
from mamba2_megatron.training.zero.model import ZeroModel, views


class Masters:
    """Every method is collective."""

    def __init__(
        self,
        model: ZeroModel,
        groups: Mapping[nn.Parameter, OptimizerGroup],
        engine: deepspeed.DeepSpeedEngine,
    ) -> None:
        self._model = model
        self._device = engine.device
        self._weights = [(parameter, None) for parameter in groups]
        self._state = [(p, key) for p, group in groups.items() for key in group.kind.state_names]
        self._zero_3 = engine.zero_optimization_partition_weights()
        if not self._zero_3:
            # Left to itself, DeepSpeed finds each parameter's state only after a first update.
            engine.optimizer._lazy_init_hp_params_optimizer_state()

    def pieces(self, *, of_state: bool) -> Iterator[tuple[str, Piece]]:
        """This rank's share of each tensor's rows, gathered when its turn comes."""
        for parameter, key in self._state if of_state else self._weights:
            for name, view in self._named(parameter, _get(parameter, key), key).items():
                yield name, _own_rows(view)

    def gradient_pieces(self) -> Iterator[tuple[str, Tensor]]:
        """As `pieces`, between the backward pass and the update."""
        for parameter, _ in self._weights:
            whole = utils.safe_get_full_grad(parameter)
            for name, view in self._named(parameter, whole).items():
                yield name, _own_rows(view).values

    def load(self, whole: Callable[[ParamSpec], Tensor]) -> None:
        for parameter, parts in self._model.parts.items():
            values = self._zeros_like(parameter)
            for part, view in zip(parts, self._named(parameter, values).values(), strict=True):
                view.copy_(whole(part))
            self._set(parameter, values)
        self.refresh_exact()

    def restore(self, stored: StoredTensors, *, of_state: bool) -> None:
        """Each rank reads a share of the rows, so the disk gives each byte once."""
        for parameter, key in self._state if of_state else self._weights:
            values = self._zeros_like(parameter)
            named = self._named(parameter, values, key)
            stored.fill({name: _own_rows(view) for name, view in named.items()})
            dist.all_reduce(values)
            self._set(parameter, values, key)
        self.refresh_exact()

    def refresh_exact(self) -> None:
        for flat, values in self._model.exact.items():
            values.copy_(_get(flat))

    def _named(
        self, parameter: nn.Parameter, values: Tensor, key: str | None = None
    ) -> dict[str, Tensor]:
        suffix = f"/{key}" if key else ""
        return views(values, {p.name + suffix: p.shape for p in self._model.parts[parameter]})

    def _zeros_like(self, parameter: nn.Parameter) -> Tensor:
        return torch.zeros(getattr(parameter, "ds_shape", parameter.shape), device=self._device)

    @torch.no_grad()
    def _set(self, parameter: nn.Parameter, values: Tensor, key: str | None = None) -> None:
        if not key:
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.copy_(values)
        if self._zero_3:
            # ZeRO 3's own setter of whole tensors fails unless the ranks divide their size.
            ranks = dist.get_world_size()
            values = F.pad(values.view(-1), (0, -values.numel() % ranks)).view(ranks, -1)
            values = values[dist.get_rank()]
            weight, state = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
        else:
            weight, state = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if key:
            state(parameter, values, key)
        else:
            weight(parameter, values)


@torch.no_grad()
def _get(parameter: nn.Parameter, key: str | None = None) -> Tensor:
    if key:
        return utils.safe_get_full_optimizer_state(parameter, key)
    return utils.safe_get_full_fp32_param(parameter)


def _own_rows(whole: Tensor) -> Piece:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    start, stop = (len(whole) * n // ranks for n in (rank, rank + 1))
    rows, offset = whole[start:stop], (start, *[0] * (whole.ndim - 1))
    return Piece(Box(tuple(whole.shape), offset, tuple(rows.shape)), rows)
