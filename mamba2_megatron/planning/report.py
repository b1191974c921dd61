"""A plan in words, or as JSON."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from mamba2_megatron.config.schema import Config
from mamba2_megatron.estimation import hardware
from mamba2_megatron.estimation.estimate import Estimate
from mamba2_megatron.estimation.hardware import GIB, Cluster
from mamba2_megatron.estimation.links import NETWORK_EFFICIENCY, nvlink_efficiency
from mamba2_megatron.estimation.traffic import Network
from mamba2_megatron.model.size import flops_per_token, parameter_count
from mamba2_megatron.planning.plan import Plan

Command = Callable[[Estimate], str]  # that would start the run on a layout

AXES = {
    "tp": "tp",
    "cp": "cp",
    "pp": "pp",
    "shards": "dp",
    "replicas": "dp, among replicas",
    "ep": "ep, if routing is even",
    "expert_shards": "dp, for the experts",
}
COLUMNS = (
    "dp",
    "tp",
    "cp",
    "pp",
    "micro-batch",
    "recompute",
    "GiB",
    "step s",
    "comm.",
    "MFU",
    "GPU-hours",
    "with",
)


def as_text(plan: Plan, command: Command, rows: int) -> str:
    return "\n\n".join("\n".join(lines) for lines in _sections(plan, command, rows))


def as_json(plan: Plan, command: Command, rows: int) -> dict[str, Any]:
    def figures(estimate: Estimate) -> dict[str, Any]:
        work, memory, time = estimate.work, estimate.memory, estimate.time
        totals = {name: getattr(memory, name) for name in ("allocated", "reserved", "total")}
        return {
            "parallel": asdict(work.layout) | {"dp": work.dp, "keep_gathered": work.keep_gathered},
            "micro_batch": work.micro_batch,
            "recompute": work.recompute,
            "memory_bytes": asdict(memory) | totals,
            "bytes_sent": estimate.bytes_sent(),
            "step_seconds": asdict(time) | {"compute": time.compute, "total": time.total},
            "mfu": _mfu(estimate),
            "gpu_hours": plan.hours(estimate) * plan.gpus,
            "command": command(estimate),
        }

    config = plan.config
    return {
        "gpus": plan.gpus,
        "cluster": asdict(plan.cluster),
        "parameters": parameter_count(config.model),
        "tokens": config.train.steps * config.tokens_per_step,
        "epochs": plan.epochs,
        "steps_done": plan.steps_done,
        "problem": plan.problem,
        "given": plan.given and figures(plan.given),
        "layouts": [figures(estimate) for estimate in plan.layouts[:rows]],
    }


def _sections(plan: Plan, command: Command, rows: int) -> Iterator[Iterable[str]]:
    yield _run(plan)
    if plan.without_cost:
        yield [f"There is no estimate for a model with {plan.without_cost}."]
        return
    if plan.given:
        yield from (_given(plan, plan.given), _memory(plan.given), _time(plan.given))
        if plan.gpus > 1:
            yield _traffic(plan.given)
    elif (engine := plan.config.parallel.engine) != "torch":
        yield [f"There is no estimate for parallel.engine={engine}. What follows is for torch."]
    if plan.layouts:
        yield _layouts(plan, rows)
        yield ["Run the best with:", f"  {command(plan.layouts[0])}"]
    else:
        yield ["No layout fits. Try another number of GPUs, or a shorter data.seq_len."]
    yield assumptions(plan.config, plan.gpus, plan.cluster)


def _run(plan: Plan) -> Iterator[str]:
    config, train, card = plan.config, plan.config.train, plan.cluster.card
    yield (
        f"Model:   {parameter_count(config.model):,} parameters in "
        f"{len(config.model.pattern)} layers, {train.precision}"
    )
    yield (
        f"Tokens:  {train.steps * config.tokens_per_step:,} in {train.steps:,} steps of "
        f"{train.global_batch} x {config.data.seq_len}"
    )
    if plan.epochs is None:
        yield "Epochs:  unknown, as the data was not opened"
    else:
        yield "Epochs:  " + ", ".join(f"{rounded(n)} of {name}" for name, n in plan.epochs.items())
        if not config.data.train:
            yield "         data.train is not set, so this is the built-in corpus"
    if plan.steps_done or config.last_step < train.steps:
        yield f"To go:   step {plan.steps_done:,} to {config.last_step:,}, in {config.run.dir}"
    nodes = f", {plan.cluster.gpus_per_node} to a node" * (plan.gpus > plan.cluster.gpus_per_node)
    yield f"GPUs:    {plan.gpus} x {card.name} with {card.memory_gib:g} GiB{nodes}"


def _given(plan: Plan, estimate: Estimate) -> Iterator[str]:
    work, hours = estimate.work, plan.hours(estimate)
    layout, speed = work.layout, plan.config.tokens_per_step / estimate.time.total
    yield (
        f"As given: dp {work.dp}, tp {layout.tp}{' with sp' * work.sp}, cp {layout.cp}, "
        f"pp {layout.pp}, {f'ep {layout.ep}, ' * (layout.ep > 1)}"
        f"{work.micro_batches} micro-batch(es) of {work.micro_batch}, "
        f"recompute {work.recompute}{'' if work.keep_gathered else ', keep_gathered=false'}"
    )
    yield f"  {rounded(speed)} tokens/s, at an MFU of {_mfu(estimate):.0%}"
    yield f"  {rounded(hours)} hours, or {rounded(hours * plan.gpus)} GPU-hours"


def _memory(estimate: Estimate) -> Iterator[str]:
    memory = estimate.memory
    verdict = "may just fit" if estimate.memory_share <= 1 else "does not fit"
    if memory.total <= estimate.work.cluster.card.usable_bytes:
        verdict = "fits"
    yield f"Memory per GPU: {memory.total / GIB:.1f} GiB, which {verdict}"
    parts = {
        "master weights and optimizer": memory.state,
        "working copies of the weights": memory.working_copies,
        "gradients": memory.gradients,
        "activations": memory.activations,
        "scratch and transfer buffers": memory.buffers,
        "idle in torch's allocator": memory.idle,
        "CUDA and NCCL themselves": memory.runtime,
    }
    yield from (f"  {size / GIB:7.1f}  {name}" for name, size in parts.items())
    yield (
        f"  torch would report a peak of {memory.allocated / GIB:.1f} GiB allocated, "
        f"and {memory.reserved / GIB:.1f} reserved"
    )


def _time(estimate: Estimate) -> Iterator[str]:
    time = estimate.time
    yield f"Step time: {rounded(time.total)} s, of which {rounded(time.compute)} is compute"
    parts = {
        "kernels": time.kernels,
        "the GPU waiting for Python to launch them": time.launching,
        "communication that they do not hide (an estimate)": time.communication,
        "the pipeline's bubble": time.bubble,
    }
    yield from (f"  {seconds:7.3f}  {name}" for name, seconds in parts.items() if seconds >= 5e-4)
    if time.launching > 0.05 * time.total:
        yield "  Python sets this pace, and may be a third off. Larger micro-batches wait less."


def _traffic(estimate: Estimate) -> Iterator[str]:
    network = Network(estimate.work)
    yield "Bytes sent by a GPU in a step:"
    for axis, size in estimate.bytes_sent().items():
        link = "across nodes" if network.leaves_the_node(axis) else "on NVLink"
        amount = f"{size / 1e9:7.2f} GB" if size >= 1e8 else f"{size / 1e6:7.2f} MB"
        yield f"  {amount}  {AXES[axis]}: {network.ranks(axis)} ranks {link}"


def _layouts(plan: Plan, rows: int) -> Iterator[str]:
    def row(estimate: Estimate) -> list[str]:
        work, layout, time = estimate.work, estimate.work.layout, estimate.time
        also = {
            f"ep={layout.ep}": layout.ep > 1,
            "sp": work.sp,
            f"interleave={layout.interleave}": layout.interleave > 1,
            f"shard_within={layout.shard_within}": layout.shard_within,
            "keep_gathered=false": not work.keep_gathered,
        }
        return [
            *map(str, (work.dp, layout.tp, layout.cp, layout.pp, work.micro_batch)),
            work.recompute,
            f"{estimate.memory.total / GIB:.1f}",
            rounded(time.total),
            f"{time.communication / time.total:.0%}",
            f"{_mfu(estimate):.0%}",
            rounded(plan.hours(estimate) * plan.gpus),
            " ".join(name for name, applies in also.items() if applies),
        ]

    shown = plan.layouts[:rows]
    some = f" ({len(shown)} of {len(plan.layouts)})" * (len(shown) < len(plan.layouts))
    yield f"Layouts that fit, best first{some}:"
    yield from table([COLUMNS, *map(row, shown)])


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Aligned to the right, but for the last column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, last in rows:
        yield "  ".join(["", *map(str.rjust, cells, widths), last]).rstrip()


def assumptions(config: Config, gpus: int, cluster: Cluster) -> Iterator[str]:
    fitted = hardware.FITTED_CARD
    yield "Times are estimates, and leave out start-up, validation and saving."
    if cluster.measured:
        yield from _measurements(cluster)
        if not cluster.card.device_name:
            yield f"An unlisted card is given the memory speed and the peak of an {fitted.name}."
    elif not cluster.card.device_name:
        yield f"An unlisted card is given the speed of an {fitted.name}, so trust only the memory."
    elif cluster.card.name != fitted.name:
        yield f"Compute is scaled from an {fitted.name} by the data sheets."
    if config.train.precision == "fp32":
        yield "No rate was fitted in fp32, so expect it to be slower than this."
    links = []
    if gpus > 1 and "nvlink" not in cluster.measured:
        links.append(f"{cluster.card.nvlink_gbps:g} GB/s on NVLink")
    if gpus > cluster.gpus_per_node and "network" not in cluster.measured:
        links.append(f"{cluster.network_gbps:g} GB/s a GPU across nodes")
    if links:
        yield f"NVIDIA's times for NCCL are assumed, at {' and '.join(links)}."


def _measurements(cluster: Cluster) -> Iterator[str]:
    tflops = cluster.card.tflops * hardware.MATMUL_EFFICIENCY * cluster.compute_speed
    nvlink = cluster.card.nvlink_gbps * nvlink_efficiency(cluster.gpus_per_node)
    network = cluster.network_gbps * NETWORK_EFFICIENCY
    rates = {
        "matmul": f"{rounded(tflops)} TFLOP/s in matmuls",
        "nvlink": f"{rounded(nvlink)} GB/s within a node",
        "network": f"{rounded(network)} GB/s a GPU across nodes",
    }
    yield f"Measured, in {cluster.measured_in}: {', '.join(rates[n] for n in cluster.measured)}."


def _mfu(estimate: Estimate) -> float:
    work, config = estimate.work, estimate.work.config
    flops = flops_per_token(config.model, config.data.seq_len) * config.tokens_per_step
    return flops / (estimate.time.total * work.gpus * work.cluster.card.tflops * 1e12)


def rounded(value: float) -> str:
    """To three digits, since an estimate has no more."""
    value = float(f"{value:.3g}")
    return f"{value:,.0f}" if value >= 100 else f"{value:g}"
