"""Time the trainer's micro-step beside Megatron-Core with Transformer Engine, on one GPU.

    python tools/bench_megatron.py --output megatron.json

The model is the first 14 layers of hybrid_8b. Both sides run forward, loss and backward, and add
up fp32 gradients. Megatron has its fusions on, and is timed with its stock mixer and with ours,
under each per-tensor FP8 recipe. A ratio is the stock mixer's least GPU time over our wall time.
It needs Transformer Engine, mamba_ssm, and Apex for the LM head's gradient accumulation.
"""

import argparse
import json
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from bench_step import GPU, Step, measure, our_step, parse_arguments, random_tokens
from timing import machine, require

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Config
from mamba2_megatron.training.determinism import deterministic_algorithms, wants_determinism

PATTERN = "M-M-M--M-M*-M-"
SHAPE = "model=hybrid_8b", "data.seq_len=4096", "train.micro_batch=2"
RECIPES = {"bf16": [None], "fp8": ["tensorwise", "delayed"]}
FUSIONS = dict(
    gradient_accumulation_fusion=True,
    bias_dropout_fusion=True,
    cross_entropy_loss_fusion=True,
    cross_entropy_fusion_impl="te",
)
NEEDED = "transformer_engine", "mamba_ssm", "fused_weight_gradient_mlp_cuda"


def our_config(pattern: str, precision: str) -> Config:
    """In FP8 every layer is, on both sides: Megatron's delayed recipe can leave none out."""
    all_layers = ["train.first_last_layers_bf16=0"] if precision == "fp8" else []
    settings = [*SHAPE, f"model.pattern='{pattern}'", f"train.precision={precision}", *all_layers]
    return load_config(settings).for_ranks(1)


def megatron_settings(config: Config, recipe: str | None) -> dict[str, Any]:
    from megatron.core.activations import squared_relu

    model = config.model
    fp8 = dict(fp8="hybrid", fp8_recipe=recipe) if recipe else {}
    return dict(
        num_layers=len(model.pattern),
        hidden_size=model.d_model,
        ffn_hidden_size=model.d_mlp,
        num_attention_heads=model.query_heads,
        num_query_groups=model.kv_heads,
        mamba_head_dim=model.head_dim,
        mamba_state_dim=model.d_state,
        mamba_num_groups=model.n_groups,
        normalization="RMSNorm",
        activation_func=squared_relu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        **FUSIONS,
        **fp8,
    )


def megatron_step(config: Config, mixer: str, recipe: str | None, micro_batches: int) -> Step:
    from megatron.core import distributed, parallel_state, tensor_parallel
    from megatron.core.models.mamba import MambaModel
    from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    from mamba2_megatron.interop.megatron import stack_spec

    if not dist.is_initialized():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    settings = TransformerConfig(**megatron_settings(config, recipe))
    model = MambaModel(
        settings,
        mamba_stack_spec if mixer == "stock" else stack_spec,
        vocab_size=config.model.vocab_size + -config.model.vocab_size % 128,  # as Megatron-LM pads
        max_sequence_length=config.data.seq_len,
        hybrid_override_pattern=config.model.pattern,
    ).cuda()
    in_fp32 = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    ddp = distributed.DistributedDataParallel(settings, in_fp32, Float16Module(settings, model))
    rows = random_tokens(config, 1).to(GPU)
    inputs, labels = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()

    def step() -> torch.Tensor:
        ddp.zero_grad_buffer()
        model.set_is_first_microbatch()  # the weights are cast to FP8 once a step
        for _ in range(micro_batches):
            loss = ddp(inputs, None, None, labels=labels).mean()
            loss.backward()
        return loss.detach()

    weakref.finalize(step, ddp.grad_accs.clear)  # or their hooks would keep the model for ever
    step()  # its tuning allocates memory that is no part of a step
    torch.cuda.reset_peak_memory_stats()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--precisions", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--mixers", nargs="+", choices=["stock", "ours"], default=["stock", "ours"])
    args = parse_arguments(parser)
    require(parser, *NEEDED)

    report: dict[str, Any] = machine("megatron.core", "transformer_engine", "mamba_ssm")
    results = report["results"] = {}

    def time(name: str, config: Config, build: Callable[..., Any]) -> dict[str, Any]:
        step = partial(build, micro_batches=args.micro_batches)
        row = results[name] = measure(config, step, args.micro_batches)
        print(f"{name}: {row['wall_ms']:.1f} ms, {row['gpu_ms']:.1f} on the GPU", flush=True)
        args.output.write_text(json.dumps(report, indent=1) + "\n")
        return row

    for precision in args.precisions:
        config = our_config(PATTERN, precision)
        with deterministic_algorithms(wants_determinism(config, GPU.type)):
            ours = time(f"{precision}, our trainer", config, partial(our_step, config))
        for mixer in args.mixers:
            rows = [
                time(
                    f"{recipe or precision}, Megatron with mixer={mixer}",
                    config,
                    partial(megatron_step, config, mixer, recipe),
                )
                for recipe in RECIPES[precision]
            ]
            if mixer == "stock":
                ratio = min(row["gpu_ms"] for row in rows) / ours["wall_ms"]
                print(f"{precision}: {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
