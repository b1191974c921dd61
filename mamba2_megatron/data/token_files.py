"""The files that a prefix stands for, and the record that `m2m prepare` keeps beside them.

PREFIX.idx and PREFIX.bin                     one file of tokens
PREFIX.idx and PREFIX-00000-of-00020.bin ...  the same, cut into byte slices
PREFIX.part-00000-of-00030.idx and .bin ...   whole files, prepared by separate jobs
"""

import json
import logging
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mamba2_megatron.data.checksums import digest_tokens, join_digests
from mamba2_megatron.data.corpus import Corpus
from mamba2_megatron.data.megatron_format import TokenFile
from mamba2_megatron.data.tokenizer import TokenizerRecord, stored_tokenizer
from mamba2_megatron.errors import UserError, with_retries

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
BIN, INDEX, RECORD, TOKENIZER = ".bin", ".idx", ".record.json", ".tokenizer.json"
CHECKSUMS = ".checksums"
VALID, UNFINISHED = "-valid", ".unfinished"
# A corpus up to this size is checked whole when it is opened, and a larger one as it is read.
_CHECK_WHOLE_TOKENS = 1 << 25
_CHECK_AT_ONCE_TOKENS = 1 << 20


@dataclass(frozen=True)
class Record:
    """The content of PREFIX.record.json."""

    tokenizer: str
    end_token: int
    vocab_size: int
    recipe: str  # a digest of all inputs and options, the same in every part of a corpus
    inputs: str  # a digest of this part's inputs, with the times of their last change
    tokens: int = 0
    documents: int = 0
    digest: str | None = None  # of all this part's tokens; format 1 has none
    # How many bad_rows and empty_texts the job left out, and how many special_tokens,
    # unknown_tokens and inner_end_tokens (which end no document) it met, in both shares together.
    tally: dict[str, int] = field(default_factory=dict)
    tokenizer_settings: dict[str, Any] | None = None  # the chat template and the like
    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def beside(prefix: Path, suffix: str) -> Path:
    return Path(f"{prefix}{suffix}")


def as_prefix(name: str | Path) -> Path:
    """Shell completion leaves the name of one of the files, which means the same."""
    path = Path(name).expanduser()
    return path.with_suffix("") if path.suffix in (BIN, INDEX) else path


def part_prefix(prefix: Path, part: int, parts: int) -> Path:
    return prefix if parts == 1 else beside(prefix, f".part-{part:05d}-of-{parts:05d}")


def part_counts(prefix: Path) -> set[int]:
    """Into how many parts the finished files at a prefix say that their corpus was split."""
    matches = _find(prefix, r"(?:\.part-\d+-of-(\d+))?\.idx").values()
    return {int(match[1] or 1) for match in matches}


def read_record(prefix: Path) -> Record | None:
    """None for files that another tool made."""
    path = beside(prefix, RECORD)
    if not path.exists():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] <= FORMAT_VERSION:
            return Record(**fields)
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or prepare it again.") from error
    raise UserError(f"{path} comes from a later release. Upgrade mamba2-megatron.")


def open_corpus(name: str | Path) -> Corpus:
    """Open and check the token files at a prefix, in a time that has a bound at any size."""
    prefix = as_prefix(name)
    try:
        return with_retries(lambda: _open_corpus(prefix), f"open the token files at {prefix}")
    except OSError as error:
        raise UserError(f"Cannot open the token files at {prefix}: {error}") from error


def _open_corpus(prefix: Path) -> Corpus:
    prefixes = _all_parts(prefix)
    records = [read_record(part) for part in prefixes]
    files = [_open(part, record) for part, record in zip(prefixes, records, strict=True)]
    if len({record and record.recipe for record in records}) > 1:
        raise UserError(
            f"The parts of {prefix} were prepared from different inputs or options, so text "
            "may be missing or repeated. Give every job the same release, and the same command "
            "but for --part."
        )
    tokenizer = read_tokenizer(prefixes[0], records[0]) if records[0] else None
    digests = [(record.digest, record.tokens) for record in records if record and record.digest]
    digest = join_digests(digests) if len(digests) == len(records) else None
    has_inner_ends = any(record and record.tally.get("inner_end_tokens") for record in records)
    corpus = Corpus(str(prefix), files, tokenizer, digest, not has_inner_ends)
    if digest:
        _check_tokens(corpus, prefixes)
    return corpus


def _check_tokens(corpus: Corpus, prefixes: list[Path]) -> None:
    count = corpus.token_count
    if count <= _CHECK_WHOLE_TOKENS:
        starts = range(0, count, _CHECK_AT_ONCE_TOKENS)
        pieces = (corpus.read(start, min(start + starts.step, count)) for start in starts)
        if join_digests((digest_tokens(piece), len(piece)) for piece in pieces) != corpus.digest:
            raise UserError(
                f"The tokens of {corpus.name} have changed since they were prepared: they do not "
                f"match the digest in its {RECORD}. Copy all its files again, or run m2m prepare "
                "with --overwrite."
            )
    elif missing := [part for part in prefixes if not beside(part, CHECKSUMS).exists()]:
        logger.warning(
            "%s is missing, so damage to its tokens will not be noticed. Copy it with the others.",
            beside(missing[0], CHECKSUMS),
        )


def _all_parts(prefix: Path) -> list[Path]:
    counts = part_counts(prefix)
    if not counts:
        if _find(prefix, rf"(\.part-.*)?{re.escape(UNFINISHED)}"):
            raise UserError(f"{prefix} is not finished. Run the same m2m prepare command again.")
        folder = prefix if prefix.is_dir() else prefix.parent
        nearby = [str(as_prefix(path)) for path in sorted(folder.glob(f"*{INDEX}"))[:5]]
        raise UserError(
            f"{prefix.absolute()}{INDEX} does not exist. Name token files by their prefix, or make "
            f"them with: m2m prepare INPUT --output {prefix} --tokenizer NAME"
            + (f"\nToken files in that folder: {', '.join(nearby)}" if nearby else "")
        )
    if len(counts) > 1:
        raise UserError(
            f"{prefix} was prepared more than once, in {' and '.join(map(str, sorted(counts)))} "
            "parts. Delete or move the files that you do not want."
        )
    count = counts.pop()
    prefixes = [part_prefix(prefix, part, count) for part in range(count)]
    if missing := [str(i) for i, part in enumerate(prefixes) if not beside(part, INDEX).exists()]:
        raise UserError(
            f"{prefix} has {count} parts, and these are not finished: {','.join(missing)}. "
            "Run m2m prepare again with each as --part."
        )
    return prefixes


def _open(prefix: Path, record: Record | None) -> TokenFile:
    whole = beside(prefix, BIN)
    # Pythia's slices run from 0 up to and including the number after "of". Ignore that number:
    # the index knows how many bytes there must be.
    slices = {} if whole.exists() else _find(prefix, r"-(\d+)-of-\d+\.bin")
    bin_paths = sorted(slices, key=lambda path: int(slices[path][1])) or [whole]
    checksums = beside(prefix, CHECKSUMS)
    has_checksums = record and record.digest and checksums.exists()
    checks = (checksums, beside(prefix, RECORD)) if has_checksums else ()
    file = TokenFile(beside(prefix, INDEX), bin_paths, *checks)
    if record and not (
        (record.tokens, record.documents) == (file.token_count, file.document_count)
        and file.ends_documents_with(record.end_token)
    ):
        raise UserError(
            f"{whole}, {prefix.name}{INDEX} and {prefix.name}{RECORD} do not belong together. "
            "Copy all of them again from one preparation."
        )
    return file


def read_tokenizer(prefix: Path, record: Record) -> TokenizerRecord:
    path = beside(prefix, TOKENIZER)
    content = path.read_bytes()
    try:
        tokenizer = stored_tokenizer(
            record.tokenizer, record.end_token, content.decode(), record.tokenizer_settings
        )
        if tokenizer.vocab_size != record.vocab_size:
            raise ValueError(f"it has {tokenizer.vocab_size} ids, not {record.vocab_size}")
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(f"Cannot use {path}: {error}. Copy it with the token files.") from error
    return tokenizer


def _find(prefix: Path, suffix_pattern: str) -> dict[Path, re.Match[str]]:
    pattern = re.compile(re.escape(prefix.name) + suffix_pattern)
    # Names, not paths: a folder of a thousand sources is listed for each of them.
    names = os.listdir(prefix.parent) if prefix.parent.is_dir() else ()  # noqa: PTH208
    return {prefix.parent / match[0]: match for match in map(pattern.fullmatch, names) if match}
