"""`mamba2_megatron.Mamba2`: our layer, with the arguments of mamba_ssm's."""

import math
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.layer_cache import LayerCache
from mamba2_megatron.model.layers import mamba2


class Mamba2(mamba2.Mamba2):
    """(b, T, d_model) -> (b, T, d_model), in place of `mamba_ssm.Mamba2`.

    `chunk_size`, `use_mem_eff_path` and `sequence_parallel` choose among that library's ways to
    compute one function, and have no effect. Further keywords go to the base class.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: int = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **ours: Any,
    ) -> None:
        unsupported = {
            f"d_ssm={d_ssm}": d_ssm not in (None, expand * d_model),
            "D_has_hdim=True": D_has_hdim,
            "rmsnorm=False": not rmsnorm,
            "norm_before_gate=True": norm_before_gate,
            "process_group": process_group is not None,
        }
        if names := [name for name, given in unsupported.items() if given]:
            raise UserError(
                f"Mamba2 does not support {', '.join(names)}. "
                "Use the default, or keep mamba_ssm's layer here"
            )
        super().__init__(
            d_model,
            d_state,
            d_conv,
            conv_init,
            expand,
            headdim,
            ngroups=ngroups,
            A_init_range=A_init_range,
            dt_min=dt_min,
            dt_max=dt_max,
            dt_init_floor=dt_init_floor,
            dt_limit=dt_limit,
            layer_idx=layer_idx,
            device=device,
            dtype=dtype,
            **ours,
        )
        self.d_conv, self.expand, self.ngroups = d_conv, expand, ngroups
        self.chunk_size = chunk_size
        self.d_ssm, self.nheads = self.d_inner, self.d_inner // headdim
        self.D.data = self.D.data.to(torch.promote_types(self.D.dtype, torch.float32))
        self._mark_undecayed()
        if bias:
            self.in_proj, self.out_proj = _with_bias(self.in_proj), _with_bias(self.out_proj)
        if not conv_bias:
            self.conv1d.bias = None
            self.param_specs = [
                part for part in self.param_specs if part.parameter != "conv1d.bias"
            ]

    def forward(  # type: ignore[override]
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
    ) -> Tensor:
        """With `seqlen`, `u` and the result are (b T, d_model)."""
        rows = u if seqlen is None else u.unflatten(0, (-1, seqlen))
        if inference_params is not None:
            out = self._with_cache(rows, seq_idx, cu_seqlens, inference_params)
        elif cu_seqlens is not None and seq_idx is None:
            raise UserError("Mamba2 does not read cu_seqlens: number the documents in seq_idx")
        else:
            out = cast(Tensor, super().forward(rows, seq_idx=seq_idx))  # outside the trainer
        return out if seqlen is None else out.flatten(0, 1)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **_: Any
    ) -> LayerCache:
        """`(conv_state, ssm_state)`. The state is never narrower than fp32, whatever `dtype` is."""
        if self.tp.size > 1:
            raise UserError("Mamba2 does not support an inference cache under tensor parallelism")
        return LayerCache.zeros(batch_size, self.mix_weights)

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Read further tokens (b, T, d_model), and update both states in place."""
        y = LayerCache(conv_state, ssm_state).advance(self.in_proj(hidden_states), self.mix_weights)
        return self.out_proj(y), conv_state, ssm_state

    # torch makes new parameters in these three, without the marks of the old.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_undecayed()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._mark_undecayed()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._mark_undecayed()

    def _mark_undecayed(self) -> None:
        for parameter in self.dt_bias, self.A_log, self.D:
            parameter._no_weight_decay = True  # type: ignore[attr-defined]

    def _with_cache(
        self, u: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None, inference_params: Any
    ) -> Tensor:
        is_empty = inference_params.seqlen_offset == 0
        sequences = len(u) if cu_seqlens is None else len(cu_seqlens) - 1
        # As in mamba_ssm, a decoding step may still be given the prompts' arguments.
        is_step = not is_empty and u.shape[:2] == (sequences, 1)
        if is_step or (seq_idx is None and cu_seqlens is None):
            return self.step(u, *self._cache_in(inference_params, sequences))[0]
        offsets = _prompt_offsets(u, seq_idx, cu_seqlens)
        cache = self._cache_in(inference_params, sequences)
        y = cache.advance_packed(self.in_proj(u), self.mix_weights, offsets, is_empty)
        return self.out_proj(y)

    def _cache_in(self, inference_params: Any, rows: int) -> LayerCache:
        if self.layer_idx is None:
            raise UserError("Mamba2 needs a layer_idx to keep its state in inference_params")
        caches = inference_params.key_value_memory_dict
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(rows, 0)
        cache = LayerCache(*caches[self.layer_idx])
        if inference_params.seqlen_offset == 0:
            cache.clear()
        return cache


def _prompt_offsets(u: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None) -> list[int]:
    """Where each packed prompt starts, and the last one ends. This waits for the device."""
    if cu_seqlens is None or len(u) != 1:
        raise UserError(
            "with inference_params, packed prompts need cu_seqlens, and must be in one row"
        )
    offsets = cu_seqlens.tolist()
    if len(offsets) < 2 or offsets[0] or offsets != sorted(offsets) or offsets[-1] > u.shape[1]:
        raise UserError(f"cu_seqlens must rise from 0 to at most the row's {u.shape[1]} tokens")
    if seq_idx is not None:
        changes = seq_idx[0, : offsets[-1]].diff().nonzero()[:, 0] + 1
        if inside := set(changes.tolist()) - set(offsets):
            raise UserError(
                f"seq_idx changes at token {min(inside)}, inside a prompt of cu_seqlens"
            )
    return offsets


def _with_bias(projection: nn.Linear) -> Any:
    weight = projection.weight
    linear = nn.Linear(weight.shape[1], weight.shape[0], device=weight.device, dtype=weight.dtype)
    linear.weight = weight
    return linear
