"""What Megatron expects of a parameter: its device, its random stream and its marks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor, nn


def home_device() -> torch.device:
    on_gpu = torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


@contextmanager
def random_stream(tp_rank: int) -> Iterator[torch.Generator | None]:
    """Numbers that differ between tensor-parallel ranks, and agree between their replicas."""
    if torch.cuda.is_available():
        with get_cuda_rng_tracker().fork():
            yield None
    else:
        yield torch.Generator().manual_seed(int(torch.randint(2**31, ())) + tp_rank)


def sharded_by_rows(values: Tensor, **marks: Any) -> nn.Parameter:
    """Left unmarked, all ranks' rows but the first's would be missing from the gradient's norm."""
    parameter = nn.Parameter(values)
    vars(parameter).update(tensor_model_parallel=True, partition_dim=0, **marks)
    return parameter


class Holder(nn.Module):
    """Gives parameters the stock mixer's dotted names. Call it before reading them.

    With `overlap_param_gather`, Megatron waits for a parameter's new value in a forward hook of the
    module that owns it. Without the call, a layer could compute with the last step's.
    """

    def __init__(self, **parameters: Tensor) -> None:
        super().__init__()
        for name, parameter in parameters.items():
            setattr(self, name, parameter)

    def forward(self) -> None:
        pass
