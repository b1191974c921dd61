"""Every rate and allowance that the estimates rest on. Sizes are in bytes, and times in seconds."""

from dataclasses import dataclass
from typing import NamedTuple

from mamba2_megatron.config.model import ATTENTION, MAMBA, MLP
from mamba2_megatron.planning import EMBEDDING, HEAD

GIB = 2**30


@dataclass(frozen=True)
class Card:
    """From the data sheet."""

    name: str
    memory_gib: float  # as torch reports it
    tflops: float  # dense bf16
    fp32_tflops: float
    memory_gbps: float
    nvlink_gbps: float  # in one direction
    has_fp8: bool = True


CARDS = {
    "h100": Card("H100 SXM", 79.2, 989, 67, 3350, 450),
    "h200": Card("H200 SXM", 139.8, 989, 67, 4800, 450),
    "b200": Card("B200", 178.4, 2250, 75, 8000, 900),
    "a100": Card("A100 SXM", 79.2, 312, 19.5, 2039, 300, has_fp8=False),
    "a100-40gb": Card("A100 SXM", 39.4, 312, 19.5, 1555, 300, has_fp8=False),
}
FITTED_CARD = CARDS["h100"]


@dataclass(frozen=True)
class Cluster:
    card: Card = FITTED_CARD
    gpus_per_node: int = 8
    network_gbps: float = 50  # for each GPU, in one direction: 400 Gb/s


class SsdPasses(NamedTuple):
    """A time, as that of so many passes through memory and so many kernels."""

    over_x: float
    over_states: float
    kernels: int


# Fitted on an H100: the shares of the data sheet's rates that the kernels reach.
MATMUL_EFFICIENCY = 0.73
FP8_MATMUL_EFFICIENCY = 0.70  # of twice the bf16 rate
ATTENTION_EFFICIENCY = 0.40  # in the FLOPs that `layer_flops` counts
PACKED_ATTENTION_EFFICIENCY = 0.26
MEMORY_EFFICIENCY = 0.80
KERNEL_SECONDS = 5e-6  # to fill and drain the card, whatever the kernel's size

# Fitted likewise. A short sequence leaves SSD's kernels bound by latency, so they count double.
SSD_FORWARD = SsdPasses(over_x=4.0, over_states=2.2, kernels=5)
SSD_BACKWARD = SsdPasses(over_x=7.3, over_states=4.7, kernels=12)
SSD_STATES = SsdPasses(over_x=1.6, over_states=1.1, kernels=3)  # what `selective` repeats
ATTENTION_PASSES_OVER_Q = 4, 11  # forward and backward

# Fitted on that machine's CPU: the time that Python takes to launch the work.
HOST_LAYER_SECONDS = {  # forward and backward
    EMBEDDING: (0.1e-3, 0.6e-3),
    MAMBA: (1.35e-3, 2.15e-3),
    ATTENTION: (0.9e-3, 1.3e-3),
    MLP: (0.55e-3, 0.8e-3),
    HEAD: (0.7e-3, 0.3e-3),
}
HOST_CHECKPOINT_SECONDS = 1.8e-3  # for a layer under `full`, beyond the launches that it repeats
HOST_STATES_SECONDS = 0.5e-3  # for a Mamba-2 layer under `selective`
HOST_SHARED_GROUP_SECONDS = 0.55e-3  # each way, for one under tp with one group
HOST_RELAY_SECONDS = 0.8e-3  # each way, for one under cp
HOST_PACKED_SECONDS = 0.7e-3  # each way, for attention on packed documents
HOST_CAST_SECONDS = 0.17e-3  # for each matrix, to FP8
HOST_TRANSFER_SECONDS = 0.07e-3
HOST_BUNDLE_SECONDS = 0.6e-3  # for FSDP to gather or reduce
HOST_PART_SECONDS = 0.025e-3  # each time that a stored tensor is gathered, reduced or updated
HOST_DTENSOR_SECONDS = 0.05e-3  # for each stored tensor in a step, under tp

WORKSPACE_BYTES = 96 * 2**20  # cuBLAS keeps these among the tensors
GRAPH_BYTES = 280 * 2**10  # outside the allocator, for each layer of each recorded micro-batch
ALLOCATOR_SLACK = 0.03  # what torch reserves beyond its tensors' bytes
FRAGMENTED_SLACK = 0.07  # when FSDP works beside CUDA graphs

# Assumed, not measured.
RUNTIME_BYTES = 1 * GIB  # CUDA's context, its libraries and the kernels' code
COMMUNICATOR_BYTES = GIB // 2  # NCCL's buffers, for each axis
LINK_EFFICIENCY = 0.8
COLLECTIVE_SECONDS = 10e-6
NVLINK_HOP_SECONDS = 1e-6
NETWORK_HOP_SECONDS = 10e-6
