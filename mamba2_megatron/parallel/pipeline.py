"""Pipeline parallelism: where to cut the layers, and running the stages in their order."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.pipeline_schedule import Pass, Tick, receive_slots, schedule
from mamba2_megatron.parallel.transfer import connect, exchange, exchange_all

# (stage, micro-batch number, what it received) -> what it sends on. The model's ends receive None.
RunPass = Callable[[int, int, Tensor | None], Tensor | None]


def balance(costs: list[int], stages: int) -> list[range]:
    """Cut `costs` into consecutive runs, none empty, to minimise the largest run's cost."""
    before = [0, *accumulate(costs)]
    dearest = max(costs)

    @cache
    def best(start: int, runs: int) -> tuple[int, int, tuple[range, ...]]:
        """The largest cost, the sum of squares (which evens out the rest), and the runs."""
        if runs == 1:
            cost = before[-1] - before[start]
            return cost, cost**2, (range(start, len(costs)),)
        # Some cut has no run dearer than this, so only a few stops are worth trying.
        limit = (before[-1] - before[start]) // runs + dearest
        first = max(start + 1, bisect_left(before, before[-1] - limit * (runs - 1)))
        last = min(len(costs) - runs + 1, bisect_right(before, before[start] + limit) - 1)
        options = []
        for stop in range(first, last + 1):
            cost, (largest, squares, rest) = before[stop] - before[start], best(stop, runs - 1)
            options.append((max(cost, largest), cost**2 + squares, (range(start, stop), *rest)))
        return min(options, key=lambda option: option[:2])

    return list(best(0, stages)[2])


class Pipeline:
    """Runs this rank's stages over the micro-batches of a step.

    Stage s is on pipeline rank s mod pp, so `interleave` is Megatron's virtual pipeline size.
    Stages pass the fp32 residual. Its buffers do not grow with the number of micro-batches.
    """

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._device = device
        self._rank = mesh.pp_rank
        self._ranks = mesh.config.pp
        self._interleave = mesh.config.interleave
        self._before = (self._rank - 1) % self._ranks
        self._after = (self._rank + 1) % self._ranks
        self.n_stages = self._ranks * self._interleave
        self.stages = range(self._rank, self.n_stages, self._ranks)
        self._group = None if mesh.pp is None else mesh.pp.get_group()
        if self._group is not None:
            connect(self._group, device)
        self._planned: tuple[object, ...] = ()

    def forward_backward(
        self, forward: RunPass, backward: RunPass, micro_batches: int, shape: tuple[int, ...]
    ) -> None:
        """The passes always come in the same order, and receive at the same addresses."""
        if self._group is None:
            for number in range(micro_batches):
                forward(0, number, None)
                backward(0, number, None)
            return
        if self._planned != (micro_batches, shape):
            self._plan(micro_batches, shape)
        for tick, following in zip(self._ticks, [*self._ticks[1:], Tick(None, None)], strict=True):
            exchange_all(self._group, self._run(tick, forward, backward), self._receives(following))

    def forward(
        self, run_stage: Callable[[int, Tensor | None], Tensor], shape: tuple[int, ...]
    ) -> None:
        """One micro-batch of any size, with no backward pass."""
        for stage in self.stages:
            residual = None
            if self._group is not None and stage > 0:
                residual = torch.empty(shape, device=self._device)
                exchange(self._group, receive=(residual, self._before))
            output = run_stage(stage, residual)
            if self._group is not None and stage < self.n_stages - 1:
                exchange(self._group, send=(output, self._after))

    def _plan(self, micro_batches: int, shape: tuple[int, ...]) -> None:
        self._ticks = schedule(self._rank, self._ranks, self._interleave, micro_batches)
        slots = receive_slots(self._ticks)
        buffers = {slot: torch.empty(shape, device=self._device) for slot in set(slots.values())}
        self._residuals: dict[Pass | None, Tensor] = {
            each: buffers[slot] for each, slot in slots.items()
        }
        # A gradient is used in the tick after it arrives, so all share one buffer.
        backwards = (tick.backward for tick in self._ticks)
        receiving = [each for each in backwards if each and each.stage < self.n_stages - 1]
        self._gradients: dict[Pass | None, Tensor] = {}
        if receiving:
            self._gradients = dict.fromkeys(receiving, torch.empty(shape, device=self._device))
        self._planned = micro_batches, shape

    def _run(self, tick: Tick, forward: RunPass, backward: RunPass) -> list[tuple[Tensor, int]]:
        """Return what to send, and to which rank."""
        sends = []
        if tick.forward:
            residual = forward(*tick.forward, self._residuals.get(tick.forward))
            if residual is not None:
                sends.append((residual, self._after))
        if tick.backward:
            gradient = backward(*tick.backward, self._gradients.get(tick.backward))
            if gradient is not None:
                sends.append((gradient.contiguous(), self._before))
        return sends

    def _receives(self, tick: Tick) -> list[tuple[Tensor, int]]:
        receives = []
        if tick.forward in self._residuals:
            receives.append((self._residuals[tick.forward], self._before))
        if tick.backward in self._gradients:
            receives.append((self._gradients[tick.backward], self._after))
        return receives
