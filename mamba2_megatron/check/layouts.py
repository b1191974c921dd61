"""Each parallel axis against one process, and CUDA graphs against none.

The ranks work in small teams side by side. So the time does not grow with the job, and a wrong
result is traced to a few ranks.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from mamba2_megatron.check.grouping import teams
from mamba2_megatron.check.session import Session
from mamba2_megatron.check.trial import (
    Values,
    copied,
    first_difference,
    initial_weight,
    on_layout,
    own_batch,
    relative_errors,
)
from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.training.step import TrainStep

# By the size of a team. Data parallelism takes the ranks that remain.
LAYOUTS = {
    2: {
        "dp=2": ParallelConfig(),
        "tp=2": ParallelConfig(tp=2),
        "tp=2 sp": ParallelConfig(tp=2, sp=True, tp_chunks=4),
        "cp=2": ParallelConfig(cp=2),
        "ep=2": ParallelConfig(ep=2),
        "pp=2": ParallelConfig(pp=2),
        "pp=2 interleave=2": ParallelConfig(pp=2, interleave=2),
    },
    4: {
        "dp=4 shard_within=2": ParallelConfig(shard_within=2),
        "dp=2 tp=2 sp": ParallelConfig(tp=2, sp=True, keep_gathered=False),
        "cp=2 pp=2": ParallelConfig(cp=2, pp=2),
    },
}

# Errors are relative to a tensor's norm, against one process in fp32 on the CPU.
FP32_TOLERANCE = 1e-4
BF16_TOLERANCE = 0.15  # for one process on a GPU
# A layout in bf16 may stray this many times as far as one process does, plus the margin.
BF16_FACTOR = 3
BF16_MARGIN = 0.04

GRAPH_STEPS = 3  # a pipeline runs the first, records the second, and replays the third
LEARNING_RATE = 0.005


class Outcome(NamedTuple):
    steps: list[Values]  # the loss, the gradient norm and every gradient
    replayed: bool


@dataclass
class Findings:
    """This rank's, about one layout."""

    worst_error: float = 0
    fault: str | None = None
    graph_fault: str | None = None


def check_layouts(session: Session, config: Config) -> None:
    """There must be no process group. `config` is for one process."""
    session.begin("the step of one process")
    in_fp32 = replace(config, train=replace(config.train, precision="fp32"))
    exact = _train(in_fp32, Mesh(config.parallel), torch.device("cpu"), steps=1).steps[0]
    found = {}
    allowed = dict.fromkeys(exact, FP32_TOLERANCE)
    if session.on_gpu:
        name = "one process"
        found[name] = Findings()
        limits = dict.fromkeys(exact, BF16_TOLERANCE)
        alone = _compare(session, config, exact, limits, found[name])
        allowed = {key: BF16_FACTOR * error + BF16_MARGIN for key, error in alone.items()}
        _conclude(session, "one GPU against the CPU", found[name])
    else:
        session.meet()
        session.skip("one GPU against the CPU", "needs a GPU")

    for size, layouts in LAYOUTS.items():
        rounds = teams(session.size, size)
        found |= {name: Findings() for name in layouts if rounds}
        for members in rounds:
            session.begin(f"forming teams of {size}")
            with session.in_teams(members) as team:
                for name, layout in layouts.items():
                    session.begin(f"the step at {name}")
                    if team:
                        on_team = on_layout(config, layout, size)
                        _compare(session, on_team, exact, allowed, found[name])
                    session.meet()
        for name in layouts:
            if rounds:
                _conclude(session, f"layout {name}", found[name])
            else:
                session.skip(f"layout {name}", f"needs {size} ranks")

    if session.on_gpu:
        faults = (f"at {name}, {f.graph_fault}" for name, f in found.items() if f.graph_fault)
        detail = f"the same bits, on {len(found)} of the layouts above"
        session.conclude("CUDA graphs against none", next(faults, None), detail)
    else:
        session.skip("CUDA graphs against none", "needs a GPU")


def _conclude(session: Session, name: str, findings: Findings) -> None:
    worst = session.decide(findings.worst_error, max)
    session.conclude(name, findings.fault, f"the loss and every gradient are within {worst:.1e}")


def _compare(
    session: Session, config: Config, exact: Values, allowed: dict[str, float], findings: Findings
) -> dict[str, float]:
    """Add to `findings` what the default process group gets at `config`, and return the errors."""
    mesh = Mesh(config.parallel, session.device.type)
    train = partial(_train, config, mesh, session.device, GRAPH_STEPS if session.on_gpu else 1)
    eager = train()
    errors = relative_errors(eager.steps[0], exact)
    findings.worst_error = max(findings.worst_error, *errors.values())
    if wrong := [name for name, error in errors.items() if not error < allowed[name]]:
        worst = max(wrong, key=errors.__getitem__)
        findings.fault = (
            f"{worst} is off by {errors[worst]:.2g} of its size, where {allowed[worst]:.2g} is "
            f"allowed ({len(wrong)} of {len(errors)} values are wrong)"
        )
    if session.on_gpu:
        graph_fault = _graph_fault(train(cuda_graphs=True), eager)
        findings.graph_fault = findings.graph_fault or graph_fault
    return errors


def _graph_fault(replayed: Outcome, eager: Outcome) -> str | None:
    if not replayed.replayed:
        return "no graph was recorded"
    for step, pair in enumerate(zip(replayed.steps, eager.steps, strict=True), start=1):
        if name := first_difference(*pair):
            return f"{name} differs in step {step}"
    return None


def _train(
    config: Config, mesh: Mesh, device: torch.device, steps: int, cuda_graphs: bool = False
) -> Outcome:
    """With plain gradient descent, so that a graph that keeps old weights shows."""
    config = replace(config, train=replace(config.train, cuda_graphs=cuda_graphs))
    model = TrainStep.of(config, mesh, device)
    model.load(partial(initial_weight, config.model))
    results = []
    for step in range(steps):
        batch = own_batch(config, mesh, step)
        pieces = {
            "the loss": Piece.of(model.forward_backward(batch.tokens, batch.documents)),
            "the gradient norm": Piece.of(model.gradient_norm()),
        }
        for name, parameter in model.parameters.items():
            if not model.weights.parts[name].trainable:
                continue
            assert parameter.grad is not None
            gradient = pieces[f"the gradient of {name}"] = Piece.of(parameter.grad)
            Piece.of(parameter).values.sub_(gradient.values, alpha=LEARNING_RATE)
        results.append(copied(pieces))
    return Outcome(results, model.graph.is_recorded)
