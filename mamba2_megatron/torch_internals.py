"""Everything that we use of torch and that torch does not promise to keep.

Each adapter says why no public call will do. tests/test_torch_internals.py has a test for each, so
that a new torch fails there, by name, and not in the middle of a run.
"""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

# What torchrun logs of an ordinary start or stop, and the loggers that it uses. It has no setting
# that leaves these out and keeps its other warnings.
TORCHRUN_ROUTINE = "Sending process", "failed (exitcode", "\n*****"
TORCHRUN_SIGNALLED = "Received %s death signal"
TORCHRUN_LOGGERS = (
    "torch.distributed.run",
    "torch.distributed.elastic.multiprocessing.api",
    "torch.distributed.elastic.agent.server.api",
)


def start_fsdp_reduction(module: nn.Module) -> None:
    """Reduce the gradients of a module that FSDP2 wraps, though autograd never reached it.

    torch.distributed.pipelining makes the same call.
    """
    from torch.distributed.fsdp import fully_shard  # slow to import, and kernels do not need it

    fully_shard.state(module)._fsdp_param_group.post_backward()  # type: ignore[attr-defined]


def is_strided_shard(placement: Any) -> bool:
    """Whether a DTensor's placement is FSDP2's, on rows that tensor parallelism has cut first.

    Its class is private.
    """
    return hasattr(placement, "split_factor")


def process_groups() -> list[dist.ProcessGroup]:
    """All that this rank belongs to, including those that DeviceMesh and DeepSpeed made."""
    return list(dist.distributed_c10d._world.pg_map)


def gloo_options() -> Any:
    """Those of the default group. Only through them does a DeviceMesh take a timeout."""
    return dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu")).options


def free_storage(tensor: Tensor) -> None:
    """Give up its memory but keep its shape, as FSDP does. It must not be read until restored."""
    tensor.untyped_storage().resize_(0)


def restore_storage(tensor: Tensor) -> bool:
    """Give memory, with no values, to a tensor whose storage is freed. False if it has some."""
    if tensor.untyped_storage().size():
        return False
    tensor.untyped_storage().resize_(tensor.nbytes)
    return True


def offset_in_pickle(tensor: Tensor) -> int:
    """Where in its file the values are, of a tensor that `torch.load` put on the meta device."""
    offset = tensor.untyped_storage()._checkpoint_offset
    assert offset is not None
    return offset


def sum_by_row(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """(count, d): the sum of the `values` (n, d) that `rows` (n,) sends to each row.

    This is an embedding's backward pass. Unlike `index_add_`, it adds in a fixed order on a GPU.
    """
    return torch.ops.aten.embedding_dense_backward(values, rows, count, -1, False)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    dtype: torch.dtype,
    fast_accum: bool,
    out: Tensor | None = None,
) -> Tensor:
    """`(a * a_scale) @ (b * b_scale)` of FP8 matrices. `F.scaled_mm` runs another operator."""
    return torch._scaled_mm(
        a, b, a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast_accum, out=out
    )


def set_sm_carveout(sms: int) -> None:
    """Keep `scaled_mm` off that many multiprocessors. No public setting does."""
    _skip_carveout_warning()
    torch._C._set_sm_carveout_experimental(sms or None)


@cache
def _skip_carveout_warning() -> None:
    """Its first use writes on every rank's stderr that it is experimental.

    Inside a tensor's method, that becomes a Python warning, which can be filtered.
    """

    def first_use(value: float) -> float:
        torch._C._set_sm_carveout_experimental(2)
        return value

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting the SM carveout")
        torch.zeros(1, device="cpu").apply_(first_use)


def sm_carveout() -> int:
    """That number, for our own matmul kernels."""
    return torch._C._get_sm_carveout_experimental() or 0


def flash_attention_forward(
    qkv: Sequence[Tensor], cu_seqlens: Tensor, longest: int, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Causal attention within documents, on (tokens, heads, P): the output, and its log-sums.

    torch's `varlen_attn` makes this call and the next, but leaves the next to autograd.
    """
    found = torch.ops.aten._flash_attention_forward(
        *qkv, **_causal_within(cu_seqlens, longest, scale), return_debug_mask=False
    )
    return found[0], found[1]


def flash_attention_backward(
    dy: Tensor,
    qkv: Sequence[Tensor],
    y: Tensor,
    log_sums: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v."""
    no_dropout = dy.new_empty(2, dtype=torch.uint64)
    causal = _causal_within(cu_seqlens, longest, scale)
    return torch.ops.aten._flash_attention_backward(
        dy, *qkv, y, log_sums, **causal, rng_state=no_dropout, unused=no_dropout
    )


def _causal_within(cu_seqlens: Tensor, longest: int, scale: float | None) -> dict[str, Any]:
    bounds = dict(cum_seq_q=cu_seqlens, cum_seq_k=cu_seqlens, max_q=longest, max_k=longest)
    return dict(bounds, dropout_p=0.0, is_causal=True, scale=scale)
