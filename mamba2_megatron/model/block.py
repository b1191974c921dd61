"""One layer of the pattern: a norm, then a mixer, around the fp32 residual."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.kernels.norm import add_norm
from mamba2_megatron.model import init
from mamba2_megatron.model.kind import LayerKind
from mamba2_megatron.model.mixer import Mixer, MixerOutput
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.parallel.chunks import ChunkedInput, ChunkedOutput, join
from mamba2_megatron.parallel.compute import ComputeConfig
from mamba2_megatron.parallel.linear import RowParallelLinear
from mamba2_megatron.parallel.param_spec import Role, by_parameter, local_shape
from mamba2_megatron.parallel.tensor import nodes_past_collective


class Hidden(NamedTuple):
    """What passes from layer to layer."""

    residual: Tensor  # (b, T, d) fp32, divided by model.residual_multiplier
    update: Tensor | None = None  # the last layer's, which the next norm adds as it reads both
    update_caster: Caster | None = None  # under FP8, of the update's gradient
    aux_loss: Tensor | None = None  # (b, T), summed over the layers so far
    statistics: Mapping[str, Tensor] | None = None  # of those layers, as "layers.N.NAME"
    update_scale: Tensor | None = None  # (b, T), by which the update is still to be multiplied

    def summed(self) -> Tensor:
        if self.update is None:
            return self.residual
        if self.update_scale is None:
            return self.residual + self.update
        return torch.addcmul(self.residual, self.update, self.update_scale[..., None])

    def whole(self) -> "Hidden":
        return self


class ChunkedHidden(NamedTuple):
    """A `Hidden` whose update is still being computed and sent, a chunk of tokens at a time."""

    residual: Tensor | Sequence[Tensor]  # whole, or as one piece for each chunk
    update: ChunkedOutput
    aux_loss: Tensor | None
    statistics: Mapping[str, Tensor] | None

    def whole(self) -> Hidden:
        residual = self.residual
        if not isinstance(residual, Tensor):
            residual = join(residual, self.update.rows)
        return Hidden(residual, self.update.whole(), None, self.aux_loss, self.statistics)


class AddNorm(nn.Module):
    """Add the last layer's update to the residual, and normalise the sum, in one pass.

    No update is ever multiplied by `residual_multiplier`. The residual starts out divided by it
    instead, which an RMS norm does not notice once its epsilon is in the same units.
    """

    def __init__(self, config: ModelConfig, compute: ComputeConfig, divisor: float = 1.0) -> None:
        super().__init__()
        self.eps = config.norm_eps / config.residual_multiplier**2
        self.divisor = divisor
        self.weight = nn.Parameter(torch.empty(config.d_model))
        scale = init.norm_scale("weight", config.d_model)
        self.param_spec = replace(scale, split=None, partial_gradient=compute.tp.sequence)

    @property
    def scale(self) -> Tensor:
        """The weight over the divisor: dividing one vector spares dividing the output."""
        if self.divisor == 1:
            return self.weight
        return self.weight.to(torch.promote_types(self.weight.dtype, torch.float32)) / self.divisor

    def forward(
        self, hidden: Hidden, consumer: Tensor, caster: Caster | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the normalised sum, in the dtype of a matmul with `consumer`, and the sum."""
        device = hidden.residual.device.type
        autocast = torch.is_autocast_enabled(device)
        return add_norm(
            hidden.residual,
            hidden.update,
            self.scale,
            dtype=torch.get_autocast_dtype(device) if autocast else consumer.dtype,
            eps=self.eps,
            caster=caster,
            update_caster=hidden.update_caster,
            update_scale=hidden.update_scale,
        )


class Block(nn.Module):
    def __init__(self, kind: LayerKind, index: int, compute: ComputeConfig) -> None:
        super().__init__()
        self.prefix = f"layers.{index}"
        self.compute = compute
        self.norm = AddNorm(kind.config, compute)
        self.mixer = kind.build(index, compute)
        _check_declarations(kind, self.mixer, compute.tp.size)
        self.param_specs = [
            self.norm.param_spec.under("norm"),
            *(part.under("mixer") for part in self.mixer.param_specs),
        ]
        # The mixer's input takes the dtype of this weight.
        matrices = (part.parameter for part in self.param_specs if part.dtype == "compute")
        self._consumer = next(matrices, "norm.weight").split(".")
        has_chunks = compute.tp.sequence and compute.tp.chunks > 1
        self._takes_chunks = has_chunks and self.mixer.takes_chunks
        for module in self.mixer.children():
            if isinstance(module, RowParallelLinear):
                module.returns_chunks = self._takes_chunks

    def receive(self, hidden: Hidden | ChunkedHidden) -> Sequence[Any]:
        """The fields for `forward`.

        This launches the last matmul of the layer before, so it must come ahead of the hooks that
        gather this layer's weights, perhaps into the same memory.
        """
        if not (self._takes_chunks and isinstance(hidden, ChunkedHidden)):
            return hidden.whole()
        update, before = hidden.update, hidden.residual
        lengths = [piece.shape[1] for piece in update.pieces]
        if isinstance(before, Tensor):
            before = before.flatten(0, 1)[None].split(lengths, dim=1)
        after: list[Tensor] = []

        def normalise(chunk: int) -> Tensor:
            # The mixer asks for the later chunks, but recomputing it must not repeat their norms.
            keeping = saved_tensors_hooks(Tensor.detach, lambda t: t)
            with keeping if self._recomputes else nullcontext():
                u, residual = self._normalise(Hidden(before[chunk], update.take(chunk)), None)
            after.append(residual)
            return u

        u = ChunkedInput(self.compute.tp, update.rows, lengths, normalise)
        u.follow(update.reduction)
        return u, after, hidden.aux_loss, hidden.statistics

    def forward(self, context: SequenceContext, *fields: Any) -> Hidden | ChunkedHidden:
        """Takes a `Hidden` unpacked, as torch's backward hooks see only top-level tensors."""
        if isinstance(fields[0], ChunkedInput):
            u, pieces, aux_loss, statistics = fields  # the residual's appear as `u` is read
            return ChunkedHidden(pieces, self._mix_chunks(u, context), aux_loss, statistics)
        hidden = Hidden(*fields)
        if context.decoding is not None and context.decoding.step is not None:
            fused = self.mixer.fused_decode(self.norm, hidden, context.decoding)
            if fused is not None:
                return Hidden(*fused)
        input_caster, update_caster = self.mixer.fp8_casters() if self.compute.fp8 else (None, None)
        if self._recomputes:
            # Summed first, so that one tensor is kept and not two.
            residual, output = checkpoint(
                lambda summed: self._mix(Hidden(summed), context, input_caster),
                hidden.summed(),
                use_reentrant=False,
                preserve_rng_state=False,
            )
        else:
            residual, output = self._mix(hidden, context, input_caster)
        if isinstance(output, ChunkedOutput):
            return ChunkedHidden(residual, output, hidden.aux_loss, hidden.statistics)
        output = MixerOutput(output) if isinstance(output, Tensor) else output
        extras = self._with_extras(hidden, output)
        return Hidden(residual, output.update, update_caster, *extras, output.scale)

    def on_backward(self, output: Hidden | ChunkedHidden, callback: Callable[[], object]) -> None:
        """Call it when the later layers have launched all their backward pass, and this one needs
        its weights. That is after the collective of its update, which their last matmul hides."""
        update = output.update.pieces[0] if isinstance(output, ChunkedHidden) else output.update
        uncalled = [callback]

        def call_once(_gradients: object) -> None:
            if uncalled:
                self.compute.tp.backlog.launch()
                uncalled.pop()()

        for t in update, output.aux_loss:
            for node in [] if t is None else nodes_past_collective(t):
                node.register_prehook(call_once)

    @property
    def _recomputes(self) -> bool:
        return self.compute.recompute == "full" and torch.is_grad_enabled()

    def _mix_chunks(self, u: ChunkedInput, context: SequenceContext) -> ChunkedOutput:
        if not self._recomputes:
            return self.mixer(u, context)
        unread, again = [u], u.repeater()  # so that nothing keeps the gathered tokens
        return checkpoint(
            lambda: self.mixer(unread.pop() if unread else again(), context),
            use_reentrant=False,
            preserve_rng_state=False,
        )

    def _mix(
        self, hidden: Hidden, context: SequenceContext, caster: Caster | None
    ) -> tuple[Tensor, Tensor | MixerOutput | ChunkedOutput]:
        u, residual = self._normalise(hidden, caster)
        return residual, self.mixer(u, context)

    def _normalise(self, hidden: Hidden, caster: Caster | None) -> tuple[Tensor, Tensor]:
        consumer: Any = self
        for attribute in self._consumer:
            consumer = getattr(consumer, attribute)
        return self.norm(hidden, consumer, caster)

    def _with_extras(
        self, hidden: Hidden, output: MixerOutput
    ) -> tuple[Tensor | None, Mapping[str, Tensor] | None]:
        """The auxiliary loss and the statistics so far."""
        name = type(self.mixer).__name__
        aux_loss = hidden.aux_loss
        returned = None if output.aux_loss is None else output.aux_loss.shape
        if returned != (output.update.shape[:2] if self.mixer.has_aux_loss else None):
            raise ValueError(f"{name} must return an aux_loss (batch, length) just if has_aux_loss")
        if output.aux_loss is not None:
            aux_loss = output.aux_loss.float() + (0 if aux_loss is None else aux_loss)
        own = output.statistics or {}
        if {key: value.shape for key, value in own.items()} != dict(self.mixer.statistic_shapes):
            raise ValueError(f"{name} must return the statistics that statistic_shapes declares")
        if not own:
            return aux_loss, hidden.statistics
        named = {f"{self.prefix}.{key}": value.detach() for key, value in own.items()}
        return aux_loss, {**(hidden.statistics or {}), **named}


def _check_declarations(kind: LayerKind, mixer: Mixer, tp: int) -> None:
    """A tensor with no spec would never be initialised, trained or saved."""
    declared = {
        name: local_shape(parts, tp) for name, parts in by_parameter(mixer.param_specs).items()
    }
    tensors = *mixer.named_parameters(remove_duplicate=False), *mixer.named_buffers()
    held = {name: tuple(tensor.shape) for name, tensor in tensors}
    for name in sorted(declared.keys() | held.keys()):
        if declared.get(name) != held.get(name):
            raise UserError(
                f"The {kind.name} layer holds {name} as {held.get(name, 'nothing')}, and its "
                f"param_specs give {declared.get(name, 'nothing')}. Declare each parameter and "
                "buffer there, with its shape."
            )
    if mixer.takes_chunks and (mixer.has_aux_loss or mixer.statistic_shapes):
        raise UserError(
            f"The {kind.name} layer sets takes_chunks, so it can return only its update, and no "
            "auxiliary loss or statistics. Leave takes_chunks out."
        )
    for spec in mixer.param_specs:
        if spec.role == Role.STATE and (spec.split is not None or spec.dtype != "fp32"):
            raise UserError(f'The state {spec.name} must have split=None and dtype="fp32".')
