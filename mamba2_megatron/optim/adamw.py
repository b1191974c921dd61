"""AdamW, fused by the library that `optim.backend` names.

The moments and the count of updates belong to the caller, so a checkpoint suits every backend.
"""

from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.optim.kind import OptimizerKind, Slot


class AdamW(OptimizerKind):
    name = "adamw"
    state_names = "exp_avg", "exp_avg_sq"
    reads = "betas", "eps", "backend"
    elementwise = True
    supports_zero = True
    supports_offload = True

    def check(self, parallel: ParallelConfig) -> None:
        backend = self.config.backend
        if backend not in (choices := ("torch", *FUSED_ADAMS)):
            raise UserError(f"optim.backend must be one of {', '.join(choices)}, not {backend!r}.")
        if parallel.offload_optimizer and backend != "torch":
            raise UserError(
                f"optim.backend={backend} runs only on a GPU, and "
                "parallel.offload_optimizer updates on the CPU. Leave out one of them."
            )

    def check_device(self, device: torch.device) -> None:
        if (backend := self.config.backend) == "torch":
            return
        import_fused_adam(backend)
        if device.type != "cuda":
            raise UserError(f"optim.backend={backend} needs a GPU. On a CPU, use torch.")

    @torch.no_grad()
    def step(
        self,
        slots: list[Slot],
        lr: float,
        weight_decay: float,
        divisor: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> None:
        """Torch's kernel divides, skips and counts by itself: no extra pass, and no wait."""
        if self.config.backend != "torch":
            super().step(slots, lr, weight_decay, divisor, skip)
            return
        beta1, beta2 = self.config.betas
        adamw(
            [slot.weight for slot in slots],
            [slot.gradient for slot in slots],
            [slot.state["exp_avg"] for slot in slots],
            [slot.state["exp_avg_sq"] for slot in slots],
            max_exp_avg_sqs=[],
            state_steps=[slot.updates for slot in slots],
            fused=True,
            grad_scale=divisor,
            found_inf=skip,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=weight_decay,
            eps=self.config.eps,
            maximize=False,
        )

    def update(self, slots: list[Slot], lr: float, weight_decay: float) -> None:
        """By Apex or Transformer Engine."""
        beta1, beta2 = self.config.betas
        aliases = [slot.weight.detach() for slot in slots]
        adam = import_fused_adam(self.config.backend)(
            aliases, lr, betas=(beta1, beta2), eps=self.config.eps, weight_decay=weight_decay
        )
        adam.param_groups[0]["step"] = int(slots[0].updates)
        for alias, slot in zip(aliases, slots, strict=True):
            alias.grad = slot.gradient
            adam.state[alias] = dict(slot.state)
        adam.step()


class Library(NamedTuple):
    module: str  # that holds FusedAdam
    extension: str  # with its kernel
    advice: str


FUSED_ADAMS = {
    "apex": Library(
        "apex.optimizers",
        "amp_C",
        "NVIDIA's Apex with its CUDA extension. The `apex` on PyPI is another project: use one of "
        "NVIDIA's PyTorch containers, or clone https://github.com/NVIDIA/apex and there run\n"
        "  APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation .",
    ),
    "transformer_engine": Library(
        "transformer_engine.pytorch.optimizers",
        "transformer_engine_torch",
        "Transformer Engine. Use one of NVIDIA's PyTorch containers, or run\n"
        "  pip install --no-build-isolation 'transformer_engine[pytorch]'",
    ),
}


def import_fused_adam(backend: str) -> type[torch.optim.Adam]:
    """The library's optimizer, whose arguments and state are named as in torch's."""
    module, extension, advice = FUSED_ADAMS[backend]
    try:
        fused_adam = import_module(module).FusedAdam
        import_module(extension)
    except (ImportError, OSError, RuntimeError) as error:  # the last two, from a broken build
        raise UserError(
            f"optim.backend={backend} needs {advice}\nThe import said: {error}"
        ) from None
    return fused_adam
