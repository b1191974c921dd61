"""The part of a layer that each kind writes for itself."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from torch import Tensor, nn

from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.parallel.param_spec import ParamSpec

if TYPE_CHECKING:
    from mamba2_megatron.model.block import AddNorm, Hidden
    from mamba2_megatron.model.decoding import Decoding

Module = TypeVar("Module", bound=nn.Module)


class MixerOutput(NamedTuple):
    """For a mixer that has more to return than its update.

    All are of the update's tokens, and so the same on every tensor-parallel rank that holds them.
    """

    update: Tensor  # (b, T, d)
    aux_loss: Tensor | None = None  # (b, T). Training adds it to each token's loss
    # Sums over the tokens, as `Mixer.statistic_shapes` declares. The step reports their means.
    statistics: Mapping[str, Tensor] | None = None
    scale: Tensor | None = None  # (b, T) fp32, with no gradient. The update is multiplied by it


class Mixer(nn.Module):
    """`forward(u, context)` takes the normalised residual (b, T, d) and a `SequenceContext`.

    It returns the residual's update, or a `MixerOutput`.

    Attributes:
        param_specs: every parameter and buffer of the mixer and its submodules.
        observed: the names of the tensors that it gives to `context.observer`, if there is one.
        unobserved: linear layers that `fp8_saturation` leaves out, as their input depends on the
            layout.
        has_aux_loss: whether it returns one.
        statistic_shapes: of the statistics that it returns, by name.
        takes_chunks: it only passes `u` to one `ColumnParallelLinear`, and returns what its
            `RowParallelLinear` does. Under sequence parallelism neither is then a tensor, and
            their collectives also overlap the neighbouring layers' matmuls.
    """

    param_specs: list[ParamSpec]
    observed: tuple[str, ...] = ()
    unobserved: tuple[str, ...] = ()
    has_aux_loss = False
    takes_chunks = False
    statistic_shapes: Mapping[str, tuple[int, ...]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "forward" in vars(cls):  # `takes_chunks` describes one `forward`, so is not inherited
            cls.takes_chunks = vars(cls).get("takes_chunks", False)

    def update_state(self, statistics: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """New values of its `Role.STATE` tensors, from its statistics' means over a whole step."""
        return {}

    def fused_decode(
        self, norm: "AddNorm", hidden: "Hidden", decoding: "Decoding"
    ) -> tuple[Tensor, Tensor] | None:
        """The residual and update for one new token, if it has a faster way than `forward`."""
        return None

    def fp8_casters(self) -> tuple[Caster | None, Caster | None]:
        """Of `u` and of the update's gradient, if each goes straight into one FP8 matmul.

        The norms on either side then cast them, which saves two passes.
        """
        return None, None


def unwrapped(name: str, module: nn.Module, expected: type[Module]) -> Module:
    """For a submodule whose weights go straight to a kernel, so that nothing calls it."""
    if hasattr(module, "modules_to_save"):  # peft's trainable copy, which gives its own weights
        return module  # type: ignore[return-value]
    extra = [key for key, _ in module.named_parameters(recurse=False) if key not in _USUAL]
    if type(module).forward is not expected.forward or extra:
        raise UserError(
            f"{name} is a {type(module).__name__} with an adapter or a forward pass of its own. "
            "A fused kernel reads its weights directly, so that would have no effect. Put "
            f"adapters on in_proj and out_proj, and train {name} itself (peft's modules_to_save)"
        )
    return module  # type: ignore[return-value]


_USUAL = "weight", "bias"
