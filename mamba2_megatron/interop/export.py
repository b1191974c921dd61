"""Writing a model as a folder for transformers or mamba_ssm."""

import logging
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mamba2_megatron.data.mixture import Mixture
from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.data.tokenizer_folder import (
    FIRST_PADDING,
    as_list,
    default_generation,
    read_model_settings,
)
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.check import check_function, check_round_trip, require_transformers
from mamba2_megatron.interop.destination import check_destination, draft_of
from mamba2_megatron.interop.formats import MambaSsm, Wrapped, format_for_export, wrapped
from mamba2_megatron.interop.formats.base import Format, lock_out_old_transformers, stacked_shape
from mamba2_megatron.interop.formats.fillers import Fitted
from mamba2_megatron.interop.in_memory import InMemory
from mamba2_megatron.interop.load import (
    DATA_SETTINGS,
    Source,
    context_length,
    data_settings,
    find_tokenizer,
    open_source,
)
from mamba2_megatron.interop.model_card import model_card
from mamba2_megatron.interop.pretrained import NOTE, NOTE_VERSION, Pretrained
from mamba2_megatron.interop.weight_files import (
    Planned,
    write_json,
    write_pickle,
    write_safetensors,
)
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.parallel.param_spec import ParamSpec, Role
from mamba2_megatron.training.data_order import final_mixture

logger = logging.getLogger(__name__)

# bf16 would move a dt_bias of -5 in steps of 0.03.
ALWAYS_FP32 = (Role.RECURRENCE, Role.STATE)


def export(
    source: str | Path | LanguageModel,
    out: str | Path,
    *,
    library: str = "hf",
    dtype: torch.dtype = torch.float32,
    tokenizer: str | Path | None = None,
    shard_bytes: int = 2 * 10**9,
    check: bool = True,
    overwrite: bool = False,
) -> None:
    """`out` is written only once the whole export exists and has passed its checks."""
    out = check_destination(Path(out), overwrite)
    weights = InMemory(source) if isinstance(source, LanguageModel) else open_source(source)
    if isinstance(weights, Pretrained) and weights.folder.resolve() == out:
        raise UserError(f"{out} is the source itself. Export to another folder.")
    target = format_for_export(weights.model_config, library)
    fitted = target.fit(weights.model_config)
    record = find_tokenizer(weights, tokenizer)
    job = _Export(weights, target, fitted, dtype, record, context_length(weights))
    if check and (least := target.least_transformers(fitted.config)):
        require_transformers(least)

    with draft_of(out) as draft:
        job.write(draft, shard_bytes)
        if check:
            check_round_trip(draft, fitted.original, job.read)
            if target.native:
                check_function(draft, target, fitted, job.read)
    logger.info("Wrote %s as %s%s.", out, target.class_name, ", and checked it" if check else "")
    for caveat in target.caveats(fitted):
        logger.warning("%s", caveat)
    if job.tokenizer is None:
        logger.warning("The source names no tokenizer, so none was written. Use --tokenizer.")


@dataclass(frozen=True)
class _Export:
    source: Source
    target: Format
    fitted: Fitted
    dtype: torch.dtype
    tokenizer: TokenizerRecord | None
    context_length: int

    def read(self, name: str) -> Tensor:
        """One of the source's weights, as it is exported."""
        tensor = self.source.read(name).to(self._dtype_of(self._roles[name]))
        if not tensor.abs().max().isfinite():
            raise UserError(
                f"{name} is not finite in {tensor.dtype}. Export an earlier checkpoint or, if it "
                "overflows, give a --dtype of wider range."
            )
        return tensor

    def write(self, folder: Path, shard_bytes: int) -> None:
        stacks = self.target.tensors(self.fitted.config)
        tensors = {name: self._plan(parts) for name, parts in stacks.items()}
        if self.tokenizer:
            self.tokenizer.save(folder)
        if for_mamba_ssm := isinstance(self.target, MambaSsm):
            write_json(folder / "config.json", self.target.write(self.fitted.config))
            tensors.setdefault("lm_head.weight", tensors[f"{self.target.embedding}.weight"])
            write_pickle(folder, tensors)
        else:
            self._write_settings(folder)
            write_safetensors(folder, tensors, shard_bytes)
        if isinstance(self.target, Wrapped):
            (folder / f"{wrapped.MODULE}.py").write_text(wrapped.CODE)
        suppresses_padding = FIRST_PADDING in self._generation_config() and not for_mamba_ssm
        card = model_card(self.target, self.fitted, suppresses_padding)
        (folder / "README.md").write_text(card)
        data = asdict(data_settings(self.source))
        note = {
            "format_version": NOTE_VERSION,
            "model": asdict(self.fitted.original),
            "data": {key: data[key] for key in DATA_SETTINGS},
            "data_mixture": _publishable(final_mixture(self.source)),
            "files": sorted(path.name for path in folder.iterdir()),
        }
        write_json(folder / NOTE, note)

    @cached_property
    def _roles(self) -> dict[str, Role]:
        return {part.name: part.role for part in param_specs(self.fitted.original)}

    def _dtype_of(self, role: Role) -> torch.dtype:
        return torch.float32 if role in ALWAYS_FP32 else self.dtype

    def _plan(self, parts: list[ParamSpec]) -> Planned:
        shape = stacked_shape(parts)
        dtype = self._dtype_of(parts[0].role)
        if self.fitted.origin(parts[0].name) is None:
            return Planned(shape, dtype, partial(torch.zeros, shape, dtype=dtype))
        names = [str(self.fitted.origin(part.name)) for part in parts]
        return Planned(shape, dtype, lambda: torch.cat([self.read(name) for name in names]))

    def _write_settings(self, folder: Path) -> None:
        dtype = str(self.dtype).removeprefix("torch.")
        generation = self._generation_config()
        write_json(folder / "generation_config.json", generation)
        end = self.tokenizer.end_token if self.tokenizer else generation["eos_token_id"]
        settings = {
            "architectures": [self.target.class_name],
            "model_type": self.target.model_type,
            **self.target.write(self.fitted.config),
            "bos_token_id": generation["bos_token_id"],
            "eos_token_id": end,
            "pad_token_id": None,  # or fine-tuning would freeze that row of the embedding
            "max_position_embeddings": self.context_length,
            "dtype": dtype,
            "torch_dtype": dtype,  # for 4.x
        }
        if least := self.target.least_transformers(self.fitted.config):
            files = lock_out_old_transformers(settings, least)
            for name, content in files.items():
                write_json(folder / name, content)
            settings = settings | {"configuration_files": list(files)}
        write_json(folder / "config.json", settings)

    def _generation_config(self) -> dict[str, Any]:
        if self.tokenizer:
            generation = self.tokenizer.full_generation
            size = self.tokenizer.vocab_size
            padding = list(range(size, self.fitted.config.vocab_size))
            # Or sampling would pick ids that the tokenizer cannot decode.
            if lacking := self.tokenizer.missing_ids + padding:
                suppressed = {*as_list(generation.get("suppress_tokens")), *lacking}
                generation |= {"suppress_tokens": sorted(suppressed), FIRST_PADDING: size}
        else:
            generation = default_generation(data_settings(self.source).end_token)
            if folder := self.source.tokenizer_folder:
                generation |= read_model_settings(folder)[0]
        if isinstance(self.target, Wrapped):
            return generation | {"use_cache": False}
        return {"use_cache": True} | generation


def _publishable(mixture: Mixture | None) -> dict[str, Any] | None:
    """Without the folders of the token files, since exports are shared."""
    if mixture is None:
        return None
    content = asdict(mixture)
    for cursor in (*content["cursors"], *content["dropped"]):
        source = cursor["source"]
        source.update(prefix=Path(source["prefix"]).name, prefix_from_run_dir=None)
    return content
