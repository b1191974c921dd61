"""Which layers share one of FSDP's buckets, when the weights are kept gathered."""

from collections.abc import Mapping

# In parameters. A ring's latency grows with its ranks, so a bucket does too, as in Megatron-LM.
BUCKET_SIZE_PER_SHARD = 1_000_000
BUCKET_SIZE_LIMITS = 40_000_000, 512_000_000
LEAST_BUCKETS = 3  # in a stage, so that some transfers can hide behind the other buckets' layers


def cut_into_buckets(sizes: Mapping[int, int], shards: int) -> list[range]:
    """Cut one pipeline stage's layers, whose sizes are given by index, into consecutive runs.

    A bucket's transfers hide behind the layers before it, so the first buckets are small.
    """
    least, most = BUCKET_SIZE_LIMITS
    full = min(max(BUCKET_SIZE_PER_SHARD * shards, least), most)
    largest = min(full, sum(sizes.values()) // LEAST_BUCKETS)
    runs: list[range] = []
    earlier = filled = 0
    for index, size in sizes.items():
        if runs and filled + size <= min(max(earlier, full // 4), largest):
            runs[-1] = range(runs[-1].start, index + 1)
            filled += size
        else:
            runs.append(range(index, index + 1))
            earlier += filled
            filled = size
    return runs
