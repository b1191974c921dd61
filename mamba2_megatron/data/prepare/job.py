"""One run of `m2m prepare`: check, resume, tokenise, join, publish."""

import hashlib
import json
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple, dataclass, replace
from itertools import accumulate
from pathlib import Path

from mamba2_megatron import locks
from mamba2_megatron.data import token_files
from mamba2_megatron.data.prepare.encode import Encoder, encode_in_parallel
from mamba2_megatron.data.prepare.inputs import are_held_out, find_inputs, share_of
from mamba2_megatron.data.prepare.options import Options
from mamba2_megatron.data.prepare.output import Bookmark, Output
from mamba2_megatron.data.prepare.report import progress_bar, say, say_tally
from mamba2_megatron.data.prepare.rows import read_blocks
from mamba2_megatron.data.token_files import BIN, INDEX, UNFINISHED, VALID, Record, beside
from mamba2_megatron.data.tokenizer import load_tokenizer
from mamba2_megatron.errors import TransientError, UserError, is_transient, with_retries

_SEGMENT_DOCUMENTS = 200_000


@dataclass(frozen=True)
class Prepared:
    records: dict[Path, Record]  # by prefix
    is_held_out: bool  # the inputs' names say that they are not for training


def prepare(options: Options) -> Prepared:
    """Write the token files."""
    try:
        job = with_retries(lambda: PrepareJob(options), "find the inputs")
        records = job.run()
    except OSError as error:
        raise (TransientError if is_transient(error) else UserError)(
            f"Cannot prepare {options.output}: {error}. Once that is mended, the same command "
            "resumes."
        ) from error
    say_tally(records[job.train].tally, options.keep_special_tokens)
    return Prepared(records, job.is_held_out)


class PrepareJob:
    def __init__(self, options: Options) -> None:
        self.options = options
        part, parts = options.part or 0, options.parts
        everything = find_inputs(options)
        self.is_held_out = are_held_out(everything, options)
        self.inputs = share_of(everything, part, parts)
        self.tokenizer = load_tokenizer(options.tokenizer, options.end_token)

        self.train = token_files.part_prefix(options.output, part, parts)
        self.valid = token_files.part_prefix(beside(options.output, VALID), part, parts)
        self.sides = {"train": self.train} | ({"valid": self.valid} if options.valid_share else {})
        self.folder = beside(self.train, UNFINISHED)
        self.output = Output(self.folder, self.train, self.valid, self.tokenizer)

        self.settings = _digest(
            self._basic_settings(self.tokenizer.definition), options.keep_special_tokens
        )
        self.names_and_sizes = [(Path(input.location).name, input.size) for input in everything]
        # The state of the inputs up to each one: work on them holds while that is unchanged.
        self.stamps, stamp = [], ""
        for input in self.inputs:
            stamp = _digest(stamp, astuple(input))
            self.stamps.append(stamp)
        self.record = Record(
            tokenizer=self.tokenizer.name,
            end_token=self.tokenizer.end_token,
            vocab_size=self.tokenizer.vocab_size,
            recipe=_digest(self.settings, self.tokenizer.settings(), self.names_and_sizes),
            inputs=stamp,
            tokenizer_settings=self.tokenizer.settings(),
        )

    def run(self) -> dict[Path, Record]:
        with self._working_folder():
            # After a transient fault it resumes from what was saved, as a new command would.
            return with_retries(self._resume_and_finish, f"prepare {self.train}")

    def _resume_and_finish(self) -> dict[Path, Record]:
        self.output.publish()
        if finished := self._check_existing_files():
            say("These inputs are prepared already.")
            return finished
        with closing(self.output):
            tally = self._tokenise(self.output.resume(self._still_holds))
        record = replace(self.record, tally=dict(sorted(tally.items())))
        records = {prefix: self.output.join(side, record) for side, prefix in self.sides.items()}
        self._check_not_empty(records)
        superseded = self._superseded()
        self.output.make_ready(replacing=superseded)
        if superseded - records.keys():
            say(f"Removed {self.valid}, the old validation share: its text may now be trained on.")
        self.output.publish()
        return records

    def _tokenise(self, resumed: Bookmark | None) -> Counter[str]:
        mark = resumed or Bookmark(self.settings, self.stamps[0], input=0, next_row=1, tally={})
        if resumed:
            say(f"Resuming at row {mark.next_row:,} of {self.inputs[mark.input].location}")
        first, first_row = mark.input, mark.next_row
        tally = Counter(mark.tally)
        blocks = (
            block
            for i, input in enumerate(self.inputs[first:])
            for block in read_blocks(input, self.options, first_row if i == 0 else 1)
        )
        numbers = {input: i for i, input in enumerate(self.inputs)}
        bytes_before = [0, *accumulate(input.size for input in self.inputs)]
        results = encode_in_parallel(blocks, Encoder(self.tokenizer, self.options))
        saved_at = time.monotonic()
        with closing(results), progress_bar(bytes_before[first], bytes_before[-1]) as bar:
            for block, encoded in results:
                for report in encoded.bad_rows:
                    if not self.options.skip_bad_rows:
                        raise UserError(f"{report} Mend it, or leave it out with --skip-bad-rows.")
                    say(f"Skipped: {report}")
                tally += encoded.tally
                self.output.add(encoded)

                i = numbers[block.input]
                mark = Bookmark(self.settings, self.stamps[i], i, block.next_row, dict(tally))
                overdue = time.monotonic() - saved_at >= self.options.save_every
                if overdue or self.output.unsaved_documents >= _SEGMENT_DOCUMENTS:
                    self.output.save(mark)
                    saved_at = time.monotonic()
                bar.update(bytes_before[i] + block.bytes_read - bar.n)
            bar.update(bytes_before[-1] - bar.n)
        self.output.save(mark)
        return tally

    def _basic_settings(self, definition: str) -> str:
        """A digest of the tokenizer and of those options that a record of format 1 covers."""
        options = self.options
        return _digest(
            definition,
            self.tokenizer.end_token,
            options.text_key,
            options.txt_lines,
            options.valid_share,
        )

    def _would_write(self, prefix: Path, record: Record) -> bool:
        """Whether the finished files at `prefix` come from this command."""
        recipe = self.record.recipe
        if record.format_version == 1 and not self.options.keep_special_tokens:
            stored, ours = token_files.read_tokenizer(prefix, record), self.tokenizer
            if (stored.fingerprint, stored.start_tokens) == (ours.fingerprint, ours.start_tokens):
                recipe = _digest(self._basic_settings(stored.definition), self.names_and_sizes)
        return (record.recipe, record.inputs) == (recipe, self.record.inputs)

    def _still_holds(self, mark: Bookmark) -> bool:
        if mark.settings != self.settings and not self.options.overwrite:
            raise UserError(
                f"{self.folder} holds unfinished work with another tokenizer, other options or "
                "another release. Repeat that command to resume it, or start again with "
                "--overwrite."
            )
        stamp = self.stamps[mark.input] if mark.input < len(self.stamps) else None
        return (mark.settings, mark.inputs) == (self.settings, stamp)

    def _check_existing_files(self) -> dict[Path, Record] | None:
        """Refuse to lose earlier work. If it is this very job's, return its records."""
        output, parts = self.options.output, self.options.parts
        if other := token_files.part_counts(output) - {parts}:
            raise UserError(
                f"{output} was prepared before, with --parts {min(other)}. Delete those files, "
                "or choose another --output."
            )
        paths = [beside(p, suffix) for p in self.sides.values() for suffix in (INDEX, BIN)]
        existing = next(filter(Path.exists, paths), None)
        if existing is None or self.options.overwrite:
            return None
        finished = {}
        for prefix in self.sides.values():
            record = token_files.read_record(prefix)
            if not record or not self._would_write(prefix, record):
                raise UserError(
                    f"{existing} exists, from other inputs or options. Choose another --output, "
                    "or replace it with --overwrite."
                )
            try:
                token_files.open_corpus(prefix)
            except UserError as error:
                raise UserError(f"{error} To prepare it again, add --overwrite.") from error
            finished[prefix] = record
        return finished

    def _superseded(self) -> set[Path]:
        """An old validation share goes with its corpus, as the new one may train on its text.

        Files that were prepared under that name in their own right stay.
        """
        prefixes = set(self.sides.values())
        with suppress(UserError):  # a damaged record may be the reason for --overwrite
            train, valid = map(token_files.read_record, (self.train, self.valid))
            if train and valid and train.recipe == valid.recipe:
                prefixes.add(self.valid)
        return prefixes

    def _check_not_empty(self, records: dict[Path, Record]) -> None:
        """One part among many may be empty, but not a whole corpus."""
        counts = [record.documents for record in records.values()]
        if self.options.parts > 1 or all(counts):
            return
        self.output.discard()
        say_tally(records[self.train].tally, self.options.keep_special_tokens)
        if not any(counts):
            raise UserError("The inputs hold no text. Check them and --text-key.")
        raise UserError(
            f"--valid-share {self.options.valid_share} leaves {counts[0]:,} documents for training "
            f"and {counts[1]:,} for validation. Change it. If each line of a .txt file is a "
            "document, add --txt-lines."
        )

    @contextmanager
    def _working_folder(self) -> Iterator[None]:
        """Hold the folder against other jobs. It stays behind only if there is work to resume."""
        self.folder.mkdir(parents=True, exist_ok=True)
        advice = "Wait for it, or give each job its own --part."
        with locks.exclusive(self.folder / "lock", str(self.train), advice):
            try:
                yield
            finally:
                if not self.output.holds_work():
                    # On NFS the open lock file can keep the folder, which does no harm.
                    shutil.rmtree(self.folder, ignore_errors=True)


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
