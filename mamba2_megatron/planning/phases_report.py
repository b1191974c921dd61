"""The plan of a run with phases, in words or as JSON."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from mamba2_megatron.config.schema import Choices, Config
from mamba2_megatron.estimation.hardware import GIB
from mamba2_megatron.model.size import parameter_count
from mamba2_megatron.planning.phases import CommonLayout, PhasedPlan, PhasePlan
from mamba2_megatron.planning.report import assumptions, rounded, table

Command = Callable[[Config], str]  # that would start the run with these settings

COLUMNS = "dp", "tp", "cp", "pp", "most GiB", "GPU-hours", "with"


def as_text(plan: PhasedPlan, command: Command, rows: int) -> str:
    sections = [_run(plan), *(_phase(phase, plan.gpus) for phase in plan.phases)]
    sections += [_layouts(plan, command, rows), assumptions(plan.config, plan.gpus, plan.cluster)]
    return "\n\n".join("\n".join(lines) for lines in sections)


def as_json(plan: PhasedPlan, command: Command, rows: int) -> dict[str, Any]:
    def phase(part: PhasePlan) -> dict[str, Any]:
        (phase, steps, tokens), given = part.stretch, part.given
        return {
            "phase": phase.number,
            "settings": phase.settings(),
            "first_step": steps.start,
            "steps": len(steps),
            "tokens": tokens,
            "epochs": part.epochs,
            "problem": part.problem,
            "given": given
            and Choices.of(given.work.config)._asdict()
            | {"memory_bytes": given.memory.total, "step_seconds": given.time.total},
        }

    def layout(found: CommonLayout) -> dict[str, Any]:
        return {
            "parallel": asdict(found.config.parallel) | {"dp": found.config.parallel.dp(plan.gpus)},
            "memory_bytes": found.memory_bytes,
            "gpu_hours": found.hours * plan.gpus,
            "command": command(found.config),
        }

    return {
        "gpus": plan.gpus,
        "cluster": asdict(plan.cluster),
        "parameters": parameter_count(plan.config.model),
        "tokens": plan.phases[-1].stretch.tokens,
        "epochs": plan.phases[-1].epochs,
        "steps_done": plan.steps_done,
        "problem": plan.problem,
        "phases": [*map(phase, plan.phases)],
        "layouts": [*map(layout, plan.layouts[:rows])],
    }


def _run(plan: PhasedPlan) -> Iterator[str]:
    config, card = plan.config, plan.cluster.card
    layout = config.parallel
    yield (
        f"Model:   {parameter_count(config.model):,} parameters in "
        f"{len(config.model.pattern)} layers, {config.train.precision}"
    )
    yield f"Tokens:  {plan.phases[-1].stretch.tokens:,} in {config.train.steps:,} steps"
    if plan.steps_done or config.last_step < config.train.steps:
        yield f"To go:   step {plan.steps_done:,} to {config.last_step:,}, in {config.run.dir}"
    yield f"GPUs:    {plan.gpus} x {card.name} with {card.memory_gib:g} GiB"
    ep = f", ep {layout.ep}" * (layout.ep > 1)
    yield f"Given:   dp {layout.dp(plan.gpus)}, tp {layout.tp}, cp {layout.cp}, pp {layout.pp}{ep}"


def _phase(part: PhasePlan, gpus: int) -> Iterator[str]:
    yield f"Phase {part.stretch.phase.number}: {part.stretch}"
    epochs = ", ".join(f"{rounded(n)} of {name}" for name, n in (part.epochs or {}).items())
    yield f"  By its end: {part.stretch.tokens:,} tokens"
    yield f"  Epochs: {epochs or 'unknown, as the data was not opened'}"
    if given := part.given:
        hours = len(part.stretch.steps) * given.time.total / 3600
        yield f"  {given.memory.total / GIB:.1f} GiB per GPU, at {Choices.of(given.work.config)}"
        yield (
            f"  {rounded(given.time.total)} s a step: {rounded(hours)} hours, or "
            f"{rounded(hours * gpus)} GPU-hours"
        )
    if part.problem or not given:
        yield f"  {part.problem or 'There is no estimate for this engine or these layers.'}"


def _layouts(plan: PhasedPlan, command: Command, rows: int) -> Iterator[str]:
    def row(found: CommonLayout) -> list[str]:
        layout = found.config.parallel
        also = {
            f"ep={layout.ep}": layout.ep > 1,
            "sp": layout.sp,
            f"interleave={layout.interleave}": layout.interleave > 1,
            f"shard_within={layout.shard_within}": layout.shard_within,
        }
        return [
            *map(str, (layout.dp(plan.gpus), layout.tp, layout.cp, layout.pp)),
            f"{found.memory_bytes / GIB:.1f}",
            rounded(found.hours * plan.gpus),
            " ".join(name for name, applies in also.items() if applies),
        ]

    if not plan.layouts:
        yield "No layout was found for all the phases that are left. With train.stop_at at the end"
        yield "of a phase, the next can have another layout."
        return
    yield "Layouts that fit every phase, best first:"
    yield from table([COLUMNS, *map(row, plan.layouts[:rows])])
    yield from ("", "Run the best with:", f"  {command(plan.layouts[0].config)}")
