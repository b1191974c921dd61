"""Time greedy decoding beside mamba_ssm's with its CUDA graphs on, on one GPU in one process.

    python tools/bench_generate.py --output generate.json
    python tools/bench_generate.py --model mamba2_780m --batch 8 --kernels --output generate.json

Both have the same random bf16 weights. Our time includes sending each token to the host, and theirs
does not. Our state is in fp32, and theirs in bf16. Hybrids and prefill are timed with no peer.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from timing import kernel_ms, machine, require, wall_ms
from torch import Tensor

from mamba2_megatron.config.load import load_config
from mamba2_megatron.generation.decoder import Decoder
from mamba2_megatron.generation.stream import stream_tokens
from mamba2_megatron.interop.formats import MambaSsm
from mamba2_megatron.interop.load import empty_model
from mamba2_megatron.kernels.decode.state import WINDOW
from mamba2_megatron.model.language_model import LanguageModel

DEVICE, ROUNDS = "cuda", 3


def random_model(preset: str) -> LanguageModel:
    model = empty_model(load_config([f"model={preset}"]).model, DEVICE, torch.bfloat16)
    views = model.stored_views()
    for part in model.param_specs:
        view = views[part.name]
        view.copy_(part.fill(torch.empty(view.shape, device=DEVICE), None).bfloat16())
    return model


def peer_model(model: LanguageModel) -> Any:
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    config = MambaConfig(**MambaSsm().write(model.config))
    peer = MambaLMHeadModel(config, device=DEVICE, dtype=torch.bfloat16)
    state = {f"backbone.{name}": tensor for name, tensor in model.state_dict().items()}
    peer.load_state_dict(state | {"lm_head.weight": model.head_weight})
    return peer.eval()


def peer_step(peer: Any, batch: int, length: int) -> Callable[[Tensor], Tensor]:
    """What its `generate(cg=True)` does for each token after the prompt, from an empty state."""
    from mamba_ssm.utils.generation import update_graph_cache

    cache = update_graph_cache(peer, None, batch, 1, length)
    for states in cache.inference_params.key_value_memory_dict.values():
        for state in states:
            state.zero_()

    def step(tokens: Tensor) -> Tensor:
        positions = torch.full((batch, 1), 1, dtype=torch.long, device=DEVICE)
        return cache.run(tokens[:, None], positions, 1)[:, 0]

    return step


def our_ms(model: LanguageModel, prompts: list[list[int]], tokens: int) -> float:
    """Between tokens as they reach the caller: the median of a few rounds."""
    stream = stream_tokens(model, prompts, WINDOW + ROUNDS * tokens)
    arrivals = [time.perf_counter() for _ in stream][WINDOW - 1 :: tokens]
    return statistics.median(b - a for a, b in pairwise(arrivals)) * 1000 / tokens


def difference(decoder: Decoder, step: Callable[[Tensor], Tensor], batch: int) -> float:
    """The relative distance between our logits and theirs, after the same random tokens."""
    for tokens in torch.randint(256, (WINDOW + 4, batch), device=DEVICE):
        ours, theirs = decoder.step(tokens).float(), step(tokens).float()
    return ((ours - theirs).norm() / theirs.norm()).item()


def measure(
    model: LanguageModel, peer: Any, batch: int, args: argparse.Namespace
) -> dict[str, Any]:
    prompts = torch.randint(256, (batch, args.prompt)).tolist()
    ms = our_ms(model, prompts, args.tokens)
    found: dict[str, Any] = {"ms_per_step": ms, "tokens_per_s": batch * 1000 / ms}
    if args.prompt > 1:
        prefill_ms = wall_ms(
            partial(Decoder(model, batch, args.prompt).prefill, prompts), 1, ROUNDS
        )
        found["prefill_tokens_per_s"] = batch * args.prompt * 1000 / prefill_ms
    decoder = Decoder(model, batch, 3 * WINDOW)
    tokens = torch.zeros(batch, dtype=torch.long, device=DEVICE)
    if peer is not None:
        step = peer_step(peer, batch, (ROUNDS + 1) * args.tokens)
        found["logit_difference"] = difference(decoder, step, batch)
        peer_ms = wall_ms(lambda: step(tokens).argmax(-1), args.tokens, ROUNDS)
        found |= {"peer_tokens_per_s": batch * 1000 / peer_ms, "speedup": peer_ms / ms}
    if args.kernels:  # launched one by one, so they do not overlap as they do in the graph
        found["kernel_ms"] = kernel_ms(partial(decoder.step, tokens), WINDOW)
    return found


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", default=["mamba2_130m", "mamba2_2_7b"])
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--prompt", type=int, default=1, help="its length; above 1, it is timed")
    parser.add_argument("--tokens", type=int, default=4 * WINDOW, help="steps in a round")
    parser.add_argument("--kernels", action="store_true", help="also time each of our kernels")
    parser.add_argument("--no-peer", action="store_true", help="time ours alone")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    require(parser)

    peers = [] if args.no_peer or not find_spec("mamba_ssm") else ["mamba_ssm"]
    report: dict[str, Any] = {"machine": machine(*peers), "cases": []}
    torch.manual_seed(0)
    for preset in args.model:
        model = random_model(preset)
        peer = peer_model(model) if peers and set(model.config.pattern) == {"M"} else None
        for batch in args.batch:
            case = {"model": preset, "batch": batch, **measure(model, peer, batch, args)}
            print({key: value for key, value in case.items() if key != "kernel_ms"}, flush=True)
            report["cases"].append(case)
            args.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
