"""Jobs for `Ranks`: Megatron's own model, schedules, DDP and optimizer, around our spec.

Megatron is imported inside them, so that only the ranks pay for it.
"""

import contextlib
import inspect
import multiprocessing
import sys
import warnings
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from tests.interop.megatron.cases import ADAM_EPS, LR, VOCAB
from tests.interop.megatron.without_gpu import cuda_means_cpu
from tests.interop.untuned import untuned_mamba_ssm

# Megatron compiles small helpers, which costs more here than it saves.
ENV = {"TORCHDYNAMO_DISABLE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def in_megatron(job, case, *args):
    """Run `job(case, *args)` inside Megatron's process groups."""
    if not torch.cuda.is_available():  # Megatron would use these, and they need a GPU
        sys.modules.update(dict.fromkeys(["transformer_engine", "apex"]))
    from megatron.core import parallel_state, tensor_parallel

    multiprocessing.current_process().daemon = False  # its checkpoint writer starts processes
    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(cuda_means_cpu())
        if case.stock:
            stack.enter_context(untuned_mamba_ssm())
        parallel_state.initialize_model_parallel(
            case.tp, case.pp, context_parallel_size=case.cp, create_gloo_process_groups=False
        )
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        try:
            return job(case, *args)
        finally:
            parallel_state.destroy_model_parallel()


def configure(case, **changes):
    from megatron.core.activations import squared_relu
    from megatron.core.transformer import TransformerConfig

    dtype = torch.bfloat16 if case.bf16 else torch.float32
    settings = dict(
        num_layers=len(case.pattern),
        hidden_size=case.d_model,
        ffn_hidden_size=2 * case.d_model,
        num_attention_heads=4,
        mamba_head_dim=case.head_dim,
        mamba_state_dim=case.d_state,
        mamba_num_groups=case.groups,
        mamba_num_heads=case.heads or None,
        normalization="RMSNorm",
        activation_func=squared_relu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=case.bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        tensor_model_parallel_size=case.tp,
        sequence_parallel=case.sp,
        context_parallel_size=case.cp,
        pipeline_model_parallel_size=case.pp,
    )
    if case.fp8:
        settings |= dict(fp8="hybrid", fp8_recipe=case.fp8)
    config = TransformerConfig(**settings | changes)
    if case.contiguous:
        config.linear_cp_layout = "contiguous"  # older releases lack the field, and ignore it
    return config


def _spec(case):
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec
    from megatron.core.transformer.spec_utils import import_module

    from mamba2_megatron.interop.megatron import with_our_mixer
    from mamba2_megatron.interop.megatron.plain import plain_stack_spec

    if case.stock:
        return mamba_stack_spec if HAVE_TE and not case.plain else plain_stack_spec
    if case.plain:
        return with_our_mixer(plain_stack_spec)
    return import_module(["mamba2_megatron.interop.megatron", "stack_spec"])  # as --spec does


def build(case, config=None):
    from megatron.core import parallel_state
    from megatron.core.models.mamba import MambaModel

    return MambaModel(
        config or configure(case),
        _spec(case),
        vocab_size=VOCAB,
        max_sequence_length=case.length,
        hybrid_override_pattern=case.pattern,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    ).cuda()


def pieces(model, of=torch.Tensor.detach):
    """(checkpoint key, place in the whole tensor, this rank's view), by the sharded state dict."""
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensorFactory

    for entry in model.sharded_state_dict(metadata=checkpoint_metadata()).values():
        if isinstance(entry, ShardedObject):
            continue
        parts, entry.data = [entry], of(entry.data)
        for part in entry.build() if isinstance(entry, ShardedTensorFactory) else parts:
            places = zip(part.global_offset, part.local_shape, strict=True)
            yield part.key, tuple(slice(start, start + n) for start, n in places), part.data


def checkpoint_metadata():
    from megatron.core import parallel_state

    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {"dp_cp_group": replicas, "distrib_optim_sharding_type": "dp_reshardable"}


def loaded(case):
    model, weights = build(case), case.weights()
    for name, where, piece in pieces(model):
        piece.copy_(weights[name][where])
    return model


class Trainer:
    def __init__(self, case, model):
        from megatron.core import distributed, optimizer
        from megatron.core.transformer.module import Float16Module

        self.case, self.model, config = case, model, model.config
        overlaps = dict(use_distributed_optimizer=case.sharded, overlap_param_gather=case.sharded)
        # Small buckets, so that a layer's parameters arrive in several.
        ddp_config = distributed.DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=case.sharded,
            bucket_size=case.d_model**2 if case.sharded else None,
            **overlaps,
        )
        cast = Float16Module(config, model) if case.bf16 else model
        self.ddp = distributed.DistributedDataParallel(config, ddp_config, cast)
        settings = optimizer.OptimizerConfig(
            lr=LR, adam_eps=ADAM_EPS, weight_decay=0, clip_grad=1e6, bf16=case.bf16, **overlaps
        )
        self.optimizer = optimizer.get_megatron_optimizer(
            settings, [self.ddp], use_gloo_process_groups=False
        )
        config.finalize_model_grads_func = distributed.finalize_model_grads
        config.no_sync_func = self.ddp.no_sync if case.sharded else None

    def backward(self, step):
        """Return this rank's mean loss in a list, which is empty before the last stage."""
        from megatron.core import parallel_state
        from megatron.core.pipeline_parallel import get_forward_backward_func

        tokens, size = self.case.tokens(step).cuda(), 1 if self.case.documents else 2
        if not self.case.dynamic:
            tokens = tokens.chunk(self.case.dp)[parallel_state.get_data_parallel_rank()]
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=partial(_forward_step, self.case),
            data_iterator=iter(tokens.split(size)),
            model=self.ddp,
            num_microbatches=len(tokens) // size,
            seq_length=self.case.length,
            micro_batch_size=size,
            forward_only=False,
        )
        return [sum(r["loss"].item() for r in reports) / len(reports)] if reports else []

    def gradients(self):
        if self.case.sharded:  # each replica has summed only its own share
            group = checkpoint_metadata()["dp_cp_group"]
            for bucket in (bucket for buffer in self.ddp.buffers for bucket in buffer.buckets):
                shares = bucket.grad_data.chunk(group.size())
                dist.all_gather(list(shares), shares[group.rank()].clone(), group)
        found = pieces(self.model, lambda parameter: parameter.main_grad)
        return [(name, where, piece.cpu().clone()) for name, where, piece in found]

    def train(self, steps):
        report = {"losses": []}
        for step in steps:
            report["losses"] += self.backward(step)
            if "gradients" not in report:
                report["gradients"] = self.gradients()
            report.setdefault("norm", float(self.optimizer.step()[1]))
        if self.case.sharded:
            self.ddp.start_param_sync(force_sync=True)
        return report


def _forward_step(case, batches, model):
    from megatron.core import parallel_state
    from megatron.core.packed_seq_params import PackedSeqParams

    group, packed, tokens = parallel_state.get_context_parallel_group(), None, next(batches)
    if case.documents:
        offsets = torch.tensor([0, *case.documents]).cumsum(0).int().cuda()
        # The unpadded offsets differ, as they do for real documents.
        real = offsets - torch.arange(len(offsets)).int().cuda()
        packed = PackedSeqParams("thd", real, real, offsets, offsets)
        if case.dynamic:
            group = parallel_state.get_data_parallel_group()
            packed = replace(packed, local_cp_size=group.size(), cp_group=group)
    inputs, labels = (_share(case, t, group) for t in (tokens[:, :-1], tokens[:, 1:]))

    def loss(each):
        count = torch.tensor(each.numel(), dtype=torch.int32).cuda()
        return each.sum(), count, {"loss": each.mean().detach()}

    return model(inputs, None, None, labels=labels, packed_seq_params=packed), loss


def _share(case, tokens, group):
    """Megatron's own zig-zag, which Transformer Engine applies to each packed document."""
    from megatron.core.utils import get_batch_on_this_cp_rank as zigzag

    if case.contiguous:
        return tokens.chunk(group.size(), dim=1)[group.rank()].contiguous()
    flags = dict.fromkeys([p for p in inspect.signature(zigzag).parameters if p.endswith("_cp")])
    documents = tokens.split(case.all_documents, dim=1)
    shares = [zigzag({"tokens": d.contiguous()}, cp_group=group, **flags) for d in documents]
    return torch.cat([share["tokens"] for share in shares], dim=1)


def train(case):
    return Trainer(case, loaded(case)).train(range(case.steps))


def save_after_one_step(case, folder):
    from megatron.core import dist_checkpointing

    trainer = Trainer(case, loaded(case))
    trainer.train([0])
    dist_checkpointing.save(_checkpoint(trainer, with_optimizer=True), str(folder))
    for child in multiprocessing.active_children():  # 0.16 leaves one, which would outlive us
        child.kill()


def resume(case, folder, with_optimizer, strictness="assume_ok_unexpected"):
    """From other initial weights, run the remaining steps. `strictness` is Megatron-LM's flag."""
    from megatron.core import dist_checkpointing

    trainer = Trainer(case, build(case))
    trainer.train([9])  # over torch's Adam, Megatron can only load into state that exists
    wanted = _checkpoint(trainer, with_optimizer, is_loading=True)
    state = dist_checkpointing.load(wanted, str(folder), strict=strictness)
    missing, unexpected = trainer.model.load_state_dict(state["model"], strict=False)
    assert not unexpected
    assert all(strictness == "log_unexpected" and "_extra_state" in key for key in missing), missing
    if with_optimizer:
        trainer.optimizer.load_state_dict(state["optimizer"])
    else:
        trainer.optimizer.reload_model_params()
    return trainer.train(range(1, case.steps))["losses"]


def _checkpoint(trainer, with_optimizer, **options):
    state = {"model": trainer.model.sharded_state_dict(metadata=checkpoint_metadata())}
    if with_optimizer:
        metadata = checkpoint_metadata()
        state["optimizer"] = trainer.optimizer.sharded_state_dict(
            state, metadata=metadata, **options
        )
    return state


def checkpoint_warnings(case):
    """With the distributed optimizer's metadata, and without."""
    model, metadata, found = build(case), checkpoint_metadata(), []
    for given in metadata, {"dp_cp_group": metadata["dp_cp_group"]}:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.sharded_state_dict(metadata=given)
        found.append(" ".join(str(warning.message) for warning in caught))
    return found


def describe(case):
    """What Megatron's optimizer, DDP and resharding read of each parameter, in their order."""
    marks = "tensor_model_parallel", "partition_dim", "partition_sizes", "sequence_parallel"
    marks += "use_muon", "is_rmsnorm_weight"
    return {
        name: {"values": parameter.detach().cpu()}
        | {mark: getattr(parameter, mark) for mark in marks if hasattr(parameter, mark)}
        for name, parameter in build(case).named_parameters()
    }


@torch.no_grad()
def score(case):
    return loaded(case)(case.tokens(0)[:, :-1].cuda(), None, None).cpu()


@torch.no_grad()
def generate(case, splits):
    """The logits of one batch, read in pieces through a static inference context, twice over."""
    from megatron.core.inference.contexts import StaticInferenceContext

    model, tokens = loaded(case).eval(), case.tokens(0)[:, :-1].cuda()
    context = StaticInferenceContext(len(tokens), case.length)
    getattr(context, "config", context).materialize_only_last_token_logits = False
    for _ in range(2):
        context.reset()
        found = []
        for piece in tokens.split(splits, dim=1):
            arguments = dict(inference_context=context, runtime_gather_output=True)
            found.append(model(piece, None, None, **arguments))
            context.increment_sequence_len_offset(piece.shape[1])
    return torch.cat(found, dim=1).cpu()


def owners_not_called(case):
    """Megatron waits for a parameter's all-gather only when the module that owns it is called."""
    model, called = build(case), set()
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, _: called.add(module))
    model(case.tokens(0).cuda(), None, None)
    owners = [(name, m) for name, m in model.named_modules() if [*m.parameters(recurse=False)]]
    return [name for name, module in owners if module not in called]


def swap_in_the_stock_spec(case):
    """The fields of the stock spec that `with_our_mixer` changes, at any depth."""
    from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec

    from mamba2_megatron.interop.megatron import with_our_mixer

    def changed(old, new, path):
        if old is new:
            return []
        if isinstance(old, type):
            return [(path, old.__name__, new.__name__)]
        return [c for k in vars(old) for c in changed(vars(old)[k], vars(new)[k], f"{path}.{k}")]

    return changed(mamba_stack_spec, with_our_mixer(mamba_stack_spec), "spec")


@torch.no_grad()
def centred_layer_norm(case, x, weight, bias):
    """The final norm's result with the given parameters, and with its initial ones."""
    config = configure(case, normalization="LayerNorm", layernorm_zero_centered_gamma=True)
    norm = build(case, config).decoder.final_norm
    initial = norm(x)
    norm.load_state_dict({"weight": weight, "bias": bias})
    return norm(x), initial
