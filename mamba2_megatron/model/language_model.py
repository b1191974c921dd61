"""The language model: an embedding, the layers of the pattern, a norm and the LM head."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.model import init
from mamba2_megatron.model.block import AddNorm, Block, ChunkedHidden, Hidden
from mamba2_megatron.model.loss import Loss, TokenLosses, linear_cross_entropy, token_losses
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.parallel.compute import PLAIN, ComputeConfig
from mamba2_megatron.parallel.embedding import VocabParallelEmbedding
from mamba2_megatron.parallel.linear import ColumnParallelLinear
from mamba2_megatron.parallel.param_spec import ParamSpec, Role, by_parameter

IGNORE_INDEX = -100


class LanguageModel(nn.Module):
    """Token ids (b, T) -> logits (b, T, V).

    Built under `torch.device("meta")`, it allocates and initialises nothing. The train step builds
    it so, and gives memory to this rank's layers only.
    """

    def __init__(
        self, config: ModelConfig, *, seed: int = 0, compute: ComputeConfig = PLAIN
    ) -> None:
        super().__init__()
        config.check()
        self.config = config
        self.tp = compute.tp
        kinds = config.kinds
        self._unpackable = [
            k.description for k in kinds.values() if not k.supports.packed_documents
        ]
        device = torch.get_default_device()
        shape = config.vocab_size, config.d_model
        table = partial(ParamSpec, shape=shape, dtype="compute", may_pad=True)
        embedding = table(
            "embedding.weight", fill=partial(init.normal, std=0.02), role=Role.EMBEDDING
        )
        head = table("lm_head.weight", fill=init.by_fan_in(config.d_model), role=Role.LM_HEAD)
        with torch.device("meta"):
            self.embedding = VocabParallelEmbedding(*shape, compute)
            self.layers = nn.ModuleList(
                Block(kinds[letter], index, compute.of_layer(index, len(config.pattern)))
                for index, letter in enumerate(config.pattern)
            )
            self.norm_f = AddNorm(config, compute, divisor=config.logits_scaling)
            self.lm_head = None
            if not config.tie_embeddings:
                self.lm_head = ColumnParallelLinear([head], ComputeConfig(self.tp))  # never FP8

        self.param_specs = [
            embedding,
            *(part.under(block.prefix) for block in self.blocks for part in block.param_specs),
            self.norm_f.param_spec.under("norm_f"),
            *([] if config.tie_embeddings else [head]),
        ]
        if device.type != "meta":
            self.to_empty(device=device)
            self.load_stored(lambda part: part.initial(seed))

    @property
    def blocks(self) -> list[Block]:
        return cast(list[Block], list(self.layers))

    @property
    def head_name(self) -> str:
        return "embedding.weight" if self.config.tie_embeddings else "lm_head.weight"

    @property
    def head_weight(self) -> Tensor:
        return (self.embedding if self.lm_head is None else self.lm_head).weight

    def forward(self, tokens: Tensor, documents: Tensor | None = None) -> Tensor:
        """`documents` (b, T) numbers the documents packed in each row. None sees another."""
        return self.logits(
            self.run_layers(self.embed(tokens), self.context(documents, tokens.device))
        )

    def loss(
        self,
        tokens: Tensor,
        targets: Tensor,
        weights: Tensor,
        documents: Tensor | None = None,
        z_loss: float = 0.0,
    ) -> Tensor:
        """The sum of the tokens' cross-entropies, z-losses and auxiliary losses, by `weights`.

        Unlike `forward`, it never holds all the logits. A target of -100 is left out, as in torch.
        Any other outside the vocabulary gives NaN, since an error would wait for the device.
        """
        is_known = (targets >= 0) & (targets < self.config.vocab_size)
        weights = torch.where(targets == IGNORE_INDEX, 0, weights.where(is_known, torch.nan))
        hidden = self.run_layers(self.embed(tokens), self.context(documents, tokens.device))
        loss = self.cross_entropy(hidden, targets, weights, z_loss).total
        aux_loss = self.aux_loss(hidden, weights)
        return loss if aux_loss is None else loss + aux_loss

    def embed(self, tokens: Tensor) -> Tensor:
        if tokens.ndim != 2:
            raise ValueError(f"tokens must be (batch, length), not {tuple(tokens.shape)}")
        return self.first_residual(self.embedding(tokens))

    def first_residual(self, embedded: Tensor) -> Tensor:
        """In fp32 at least, and in the units that `AddNorm` expects."""
        wide = torch.promote_types(embedded.dtype, torch.float32)
        factor = self.config.embedding_multiplier / self.config.residual_multiplier
        return embedded.to(wide) if factor == 1 else _ScaledCast.apply(embedded, factor, wide)

    def run_layers(
        self, residual: Tensor, context: SequenceContext, layers: Iterable[int] | None = None
    ) -> Hidden:
        """The forward loop, over all the layers or some."""
        hidden: Hidden | ChunkedHidden = Hidden(residual)
        del residual  # so that it is freed once the first layers are done with it
        for index in range(len(self.layers)) if layers is None else layers:
            block = cast(Block, self.layers[index])
            hidden = block(context, *block.receive(hidden))
        return hidden.whole()

    def logits(self, hidden: Hidden) -> Tensor:
        """This tensor-parallel rank's columns."""
        if self.lm_head is None:
            return F.linear(self.head_input(hidden), self.embedding.weight)
        return self.lm_head(self.norm_f(hidden, self.head_weight)[0])

    def head_input(self, hidden: Hidden) -> Tensor:
        """(b, T, d) of all the tokens, for a matmul with `head_weight`."""
        return self.tp.gather_input(self.norm_f(hidden, self.head_weight)[0])

    def cross_entropy(
        self, hidden: Hidden, targets: Tensor, weights: Tensor, z_loss: float = 0.0
    ) -> Loss:
        vocab_size = self.config.vocab_size
        return linear_cross_entropy(
            self.head_input(hidden), self.head_weight, targets, weights, vocab_size, self.tp, z_loss
        )

    def token_losses(
        self,
        head_input: Tensor,
        targets: Tensor,
        weights: Tensor,
        d_head: Tensor | None = None,
        z_loss: float = 0.0,
    ) -> TokenLosses:
        """Outside autograd. The LM head's gradient is added to `d_head`, if that is given."""
        vocab_size = self.config.vocab_size
        return token_losses(
            head_input, self.head_weight, targets, weights, vocab_size, self.tp, d_head, z_loss
        )

    def aux_loss(self, hidden: Hidden, weights: Tensor) -> Tensor | None:
        """Of the layers that made `hidden`, weighted, and summed over this rank's tokens."""
        if hidden.aux_loss is None:
            return None
        return (hidden.aux_loss * self.tp.local_tokens(weights)).sum()

    def load_stored(self, source: Mapping[str, Tensor] | Callable[[ParamSpec], Tensor]) -> None:
        """Take the weights from whole tensors under their checkpoint names."""
        whole = (lambda part: source[part.name]) if isinstance(source, Mapping) else source
        init.assemble(self, self.param_specs, self.tp, whole)

    def stored_views(self) -> dict[str, Tensor]:
        """The parameters under their checkpoint names, sharing their memory."""
        views: dict[str, Tensor] = {}
        for name, parts in by_parameter(self.param_specs).items():
            rows = [part.local_shape(self.tp.size)[0] for part in parts]
            pieces = attrgetter(name)(self).detach().split(rows)
            views |= {part.name: piece for part, piece in zip(parts, pieces, strict=True)}
        return views

    def context(self, documents: Tensor | None, device: torch.device) -> SequenceContext:
        """For `run_layers`, on whole sequences."""
        if documents is not None and self._unpackable:
            if (documents != documents[:, :1]).any():
                raise UserError(
                    f"A model with {self._unpackable[0]} takes neither packed documents nor "
                    "padding. Give it rows of one whole text each."
                )
            documents = None
        return SequenceContext.of(documents, device)


class _ScaledCast(torch.autograd.Function):
    """`x.to(dtype) * factor`, in one pass each way where autograd would take two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
        ctx.factor = factor
        ctx.dtype = x.dtype
        return x * x.new_full((1,), factor, dtype=dtype)  # unlike a scalar, a vector promotes x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return torch.mul(dy, ctx.factor, out=dy.new_empty(dy.shape, dtype=ctx.dtype)), None, None
