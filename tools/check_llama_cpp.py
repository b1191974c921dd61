"""Run a tiny export of each class through llama.cpp, and compare its logits with ours.

python tools/check_llama_cpp.py --convert "python llama.cpp/convert_hf_to_gguf.py"

It needs `llama-debug` on the PATH. It exits 1 unless llama.cpp runs just those exports whose model
cards say so, and runs them correctly. The cards name the builds that passed.
"""

import argparse
import logging
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.moe import MoeConfig
from mamba2_megatron.interop.export import export
from mamba2_megatron.interop.formats import format_for_export
from mamba2_megatron.model.language_model import LanguageModel

PROMPT = "A state space model reads one token at a time, and keeps a state of one size. " * 8
TOLERANCE = 3e-3  # llama.cpp keeps keys and values in fp16
TINY = ModelConfig(
    vocab_size=50288, d_model=128, d_state=16, head_dim=32, attn_head_dim=32, attn_kv_heads=2
)
NEMOTRON = dict(mlp="relu2", rotary_fraction=0.0, n_groups=2, mamba_heads=6, attn_heads=6)
GRANITE = dict(
    embedding_multiplier=12.0,
    residual_multiplier=0.22,
    attention_multiplier=0.3,
    logits_scaling=6.0,
)
SIGMOID = MoeConfig(shared_width=64, top_k=3, routed_scale=2.5)
SOFTMAX = MoeConfig(shared_width=64, top_k=3, router="softmax")
CASES: list[tuple[str, str | None, dict[str, Any]]] = [  # a name, --class, and settings
    ("mamba2_*", None, dict(pattern="MM")),
    ("mamba2, several groups", None, dict(pattern="MM", n_groups=2)),
    ("mamba2_mlp_2_7b", None, dict(pattern="M-M-")),
    ("mamba2_mlp_attn_2_7b", None, dict(pattern="M-*-")),
    ("transformerpp_2_7b", None, dict(pattern="*-*-")),
    ("hybrid_8b, nemotron_3_nano_4b", None, dict(pattern="M-*-", **NEMOTRON)),
    ("nemotron_3_nano_30b, tiny_moe", None, dict(pattern="ME*E", moe=SIGMOID, **NEMOTRON)),
    ("latent", None, dict(pattern="ME*E", moe=replace(SIGMOID, latent_width=64), **NEMOTRON)),
    ("granite_4_h_tiny", None, dict(pattern="ME*E", moe=SOFTMAX, rotary_fraction=0.0, **GRANITE)),
    ("full rotary", None, dict(pattern="M-*-", rotary_fraction=1.0, n_groups=2)),
    ("quarter rotary", None, dict(pattern="ME*E", moe=SOFTMAX, rotary_fraction=0.25)),
    ("no positions", None, dict(pattern="*-*-", rotary_fraction=0.0)),
    ("Granite, attention only", None, dict(pattern="*-*-", rotary_fraction=1.0, **GRANITE)),
    ("full rotary", "Bamba", dict(pattern="M-*-", rotary_fraction=1.0)),
    ("half rotary", "Bamba", dict(pattern="M-*-")),
]


@torch.no_grad()
def random_model(config: ModelConfig) -> LanguageModel:
    """No weight keeps a value that could hide a mix-up, and attention is far from even."""
    torch.manual_seed(0)
    model = LanguageModel(config).eval()
    for weight in model.state_dict().values():
        weight += torch.randn_like(weight) * weight.shape[-1] ** -0.5
    return model


def error_in_llama_cpp(model: LanguageModel, folder: Path, convert: str) -> float | str:
    """The relative error of the last token's logits, or the last line of a failure."""
    gguf = folder / "model.gguf"
    run = ["llama-debug", "-m", gguf, "-p", PROMPT, "-t", "1", "--save-logits"]
    for command in (
        [*shlex.split(convert), folder, "--outfile", gguf, "--outtype", "f32"],
        [*run, "--logits-output-dir", folder],
    ):
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            return done.stderr.strip().splitlines()[-1]
    tokens = np.fromfile(folder / "llamacpp-model-tokens.bin", np.int32)
    theirs = torch.from_numpy(np.fromfile(folder / "llamacpp-model.bin", np.float32))
    with torch.no_grad():
        ours = model(torch.from_numpy(tokens).long()[None])[0, -1]
    return float((theirs - ours).norm() / ours.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--convert", required=True, help="the command of llama.cpp's converter")
    parser.add_argument("--tokenizer", default="EleutherAI/pythia-70m")
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    wrong = 0
    for name, model_class, settings in (case for case in CASES if args.only in case[0]):
        model = random_model(replace(TINY, **settings))
        target = format_for_export(model.config, "hf", model_class)
        should_run = not target.unserved_by_llama_cpp(target.fit(model.config).config)
        with TemporaryDirectory() as scratch:
            folder = Path(scratch, "export")
            export(model, folder, model_class=model_class, tokenizer=args.tokenizer)
            found = error_in_llama_cpp(model, folder, args.convert)
        as_stated = not should_run if isinstance(found, str) else should_run and found < TOLERANCE
        wrong += not as_stated
        shown = found if isinstance(found, str) else f"off by {found:.3%}"
        print(f"{'ok' if as_stated else 'WRONG':6}{target.name:18}{name:32}{shown}", flush=True)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
