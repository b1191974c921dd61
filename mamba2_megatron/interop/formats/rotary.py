"""Rotary positions on part of a head, in classes that rotate all of it.

Their pair i, of a head's P / 2, turns at theta^(-2i / P). With theta = base^(P / R), the first
R / 2 pairs turn as ours do. Llama 3's scaling divides all frequencies below a threshold by a
factor, and a huge one stops the other pairs. The rows of q and k are reordered to match.
"""

import math
from typing import Any

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.settings import Settings

STOPPING_FACTOR = 1e20
LARGEST_THETA = 1e30  # in fp32, with room for a wavelength
LENGTH = "original_max_position_embeddings"  # the unit of the thresholds


def is_partial(config: ModelConfig) -> bool:
    return 0 < config.rotary_dim < config.attn_head_dim


def unsupported_base(config: ModelConfig) -> str | None:
    """The frequencies must fall clearly from pair to pair, and fit fp32."""
    share = config.rotary_fraction or 1
    if share == config.rotary_fraction == 1 or 2 <= config.rotary_base <= LARGEST_THETA**share:
        return None
    return f"model.rotary_base={config.rotary_base} on part of a head"


def head_rows(config: ModelConfig, start: int) -> list[range]:
    """Our rows of the head that begins at `start`, in their order: half of each kind, twice."""
    turned = config.rotary_dim // 2
    still = config.attn_head_dim // 2 - turned
    runs = (0, turned), (2 * turned, still), (turned, turned), (2 * turned + still, still)
    return [range(start + first, start + first + count) for first, count in runs]


def write_rotary(config: ModelConfig) -> dict[str, Any]:
    P, R = config.attn_head_dim, config.rotary_dim
    if R == P:
        return write_section(config.rotary_base, {"rope_type": "default"})
    theta = config.rotary_base ** (P / R) if R else config.rotary_base
    # Both thresholds lie between the last pair that turns and the first that does not.
    low, high = (theta ** (-(R - gap) / P) / math.tau for gap in (0.5, 1.5))
    scaling = {
        "rope_type": "llama3",
        "factor": STOPPING_FACTOR,
        "low_freq_factor": low,
        "high_freq_factor": high,
        LENGTH: 1,
    }
    return write_section(theta, scaling) | {
        "rope_scaling": scaling,  # for 4.x
        LENGTH: 1,  # older converters of llama.cpp look only here, and else assume 8192
    }


def write_hybrid_rotary(config: ModelConfig) -> dict[str, Any]:
    """llama.cpp has no Llama 3 scaling in a hybrid, but can rotate just the first pairs of a head.

    Only its converter sees the entry that says so: transformers, and so vLLM, take `rope_scaling`
    in place of the whole of `rope_parameters`.
    """
    written = write_rotary(config)
    if is_partial(config):
        plain = {"rope_type": "default", "rope_theta": config.rotary_base}
        written["rope_parameters"]["full_attention"] = plain
        written["attn_rotary_emb"] = config.rotary_dim
    return written


def write_section(theta: float, section: dict[str, Any]) -> dict[str, Any]:
    """In the places of both major versions of transformers."""
    return {"rope_theta": theta, "rope_parameters": section | {"rope_theta": theta}}


def read_section(settings: Settings) -> tuple[Settings, float]:
    """The section that transformers would use, and its theta."""
    section = settings.section("rope_scaling")
    if not section.values:
        section = settings.section("rope_parameters")
    return section, section.get("rope_theta", settings.get("rope_theta", 10000.0))


def require_unscaled(section: Settings) -> None:
    section.require(rope_type="default", type="default")


def read_rotary(settings: Settings, head_dim: int) -> dict[str, Any]:
    """`rotary_fraction` and `rotary_base`."""
    section, theta = read_section(settings)
    for place in (settings, section):
        place.require(partial_rotary_factor=1.0)
    if section.get("rope_type", "") != "llama3" or section.get("factor", 1.0) < STOPPING_FACTOR:
        require_unscaled(section)
        return {"rotary_fraction": 1.0, "rotary_base": theta}
    if theta <= 1:
        raise section.refusal("rope_theta", "more than 1")
    length = (settings if LENGTH in settings.values else section).size(LENGTH, 0)
    turns = [length * theta ** (-i / head_dim) / math.tau for i in range(0, head_dim, 2)]
    turning = sum(count > section.get("high_freq_factor", 4.0) for count in turns)
    stopped = sum(count < section.get("low_freq_factor", 1.0) for count in turns)
    if turning + stopped != len(turns):
        raise section.refusal("low_freq_factor", "no frequency between the two thresholds")
    fraction = turning / len(turns)
    return {"rotary_fraction": fraction, "rotary_base": float(f"{theta ** (fraction or 1):.12g}")}
