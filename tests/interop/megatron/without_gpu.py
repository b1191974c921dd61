"""Megatron's schedules, DDP and optimizer ask for CUDA by name. Here they get the CPU."""

import contextlib
from unittest.mock import MagicMock

import pytest
import torch
from torch.overrides import TorchFunctionMode


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


@contextlib.contextmanager
def cuda_means_cpu():
    from megatron.core.tensor_parallel import random

    with pytest.MonkeyPatch.context() as patch, _OnCpu():
        patch.setattr(torch.cuda, "current_device", lambda: "cpu")
        for name in "synchronize", "Stream", "current_stream", "manual_seed", "get_rng_state":
            patch.setattr(torch.cuda, name, MagicMock())
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
        patch.setattr(random.CudaRNGStatesTracker, "add", MagicMock())
        patch.setattr(random.CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext())
        yield
