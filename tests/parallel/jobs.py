"""A small training run that any layout can do, and the means to compare two of them."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
from torch.distributed.tensor import DTensor

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.parallel import Job, ParallelConfig, check_layout
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.parallel import linear
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_group import local
from mamba2_megatron.training.step import TrainStep
from tests.parallel import traffic

# The vocabulary is no multiple of 16 a rank, so the output projection is padded.
HYBRID = ModelConfig(
    pattern="M*-M",
    vocab_size=104,
    d_model=32,
    d_state=8,
    head_dim=8,
    attn_head_dim=8,
    attn_kv_heads=2,
    attn_conv=4,
    mlp_width=48,
)


@dataclass
class Run:
    model: ModelConfig = field(default_factory=lambda: HYBRID)
    layout: ParallelConfig = field(default_factory=ParallelConfig)
    dp: int = 1
    seq_len: int = 32
    global_batch: int = 8
    micro_batch: int = 2
    steps: int = 1
    packed: bool = True
    precision: str = "fp32"
    recompute: str = "none"
    device: str = "cpu"
    wide: int = linear.WIDE  # lowered, small layers are scheduled as large ones are

    def on(self, layout):
        """The same run on a layout such as "tp=2 sp=1 dp=2 recompute=full"."""
        pairs = (setting.split("=") for setting in layout.split())
        settings = {name: int(value) if value.isdigit() else value for name, value in pairs}
        ours = {name: settings.pop(name) for name in list(settings) if hasattr(self, name)}
        return replace(self, layout=ParallelConfig(**settings), **ours)

    @property
    def world_size(self):
        return self.dp * self.layout.tp * self.layout.cp * self.layout.pp

    def batch(self, step):
        generator = torch.Generator().manual_seed(step)
        n, T = self.global_batch, self.seq_len
        tokens = torch.randint(self.model.vocab_size, (n, T + 1), generator=generator)
        starts = torch.rand(n, T, generator=generator) < 3 / T
        # Documents that start just before, at and just after the middle, and one that fills a row.
        starts[:4] = False
        starts[0, T // 2 - 1] = starts[1, T // 2] = starts[2, T // 2 + 1] = True
        starts[:, 0] = False
        return tokens, starts.cumsum(1).int() if self.packed else None

    def share(self, step, mesh):
        return [t if t is None else t.chunk(self.dp)[mesh.dp_rank] for t in self.batch(step)]

    def scheduling(self):
        return mock.patch.multiple(linear, WIDE=self.wide, WIDE_IN_FP8=self.wide)

    def build(self, **options):
        sizes = {"seq_len": self.seq_len, "micro_batch": self.micro_batch}
        job = Job(self.model, self.world_size, global_batch=self.global_batch, **sizes)
        check_layout(job, self.layout)
        mesh, device = Mesh(self.layout, self.device), torch.device(self.device)
        options = {"precision": self.precision, "recompute": self.recompute, **options}
        return TrainStep(self.model, mesh, device, **sizes, **options)


def boxes(tensors):
    """Each piece with its offsets, as a checkpoint writer sees it."""

    def offsets(t):
        return t.__create_chunk_list__()[0].offsets if isinstance(t, DTensor) else (0,) * t.ndim

    return {name: (offsets(t), local(t).detach().cpu().clone()) for name, t in tensors.items()}


def wake_the_state(part):
    """Initial weights under which the carried state matters."""
    whole = part.initial(0)
    if part.name.endswith("A_log"):
        return whole - 4
    if part.name.endswith("dt_bias"):
        return whole + 3
    if part.name.endswith(("norm.weight", "norm_f.weight", ".D")):
        return whole * torch.linspace(0.5, 1.5, len(whole))
    return whole * 2 if part.part in ("B", "C") else whole


def train(run, **options):
    """Plain gradient descent, since Adam would hide a gradient of the wrong scale."""
    step = run.build(seed=None, **options)
    step.load(wake_the_state)
    masters = [local(p).detach() for p in step.parameters.values()]
    report = {"loss": [], "norm": [], "gradients by step": []}
    for index in range(run.steps):
        recording = traffic.record() if run.device == "cpu" else nullcontext()
        with run.scheduling(), recording as launches:
            loss = step.forward_backward(*run.share(index, step.mesh))
            norm = step.gradient_norm()
        report["loss"].append(loss.item())
        report["norm"].append(norm.item())
        report["launches"] = launches
        report["gradients"] = boxes({name: p.grad for name, p in step.parameters.items()})
        report["gradients by step"].append(report["gradients"])
        for master, parameter in zip(masters, step.parameters.values(), strict=True):
            master -= 0.005 * local(parameter.grad)
    report["weights"] = boxes(step.parameters)
    report["replayed"] = step.graph.is_recorded
    return report


def join(model, boxes_by_rank):
    """Whole tensors from all ranks' pieces. Every entry must be held, and all its copies equal."""
    whole = {part.name: torch.full(part.shape, torch.nan) for part in param_specs(model)}
    for pieces in boxes_by_rank:
        for name, (offsets, piece) in pieces.items():
            if piece.numel():
                index = [slice(at, at + n) for at, n in zip(offsets, piece.shape, strict=True)]
                box = whole[name][tuple(index)]
                assert ((box == piece) | box.isnan()).all(), f"the copies of {name} differ"
                box.copy_(piece)
    assert not [name for name, tensor in whole.items() if tensor.isnan().any()]
    return whole


def errors(model, reports, expected, every_step=False):
    """The relative error of the losses, the norms, and each gradient and weight.

    A gradient is the last step's, or with `every_step` those of all the steps, stacked.
    """

    def whole(some, key):
        if key == "weights" or not every_step:
            return join(model, [report[key] for report in some])
        by_rank = (report["gradients by step"] for report in some)
        steps = [join(model, pieces) for pieces in zip(*by_rank, strict=True)]
        return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}

    found = {}
    for key in ("loss", "norm"):
        assert all(report[key] == reports[0][key] for report in reports), f"ranks differ in {key}"
        found[key] = max(
            abs(a / b - 1) for a, b in zip(reports[0][key], expected[key], strict=True)
        )
    for key in ("gradients", "weights"):
        ours = whole(reports, key)
        for name, theirs in whole([expected], key).items():
            error = (ours[name] - theirs).norm()
            found[f"{key} of {name}"] = (error / theirs.norm()).item() if error else 0.0
    return found


def assert_same_run(model, reports, expected, tolerance=1e-5):
    found = errors(model, reports, expected)
    wrong = {what: error for what, error in found.items() if not error < tolerance}
    assert not wrong, wrong


def assert_same_bits(eager, replayed):
    assert replayed["replayed"] and not eager["replayed"]
    for key in "loss", "norm", "gradients", "weights":
        torch.testing.assert_close(replayed[key], eager[key], rtol=0, atol=0)


def assert_as_accurate(model, reports, one_process, exact, every_step=False, at_most=math.inf):
    """In bf16, a layout may stray from fp32 about as far as one process does, tensor by tensor."""
    allowed = errors(model, [one_process], exact, every_step)
    assert allowed["loss"] < 0.01 and allowed["norm"] < 0.05
    found = errors(model, reports, exact, every_step)
    bounds = {k: min(3 * error + 0.04, at_most) for k, error in allowed.items()}
    wrong = {k: (error, bounds[k]) for k, error in found.items() if not error < bounds[k]}
    assert not wrong, wrong
