"""Muon (Jordan et al., 2024): each matrix moves along its orthogonalised Nesterov momentum.

The update is scaled to the RMS of AdamW's (Liu et al., 2025), so one rate and one weight decay
serve both. On a whole matrix this is `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.optim.dealer import Dealer
from mamba2_megatron.optim.dealing import Shape
from mamba2_megatron.optim.kind import MatrixKind, Slot, UpdateCost
from mamba2_megatron.parallel.param_spec import ParamSpec, Role

NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 5
SMALLEST_NORM = 1e-7
ADAMW_RMS = 0.2  # of its typical update, before the rate

# weight -= lr * (gradient + weight_decay * weight), in a kernel that can skip on the device.
_descend = partial(
    sgd, momentum_buffer_list=[], fused=True, momentum=0.0, dampening=0.0, nesterov=False
)


class Muon(MatrixKind):
    name = "muon"
    state_names = ("momentum",)
    matrix_dtype = torch.bfloat16

    @dataclass
    class Options:
        momentum: float = 0.95

    def claims(self, spec: ParamSpec) -> bool:
        return spec.role == Role.LINEAR and not spec.scalar_outputs

    def check(self, parallel: ParallelConfig) -> None:
        if not 0 <= (momentum := self.options.momentum) < 1:
            raise UserError(f"optim.options.momentum must be in [0, 1), not {momentum}.")

    def update_cost(self, shape: Shape) -> UpdateCost:
        count, (short, long) = math.prod(shape[:-2]), sorted(shape[-2:])
        values, gram = count * short * long, count * short * short
        return UpdateCost(
            bytes_moved=(16 + 12 + 12 + 12) * values,  # momentum, Nesterov, two casts, the weight
            flops=NEWTON_SCHULZ_STEPS * short * (4 * values + 2 * gram),
            scratch_bytes=2 * (2 * values + 2 * gram),
        )

    def update_shards(
        self,
        slots: Mapping[str, Slot],
        dealer: Dealer,
        lr: float,
        weight_decay: float,
        divisor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        """The gradients' memory holds each stage in turn. On a skip only they change."""
        beta = self.options.momentum
        directions = {name: slot.gradient for name, slot in slots.items()}
        momenta = {name: slot.state["momentum"] for name, slot in slots.items()}
        # momentum += (1 - beta) * (gradient - momentum). This also divides the gradients in place.
        _descend(
            list(momenta.values()),
            list(directions.values()),
            grad_scale=divisor,
            found_inf=skip,
            lr=1 - beta,
            weight_decay=1.0,
            maximize=True,
        )
        if sent := dealer.sent:  # Nesterov's look ahead
            torch._foreach_lerp_([directions[n] for n in sent], [momenta[n] for n in sent], beta)

        dealer.transform(directions, orthogonalise, self.matrix_dtype)

        by_longer_side: dict[int, list[Slot]] = {}
        for name, slot in slots.items():
            by_longer_side.setdefault(max(dealer.shapes[name][-2:]), []).append(slot)
        for side, alike in by_longer_side.items():
            scale = ADAMW_RMS * math.sqrt(side)
            _descend(
                [slot.weight for slot in alike],
                [slot.gradient for slot in alike],
                found_inf=skip,
                lr=lr * scale,
                weight_decay=weight_decay / scale,  # the decay follows the plain rate
                maximize=False,
            )


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of (..., rows, columns) near 1. This overwrites them."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices.flatten(0, -3)
    x /= torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=SMALLEST_NORM)
    # The Gram matrix is on the shorter side. Multiplying from the right spares a transposed copy.
    tall = x.shape[1] > x.shape[2]
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if tall else x @ x.mT
        gram = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, gram.mT, beta=a) if tall else torch.baddbmm(x, gram, x, beta=a)
    return x.view(matrices.shape)
