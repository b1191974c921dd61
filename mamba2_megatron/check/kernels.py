"""The Triton kernels against their references, on every GPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from mamba2_megatron.check.session import Session
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.kind import LayerKind
from mamba2_megatron.model.layers import LAYER_KINDS
from mamba2_megatron.plugins import provided
from mamba2_megatron.runtime.device import has_fp8


def check_kernels(session: Session, model: ModelConfig, plugins: Sequence[str]) -> None:
    """At the sizes of `model`, so that the later checks find these kernels compiled."""
    device = session.device
    for kind in _kinds_with_a_check(model, plugins):
        name = f"kernels: {kind.name}"
        if session.on_gpu:
            packed = kind.supports.packed_documents
            _run(session, name, partial(kind.self_check, 1, torch.bfloat16, device, packed))
        else:
            session.skip(name, "needs a GPU")

    if session.decide(has_fp8(device), all):
        from mamba2_megatron.kernels.selfcheck import check_fp8  # which imports Triton

        _run(session, "kernels: FP8 casts", partial(check_fp8, [model.d_inner], device))
    else:
        session.skip("kernels: FP8 casts", "needs GPUs with FP8")


def _kinds_with_a_check(model: ModelConfig, plugins: Sequence[str]) -> Iterator[LayerKind]:
    kinds: list[Any] = [*LAYER_KINDS, *(kind for _, kind in provided("LAYER_KINDS", plugins))]
    for kind in kinds:
        alone = replace(model, pattern=kind.letter, plugins=list(plugins))
        if kind.self_check is not LayerKind.self_check and kind.applies(alone):
            yield kind(alone)


def _run(session: Session, name: str, check: Callable[[], None]) -> None:
    session.begin(name)
    try:
        check()
        fault = None
    except UserError as error:
        fault = str(error)
    session.conclude(name, fault, "agree with their references")
