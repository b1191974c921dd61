"""The samples that a step trained on. Nothing is locked or written, so the run may be live."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mamba2_megatron.checkpoint.manifest import MANIFEST_SUM, Manifest
from mamba2_megatron.data.builtin import BUILTIN_NAME, builtin_corpora
from mamba2_megatron.data.corpus import Corpus
from mamba2_megatron.data.history import DataHistory, Segment
from mamba2_megatron.data.source import SourceRecord, sample_stride
from mamba2_megatron.data.token_files import open_corpus
from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.choices import newest_manifest
from mamba2_megatron.training.data_order import saved_history
from mamba2_megatron.training.format_1_order import segments_for_step
from mamba2_megatron.training.metrics import read_rows
from mamba2_megatron.training.order_file import read_order
from mamba2_megatron.training.run_folder import read_id


@dataclass(frozen=True)
class InspectedSample:
    step: int
    row: int  # of the global batch
    source: str
    sample: int  # its number within the source
    start: int  # where in the source its tokens begin
    tokens: list[int]  # the inputs, and the last one's target
    text: str | None  # None if no tokenizer is known


def samples_of_step(
    run: Path,
    step: int,
    *,
    rollbacks: int | None = None,
    prefixes: Sequence[str] = (),
    tokenizer: TokenizerRecord | None = None,
    assume_unchanged: bool = False,
) -> Iterator[InspectedSample]:
    """`run` is a run folder or a checkpoint. `prefixes` are more places to look for its sources."""
    history, segment = _find_segment(run, step, rollbacks)
    if segment.assumed and not assume_unchanged:
        raise UserError(
            f"Step {step} of {run} was taken by a release that kept no history of the data, and no "
            "checkpoint is left to prove which seed, mix and token files it had. If they have not "
            "changed since that step, add --assume-unchanged."
        )
    run_dir = run.resolve().parents[1] if _is_checkpoint(run) else run
    mixture = segment.mixture
    names = mixture.names
    samples = segment.samples_of(step)
    # Only the sources of this step are opened: the others may be gone.
    corpora = {
        index: _find_corpus(mixture.sources[index], history, run_dir, prefixes)
        for index in sorted({index for index, _ in mixture.locate(samples)})
    }
    # Format 1 did not record `row_length`, on which the shuffle depends.
    found = {index: SourceRecord.of(corpus) for index, corpus in corpora.items()}
    mixture = mixture.with_sources([found.get(i, old) for i, old in enumerate(mixture.sources)])

    for row, (index, sample) in enumerate(mixture.locate(samples)):
        corpus = corpora[index]
        start = sample * sample_stride(corpus.row_length, mixture.seq_len)
        tokens = corpus.read(start, start + mixture.seq_len + 1).tolist()
        decoder = tokenizer or corpus.tokenizer
        text = decoder.decode(tokens, show_special=True) if decoder else None
        yield InspectedSample(step, row, names[index], sample, start, tokens, text)


def _find_segment(run: Path, step: int, rollbacks: int | None) -> tuple[DataHistory, Segment]:
    if step < 1:
        raise UserError(f"There is no step {step}: steps count from 1.")
    history, last_step = _history_of(run, step)
    if rollbacks is not None and (undone := history.undone_segment_of(step, rollbacks)):
        return history, undone
    if step > last_step:
        hint = "".join(
            f" A rollback undid it: to see it as it was, add --rollbacks {count}."
            for count in {segment.rollbacks for segment in history.segments}
            if history.undone_segment_of(step, count)
        )
        raise UserError(f"{run} has a record of {last_step} steps, and none of step {step}.{hint}")

    segment = history.segment_of(step)
    row = next((row for row in read_rows(run) if row["step"] == step), None)
    if segment is None or (row and row["samples"] != segment.samples_of(step).stop):
        raise UserError(
            f"What {run} holds does not tell which samples step {step} read. A run of format 1 "
            "kept no history of its data, and only some of its steps can be worked out."
        )
    if rollbacks not in (None, segment.rollbacks):
        raise UserError(
            f"{run} has no record of step {step} after {rollbacks} rollbacks. As the run now "
            f"stands, it came after {segment.rollbacks}."
        )
    return history, segment


def _history_of(run: Path, step: int) -> tuple[DataHistory, int]:
    """A history that covers `step` if any does, and the last step that is known to be taken."""
    if _is_checkpoint(run):
        manifest = Manifest.read(run)
        return saved_history(manifest), manifest.step
    if not (run / "run.json").exists():
        fault = "is no run folder" if run.exists() else "does not exist"
        raise UserError(f"{run} {fault}. Name the run.dir of a run, or one of its checkpoints.")
    read_id(run / "run.json")  # refuses a later format
    history = read_order(run)
    newest = newest_manifest(run)
    saved_step = newest.step if newest else 0
    last_step = max(saved_step, max((row["step"] for row in read_rows(run)), default=0))
    if read_order(run) != history:  # the rows may be of either
        raise UserError(f"{run} has just resumed or rolled back. Try again.")
    if history:
        return history, last_step
    if newest and newest.data_order:
        return saved_history(newest), saved_step
    segments = segments_for_step(run, step)
    return DataHistory(tuple(segments)), last_step


def _is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST_SUM).exists()


def _find_corpus(
    source: SourceRecord, history: DataHistory, run_dir: Path, prefixes: Sequence[str]
) -> Corpus:
    """At the `prefixes`, or wherever the run has seen this content."""
    records = [
        record
        for segment in reversed(history.segments)
        for record in segment.mixture.sources
        if record.has_same_content(source)
    ]
    places = [
        *prefixes,
        *(str(run_dir / r.prefix_from_run_dir) for r in records if r.prefix_from_run_dir),
        *(record.prefix for record in records),
    ]
    faults = []
    for place in dict.fromkeys(places):
        try:
            corpus = open_corpus(place)
        except UserError as error:
            faults.append(str(error).partition(" Name token files")[0])
            continue
        if SourceRecord.of(corpus).has_same_content(source):
            return corpus
        faults.append(f"{place} holds other tokens.")
    if source.prefix == BUILTIN_NAME:
        corpus, _ = builtin_corpora()
        if SourceRecord.of(corpus).has_same_content(source):
            return corpus
        faults.append("The built-in corpus of this Python release holds other tokens.")
    raise UserError(
        f"Cannot find the {source.tokens:,} tokens that the run read as {source.prefix}:\n"
        + "".join(f"  {fault}\n" for fault in faults)
        + "If the files have moved, add --data PREFIX."
    )
