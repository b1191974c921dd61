"""The language model: an embedding, the layers of the pattern, a norm and an output projection."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.model import init
from mamba2_megatron.model.block import AddNorm, Block
from mamba2_megatron.model.embedding import Embedding
from mamba2_megatron.model.loss import token_losses
from mamba2_megatron.model.projection import Projection
from mamba2_megatron.parallel.context import Span
from mamba2_megatron.parallel.param_spec import ParamSpec, Role, by_parameter
from mamba2_megatron.parallel.tensor import NO_TENSOR_PARALLEL, TensorParallel


class LanguageModel(nn.Module):
    """Token ids (b, T) -> logits (b, T, V).

    Built under `torch.device("meta")`, it allocates and initialises nothing. The train step builds
    it so, gives memory to this rank's layers only, and calls `embed`, the layers and `losses`.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        seed: int = 0,
        tp: TensorParallel = NO_TENSOR_PARALLEL,
        recompute: str = "none",
    ) -> None:
        super().__init__()
        config.check()
        self.config, self.tp = config, tp
        device = torch.get_default_device()
        V, d = config.vocab_size, config.d_model
        with torch.device("meta"):
            self.embedding = Embedding(V // tp.size, d)
            blocks = [Block(config, index, tp, recompute) for index in range(len(config.pattern))]
            self.layers = nn.ModuleList(blocks)
            self.norm_f = AddNorm(config, tp)
            self.lm_head = None if config.tie_embeddings else Projection(d, V // tp.size)

        fill = partial(init.normal, std=0.02)
        self.param_specs = [
            ParamSpec(
                "embedding.weight", (V, d), fill, role=Role.EMBEDDING, dtype="compute", may_pad=True
            )
        ]
        for index, block in enumerate(blocks):
            self.param_specs += [part.under(f"layers.{index}") for part in block.param_specs]
        self.param_specs.append(self.norm_f.param_specs.under("norm_f"))
        if not config.tie_embeddings:
            self.param_specs.append(
                ParamSpec(
                    "lm_head.weight",
                    (V, d),
                    init.by_fan_in(d),
                    role=Role.LM_HEAD,
                    dtype="compute",
                    may_pad=True,
                )
            )

        if device.type != "meta":
            self.to_empty(device=device)
            self.load_stored(lambda part: part.initial(seed))

    @property
    def head_name(self) -> str:
        return "embedding.weight" if self.config.tie_embeddings else "lm_head.weight"

    @property
    def head_weight(self) -> Tensor:
        return (self.embedding if self.lm_head is None else self.lm_head).weight

    def forward(self, tokens: Tensor, documents: Tensor | None = None) -> Tensor:
        """`documents` (b, T) numbers the documents packed in each row. None sees another."""
        if tokens.ndim != 2:
            raise ValueError(f"tokens must be (batch, length), not {tuple(tokens.shape)}")
        span = Span.of(documents, tokens.device)
        residual, update = self.embed(tokens), None
        for layer in self.layers:
            residual, update = layer(residual, update, span)
        hidden, _ = self.norm_f(residual, update, self.head_weight)
        return nn.functional.linear(self.tp.enter(hidden), self.head_weight)

    def embed(self, tokens: Tensor) -> Tensor:
        """The first residual, in fp32 at least."""
        embedded = self.tp.embed(tokens, self.embedding.look_up, self.config.vocab_size)
        return embedded.to(torch.promote_types(embedded.dtype, torch.float32))

    def losses(
        self, residual: Tensor, update: Tensor | None, targets: Tensor, scale: float
    ) -> Tensor:
        """`scale` times each token's cross-entropy, (b, T). See `token_losses` for its gradient."""
        hidden, _ = self.norm_f(residual, update, self.head_weight)
        hidden, vocab_size = self.tp.enter(hidden), self.config.vocab_size
        return token_losses(hidden, self.head_weight, targets, scale, vocab_size, self.tp)

    def load_stored(self, source: Mapping[str, Tensor] | Callable[[ParamSpec], Tensor]) -> None:
        """Take the weights from whole tensors under their checkpoint names."""
        whole = (lambda part: source[part.name]) if isinstance(source, Mapping) else source
        init.assemble(self, self.param_specs, self.tp, whole)

    def stored_views(self) -> dict[str, Tensor]:
        """The parameters under their checkpoint names, sharing their memory."""
        views: dict[str, Tensor] = {}
        for name, parts in by_parameter(self.param_specs).items():
            rows = init.local_rows(parts, name, self.tp)
            pieces = self.get_parameter(name).detach().split(rows)
            views |= {part.name: piece for part, piece in zip(parts, pieces, strict=True)}
        return views
