"""The train step: one model and one forward and backward pass, for every layout."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from mamba2_megatron.config.model import ATTENTION, ModelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.kernels.fp8 import Fp8
from mamba2_megatron.model.embedding import Embedding
from mamba2_megatron.model.fp8 import Fp8Weight
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.mamba2 import Mamba2
from mamba2_megatron.model.projection import Projection
from mamba2_megatron.model.size import layer_flops
from mamba2_megatron.parallel.context import Span, local_columns
from mamba2_megatron.parallel.fsdp import ShardedWeights
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_spec import ParamSpec
from mamba2_megatron.parallel.pipeline import Pass, Pipeline, balance
from mamba2_megatron.parallel.tensor import TensorParallel
from mamba2_megatron.parallel.transfer import connect, to_device
from mamba2_megatron.parallel.weights import Weights
from mamba2_megatron.training.micro_batch import MicroBatch, pad_to_most_rows
from mamba2_megatron.training.replay import Recording

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}  # of activations


class TrainStep:
    """Builds, shards and initialises the model, and computes its loss and gradients.

    Every method is collective. A batch is one data-parallel rank's rows, at their whole length,
    on the CPU: tokens (n, T + 1), and documents (n, T) or None. A step never waits for the device.

    Args:
        seq_len: used only to balance the pipeline stages.
        seed: of the initial weights. With None they are left unset, for the caller to load.
        cuda_graphs: replay the passes on a GPU. The bits are the same.

    Attributes:
        parameters: this rank's fp32 masters by checkpoint name, as DTensors if sharded. Changes
            made to them in place take effect at the next call.
        no_weight_decay: the names among them that take no weight decay.
    """

    def __init__(
        self,
        config: ModelConfig,
        mesh: Mesh,
        device: torch.device,
        *,
        seq_len: int,
        micro_batch: int,
        seed: int | None = 0,
        precision: str = "fp32",
        recompute: str = "none",
        cuda_graphs: bool = True,
    ) -> None:
        self.mesh, self.device, self.micro_batch = mesh, device, micro_batch
        self._cp = None if mesh.cp is None else mesh.cp.get_group()
        if self._cp is not None:
            connect(self._cp, device)
        tp = TensorParallel()
        if mesh.tp is not None:
            tp = TensorParallel(mesh.tp.get_group(), mesh.config.sp, self._on_host)
        with torch.device("meta"):
            self.model = LanguageModel(config, tp=tp, recompute=recompute)
        for module in self.model.modules():
            if isinstance(module, Projection | Embedding):
                module.accumulate_in_place = True

        forward, backward = partial(self._call, self._forward), partial(self._call, self._backward)
        self._pipeline = Pipeline(forward, backward, mesh, device)
        runs = balance(layer_flops(config, seq_len), self._pipeline.n_stages)
        # The last cost was the output projection's, which is no layer.
        self.stage_layers = [range(len(config.pattern))[run.start : run.stop] for run in runs]
        self.weights = self._own_weights(DTYPES[precision])
        if precision == "fp8":
            self._use_fp8()
        self.parameters: dict[str, nn.Parameter] = self.weights.masters
        self.no_weight_decay = {n for n, p in self.weights.parts.items() if not p.weight_decay}
        self._may_replay = cuda_graphs and device.type == "cuda"
        self._launches_by_document = precision == "fp32" and ATTENTION in config.pattern
        self._recording = Recording()
        self._round: list[MicroBatch] = []  # at the addresses that the recording reads
        self._in_flight: dict[tuple[int, int], tuple[Tensor | None, GradientEdge]] = {}
        if seed is not None:
            self.load(lambda part: part.initial(seed))

    @classmethod
    def of(cls, config: Config, mesh: Mesh, device: torch.device) -> Self:
        """With the weights left unset. `config` comes from `Config.for_ranks`."""
        train = config.for_device(device.type).train
        assert train.micro_batch
        return cls(
            config.model,
            mesh,
            device,
            seq_len=config.data.seq_len,
            micro_batch=train.micro_batch,
            seed=None,
            precision=train.precision,
            recompute=train.recompute,
            cuda_graphs=train.cuda_graphs,
        )

    def load(self, whole: Callable[[ParamSpec], Tensor]) -> None:
        """Set the weights from whole tensors. `whole` is called from several threads."""
        self.weights.load(whole)

    def projection_widths(self) -> list[int]:
        """Of the inputs and outputs of this rank's layers' projections, each once."""
        matrices = (m for bundle in self.weights.layers.values() for m, _ in bundle.copies)
        return sorted({size for matrix in matrices for size in matrix.shape})

    def forward_backward(self, tokens: Tensor, documents: Tensor | None = None) -> Tensor:
        """Set every parameter's gradient, and return the mean loss of the global batch."""
        if len(tokens) == 0 or len(tokens) % self.micro_batch:
            raise ValueError(f"{len(tokens)} rows are no multiple of {self.micro_batch}")
        # Each rank takes the mean over its own tokens, and FSDP the mean over ranks.
        own_tokens = tokens[:, 1:].numel() // self.mesh.config.cp
        batches, losses = self._split(tokens, documents, scale=1 / own_tokens)
        self.weights.begin(len(batches))
        # A recording can be cut only in the thread that began it.
        with torch.autograd.set_multithreading_enabled(False):
            for together in [[batch] for batch in batches] if self.mesh.pp is None else [batches]:
                self._run_round(together)
        self.weights.end(backward=True)
        loss = losses.sum()
        if self.mesh.world_size > 1:
            dist.all_reduce(loss)
            loss /= self.mesh.world_size // self.mesh.config.pp
        return loss

    def gradient_norm(self) -> Tensor:
        """The norm of the whole model's gradient, with the same bits on every rank."""
        return self.weights.gradient_norm()

    @torch.no_grad()
    def total_loss(self, tokens: Tensor, documents: Tensor | None = None) -> Tensor:
        """The fp64 sum, over all data-parallel ranks' rows, of each row's mean loss.

        Ranks may pass different numbers of rows, or none. Gradients are left alone.
        """
        rows = len(tokens)
        if self.mesh.dp_size > 1:
            tokens, documents = pad_to_most_rows(tokens, documents, self.device)
        batches, losses = self._split(tokens, documents, scale=1 / (tokens.shape[1] - 1))
        self.weights.begin(micro_batches=0)
        for batch in batches:
            self._pipeline.forward(partial(self._run_stage, batch), self._residual_shape(batch))
        self.weights.end(backward=False)
        total = losses[:rows].sum(dtype=torch.float64)
        if self.mesh.world_size > 1:
            dist.all_reduce(total)
        return total / self.mesh.config.tp

    def _run_round(self, batches: list[MicroBatch]) -> None:
        """A round is one micro-batch, or all of a pipeline's, whose passes are interleaved.

        The first of a kind runs, the second is recorded, and the rest replay.
        """
        varies = self._launches_by_document and batches[0].span.documents is not None
        replays = self._may_replay and not varies
        if [batch.kind() for batch in batches] != [fixed.kind() for fixed in self._round]:
            self._round, replays = [batch.clone() for batch in batches], False
        for fixed, batch in zip(self._round, batches, strict=True):
            fixed.become(batch)
        if not replays:
            self._recording = Recording()
        elif not self._recording.is_recorded:
            self._recording.record()
        self._pipeline.forward_backward(len(batches), self._residual_shape(batches[0]))
        for fixed, batch in zip(self._round, batches, strict=True):
            batch.losses.copy_(fixed.losses)

    def _call(self, run: Pass, stage: int, number: int, given: Tensor | None) -> Tensor | None:
        return self._recording.call(partial(run, stage, number), given)

    @torch.enable_grad()
    def _forward(self, stage: int, number: int, residual: Tensor | None) -> Tensor:
        residual = None if residual is None else residual.detach().requires_grad_()
        output = self._run_stage(self._round[number], stage, residual)
        self._in_flight[stage, number] = residual, get_gradient_edge(output)
        return output.detach()

    def _backward(self, stage: int, number: int, gradient: Tensor | None) -> Tensor | None:
        residual, output = self._in_flight.pop((stage, number))
        with self.weights.small.adding_at_once():
            torch.autograd.backward(output, gradient)
        return None if residual is None else residual.grad

    def _run_stage(self, batch: MicroBatch, stage: int, residual: Tensor | None) -> Tensor:
        layers = self.stage_layers[stage]
        if residual is None:
            residual = self.model.embed(batch.inputs)
        update = None
        for index in layers:
            following, preceding = (i if i in layers else None for i in (index + 1, index - 1))
            self._tell_weights(self.weights.before_forward, index, following)
            residual, update = self.model.layers[index](residual, update, batch.span)
            if update.requires_grad:
                tell = partial(self._tell_weights, self.weights.before_backward, index, preceding)
                update.register_hook(tell)
        if stage < len(self.stage_layers) - 1:
            assert update is not None  # only the last stage can be without layers
            return residual + update
        losses = self.model.losses(residual, update, batch.targets, batch.scale)
        torch.sum(losses.detach(), dim=1, out=batch.losses)
        return losses.sum()

    def _tell_weights(
        self, event: Callable[[int, int | None], None], layer: int, then: int | None, *_: Tensor
    ) -> None:
        if self.mesh.fsdp is not None:  # only sharded weights listen, and each call cuts a graph
            self._on_host(partial(event, layer, then))

    def _on_host(self, action: Callable[..., object], *tensors: Tensor) -> None:
        self._recording.on_host(action, *tensors)

    def _use_fp8(self) -> None:
        """For the layers' projections. The embedding and the output projection stay in bf16."""
        copies: dict[torch.UntypedStorage, Fp8] = {}  # weights that share memory share these too
        for index, bundle in self.weights.layers.items():
            block = self.model.layers[index]
            recast = isinstance(block.mixer, Mamba2) and block.mixer.recompute
            for projection in block.modules():
                if isinstance(projection, Projection):
                    memory = projection.weight.untyped_storage()
                    projection.fp8 = Fp8Weight(projection.weight, recast, copies.get(memory))
                    copies[memory] = projection.fp8.copies
                    bundle.after_refresh.append(projection.fp8.refresh)

    def _own_weights(self, dtype: torch.dtype) -> Weights:
        model, stages = self.model, self._pipeline.stages
        layers = {
            index: [part for part in model.param_specs if part.name.startswith(f"layers.{index}.")]
            for stage in stages
            for index in self.stage_layers[stage]
        }
        ends = {"embedding.weight"} if 0 in stages else set()
        if len(self.stage_layers) - 1 in stages:
            ends |= {"norm_f.weight", model.head_name}
        others = [part for part in model.param_specs if part.name in ends]
        tied = model.head_name if model.config.tie_embeddings else None
        kind = Weights if self.mesh.fsdp is None else ShardedWeights
        return kind(model, layers, others, tied, self.mesh, dtype, self.device)

    def _split(
        self, tokens: Tensor, documents: Tensor | None, scale: float
    ) -> tuple[list[MicroBatch], Tensor]:
        """The micro-batches, and the tensor (n,) that their losses will fill."""
        columns = local_columns(tokens.shape[1] - 1, self._cp)
        tokens = to_device(tokens[:, columns.start : columns.stop + 1], self.device)
        losses = torch.zeros(len(tokens), device=self.device)
        batches = []
        for start in range(0, len(tokens), self.micro_batch):
            rows = slice(start, start + self.micro_batch)
            span = Span.of(None if documents is None else documents[rows], self.device, self._cp)
            span = replace(span, on_host=self._on_host)
            inputs, targets = tokens[rows, :-1], tokens[rows, 1:]
            batches.append(MicroBatch(inputs, targets, span, scale, losses[rows]))
        return batches, losses

    def _residual_shape(self, batch: MicroBatch) -> tuple[int, int, int]:
        b, T = batch.inputs.shape
        tp = self.model.tp
        return b, T // tp.size if tp.sequence else T, self.model.config.d_model
