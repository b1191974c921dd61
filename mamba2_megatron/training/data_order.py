"""Where a run stands in its data when it begins, begins from another run, or resumes."""

import hashlib
import json
import logging
import os
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.rank_group import RankGroup
from mamba2_megatron.checkpoint.reader import Checkpoint
from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.history import DataHistory, Segment, mixture_from_json
from mamba2_megatron.data.mixture import Mixture
from mamba2_megatron.data.order import whole_weights
from mamba2_megatron.data.source import SourceRecord, equal_pairs, match_sources
from mamba2_megatron.data.training_data import TrainingData, sources_of
from mamba2_megatron.errors import UserError

logger = logging.getLogger(__name__)


def open_training_data(config: Config, tokens: int | None = None) -> TrainingData:
    """For a run that will train up to `tokens`. It is refused if it seems to have lost its data."""
    data = TrainingData(config.data, config.train.seed, config.model.vocab_size)
    tokens = config.last_step * config.tokens_per_step if tokens is None else tokens
    [epochs, *_] = data.epochs(tokens // config.data.seq_len).values()
    limit = config.data.max_builtin_epochs
    if not config.data.train and limit is not None and epochs > limit:
        raise UserError(
            f"data.train is not set, so this run would read the small built-in corpus "
            f"{epochs:,.1f} times. Name your token files with data.train=PREFIX. To read the "
            f"built-in corpus more than {limit:g} times on purpose, add data=builtin."
        )
    return data


def require_same_data(identity: object, ranks: RankGroup) -> None:
    """Nodes may hold copies of their own, and a stale one would give its ranks other samples."""
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    digests = ranks.gather("sources", digest)
    for rank, theirs in enumerate(digests):
        if theirs != digests[0]:
            raise UserError(
                f"Ranks 0 and {rank} find different tokens in data.train. Give every node the "
                "same token files, or the same Python release for the built-in corpus."
            )


@runtime_checkable
class Exported(Protocol):
    note: dict[str, Any]


def final_mixture(source: object) -> Mixture | None:
    """How far the weights of a checkpoint or of one of our exports have read, if that is known."""
    if isinstance(source, Checkpoint) and source.manifest.data:
        return saved_history(source.manifest).current.mixture_after(source.manifest.step)
    if isinstance(source, Exported) and (saved := source.note.get("data_mixture")):
        try:
            return mixture_from_json(saved)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"data_mixture in the export's mamba2_megatron.json is damaged ({error!r}). Export "
                "it again, or remove that entry to read all data from its start."
            ) from error
    return None


def new_history(config: Config, data: TrainingData, origin: Mixture | None = None) -> DataHistory:
    """Of a new run. It goes on in the sources of `origin`, which train.init_from has read."""
    mixture = _wanted_mixture(config, data)
    _refuse_copies(mixture.sources, [])
    if origin:
        mixture = replace(origin.changed_to(mixture), first_sample=0)
        shared = [f"{count:.3g} of {name}" for name, count in mixture.epochs().items() if count]
        if shared:
            logger.info("Going on in the data after that run's epochs: %s.", ", ".join(shared))
        _warn_of_validating_on_dropped(mixture, data)
    return DataHistory((Segment(1, config.train.global_batch, mixture),))


def resumed_history(config: Config, data: TrainingData, saved: Manifest) -> DataHistory:
    return changed_history(saved_history(saved), saved.step, config, data)


def branched_history(config: Config, data: TrainingData, parent: Checkpoint) -> DataHistory:
    """The parent's, with its token files as seen from the new run folder."""
    parent_dir = parent.path.resolve().parent.parent

    def moved(source: SourceRecord) -> SourceRecord:
        if source.prefix_from_run_dir is None:
            return source
        prefix = parent_dir / source.prefix_from_run_dir
        return replace(
            source, prefix_from_run_dir=os.path.relpath(prefix, Path(config.run.dir).resolve())
        )

    segments = tuple(
        replace(s, mixture=s.mixture.with_sources([*map(moved, s.mixture.sources)]))
        for s in saved_history(parent.manifest).segments
    )
    return changed_history(DataHistory(segments), parent.manifest.step, config, data)


def changed_history(
    history: DataHistory, step: int, config: Config, data: TrainingData
) -> DataHistory:
    """Go on from `step` with the mix, the length, the seed and the batch of `config`."""
    wanted = _wanted_mixture(config, data)
    _refuse_copies(wanted.sources, history.current.mixture.sources)
    history = history.changed_after(step, wanted, config.train.global_batch)
    _warn_of_validating_on_dropped(history.current.mixture, data)
    return history


def saved_history(manifest: Manifest) -> DataHistory:
    """A checkpoint of format 1 tells only of its own step, and of those to come."""
    if manifest.data_order:
        return DataHistory.from_json(manifest.data_order)
    batch = manifest.config["train"]["global_batch"]
    first_sample = manifest.state["samples"] - (batch if manifest.step else 0)
    mixture = format_1_mixture(manifest).advanced_to(first_sample)
    rollbacks = manifest.state["rollbacks"]
    return DataHistory((Segment(max(manifest.step, 1), batch, mixture, rollbacks),))


def format_1_mixture(manifest: Manifest) -> Mixture:
    """Format 1 read sample k as if the run had always had the settings of the moment."""
    settings = DataConfig(**manifest.config["data"])
    return Mixture.from_start(
        sources_of(manifest.data, settings),
        whole_weights([Fraction(share) for share in manifest.data["weights"]]),
        settings.seq_len,
        manifest.config["train"]["seed"],
    )


def _wanted_mixture(config: Config, data: TrainingData) -> Mixture:
    """With each prefix as seen from the run folder, for `m2m inspect` in any working folder."""
    if not config.data.train:
        return data.mixture
    run_dir = Path(config.run.dir).resolve()

    def located(source: SourceRecord) -> SourceRecord:
        prefix = Path(source.prefix)
        relative = os.path.relpath(prefix.parent.resolve() / prefix.name, run_dir)
        return replace(source, prefix_from_run_dir=relative)

    return data.mixture.with_sources([located(source) for source in data.mixture.sources])


def _refuse_copies(sources: list[SourceRecord], before: list[SourceRecord]) -> None:
    """Format 1 allowed them, so a run that has them already may go on."""
    known = match_sources(sources, before).keys()
    for i, j in equal_pairs(sources, sources):
        if i < j and not {i, j} <= known:
            raise UserError(
                f"{sources[i].prefix} and {sources[j].prefix} in data.train hold the same tokens, "
                "so each sample would come twice in an epoch. List one, with a larger weight."
            )


def _warn_of_validating_on_dropped(mixture: Mixture, data: TrainingData) -> None:
    """It may be meant, to watch the model forget."""
    for name, samples in data.validation.items():
        held_out = SourceRecord.of(samples.corpus)
        for cursor in mixture.dropped:
            if cursor.position and cursor.source.has_same_content(held_out):
                logger.warning(
                    "%s in data.valid is not held out: these weights trained on %.3g epochs of it.",
                    name,
                    cursor.epochs,
                )
