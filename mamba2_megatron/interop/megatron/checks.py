"""What the mixer refuses. Each message names Megatron's setting."""

import warnings
from typing import Any

from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.megatron.tokens import Rows
from mamba2_megatron.model.sequence import SequenceContext

STOCK_SPEC = "keep Megatron's own --spec"
# The stock mixer's further arguments, with the one value that we compute.
FIXED_OPTIONS = dict(
    D_has_hdim=False,
    rmsnorm=True,
    norm_before_gate=False,
    bias=False,
    conv_bias=True,
    dt_init="random",
    dt_scale=1.0,
)


def check_settings(
    config: TransformerConfig, options: dict[str, Any], d_inner: int, tp: int
) -> None:
    allowed = {  # older releases lack these
        "batch_invariant_mode": (False,),
        "gtp_weight_remat_size": (1,),
        "mamba_kernel_backend": ("triton",),
        "mamba_training_ssm_states_dtype": (None, config.params_dtype),
    }
    given = {name: getattr(config, name) for name in allowed if hasattr(config, name)} | options
    allowed |= {name: (value,) for name, value in FIXED_OPTIONS.items()}
    if refused := [f"{k}={v}" for k, v in given.items() if v not in allowed.get(k, ())]:
        raise UserError(
            f"mamba2_megatron's mixer does not support {', '.join(refused)}. "
            f"Use the default, or {STOCK_SPEC}"
        )
    head_dim, groups = config.mamba_head_dim, config.mamba_num_groups
    if d_inner % (head_dim * groups):
        raise UserError(
            f"the mixer's inner width ({d_inner}) must be a multiple of "
            f"mamba_head_dim x mamba_num_groups ({head_dim} x {groups})"
        )
    if groups % tp:
        raise UserError(
            f"mamba_num_groups ({groups}) must be a multiple of tensor_model_parallel_size ({tp})"
        )
    width = (2 * d_inner + 2 * groups * config.mamba_state_dim + d_inner // head_dim) // tp
    if config.fp8 and width % 16:
        raise UserError(
            f"fp8 needs a multiple of 16 rows in each rank's in_proj, which has {width}. Change "
            "mamba_num_heads or tensor_model_parallel_size"
        )


def warn_of_torchs_adam(metadata: dict[str, Any]) -> None:
    """As a checkpoint is loaded or saved, which a layer cannot tell apart. Saving is sound."""
    if "distrib_optim_sharding_type" not in metadata:
        return
    from megatron.core.optimizer.distrib_optimizer import HAVE_APEX_OR_TE

    if not HAVE_APEX_OR_TE:
        warnings.warn(
            "With neither Transformer Engine nor Apex, Megatron's distributed optimizer restores "
            "Adam's count of steps wrongly. Before you resume a run, install one of them",
            stacklevel=1,  # so that it is shown once, and not for each caller
        )


def check_tokens(x: Tensor, rows: Rows, d_conv: int) -> None:
    """x is (T, b, width)."""
    if rows.context.seq_idx is not None and x.shape[1] != 1:
        raise UserError(f"packed sequences come in one row, but the micro-batch has {x.shape[1]}")
    shortest = rows.pieces * (d_conv - 1)
    if rows.context.cp.group is not None and (len(x) % rows.pieces or len(x) < shortest):
        raise UserError(
            f"each context rank holds {len(x)} tokens, but needs a multiple of {rows.pieces} and "
            f"at least {shortest}. Change the sequence length or context_parallel_size"
        )


def check_inference(context: Any, sequences: SequenceContext) -> None:
    if not context.is_static_batching():
        raise UserError(
            "mamba2_megatron's mixer does not support dynamic batching. Use static batching "
            f"(StaticInferenceEngine with legacy=True), or {STOCK_SPEC}: it loads the same weights"
        )
    if sequences.cp.group is not None or sequences.seq_idx is not None:
        raise UserError("inference needs context_parallel_size=1, and no packed sequences")
