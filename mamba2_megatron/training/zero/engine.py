"""The loop's `Engine`, on a DeepSpeed engine."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from mamba2_megatron.checkpoint.reader import Checkpoint
from mamba2_megatron.checkpoint.shards import StoredTensors
from mamba2_megatron.checkpoint.writer import Tensors
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.optim.groups import assign_groups
from mamba2_megatron.parallel.compute import ComputeConfig
from mamba2_megatron.parallel.drawing import Drawing
from mamba2_megatron.parallel.param_spec import ParamSpec
from mamba2_megatron.parallel.piece_norms import PieceNorms
from mamba2_megatron.parallel.transfer import start_reading
from mamba2_megatron.training.cuda_graph import CudaGraphs, GraphBackend
from mamba2_megatron.training.engine import StepResult
from mamba2_megatron.training.micro_batch import pad_to_most_rows, split_batch
from mamba2_megatron.training.replay import Rounds
from mamba2_megatron.training.source_losses import source_losses, source_totals
from mamba2_megatron.training.statistics import LayerStatistics
from mamba2_megatron.training.step import DTYPES
from mamba2_megatron.training.stopwatch import Stopwatch, TimedGraph
from mamba2_megatron.training.zero.masters import Masters
from mamba2_megatron.training.zero.model import ZeroModel
from mamba2_megatron.training.zero.optimizer import PartitionOptimizer
from mamba2_megatron.training.zero.staged import StagedModel


def deepspeed_settings(config: Config, device: torch.device) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": config.parallel.zero,
        "reduce_bucket_size": 2**26,  # values; the default would set aside 2 GB
    }
    if config.parallel.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    return {
        "train_batch_size": config.train.global_batch,
        "train_micro_batch_size_per_gpu": config.train.micro_batch,
        "zero_optimization": zero,
        "bf16": {"enabled": config.train.precision == "bf16"},
        # Micro-batches and ranks add their gradients in fp32, as on the default engine.
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "gradient_clipping": config.optim.clip or 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's is fused too, and needs no compiler
        "timers": {"throughput": {"enabled": False}},
        "log_level": "ERROR",
    }


class ZeroEngine:
    """Every rank is data-parallel. It needs a process group, even of one rank.

    Args:
        graph_backend: replay the passes of ZeRO 1 and 2 through this, on any device.
    """

    def __init__(
        self, config: Config, device: torch.device, graph_backend: GraphBackend | None = None
    ) -> None:
        assert config.train.micro_batch
        self._device, self._micro_batch = device, config.train.micro_batch
        settings, dtype = deepspeed_settings(config, device), DTYPES[config.train.precision]
        deepspeed.init_distributed()

        def allocate(*shape: int) -> nn.Parameter:
            parameter = nn.Parameter(torch.zeros(shape, dtype=dtype, device=device))
            if config.parallel.zero == 3:  # at once, so that no rank ever holds the whole model
                deepspeed.zero.Init(nn.ParameterList([parameter]), config_dict_or_path=settings)
            return parameter

        with torch.device("meta"):
            compute = ComputeConfig(recompute=config.train.recompute)
            language_model = LanguageModel(config.model, compute=compute)
        z_loss = config.train.z_loss
        self._statistics = LayerStatistics(language_model, device, has_z_loss=z_loss > 0)
        by_name = assign_groups(language_model.param_specs, config.optim)
        kind = ZeroModel if config.parallel.zero == 3 else StagedModel
        self.model = kind(language_model, by_name, allocate, self._statistics, z_loss)
        groups = {p: by_name[parts[0].name] for p, parts in self.model.parts.items()}
        self._optimizer = PartitionOptimizer(groups)
        with redirect_stdout(io.StringIO()):  # it prints memory reports at any log level
            self._engine, *_ = deepspeed.initialize(
                model=self.model, optimizer=self._optimizer, config=settings
            )
        self._optimizer.allocate_state(self._engine.optimizer)
        self._masters = Masters(self.model, groups, self._engine)
        self.language_model = language_model
        self._stopwatch = Stopwatch(device, dist.get_world_size())
        if isinstance(self.model, StagedModel):
            train = config.train
            has_graphs = train.cuda_graphs and (graph_backend is not None or device.type == "cuda")
            rounds = Rounds(
                TimedGraph(graph_backend or CudaGraphs(), self._stopwatch),
                lambda packed: has_graphs and config.model.can_replay(train.precision, packed),
            )
            self.model.cut(settings["zero_optimization"]["reduce_bucket_size"], rounds)
        else:  # inside DeepSpeed's hooks, which gather. Only the forward pass can be timed so
            for block in language_model.blocks:
                block.register_forward_pre_hook(self._stopwatch.resume)
                block.register_forward_hook(self._stopwatch.pause, prepend=True)

    def load(self, whole: Callable[[ParamSpec], Tensor]) -> None:
        self._masters.load(whole)

    def draw(self, seed: int) -> None:
        parts = [part for parts in self.model.parts.values() for part in parts]
        drawing = Drawing(parts, seed, dist.get_rank(), dist.get_world_size())
        self.load(
            lambda part: drawing.broadcast(part, self._device, None, drawing.drawers[part.name])
        )

    def take_weights(self, stored: StoredTensors) -> None:
        self._masters.restore(stored, of_state=False)

    def step(self, batch: Batch, lr: float, with_gradient_norms: bool = False) -> StepResult:
        engine, optimizer = self._engine, self._optimizer
        self._stopwatch.begin()
        engine.train()
        # Each rank takes the mean over its own tokens, and DeepSpeed the mean over ranks.
        own_tokens = batch.tokens[:, 1:].numel()
        micro_batches, row_losses = split_batch(
            batch.tokens, batch.documents, 1 / own_tokens, self._micro_batch, self._device
        )
        total = torch.zeros((), device=self._device)
        self._statistics.begin()
        self._stopwatch.pause()
        for micro_batch in micro_batches:
            engine.set_gradient_accumulation_boundary(micro_batch is micro_batches[-1])
            # `backward` must get a tensor derived from the output. Given the output itself,
            # DeepSpeed's hook on it would divide the gradient by the number of micro-batches.
            with torch.autograd.set_multithreading_enabled(False):  # which only costs time here
                objective, cross_entropy = engine(micro_batch)
                engine.backward(objective, scale_wrt_gas=False)
            total += cross_entropy.detach()
        self._statistics.finish(own_tokens, dist.get_world_size())
        dist.all_reduce(total)
        by_source = source_totals(batch, row_losses)
        norms = PieceNorms.of_each(self._masters.gradient_pieces()) if with_gradient_norms else None
        # Read only when it is needed, so that DeepSpeed queues its checks while the GPU is busy.
        mean = total[None] / dist.get_world_size()
        read = start_reading(torch.cat([mean, by_source, self._statistics.totals]))

        # DeepSpeed skips the update if the gradient is not finite, but does not look at the loss.
        optimizer.lr = lr
        optimizer.should_skip = lambda: not math.isfinite(read()[0])
        engine.step()
        grad_norm = float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.nan
        skipped = optimizer.should_skip() or not engine.was_step_applied()
        optimizer.updates += not skipped
        self._masters.refresh_exact()
        loss, *rest = read()
        return StepResult(
            loss,
            grad_norm,
            skipped,
            self._statistics.named(rest[len(by_source) :]),
            source_losses(rest[: len(by_source)], loss),
            self._stopwatch.seconds(),
            norms,
        )

    def own_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, piece.values) for name, piece in self._masters.pieces(of_state=False))

    @torch.no_grad()
    def total_loss(self, batch: Batch) -> float:
        engine, rows = self._engine, len(batch.tokens)
        engine.eval()
        tokens, documents = pad_to_most_rows(batch.tokens, batch.documents, self._device)
        micro_batches, losses = split_batch(
            tokens, documents, 1 / (tokens.shape[1] - 1), self._micro_batch, self._device
        )
        for micro_batch in micro_batches:
            engine(micro_batch)
        total = losses[:rows].sum(dtype=torch.float64)
        dist.all_reduce(total)
        return total.item()

    def tensors(self) -> Tensors:
        pieces = self._masters.pieces
        return {"model": pieces(of_state=False), "optimizer": pieces(of_state=True)}

    def restore(self, checkpoint: Checkpoint, updates: int) -> None:
        self.take_weights(checkpoint.weights)
        self._masters.restore(checkpoint.moments, of_state=True)
        self._optimizer.updates = updates

    def close(self) -> None:
        self._engine.destroy()
