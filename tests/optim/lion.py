"""Lion (Chen et al., 2023) for the linear layers, as a plugin. AdamW takes the other weights."""

from dataclasses import dataclass

from mamba2_megatron.optim import OptimizerKind
from mamba2_megatron.parallel.param_spec import Role


class Lion(OptimizerKind):
    name = "lion"
    state_names = ("momentum",)
    elementwise = True
    supports_zero = True

    @dataclass
    class Options:
        beta1: float = 0.9
        beta2: float = 0.99
        lr_scale: float = 0.2  # its updates are larger than AdamW's

    def claims(self, spec):
        return spec.role == Role.LINEAR

    def update(self, slots, lr, weight_decay):
        options = self.options
        for slot in slots:
            momentum = slot.state["momentum"]
            direction = slot.gradient.lerp(momentum, options.beta1).sign()
            slot.weight.mul_(1 - lr * weight_decay).sub_(direction, alpha=lr * options.lr_scale)
            momentum.lerp_(slot.gradient, 1 - options.beta2)


OPTIMIZERS = [Lion]
