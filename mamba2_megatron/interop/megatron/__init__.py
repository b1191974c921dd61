"""Megatron-Core's Mamba and hybrid models, on our mixer.

In Megatron-LM: `--spec mamba2_megatron.interop.megatron stack_spec`.
"""

from dataclasses import replace
from typing import Any

from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec
from megatron.core.ssm.mamba_mixer import MambaMixer
from megatron.core.transformer.spec_utils import ModuleSpec, get_module

from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.megatron.mixer import Mixer
from mamba2_megatron.interop.megatron.plain import plain_stack_spec


def with_our_mixer(spec: ModuleSpec) -> ModuleSpec:
    """A copy of a stack's spec in which only the Mamba mixer differs."""
    return replace(spec, submodules=_swap_mixer(spec.submodules))


def _swap_mixer(layers: Any) -> Any:
    layer = layers.mamba_layer
    if (found := get_module(layer.submodules.mixer)) not in (MambaMixer, Mixer):
        raise UserError(
            f"this spec's mamba_layer holds {found.__name__}, not Megatron's MambaMixer"
        )
    parts = replace(layer.submodules, mixer=replace(layer.submodules.mixer, module=Mixer))
    changes = {"mamba_layer": replace(layer, submodules=parts)}
    if prediction_layers := getattr(layers, "mtp_stack_submodules", None):
        changes["mtp_stack_submodules"] = _swap_mixer(prediction_layers)
    return replace(layers, **changes)


stack_spec = with_our_mixer(mamba_stack_spec if HAVE_TE else plain_stack_spec)
