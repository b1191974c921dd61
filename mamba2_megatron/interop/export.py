"""Writing a model as a folder for transformers or mamba_ssm."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from mamba2_megatron.config.model import MAMBA
from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.check import check_function, check_round_trip, require_transformers
from mamba2_megatron.interop.fillers import Fitted
from mamba2_megatron.interop.formats import MambaSsm, Wrapped, format_for_export, wrapped
from mamba2_megatron.interop.formats.base import Format, stacked_shape
from mamba2_megatron.interop.load import (
    DATA_SETTINGS,
    Source,
    data_settings,
    find_tokenizer,
    open_source,
)
from mamba2_megatron.interop.model_card import GROUPED_NORM_SINCE, caveats, model_card
from mamba2_megatron.interop.pretrained import NOTE, NOTE_VERSION, Pretrained, read_note
from mamba2_megatron.interop.weight_files import (
    Planned,
    write_json,
    write_pickle,
    write_safetensors,
)
from mamba2_megatron.parallel.param_spec import ParamSpec

logger = logging.getLogger(__name__)

# bf16 would move a dt_bias of -5 in steps of 0.03.
ALWAYS_FP32 = (".A_log", ".dt_bias", ".D")


def export(
    source: str | Path,
    out: Path,
    *,
    library: str = "hf",
    dtype: torch.dtype = torch.float32,
    tokenizer: str | None = None,
    shard_bytes: int = 2 * 10**9,
    check: bool = True,
    overwrite: bool = False,
) -> None:
    """`out` is written only once the whole export exists and has passed its checks."""
    out = out.expanduser().resolve()
    _check_destination(out, overwrite)
    weights = open_source(source)
    if isinstance(weights, Pretrained) and weights.folder.resolve() == out:
        raise UserError(f"{out} is the source itself. Export to another folder.")
    target = format_for_export(weights.model_config, library)
    fitted = target.fit(weights.model_config)
    job = _Export(weights, target, fitted, dtype, find_tokenizer(weights, tokenizer))
    if check and job.needs_grouped_norm:
        require_transformers(GROUPED_NORM_SINCE)

    with _draft_of(out) as draft:
        job.write(draft, shard_bytes)
        if check:
            check_round_trip(draft, fitted.original, job.read)
            if target.native:
                check_function(draft, target, fitted, job.read)
    logger.info("Wrote %s as %s%s.", out, target.class_name, ", and checked it" if check else "")
    for caveat in caveats(target, fitted, job.needs_grouped_norm):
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

    @property
    def needs_grouped_norm(self) -> bool:
        config = self.fitted.config
        return self.target.native and MAMBA in config.pattern and config.n_groups > 1

    def read(self, name: str) -> Tensor:
        """One of the source's weights, as it is exported."""
        tensor = self.source.read(name).to(self._dtype_of(name))
        if not tensor.abs().max().isfinite():
            raise UserError(
                f"{name} is not finite in {tensor.dtype}. Export an earlier checkpoint or, if it "
                "overflows, give a --dtype of wider range."
            )
        return tensor

    def write(self, folder: Path, shard_bytes: int) -> None:
        stacks = self.target.tensors(self.fitted.config)
        tensors = {name: self._plan(parts) for name, parts in stacks.items()}
        if isinstance(self.target, MambaSsm):
            write_json(folder / "config.json", self.target.write(self.fitted.config))
            tensors.setdefault("lm_head.weight", tensors[f"{self.target.embedding}.weight"])
            write_pickle(folder, tensors)
        else:
            self._write_settings(folder)
            write_safetensors(folder, tensors, shard_bytes)
        if isinstance(self.target, Wrapped):
            (folder / f"{wrapped.MODULE}.py").write_text(wrapped.CODE)
        if self.tokenizer:
            self.tokenizer.save(folder)
        card = model_card(self.target, self.fitted, self.needs_grouped_norm)
        (folder / "README.md").write_text(card)
        data = asdict(data_settings(self.source))
        note = {
            "format_version": NOTE_VERSION,
            "model": asdict(self.fitted.original),
            "data": {key: data[key] for key in DATA_SETTINGS},
            "files": sorted(path.name for path in folder.iterdir()),
        }
        write_json(folder / NOTE, note)

    def _dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if name.endswith(ALWAYS_FP32) else self.dtype

    def _plan(self, parts: list[ParamSpec]) -> Planned:
        shape = stacked_shape(parts)
        dtype = self._dtype_of(parts[0].name)
        if self.fitted.origin(parts[0].name) is None:
            return Planned(shape, dtype, partial(torch.zeros, shape, dtype=dtype))
        names = [str(self.fitted.origin(part.name)) for part in parts]
        return Planned(shape, dtype, lambda: torch.cat([self.read(name) for name in names]))

    def _write_settings(self, folder: Path) -> None:
        data, dtype = data_settings(self.source), str(self.dtype).removeprefix("torch.")
        end = self.tokenizer.end_token if self.tokenizer else data.end_token
        tokens = {"bos_token_id": end, "eos_token_id": end}
        use_cache = not isinstance(self.target, Wrapped)
        generation = {**tokens, "pad_token_id": end, "use_cache": use_cache}
        write_json(folder / "generation_config.json", generation)
        settings = {
            "architectures": [self.target.class_name],
            "model_type": self.target.model_type,
            **self.target.write(self.fitted.config),
            **tokens,
            "pad_token_id": None,  # or fine-tuning would freeze that row of the embedding
            "max_position_embeddings": data.seq_len,
            "dtype": dtype,
            "torch_dtype": dtype,  # for 4.x
        }
        if self.needs_grouped_norm:
            settings |= _lock_out_old_versions(folder, settings)
        write_json(folder / "config.json", settings)


def _lock_out_old_versions(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """They normalise across all the groups, and would load this as another function.

    transformers reads the newest of the `configuration_files` that its own version allows. The one
    for old versions names an activation that does not exist, so their error spells out the reason.
    """
    reason = f"several groups need transformers>={GROUPED_NORM_SINCE}"
    refusal = {key: reason for key in ("hidden_act", "mamba_hidden_act") if key in settings}
    files = {"config.0.0.0.json": settings | refusal, f"config.{GROUPED_NORM_SINCE}.json": settings}
    for name, content in files.items():
        write_json(folder / name, content)
    return {"configuration_files": list(files)}


def _check_destination(out: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / NOTE).exists():
        raise UserError(f"{out} exists, and is no earlier export. Name a new or empty folder.")
    if not overwrite:
        raise UserError(f"{out} holds an export already. Name another folder, or add --overwrite.")


@contextmanager
def _draft_of(out: Path) -> Iterator[Path]:
    """A hidden folder, whose files go to `out` unless there is an error."""
    home = next(folder for folder in (out, *out.parents) if folder.exists())
    state = _names_in(out)
    try:
        with TemporaryDirectory(prefix=".export-", dir=home) as hidden:
            draft = Path(hidden, "draft")
            draft.mkdir()
            yield draft
            if _names_in(out) - {Path(hidden).name} != state:
                raise UserError(f"Something else wrote to {out} meanwhile, so it was left alone.")
            _publish(draft, out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}") from error


def _publish(draft: Path, out: Path) -> None:
    if not out.exists():
        out.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(out)
        return
    # Files that the user added stay. With no config.json, a half-replaced folder cannot load.
    (out / "config.json").unlink(missing_ok=True)
    for name in _names_in(out).intersection(read_note(out).get("files", [])):
        (out / name).unlink()
    for name in sorted(_names_in(draft), key=lambda name: (name == "config.json", name != NOTE)):
        (draft / name).replace(out / name)


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*")}
