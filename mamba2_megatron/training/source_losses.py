"""Each training source's share of a step's loss."""

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.data.samples import Batch
from mamba2_megatron.parallel.transfer import to_device


def source_totals(batch: Batch, row_losses: Tensor, pipeline_ranks: int = 1) -> Tensor:
    """Each source's sum of losses, and then each one's count, flat and on the device. Collective.

    `row_losses` (n,) add up to this rank's mean loss, or are zero on an earlier pipeline rank.
    """
    if batch.sources is None or batch.source_count == 1:
        return row_losses.new_zeros(0)
    is_from = batch.sources == torch.arange(batch.source_count)[:, None]  # (sources, n)
    is_from = to_device(is_from, row_losses.device)
    # Not a product, which would spread one source's NaN to the others.
    sums = torch.where(is_from, row_losses * (len(row_losses) * pipeline_ranks), 0).sum(1)
    totals = torch.cat([sums, is_from.sum(1, dtype=sums.dtype)])
    if dist.is_initialized():
        dist.all_reduce(totals)
    return totals


def source_losses(totals: list[float], loss: float) -> dict[int, float]:
    """The mean cross-entropy of each source that the step read, by its index in `data.train`."""
    if not totals:
        return {0: loss}
    sources = len(totals) // 2
    pairs = enumerate(zip(totals[:sources], totals[sources:], strict=True))
    return {index: total / count for index, (total, count) in pairs if count}
