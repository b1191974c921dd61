"""Faults for a rank of `m2m check` to bring on itself. Pass them with `partial`."""

import os
import signal
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from mamba2_megatron.check import resume, run
from mamba2_megatron.check.trial import SEQ_LEN
from mamba2_megatron.checkpoint.shards import ShardedTensors
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.layers.mamba2 import Mamba2Kind
from mamba2_megatron.model.layers.moe import MoeKind
from mamba2_megatron.parallel import expert
from mamba2_megatron.parallel.param_group import local
from mamba2_megatron.training.step import TrainStep
from tests.training.cpu_graphs import CpuGraphs


def _then(owner, name, action):
    """Call `action(result, *arguments)` after each call of a function."""
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        result = original(*args, **kwargs)
        action(result, *args)
        return result

    setattr(owner, name, wrapper)


def on_node(name):
    os.environ["SLURMD_NODENAME"] = name


def _while_measuring(part, fault):
    """Plant `fault` for one part of the check, and take it out again."""
    original = getattr(run, part)

    def wrapper(session):
        before = torch.mm, dist.batch_isend_irecv
        fault()
        original(session)
        torch.mm, dist.batch_isend_irecv = before

    setattr(run, part, wrapper)


def slow_matmul(calls=10**9):
    """For its first so many calls."""
    delays = (0.02 for _ in range(calls))
    _while_measuring(
        "check_matmul", lambda: _then(torch, "mm", lambda *_: time.sleep(next(delays, 0)))
    )


def wrong_matmul():
    _while_measuring("check_matmul", lambda: _then(torch, "mm", lambda out, *_: out[5, 7].add_(1)))


def freeze(folder):
    """As a node that has died, it can say nothing. It leaves its temporary files in `folder`."""
    tempfile.tempdir = str(folder)
    _while_measuring("check_matmul", lambda: os.kill(os.getpid(), signal.SIGSTOP))


def slow_links():
    """Each transfer takes a minute by this rank's clock, which no load on the machine can match."""
    clock, lost = time.perf_counter, []
    time.perf_counter = lambda: clock() + sum(lost)

    def delay(*_):
        lost.append(60)

    _while_measuring("check_links", lambda: _then(dist, "batch_isend_irecv", delay))


def garble_what_comes_from(peer):
    def flip_a_bit(works, operations):
        if operations[0].peer == peer:
            while works:
                works.pop().wait()
            operations[-1].tensor[-1] ^= 1 << 20

    _while_measuring("check_links", lambda: _then(dist, "batch_isend_irecv", flip_a_bit))


def wrong_all_reduce():
    _then(dist, "all_reduce", lambda _, t, *__: t.numel() > 500_000 and t[0, 0].add_(1))


def wrong_gradient_under_cp():
    """One small tensor is off by a hundredth, which the loss does not show."""

    def scale(_, step, *batch):
        if step.mesh.config.cp > 1 and step.mesh.config.pp == 1:
            name = next(name for name in step.parameters if name.endswith("dt_bias"))
            local(step.parameters[name].grad).mul_(1.01)

    _then(TrainStep, "forward_backward", scale)


def wrong_gradient_of_experts():
    """What returns from the other rank's experts is off by a hundredth, in the backward pass."""
    _then(expert._Trip, "receive_gradient", lambda _, __, dx, ___: dx.mul_(1.01))


def wrong_bytes_from_the_disk():
    _then(ShardedTensors, "fill", lambda _, __, pieces: [*pieces.values()][-1].values.add_(1e-3))


def lose_the_mount():
    listing = Path.iterdir
    Path.iterdir = lambda path: (p for p in listing(path) if not p.name.startswith("m2m-check-"))
    resume.LOOKING_WAITS = [0]


def stand_in_for_a_gpu(wrong_kernel=False, wrong_replay=False):
    """Take the GPU's branches of the kernels' and layouts' checks: in bf16, with a CPU's graphs."""
    check_kernels, check_layouts = run.check_kernels, run.check_layouts

    def self_check(*_):
        if wrong_kernel:
            raise UserError("The kernel is wrong.")

    def kernels(session, *rest):
        session.on_gpu = True
        check_kernels(session, *rest)

    def layouts(session, config):
        model = replace(config.model, pattern="MM-E")  # a CPU cannot replay packed attention
        train = replace(config.train, precision="bf16")
        data = replace(config.data, seq_len=SEQ_LEN["cuda"])  # which the limits in bf16 are for
        check_layouts(session, replace(config, model=model, train=train, data=data))

    def nudge(loss, step, *batch):
        if wrong_replay and step.graph.is_recorded and step.mesh.config.sp:
            loss.add_(1e-6)

    Mamba2Kind.self_check = self_check
    MoeKind.self_check = lambda *_: None
    run.check_kernels, run.check_layouts = kernels, layouts
    build = TrainStep.__init__
    TrainStep.__init__ = lambda *args, **kwargs: build(*args, **kwargs, graph_backend=CpuGraphs())
    _then(TrainStep, "forward_backward", nudge)
