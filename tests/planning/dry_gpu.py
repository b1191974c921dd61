"""Run the real train step down its CUDA paths on the CPU, with no arithmetic, and watch its memory.

Every tensor that a GPU would allocate through torch is allocated, for just as long. Only the
kernels' launches, the matmuls and fused attention's own workspace are missing.
"""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from mamba2_megatron.kernels.fp8 import weight_gradient
from mamba2_megatron.model import attend
from mamba2_megatron.optim.optimizer import Optimizer
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.training.step import TrainStep
from tools.echo_group import as_rank

aten = torch.ops.aten


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.peak, self.matmul_flops = weakref.WeakValueDictionary(), 0, 0

    @property
    def live(self):
        return sum(storage.nbytes() for storage in list(self.storages.values()))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as ops on its local tensor
        kwargs = kwargs or {}
        if op.overloadpacket in (aten.mm, aten.addmm, aten.addmm_, aten._scaled_mm):
            result = self.matmul(op, args, kwargs)
        elif op.overloadpacket is aten._grouped_mm:
            result = args[0].new_empty(len(args[0]), args[1].shape[2])
        else:
            result = op(*args, **kwargs)
        new = False
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                storage = tensor.untyped_storage()
                new |= id(storage) not in self.storages
                self.storages[id(storage)] = storage
        if new:
            self.peak = max(self.peak, self.live)
        return result

    def matmul(self, op, args, kwargs):
        a, b = args[1:3] if op.overloadpacket in (aten.addmm, aten.addmm_) else args[:2]
        self.matmul_flops += 2 * a.numel() * b.shape[1]
        if op.overloadpacket is aten.addmm_ or "out" in kwargs:
            return kwargs.get("out", args[0])
        dtypes = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.dtype)]
        return torch.empty(len(a), b.shape[1], dtype=dtypes[0] if dtypes else a.dtype)


class _FusedAttention(torch.autograd.Function):
    """Saves what torch's cuDNN and FlashAttention ops do. Tensors are (..., T, heads, P)."""

    @staticmethod
    def forward(ctx, q, k, v, _scale):
        y = q.new_empty(q.shape)
        ctx.save_for_backward(q, k, v, y, torch.empty(q.shape[:-1]))
        return y

    @staticmethod
    def backward(ctx, dy):
        q, k, v, *_ = ctx.saved_tensors
        _sum_for_dq = torch.empty(q.shape)
        return *(t.new_empty(t.shape) for t in (q, k, v)), None


def _flash_forward(q, k, v, **_):
    return torch.empty_like(q), torch.empty(q.shape[1], len(q))


def _flash_backward(dy, q, k, v, *_, **__):
    _sum_for_dq = torch.empty(q.shape)
    return [t.new_empty(t.shape) for t in (q, k, v)]


@contextmanager
def dry_gpu():
    add_product = weight_gradient.add_product_pass

    def count_and_add_product(total, wide, *others):
        watcher.matmul_flops += 2 * len(wide) * total.numel()
        add_product(total, wide, *others)

    with (
        mock.patch.object(weight_gradient, "add_product_pass", count_and_add_product),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("torch.cuda.set_device"),
        mock.patch.object(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None),
        mock.patch.object(attend, "_attend_rows", _FusedAttention.apply),
        mock.patch.object(aten, "_flash_attention_forward", _flash_forward),
        mock.patch.object(aten, "_flash_attention_backward", _flash_backward),
        Watcher() as watcher,
    ):
        yield watcher


def build(config):
    return TrainStep.of(config, Mesh(config.parallel), torch.device("cpu"))


def batch(work):
    rows, length = work.micro_batch * work.micro_batches, work.config.data.seq_len
    documents = (torch.arange(length) // 100).expand(rows, -1)
    return torch.zeros(rows, length + 1, dtype=torch.long), documents if work.packed else None


def watch_step(work, rank=0):
    """The watcher, after a rank's second step, which starts with what the first left behind."""
    with as_rank(rank, work.gpus), dry_gpu() as watcher:
        step = build(work.config)
        _state = Optimizer(step.parameters, step.weights.parts, work.config.optim)
        for _ in range(2):
            watcher.peak = watcher.matmul_flops = 0
            step.forward_backward(*batch(work))
    return watcher


def saved_by_second_layer(work):
    """How much more is allocated as the third layer starts, in the step's last micro-batch."""
    with as_rank(0, work.gpus), dry_gpu() as watcher:
        step, live = build(work.config), []
        for block in step.model.layers:
            block.register_forward_pre_hook(lambda *_: live.append(watcher.live))
        step.forward_backward(*batch(work))
    return live[-1] - live[-2]
