"""Which layer went wrong first, in a step that was skipped or whose loss spiked."""

import math
from collections.abc import Iterator, Sequence

from mamba2_megatron.training.metrics import Row

# A size is unusual once it has grown by this factor.
UNUSUAL_GROWTH = 3.0
GRADIENT = "grad_norm"


def blame(layers: Sequence[str], now: Row, recorded: Row, step_before: Row) -> str:
    """A sentence, from rows of per-layer statistics. Either of the last two may be empty.

    Args:
        layers: in the order of the forward pass.
        recorded: the last row that `run.stats_every` gave.
        step_before: the gradients of the last step that went well.
    """
    first = "The first layer that went wrong is {}: its {}."
    forward = [*_forward_keys(layers, now)]
    # What is not finite spreads to later layers, or in the backward pass to earlier ones.
    gradients = [key for layer in reversed(layers) if (key := f"{GRADIENT}/{layer}") in now]
    for key in (*forward, *gradients):
        if not math.isfinite(now[key]):
            name, layer = key.split("/")
            return first.format(layer, f"{name} is not finite")

    growth = _growth(forward, now, recorded)
    if (most := max(growth.values(), default=0)) >= UNUSUAL_GROWTH:
        # Sizes drift as a run goes on, so only a growth near to the largest counts.
        key = next(key for key, n in growth.items() if n >= max(UNUSUAL_GROWTH, math.sqrt(most)))
        name, layer = key.split("/")
        return first.format(
            layer, f"{name} is {growth[key]:.3g} times that of step {recorded['step']}"
        )

    has_outputs = any(key.startswith("output_") for key in forward)
    found = f"No layer's weights {'or output ' * has_outputs}"
    if recorded:
        found += f"have grown much since step {recorded['step']}."
    else:
        found += "are infinite or NaN, and there are no earlier statistics to compare them with."
    if growth := _growth(gradients, now, step_before):
        key = max(growth, key=growth.__getitem__)
        found += (
            f" The gradient changed most in {key.split('/')[1]}, to {growth[key]:.3g} times that "
            f"of step {step_before['step']}."
        )
    return found


def _forward_keys(layers: Sequence[str], row: Row) -> Iterator[str]:
    """Each layer's weights, then what is inside it, then its output."""
    for layer in layers:
        own = [key for key in row if key.endswith(f"_rms/{layer}")]
        ends = f"residual_rms/{layer}", f"output_rms/{layer}"  # the first is earlier layers' work
        inside = [key for key in own if key not in ends]
        yield from filter(row.__contains__, [f"weight_norm/{layer}", *inside, ends[1]])


def _growth(keys: Sequence[str], now: Row, before: Row) -> dict[str, float]:
    return {key: now[key] / before[key] for key in keys if before.get(key, 0) > 0}
