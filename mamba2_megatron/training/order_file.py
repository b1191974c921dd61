"""data_order.json: the history of a run's data, kept up to date between its checkpoints."""

import json
from itertools import takewhile
from pathlib import Path

from mamba2_megatron.checkpoint.files import replace_file
from mamba2_megatron.data.history import DataHistory, Segment
from mamba2_megatron.errors import UserError, with_retries
from mamba2_megatron.training.format_1_order import segments_up_to_last_checkpoint

ORDER_FILE = "data_order.json"
FORMAT_VERSION = 1


def write_order(run_dir: Path, history: DataHistory) -> None:
    """Call once metrics.jsonl has lost the rows that a resume or a rollback undid."""
    whole = DataHistory((*_segments_before(run_dir, history), *history.segments))
    content = json.dumps({"format_version": FORMAT_VERSION, "segments": whole.to_json()}, indent=1)
    path = run_dir / ORDER_FILE
    with_retries(lambda: replace_file(path, content.encode()), f"write {path}")


def read_order(run_dir: Path) -> DataHistory | None:
    """None for a run folder of format 1."""
    path = run_dir / ORDER_FILE
    if not path.exists():
        return None
    try:
        content = json.loads(with_retries(path.read_bytes, f"read {path}"))
        if content["format_version"] <= FORMAT_VERSION:
            return DataHistory.from_json(content["segments"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({error!r}). Restore it, or delete it: checkpoints hold the order "
            "up to their own steps."
        ) from None
    raise UserError(f"{path} comes from a later release. Upgrade mamba2-megatron.")


def _segments_before(run_dir: Path, history: DataHistory) -> list[Segment]:
    """The history of a run that began in format 1 starts late, and only its folder knows more."""
    start = history.segments[0].first_step
    if start == 1:
        return []
    recorded = read_order(run_dir)
    earlier = recorded.segments if recorded else segments_up_to_last_checkpoint(run_dir)
    return list(takewhile(lambda segment: segment.first_step < start, earlier))
