"""Pipeline parallelism: where to cut the layers, and torch's schedules to run the stages."""

from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.transfer import connect, exchange

# One pass of (stage, micro-batch number, what it received) -> what it sends on. The two ends of
# the model receive None, or a loss's gradient of 1. The last stage gives its loss.
Pass = Callable[[int, int, Tensor | None], Tensor | None]


def balance(costs: list[int], stages: int) -> list[range]:
    """Cut `costs` into consecutive runs, none empty, to minimise the largest run's cost."""
    before = [0, *accumulate(costs)]

    @cache
    def best(start: int, runs: int) -> tuple[int, int, tuple[range, ...]]:
        """The largest cost, the sum of squares (which evens out the rest), and the runs."""
        if runs == 1:
            cost = before[-1] - before[start]
            return cost, cost**2, (range(start, len(costs)),)
        options = []
        for stop in range(start + 1, len(costs) - runs + 2):
            cost, (largest, squares, rest) = before[stop] - before[start], best(stop, runs - 1)
            options.append((max(cost, largest), cost**2 + squares, (range(start, stop), *rest)))
        return min(options, key=lambda option: option[:2])

    return list(best(0, stages)[2])


class Pipeline:
    """Runs this rank's stages over the micro-batches of a step.

    Stage s is on pipeline rank s mod pp, so `interleave` is Megatron's virtual pipeline size.
    Stages pass the fp32 residual.
    """

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._device = device
        self._ranks = mesh.config.pp
        self.n_stages = self._ranks * mesh.config.interleave
        self.stages = range(mesh.pp_rank, self.n_stages, self._ranks)
        self._group = None if mesh.pp is None else mesh.pp.get_group()
        self._schedules: dict[tuple[object, ...], Callable[[], None]] = {}
        if self._group is not None:
            connect(self._group, device)

    def forward_backward(
        self, forward: Pass, backward: Pass, micro_batches: int, residual_shape: tuple[int, ...]
    ) -> None:
        """The passes always come in the same order."""
        if self._group is None:
            for number in range(micro_batches):
                forward(0, number, None)
                backward(0, number, None)
            return
        key = forward, backward, micro_batches, residual_shape
        if key not in self._schedules:
            self._schedules = {key: self._schedule(*key)}
        self._schedules[key]()

    def forward(
        self, run_stage: Callable[[int, Tensor | None], Tensor], residual_shape: tuple[int, ...]
    ) -> None:
        """One micro-batch of any size, with no backward pass."""
        for stage in self.stages:
            residual = None
            if self._group is not None and stage > 0:
                residual = torch.empty(residual_shape, device=self._device)
                exchange(self._group, receive=(residual, (stage - 1) % self._ranks))
            output = run_stage(stage, residual)
            if self._group is not None and stage < self.n_stages - 1:
                exchange(self._group, send=(output, (stage + 1) % self._ranks))

    def _schedule(
        self, forward: Pass, backward: Pass, micro_batches: int, shape: tuple[int, ...]
    ) -> Callable[[], None]:
        # This import takes a second, which only pipelines need to pay.
        from torch.distributed import pipelining

        # With the shapes declared, torch does not run the model to infer them.
        numbers = torch.arange(micro_batches)
        residual = torch.empty(shape, device="meta", requires_grad=True)
        loss = torch.empty((), device="meta", requires_grad=True)
        stages = [
            pipelining.PipelineStage(
                _Stage(forward, backward, stage),
                stage,
                self.n_stages,
                self._device,
                input_args=numbers[:1] if stage == 0 else residual,
                output_args=loss if stage == self.n_stages - 1 else residual,
                group=self._group,
            )
            for stage in self.stages
        ]
        schedule: pipelining.Schedule1F1B | pipelining.ScheduleInterleaved1F1B
        if len(stages) == 1:
            schedule = pipelining.Schedule1F1B(stages[0], micro_batches, _loss, scale_grads=False)
        else:
            schedule = pipelining.ScheduleInterleaved1F1B(
                [*stages], micro_batches, _loss, scale_grads=False
            )
        inputs = [numbers] if 0 in self.stages else []
        return lambda: schedule.step(*inputs, number=numbers, target=numbers, return_outputs=False)


def _loss(output: Tensor, _target: Tensor) -> Tensor:
    return output


class _Stage(nn.Module):
    """What torch schedules. It is handed only the micro-batch's number, on the CPU."""

    def __init__(self, forward: Pass, backward: Pass, stage: int) -> None:
        super().__init__()
        self.passes = forward, backward
        self.stage = stage

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        forward, backward = (partial(run, self.stage, int(number)) for run in self.passes)
        needs_backward = torch.empty(0, requires_grad=True)  # even where nothing is received
        return _Passes.apply(received if self.stage else None, forward, backward, needs_backward)


class _Passes(torch.autograd.Function):
    """All that the schedule sees of a stage, so that its passes may be replayed."""

    @staticmethod
    def forward(ctx: Any, received: Tensor | None, forward: Any, backward: Any, _: Tensor) -> Any:
        ctx.run_backward = backward
        return forward(received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.run_backward(gradient), None, None, None
