"""The `model.moe` settings: the mixture-of-experts layer."""

import math
from dataclasses import dataclass

from mamba2_megatron.errors import UserError

# Switch Transformer's. Early in a run all tokens look alike to a router, and take the same experts.
# The sigmoid router needs as much: its biases alone take hundreds of steps to undo that.
AUX_LOSS_COEFF = 1e-2


@dataclass
class MoeConfig:
    """The experts' activation is `model.mlp`."""

    experts: int = 8
    top_k: int = 2  # experts for each token
    expert_width: int | None = None  # by default, d_model
    shared_width: int = 0  # of an expert that every token uses; 0 for none
    latent_width: int | None = None  # the routed experts read and write this many channels
    router: str = "sigmoid"  # as in Nemotron and DeepSeek-V3; or softmax, as in Granite and Mixtral
    routed_scale: float = 1.0  # the sum of a token's routing weights
    bias_update_rate: float = 1e-3  # how far a step moves each of the sigmoid router's biases
    aux_loss_coeff: float | None = None  # of each layer's load-balancing loss; by default, as above

    @property
    def aux_loss_weight(self) -> float:
        return AUX_LOSS_COEFF if self.aux_loss_coeff is None else self.aux_loss_coeff

    def check(self) -> None:
        if self.router not in ("sigmoid", "softmax"):
            raise UserError(f"model.moe.router is {self.router!r}. Choose sigmoid or softmax.")
        for name, value in vars(self).items():
            may_be_zero = name in ("shared_width", "bias_update_rate", "aux_loss_coeff")
            if isinstance(value, int | float) and not (
                0 < value < math.inf or (may_be_zero and value == 0)
            ):
                least = "zero or more" if may_be_zero else "above zero"
                raise UserError(f"model.moe.{name} is {value}. It must be {least}.")
        if self.top_k > self.experts:
            raise UserError(
                f"model.moe.top_k is {self.top_k}, but model.moe.experts is only {self.experts}."
            )
        if self.top_k == 1:
            raise UserError(
                "model.moe.top_k is 1. A token's routing weights have a fixed sum, so the router "
                "would learn nothing from the loss. Use 2 or more."
            )
