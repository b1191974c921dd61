"""The optimizer's checks at start-up: that it can run here, and is what it declares."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.optim.dealing import Shape
from mamba2_megatron.optim.groups import assign_groups
from mamba2_megatron.optim.kind import MatrixKind, OptimizerKind, Slot


def check_optimizer(config: Config, device: torch.device) -> None:
    optim = config.optim
    fallback = optim.fallback()
    fallback.check_device(device)
    if optim.name == fallback.name:
        return
    kind = optim.kind()
    kind.check_device(device)
    specs = param_specs(config.model)
    groups = assign_groups(specs, optim)
    claimed = [spec for spec in specs if groups[spec.name].kind.name == kind.name]
    if not claimed:
        raise UserError(
            f"optim={kind.name} claims none of this model's weights, so {fallback.name} would "
            "update them all. Leave it out, or mend its `claims`."
        )
    of_matrices = isinstance(kind, MatrixKind)
    if of_matrices and (vectors := [spec for spec in claimed if len(spec.shape) < 2]):
        raise UserError(
            f"optim={kind.name} updates matrices, and claims {vectors[0].name} of shape "
            f"{vectors[0].shape}. Mend that weight's role, or the optimizer's `claims`."
        )
    # A kind that needs whole weights may need their true shapes too.
    smallest = min((spec.shape for spec in claimed), key=math.prod)
    shape = (8, 16) if kind.elementwise or of_matrices else smallest
    expected = _after_three_updates(lambda: kind, shape, device)
    if not _agree(_after_three_updates(optim.kind, shape, device), expected):
        raise UserError(
            f"optim={kind.name} gave two results for the same gradients, so a resumed run would "
            "differ. Keep all that it remembers in `slot.state`. Count steps, and seed any "
            "randomness, by `slot.updates`."
        )
    if kind.elementwise and not _agree(
        _after_three_updates(lambda: kind, shape, device, shards=5), expected
    ):
        raise UserError(
            f"optim={kind.name} declares `elementwise = True`, but updates the shards of a weight "
            "differently from the whole. Remove that declaration."
        )


def _after_three_updates(
    get_kind: Callable[[], OptimizerKind], shape: Shape, device: torch.device, shards: int = 1
) -> Tensor:
    """A random weight's change, when updated whole or as flat shards."""

    def split(whole: Tensor) -> list[Tensor]:
        return [whole] if shards == 1 else list(whole.view(-1).chunk(shards))

    generator = torch.Generator().manual_seed(0)
    before, *gradients = torch.randn(4, *shape, generator=generator).to(device)
    weight = before.clone()
    states = [get_kind().new_state(shard) for shard in split(weight)]
    for count, gradient in enumerate(gradients):
        for shard, its_gradient, state in zip(split(weight), split(gradient), states, strict=True):
            slot = Slot(shard, its_gradient, state, weight.new_full((), count))
            get_kind().step([slot], lr=0.1, weight_decay=0.1)
    return weight - before


def _agree(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, rtol=1e-3, atol=1e-5, equal_nan=True)
