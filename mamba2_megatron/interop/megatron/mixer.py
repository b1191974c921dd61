"""Our `mix` between Megatron's two parallel linear layers, in the stock mixer's place."""

from functools import partial
from inspect import signature
from operator import attrgetter
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.mamba_context_parallel import MambaContextParallel
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules, _split_tensor_factory
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.utils import (
    ensure_metadata_has_dp_cp_group,
    make_sharded_tensors_for_checkpoint,
)
from torch import Tensor

from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.layer_cache import LayerCache
from mamba2_megatron.interop.megatron.checks import (
    check_inference,
    check_settings,
    check_tokens,
    warn_of_torchs_adam,
)
from mamba2_megatron.interop.megatron.parameters import (
    Holder,
    home_device,
    random_stream,
    sharded_by_rows,
)
from mamba2_megatron.interop.megatron.tokens import Rows
from mamba2_megatron.kernels.widths import MambaWidths
from mamba2_megatron.model import init
from mamba2_megatron.model.mix import MixWeights, mix
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.parallel.param_spec import Fill

# Release 0.19 renamed the parameter conv1d.weight to conv1d_weight, but kept its checkpoint key.
# Megatron-LM is often run from a checkout between releases, so its version would not tell.
CONV = "conv1d_" if "conv1d_weight_cp1" in signature(MambaContextParallel).parameters else "conv1d."
WEIGHTS = f"{CONV}weight", f"{CONV}bias", "dt_bias", "A_log", "D", "norm.weight"  # as in MixWeights


class Mixer(MegatronModule):
    """Has the stock mixer's arguments, and its parameters: their names, order, dtypes and marks."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: MambaMixerSubmodules,
        d_model: int,
        *,
        pg_collection: ProcessGroupCollection,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: int = 2,
        A_init_range: tuple[float, float] = init.A_RANGE,
        dt_min: float = init.DT_MIN,
        dt_max: float = init.DT_MAX,
        dt_init_floor: float = init.DT_FLOOR,
        chunk_size: int = 128,  # only the host's inference engines read it
        layer_number: int | None = None,
        pp_layer_offset: int = 0,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(config)
        self.tp_group, self.cp_group = pg_collection.tp, pg_collection.cp
        self.layer_number, self.chunk_size, self.d_conv = layer_number, chunk_size, d_conv
        tp, P, N = self.tp_group.size(), config.mamba_head_dim, config.mamba_state_dim
        d_inner = P * config.mamba_num_heads if config.mamba_num_heads else int(expand * d_model)
        check_settings(config, options, d_inner, tp)
        self.widths = MambaWidths(d_inner // P, P, config.mamba_num_groups, N).on_each_of(tp)

        def linear(part: str, inputs: int, outputs: int, **arguments: Any) -> Any:
            arguments |= dict(config=config, bias=False, is_expert=False, tp_group=self.tp_group)
            if name is not None:  # newer releases choose each layer's quantisation by its name
                arguments["name"] = f"{name}.{part}"
            return build_module(getattr(submodules, part), inputs, outputs, **arguments)

        self.in_proj = linear(
            "in_proj",
            d_model,
            tp * self.widths.projected_dim,
            init_method=config.init_method,
            gather_output=False,
            skip_bias_add=False,
            tp_comm_buffer_name="fc1",
        )
        self.in_proj.weight.partition_sizes = list(self.widths.projected.values())
        self.in_proj.weight.use_muon = False
        self._add_parameters(
            taps_bound=d_conv**-0.5 if conv_init is None else conv_init,
            step_bias=partial(init.step_bias, low=dt_min, high=dt_max, floor=dt_init_floor),
            log_rate=partial(init.log_of_uniform, between=A_init_range),
        )
        self.out_proj = linear(
            "out_proj",
            d_inner,
            d_model,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            tp_comm_buffer_name="fc2",
        )

    def _add_parameters(self, taps_bound: float, step_bias: Fill, log_rate: Fill) -> None:
        H, P, _ = self.widths.state_shape
        sizes, dtype = list(self.widths.convolved.values()), self.config.params_dtype
        ones = partial(torch.ones, dtype=torch.float32, device=home_device())
        taps, bias = ones(sum(sizes), 1, self.d_conv, dtype=dtype), ones(sum(sizes), dtype=dtype)
        with random_stream(self.tp_group.rank()) as random:
            # The stock mixer draws the taps twice. So do we, so that a seed gives the same model.
            for tensor in taps, bias:
                init.by_fan_in(self.d_conv)(tensor, random)
            init.uniform(taps, random, bound=taps_bound)
            dt_bias, A_log = step_bias(ones(H), random), log_rate(ones(H), random)

        taps, bias = (sharded_by_rows(t, partition_sizes=sizes) for t in (taps, bias))
        if CONV == "conv1d.":
            self.conv1d = Holder(weight=taps, bias=bias)
        else:
            self.conv1d_weight, self.conv1d_bias = taps, bias
        self.dt_bias, self.A_log, self.D = map(sharded_by_rows, (dt_bias.to(dtype), A_log, ones(H)))
        self.norm = Holder(weight=sharded_by_rows(ones(H * P, dtype=dtype), is_rmsnorm_weight=True))

    def forward(
        self,
        hidden_states: Tensor,
        inference_context: Any = None,
        *,
        packed_seq_params: PackedSeqParams | None = None,
        packed_sequence_cp_metadata: Any = None,  # says nothing that the offsets do not
    ) -> tuple[Tensor, Tensor | None]:
        """(T, b, d_model) -> the same, and the output projection's absent bias."""
        if self.config.sequence_parallel:
            # The linear layers gather and scatter along the first axis, which must be time.
            projected, _ = self.in_proj(hidden_states)
            rows = self._rows(projected, packed_seq_params)
            y = self._mix(rows.enter(projected), rows.context, inference_context)
            return self.out_proj(rows.leave(y))
        # Otherwise the tokens are rearranged where they are narrowest.
        rows = self._rows(hidden_states, packed_seq_params)
        projected, _ = self.in_proj(rows.enter(hidden_states))
        out, bias = self.out_proj(self._mix(projected, rows.context, inference_context))
        return rows.leave(out), bias

    def _rows(self, x: Tensor, packed: PackedSeqParams | None) -> Rows:
        group, offsets = self.cp_group, None
        if packed is not None:
            padded = packed.cu_seqlens_q_padded
            offsets = packed.cu_seqlens_q if padded is None else padded
            if offsets is None and getattr(packed, "seq_idx", None) is not None:
                raise UserError("mamba2_megatron's mixer needs cu_seqlens_q, not seq_idx alone")
            if packed.local_cp_size is not None:  # each micro-batch may have a group of its own
                group = packed.cp_group
        if group is not None and group.size() == 1:
            group = None
        zigzag = getattr(self.config, "linear_cp_layout", "zigzag") == "zigzag"
        rows = Rows.of(len(x), group, zigzag, offsets)
        check_tokens(x, rows, self.d_conv)
        return rows

    def _mix(self, projected: Tensor, context: SequenceContext, inference_context: Any) -> Tensor:
        for holder in self.children():
            if isinstance(holder, Holder):
                holder()  # Megatron may still be gathering its parameters
        weights = MixWeights(self.widths, *attrgetter(*WEIGHTS)(self))
        if inference_context is None:
            return mix(projected, weights, context)[0]
        check_inference(inference_context, context)
        caches = inference_context.key_value_memory_dict
        key = self.layer_number, inference_context.batch_size_offset
        if inference_context.sequence_len_offset == 0:
            if key in caches and len(caches[key].ssm_state) == len(projected):
                caches[key].clear()  # in place, as a CUDA graph may hold its address
            else:
                caches[key] = LayerCache.zeros(len(projected), weights)
        return caches[key].advance(projected, weights)

    def mamba_state_shapes_per_request(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (self.widths.conv_dim, self.d_conv), self.widths.state_shape

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        """Each part of a stacked weight is stored by itself, so any TP size can load it."""
        metadata = ensure_metadata_has_dp_cp_group(metadata)
        warn_of_torchs_adam(metadata)
        sharded = make_sharded_tensors_for_checkpoint(
            {name: attrgetter(name)(self) for name in WEIGHTS},
            prefix,
            dict.fromkeys(WEIGHTS, 0),
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )
        for name in "in_proj", "out_proj":
            linear = getattr(self, name)
            sharded |= linear.sharded_state_dict(f"{prefix}{name}.", sharded_offsets, metadata)
        stacked = {"in_proj.weight": self.widths.projected} | dict.fromkeys(
            WEIGHTS[:2], self.widths.convolved
        )
        for name, parts in stacked.items():
            whole = sharded[prefix + name]
            whole.key = prefix + name.replace("conv1d_", "conv1d.")
            sharded[prefix + name] = _split_tensor_factory(whole, [*parts.values()], [*parts], 0)
        return sharded
