"""The rates and allowances that the estimates rest on, beside those of each kind of layer.

Sizes are in bytes, and times in seconds.
"""

from dataclasses import dataclass, replace

from mamba2_megatron.config.cards import PEAK_TFLOPS
from mamba2_megatron.estimation import EMBEDDING, HEAD

GIB = 2**30

# Of a card's memory, the larger of these is left for the estimate's error.
SPARE_SHARE = 0.05
SPARE_BYTES = 2 * GIB


@dataclass(frozen=True)
class Card:
    """From the data sheet."""

    name: str
    device_name: str  # a part of the name that torch reports
    memory_gib: float  # as torch reports it
    tflops: float  # dense bf16
    fp32_tflops: float
    memory_gbps: float
    nvlink_gbps: float  # in one direction
    has_fp8: bool = True

    @property
    def usable_bytes(self) -> float:
        memory = self.memory_gib * GIB
        return memory - max(SPARE_SHARE * memory, SPARE_BYTES)


_H100, _A100 = PEAK_TFLOPS["H100"], PEAK_TFLOPS["A100-"]
CARDS = {
    "h100": Card("H100 SXM", "H100 80GB HBM3", 79.2, _H100, 67, 3350, 450),
    "h200": Card("H200 SXM", "H200", 139.8, PEAK_TFLOPS["H200"], 67, 4800, 450),
    "b200": Card("B200", "B200", 178.4, PEAK_TFLOPS["B200"], 75, 8000, 900),
    "a100": Card("A100 SXM", "A100-SXM4-80GB", 79.2, _A100, 19.5, 2039, 300, False),
    "a100-40gb": Card("A100 SXM", "A100-SXM4-40GB", 39.4, _A100, 19.5, 1555, 300, False),
    # Any other is taken for an H100 on PCIe 5. Fast kernels and a slow link are the safe guess:
    # the choice then spends neither Python's time nor the link's.
    "other": Card("unlisted card", "", 23.5, _H100, 67, 3350, 64),
}
FITTED_CARD = CARDS["h100"]


def card_named(device_name: str, memory_gib: float) -> Card:
    card = next(card for card in CARDS.values() if card.device_name in device_name)
    return replace(card, memory_gib=memory_gib)


@dataclass(frozen=True)
class Cluster:
    card: Card = FITTED_CARD
    gpus_per_node: int = 8
    network_gbps: float = 50  # for each GPU, in one direction: 400 Gb/s
    compute_speed: float = 1  # of the GPUs' arithmetic, against what the data sheet suggests
    # Where `m2m check` replaced assumptions: its file, and the rates that were taken from there.
    measured_in: str | None = None
    measured: tuple[str, ...] = ()  # of "matmul", "nvlink" and "network"


# Fitted on an H100: the shares of the data sheet's rates that the kernels reach.
MATMUL_EFFICIENCY = 0.73
FP8_MATMUL_EFFICIENCY = 0.70  # of twice the bf16 rate
FP8_WEIGHT_GRADIENT_SPEED = 0.8  # of the other two matmuls: it also transposes, and adds in fp32
MEMORY_EFFICIENCY = 0.80
KERNEL_SECONDS = 5e-6  # to fill and drain the card, whatever the kernel's size
# Fitted with emulated links: the share of a hidden transfer's time that the kernels beside it lose,
# for each multiprocessor that it holds.
SLOWDOWN_PER_CHANNEL = 0.012

# Fitted on that machine's CPU: the time that Python takes to launch the work.
HOST_END_SECONDS = {EMBEDDING: (0.1e-3, 0.6e-3), HEAD: (0.7e-3, 0.3e-3)}  # forward and backward
HOST_CHECKPOINT_SECONDS = 1.8e-3  # for a layer under `full`, beyond the launches that it repeats
HOST_CAST_SECONDS = 0.17e-3  # for each matrix, to FP8
HOST_TRANSFER_SECONDS = 0.07e-3
HOST_BUCKET_SECONDS = 0.6e-3  # for FSDP to gather or reduce
HOST_PART_SECONDS = 0.025e-3  # each time that a stored tensor is gathered, reduced or updated
HOST_DTENSOR_SECONDS = 0.05e-3  # for each stored tensor in a step, under tp

WORKSPACE_BYTES = 96 * 2**20  # cuBLAS keeps these among the tensors
GRAPH_BYTES = 280 * 2**10  # outside the allocator, for each layer of each recorded micro-batch
ALLOCATOR_SLACK = 0.03  # what torch reserves beyond its tensors' bytes
FRAGMENTED_SLACK = 0.07  # when FSDP works beside CUDA graphs

# Assumed, not measured.
HOST_REPLAY_SECONDS = 0.1e-3  # to start a recorded pass
RUNTIME_BYTES = 1 * GIB  # CUDA's context, its libraries and the kernels' code
COMMUNICATOR_BYTES = GIB // 2  # NCCL's buffers, for each axis
ZERO_3_LIVE_BYTES = 2 * 10**9  # by default, DeepSpeed keeps up to 1e9 parameters gathered
