"""Writing a model as a folder for transformers or mamba_ssm."""

import logging
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.shards import Piece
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
from mamba2_megatron.interop.formats.base import Format
from mamba2_megatron.interop.formats.fillers import Fitted
from mamba2_megatron.interop.formats.rows import Rows, stacked_shape
from mamba2_megatron.interop.formats.serving import lock_out_llama_cpp, lock_out_old_transformers
from mamba2_megatron.interop.in_memory import InMemory
from mamba2_megatron.interop.load import (
    DATA_SETTINGS,
    Source,
    context_length,
    data_settings,
    find_tokenizer,
    open_source,
)
from mamba2_megatron.interop.model_card import model_card, serving_notes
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


def export(
    source: str | Path | LanguageModel,
    out: str | Path,
    *,
    library: str = "hf",
    model_class: str | None = None,
    dtype: torch.dtype = torch.float32,
    tokenizer: str | Path | None = None,
    shard_bytes: int = 2 * 10**9,
    check: bool = True,
    overwrite: bool = False,
) -> None:
    """`out` is written only once the whole export exists and has passed its checks.

    `model_class` is the command's `--class`.
    """
    out = check_destination(Path(out), overwrite)
    weights = InMemory(source) if isinstance(source, LanguageModel) else open_source(source)
    if isinstance(weights, Pretrained) and weights.folder.resolve() == out:
        raise UserError(f"{out} is the source itself. Export to another folder.")
    target = _choose_format(weights, library, model_class)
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
    for note in serving_notes(target, fitted.config):
        logger.info("%s", note)
    if job.tokenizer is None:
        logger.warning("The source names no tokenizer, so none was written. Use --tokenizer.")


def _choose_format(source: Source, library: str, name: str | None) -> Format:
    """A folder of one of transformers' classes keeps it, so that its tensors come back the same."""
    config = source.model_config
    chosen = format_for_export(config, library, name)
    if name is None and library == "hf" and isinstance(source, Pretrained):
        own = source.format
        if own.native and own is not chosen and not own.unsupported_reason(config):
            logger.info(
                "Keeping the source's class. For the usual one, add --class %s.", chosen.name
            )
            return own
    return chosen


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
        return self._rounded(self.source.read(name), self._specs[name])

    def _rounded(self, values: Tensor, part: ParamSpec) -> Tensor:
        tensor = values.to(self._dtype_of(part))
        if not tensor.abs().max().isfinite():
            raise UserError(
                f"{part.name} is not finite in {tensor.dtype}. Export an earlier checkpoint or, "
                "if it overflows, give a --dtype of wider range."
            )
        return tensor

    def write(self, folder: Path, shard_bytes: int) -> None:
        stacks = self.target.tensors(self.fitted.config)
        tensors = {name: self._plan(stack) for name, stack in stacks.items()}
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
    def _specs(self) -> dict[str, ParamSpec]:
        return {part.name: part for part in param_specs(self.fitted.original)}

    def _dtype_of(self, part: ParamSpec) -> torch.dtype:
        """bf16 would move a dt_bias of -5 in steps of 0.03, and change a router's choices."""
        is_router = part.scalar_outputs and part.dtype == "fp32"
        is_wide = is_router or part.role in (Role.RECURRENCE, Role.STATE)
        return torch.float32 if is_wide else self.dtype

    def _plan(self, stack: list[Rows]) -> Planned:
        shape = stacked_shape(stack)
        dtype = self._dtype_of(stack[0].part)
        if self.fitted.origin(stack[0].part.name) is None:
            return Planned(shape, dtype, partial(torch.zeros, shape, dtype=dtype))
        return Planned(shape, dtype, lambda: torch.cat([self._read_rows(rows) for rows in stack]))

    def _read_rows(self, rows: Rows) -> Tensor:
        part = self._specs[str(self.fitted.origin(rows.part.name))]
        values = torch.empty(rows.box.shape, dtype=torch.float32, device="cpu")
        self.source.fill({part.name: Piece(rows.box, values)})
        return self._rounded(values, part).view(rows.shape)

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
        unserved = self.target.unserved_by_llama_cpp(self.fitted.config)
        if unserved and unserved.is_silent:
            settings |= lock_out_llama_cpp(self.target.class_name)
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
