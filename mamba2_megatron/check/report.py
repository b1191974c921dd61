"""What a check found: the rows of its table, and its JSON file. This needs no torch."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from mamba2_megatron.errors import UserError

FORMAT_VERSION = 1
MOST_BYTES = 2**27  # about ten times the report of 2,048 ranks
MOST_PRINTED_FAULTS = 10


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Fault:
    ranks: list[int]
    where: str  # those ranks and their nodes, in words
    what: str


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str
    faults: list[Fault] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        yield table_row(self.name, self.status, self.detail)
        for fault in self.faults[:MOST_PRINTED_FAULTS]:
            yield f"    {fault.where}: {fault.what}"
        if len(self.faults) > MOST_PRINTED_FAULTS:
            yield f"    and {len(self.faults) - MOST_PRINTED_FAULTS} more, which --output lists"


@dataclass
class Measured:
    """What `m2m plan --measured` reads. A figure is None if the job was too small to show it."""

    card: str = ""
    memory_gib: float = 0  # of the smallest
    gpus_per_node: int | None = None
    matmul_tflops: float = 0  # of the slowest GPU, since every step waits for it
    nvlink_gbps: float | None = None  # an all-gather's bus bandwidth, on the slowest node
    network_gbps: float | None = None  # one way, for the median GPU, with all of them sending


@dataclass
class Report:
    date: str
    device: str  # cuda or cpu
    versions: dict[str, str]
    finished: bool = False
    checks: list[Result] = field(default_factory=list)
    measured: Measured = field(default_factory=Measured)
    ranks: list[dict[str, Any]] = field(default_factory=list)
    links: list[dict[str, Any]] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.finished and all(check.status != Status.FAILED for check in self.checks)

    def verdict(self) -> str:
        counts = Counter(check.status for check in self.checks)
        tally = ", ".join(f"{counts[status]} {status.lower()}" for status in Status)
        return f"{'All that ran holds' if self.passed else 'The check FAILED'}: {tally}."

    def write(self, path: Path) -> None:
        content = {"format_version": FORMAT_VERSION, "passed": self.passed, **asdict(self)}
        for check in content["checks"]:
            check["status"] = check["status"].lower()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(content, indent=1) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write --output {path}: {error.strerror}.") from None


def table_row(name: str, status: str, detail: str) -> str:
    return f"{name:<32}  {status:<7}  {detail}".rstrip()


def read_measured(path: Path) -> Measured:
    """The figures of a check that passed on GPUs. Any other file is refused."""
    named = f"--measured {path}"
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES)
    except OSError as error:
        raise UserError(f"Cannot read {named}: {error.strerror}.") from None
    try:
        content = json.loads(text)
        reason = _unusable_reason(content)
        measured = Measured() if reason else _parse(content["measured"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{named} is damaged, or is not a report of m2m check: {fault}. Write one with "
            "`m2m check --ranks gpu --output FILE`."
        ) from None
    if reason:
        raise UserError(f"{named} {reason}")
    return measured


def _unusable_reason(content: Any) -> str | None:
    if content["format_version"] > FORMAT_VERSION:
        return (
            f"has format version {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade mamba2-megatron."
        )
    if content["finished"] is not True:
        return "is from a check that did not finish. Run it again."
    failed = [check["name"] for check in content["checks"] if check["status"] == "failed"]
    if failed or content["passed"] is not True:
        return (
            f"is from a check that failed ({'; '.join(failed)}). Mend or leave out what it names, "
            "and run it again."
        )
    if content["device"] != "cuda":
        return "was measured on CPUs, and the planner plans for GPUs. Run the check on the GPUs."
    return None


def _parse(figures: Any) -> Measured:
    defaults = asdict(Measured())
    for name, default in defaults.items():
        value = figures[name]
        if name == "card":
            is_valid = isinstance(value, str) and value != ""
        elif value is None:
            is_valid = default is None
        else:
            types = [int] if name == "gpus_per_node" else [int, float]
            is_valid = type(value) in types and 1e-6 < value < sys.maxsize
        if not is_valid:
            raise ValueError(f"measured.{name} is {value!r:.40}")
    return Measured(**{name: figures[name] for name in defaults})
