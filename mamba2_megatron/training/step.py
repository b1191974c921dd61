"""The train step: one model and one forward and backward pass, for every layout."""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.size import layer_flops, stage_layers
from mamba2_megatron.parallel.backlog import Backlog
from mamba2_megatron.parallel.compute import ComputeConfig
from mamba2_megatron.parallel.context import ContextParallel
from mamba2_megatron.parallel.expert import ExpertParallel
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_spec import ParamSpec, Role
from mamba2_megatron.parallel.pipeline import Pipeline
from mamba2_megatron.parallel.sm_margin import sm_margin_on
from mamba2_megatron.parallel.tensor import TensorParallel
from mamba2_megatron.parallel.transfer import RunEagerly, connect
from mamba2_megatron.training.cuda_graph import CudaGraphs, GraphBackend
from mamba2_megatron.training.micro_batch import pad_to_most_rows, split_batch
from mamba2_megatron.training.replay import Replayer, Rounds
from mamba2_megatron.training.sharding import allocate_weights
from mamba2_megatron.training.stages import Stages
from mamba2_megatron.training.statistics import LayerStatistics
from mamba2_megatron.training.stopwatch import Stopwatch, TimedGraph

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}  # of activations


class TrainStep:
    """Computes the loss and the gradients of a batch, with this rank's share of the model.

    Every method is collective. A batch is one data-parallel rank's rows, at their whole length,
    on the CPU: tokens (n, T + 1), and documents (n, T) or None. Only ep waits for the device.

    Args:
        seq_len: used only to balance the pipeline stages, and to choose `parallel.tp_chunks`.
        seed: of the initial weights. With None they are left unset, for the caller to load.
        z_loss: the coefficient of the squared log-normaliser, whose term goes to `statistics`.
        cuda_graphs: replay the passes on a GPU. The bits are the same.
        graph_backend: replay them through this, on any device.

    Attributes:
        parameters: this rank's fp32 masters by checkpoint name, as DTensors if sharded. Changes
            made to them in place take effect at the next call. See `Weights.open_ahead` for the
            one exception.
        row_losses: (n,), this rank's terms of the loss of the last `forward_backward`.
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
        first_last_layers_bf16: int = 0,
        recompute: str = "none",
        z_loss: float = 0.0,
        cuda_graphs: bool = True,
        graph_backend: GraphBackend | None = None,
    ) -> None:
        self.mesh = mesh
        self.device = device
        self.micro_batch = micro_batch
        self.stopwatch = Stopwatch(device, mesh.world_size)
        self.graph = TimedGraph(graph_backend or CudaGraphs(), self.stopwatch)
        run_eagerly = self.graph.run_eagerly

        self.cp = ContextParallel(None if mesh.cp is None else mesh.cp.get_group(), run_eagerly)
        if self.cp.group is not None:
            connect(self.cp.group, device)
        tokens = micro_batch * (seq_len // self.cp.size)
        activation_bytes = tokens * config.d_model * DTYPES[precision].itemsize
        tp = _tensor_parallel(config, mesh, device, activation_bytes, run_eagerly)
        ep = None
        if mesh.ep is not None:
            ep = ExpertParallel(mesh.ep.get_group(), run_eagerly, recomputes=recompute == "full")
        compute = ComputeConfig(
            tp,
            recompute,
            gradient_accumulation_fusion=True,
            fp8=precision == "fp8",
            first_last_layers_bf16=first_last_layers_bf16,
            ep=ep,
        )
        with torch.device("meta"):
            self.model = LanguageModel(config, compute=compute)

        self._pipeline = Pipeline(mesh, device)
        layers = stage_layers(config, seq_len, self._pipeline.n_stages)
        self.weights = allocate_weights(
            self.model, layers, self._pipeline.stages, mesh, DTYPES[precision], device, run_eagerly
        )
        self.parameters: dict[str, nn.Parameter] = self.weights.masters
        self.statistics = LayerStatistics(self.model, device, has_z_loss=z_loss > 0)
        own_blocks = map(self.model.blocks.__getitem__, self.weights.layers)
        self._stateful = [b for b in own_blocks if any(p.role == Role.STATE for p in b.param_specs)]
        adding_at_once = self.weights.small.adding_at_once
        self._stages = Stages(self.model, layers, adding_at_once, self.statistics, z_loss)
        has_graphs = cuda_graphs and (graph_backend is not None or device.type == "cuda")
        rounds = Rounds(
            self.graph, lambda packed: has_graphs and config.can_replay(precision, packed)
        )
        self._replayer = Replayer(self._stages, self._pipeline, rounds)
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
            first_last_layers_bf16=config.first_last_layers_bf16,
            recompute=train.recompute,
            z_loss=train.z_loss,
            cuda_graphs=train.cuda_graphs,
        )

    def load(self, whole: Callable[[ParamSpec], Tensor]) -> None:
        """Set the weights from whole tensors. `whole` is called from several threads."""
        self.weights.load(whole)

    def forward_backward(
        self, tokens: Tensor, documents: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """Set every gradient and `statistics`, and return the global batch's mean cross-entropy.

        `weights` (n, T) multiply each token's loss, before the mean over all the tokens.
        """
        if len(tokens) == 0 or len(tokens) % self.micro_batch:
            raise ValueError(f"{len(tokens)} rows are no multiple of {self.micro_batch}")
        # Each rank takes the mean over its own tokens, and FSDP the mean over ranks.
        own_tokens = tokens[:, 1:].numel() // self.cp.size
        shares = (1 if weights is None else weights.float()) / own_tokens
        batches, losses = split_batch(
            tokens, documents, shares, self.micro_batch, self.device, self.cp
        )
        self.row_losses = losses
        self.stopwatch.pause()
        self.weights.begin(len(batches))
        self.statistics.begin()
        # A recording can be cut only in the thread that began it.
        with torch.autograd.set_multithreading_enabled(False):
            self._replayer.forward_backward(batches)
        self.weights.end(backward=True)
        self.statistics.finish(own_tokens, self.mesh.dp_size * self.cp.size)
        loss = losses.sum()
        if self.mesh.world_size > 1:
            dist.all_reduce(loss)
            loss /= self.mesh.world_size // self.mesh.config.pp
        return loss

    def gradient_norm(self) -> Tensor:
        """The norm of the whole model's gradient, with the same bits on every rank."""
        return self.weights.gradient_norm()

    @torch.no_grad()
    def update_state(self, skip: Tensor) -> None:
        """Let the layers move their state on, unless `skip`, a float on the device, is 1."""
        for block in self._stateful:
            state = block.mixer.update_state(self.statistics.of_layer(block.prefix))
            for name, value in state.items():
                self.weights.set_state(f"{block.prefix}.mixer.{name}", value, skip)

    @torch.no_grad()
    def total_loss(self, tokens: Tensor, documents: Tensor | None = None) -> Tensor:
        """The fp64 sum, over all data-parallel ranks' rows, of each row's mean cross-entropy.

        Ranks may pass different numbers of rows, or none. Gradients are left alone.
        """
        rows = len(tokens)
        if self.mesh.dp_size > 1:
            tokens, documents = pad_to_most_rows(tokens, documents, self.device)
        share = 1 / (tokens.shape[1] - 1)
        batches, losses = split_batch(
            tokens, documents, share, self.micro_batch, self.device, self.cp
        )
        self.weights.begin(micro_batches=0)
        for batch in batches:
            shape = self._stages.residual_shape(batch)
            self._pipeline.forward(partial(self._stages.evaluate, batch), shape)
        self.weights.end(backward=False)
        total = losses[:rows].sum(dtype=torch.float64)
        if self.mesh.world_size > 1:
            dist.all_reduce(total)
        return total / self.mesh.config.tp


def _tensor_parallel(
    config: ModelConfig,
    mesh: Mesh,
    device: torch.device,
    activation_bytes: int,
    run_eagerly: RunEagerly,
) -> TensorParallel:
    if mesh.tp is None:
        return TensorParallel()
    layout = mesh.config
    chunks = layout.chunks(activation_bytes)
    # About those of in_proj and out_proj together, on this rank, in the average layer.
    features = fmean(layer_flops(config, seq_len=1)[:-1]) / (6 * config.d_model * layout.tp)
    margin = sm_margin_on(device, layout.tp_sm_margin, features, chunks)
    backlog = Backlog(enabled=layout.overlaps(activation_bytes))
    return TensorParallel(mesh.tp.get_group(), layout.sp, run_eagerly, chunks, margin, backlog)
