"""Expert parallelism: each rank holds a run of the experts, and the tokens travel to them.

A token goes once to each rank that holds any of its experts. That rank sums its own experts'
outputs, and sends one vector back. The all-to-alls are uneven, so the host must read their sizes:
it waits once in each layer's forward pass.

A round trip has three stages, and a layer does other work between them, while the tokens travel:

    forward:  send -> run_experts -> receive
    backward: send_gradient -> run_experts_backward -> receive_gradient

Each stage runs outside the CUDA graphs. What has a changing size stays inside the `_Trip`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.kernels.moe.passes import ExpertsPass, ExpertWeights, stages_for
from mamba2_megatron.kernels.moe.routes import NOWHERE
from mamba2_megatron.parallel.transfer import RunEagerly

# A rank works on at most this many times the mean load at once, however uneven the routing is.
MOST_LOAD = 2


class _Arriving(NamedTuple):
    """Tensors of all-to-alls that are under way."""

    tensors: list[Tensor]
    works: list[Any]

    def wait(self) -> list[Tensor]:
        for work in self.works:
            work.wait()
        return self.tensors


class _Trip:
    """One micro-batch's tokens in one layer. Each stage reads or fills its arguments."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def send(self, local_experts: int, x: Tensor, choices: Tensor, weights: Tensor) -> None:
        ranks = self._group.size()
        every_rank = torch.arange(ranks, device=x.device, dtype=torch.int32)
        choices_on_rank = (choices[..., None] // local_experts == every_rank).sum(1)  # (T, ranks)
        goes_to_rank = choices_on_rank > 0
        counts = torch.stack([goes_to_rank.sum(0), choices_on_rank.sum(0)], dim=1)
        their_counts = torch.empty_like(counts)
        dist.all_to_all_single(their_counts, counts, group=self._group)
        # Tokens are sorted by rank just as they will be by expert.
        most = len(x) * min(ranks, choices.shape[1])
        self._routes = stages_for(x).sort(every_rank.where(goes_to_rank, NOWHERE), ranks, most)

        self._sent, _, self._received, loads = torch.cat([counts, their_counts], dim=1).T.tolist()
        token_and_rank = self._routes.choice_of_row[: sum(self._sent)]
        self._tokens = token_and_rank // ranks
        # Each copy of a token numbers its choices as the rank that gets it does.
        there = self._rows_of(choices) - (token_and_rank % ranks * local_experts)[:, None]
        there = there.where((there >= 0) & (there < local_experts), NOWHERE)
        routing = torch.cat([self._rows_of(weights), there.to(weights.dtype)], dim=1)
        self._turns = list(_turns(self._received, loads, MOST_LOAD * choices.numel()))
        self._step = max(1, len(x) // 32)
        self._arriving = self._to_experts(self._rows_of(x), routing)

    @torch.no_grad()  # a replay calls it outside autograd's functions
    def run_experts(self, experts: ExpertWeights) -> None:
        x, routing = self._take_arrivals()
        weights, choices = routing.chunk(2, dim=1)
        count = len(experts.out_proj)
        choices = choices.int()
        choices[sum(self._received) :] = NOWHERE  # the padding
        self._passes: list[tuple[slice, ExpertsPass, Tensor | None]] = []
        outputs = []
        for tokens, load in self._turns:
            if len(self._turns) == 1:
                tokens = slice(None)  # with the padding
            rows = _round_up(load, self._step * choices.shape[1])
            routes = stages_for(x).sort(choices[tokens], count, rows)
            work = ExpertsPass(x[tokens], weights[tokens].contiguous(), routes, experts)
            y, hidden = work.forward()
            outputs.append(y)
            self._passes.append((tokens, work, None if self._passes else hidden))
        self._arriving = self._from_experts(_joined(outputs))

    def receive(self, y: Tensor) -> None:
        (rows,) = self._take_arrivals()
        y.copy_(stages_for(y).combine(rows, self._routes))

    def send_gradient(self, dy: Tensor) -> None:
        self._arriving = self._to_experts(self._rows_of(dy))

    @torch.no_grad()
    def run_experts_backward(self, experts: ExpertWeights) -> None:
        (dy,) = self._take_arrivals()
        # Each rank's loss is the mean over its own tokens, and these experts saw every rank's.
        totals = ExpertWeights(*(matrix.grad for matrix in experts))  # type: ignore[arg-type]
        found = []
        while self._passes:
            tokens, work, hidden = self._passes.pop(0)
            found.append(work.input_gradients(dy[tokens], hidden))
            if not self._passes:
                self._arriving = self._from_experts(*map(_joined, zip(*found, strict=True)))
            work.weight_gradients(totals, add=True, scale=1 / self._group.size())

    def receive_gradient(self, dx: Tensor, d_weights: Tensor) -> None:
        for total, rows in zip((dx, d_weights), self._take_arrivals(), strict=True):
            total.copy_(stages_for(total).combine(rows, self._routes))

    def _rows_of(self, by_token: Tensor) -> Tensor:
        """One for each rank that a token goes to, in the order of the ranks."""
        return by_token.index_select(0, self._tokens)

    def _to_experts(self, *rows: Tensor) -> _Arriving:
        return self._start([*rows], self._sent, self._received)

    def _from_experts(self, *rows: Tensor) -> _Arriving:
        return self._start([t[: sum(self._received)] for t in rows], self._received, self._sent)

    def _start(self, tensors: list[Tensor], sent: list[int], received: list[int]) -> _Arriving:
        """What arrives is padded, so that the allocator and the kernels see few different sizes."""
        count = sum(received)
        buffers = [t.new_empty(_round_up(count, self._step), t.shape[1]) for t in tensors]
        works = [
            dist.all_to_all_single(buffer[:count], t, received, sent, self._group, async_op=True)
            for buffer, t in zip(buffers, tensors, strict=True)
        ]
        return _Arriving(buffers, works)

    def _take_arrivals(self) -> list[Tensor]:
        arriving = self._arriving
        del self._arriving
        return arriving.wait()


def _turns(tokens: list[int], loads: list[int], most: int) -> Iterator[tuple[slice, int]]:
    """Runs of the received tokens, from whole ranks, each with its load: its number of choices.

    There is one unless this rank is overloaded. The later turns then keep no activations.
    """
    start = stop = load = 0
    for their_tokens, their_load in zip(tokens, loads, strict=True):
        if load + their_load > most:
            yield slice(start, stop), load
            start, load = stop, 0
        stop += their_tokens
        load += their_load
    yield slice(start, stop), load


def _round_up(count: int, step: int) -> int:
    """Never to zero, which no kernel takes."""
    return max(step, count + -count % step)


def _joined(runs: Sequence[Tensor]) -> Tensor:
    return runs[0] if len(runs) == 1 else torch.cat([*runs])


class ExpertParallel:
    """The ranks that divide the experts.

    Args:
        recomputes: each layer runs forward again, just before its backward pass. All the layers
            then share one trip, which holds only what the latest forward pass left.
    """

    def __init__(self, group: dist.ProcessGroup, run_eagerly: RunEagerly, recomputes: bool) -> None:
        self._new_trip = partial(_Trip, group)
        self._run_eagerly = run_eagerly
        self._shared_trip = _Trip(group) if recomputes else None

    def dispatch(
        self, x: Tensor, choices: Tensor, weights: Tensor, experts: ExpertWeights
    ) -> "Dispatched":
        """Start `routed_experts`. `experts` are this rank's, and their `.grad` is added to."""
        trip = self._shared_trip or self._new_trip()
        return Dispatched(trip, self._run_eagerly, x, choices, weights, experts)


class Dispatched:
    """Call `run_experts` and then `combine`, with other work before each.

    Autograd goes through the stages and that work in the reverse order, which hides its transfers
    too. An empty tensor ties each stage to the next.
    """

    def __init__(
        self,
        trip: _Trip,
        run_eagerly: RunEagerly,
        x: Tensor,
        choices: Tensor,
        weights: Tensor,
        experts: ExpertWeights,
    ) -> None:
        self._trip = trip
        self._run_eagerly = run_eagerly
        self._experts = experts
        self._new_output = new_output = _maker_like(x)
        new_weights = _maker_like(weights)

        def send() -> Tensor:
            run_eagerly(partial(trip.send, len(experts.out_proj)), x, choices, weights)
            return x.new_empty(0)

        def receive_gradient(_: Tensor) -> tuple[Tensor, Tensor]:
            gradients = new_output(), new_weights()
            run_eagerly(trip.receive_gradient, *gradients)
            return gradients

        self._tie = _Stage.apply(send, receive_gradient, x, weights)

    def run_experts(self) -> None:
        trip, run_eagerly, experts = self._trip, self._run_eagerly, self._experts

        def forward() -> Tensor:
            run_eagerly(partial(trip.run_experts, experts))
            return self._tie.new_empty(0)

        def backward(tie: Tensor) -> tuple[Tensor]:
            run_eagerly(partial(trip.run_experts_backward, experts))
            return (tie,)

        self._tie = _Stage.apply(forward, backward, self._tie)

    def combine(self) -> Tensor:
        """The sum of each token's experts, (T, d)."""
        trip, run_eagerly = self._trip, self._run_eagerly

        def receive() -> Tensor:
            y = self._new_output()
            run_eagerly(trip.receive, y)
            return y

        def send_gradient(dy: Tensor) -> tuple[Tensor]:
            run_eagerly(trip.send_gradient, dy.contiguous())
            return (dy.new_empty(0),)

        return _Stage.apply(receive, send_gradient, self._tie)


def _maker_like(t: Tensor) -> Callable[[], Tensor]:
    """Makes empty tensors like `t`, without keeping that alive."""
    return partial(torch.empty, t.shape, dtype=t.dtype, device=t.device)


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[[], Tensor],
        backward: Callable[[Tensor], tuple[Tensor, ...]],
        *inputs: Tensor,
    ) -> Tensor:
        ctx.stage = backward
        # Recomputation runs a layer only as far as the last op that saves a tensor, and only once
        # a saved tensor is asked for. So each stage saves one, and asks for it.
        ctx.save_for_backward(inputs[0].new_empty(0))
        return forward()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        return None, None, *ctx.stage(gradient)
