"""The rows of metrics.jsonl, for wandb. Training never depends on that service."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from mamba2_megatron.errors import UserError
from mamba2_megatron.training.metrics import Row

logger = logging.getLogger(__name__)

# The longest wait for the server, at the start and again at the end. All ranks wait meanwhile.
PATIENCE_SECONDS = 30.0


class WandbLog:
    """wandb raises errors of many kinds, and none is worth a run. So each catch here is broad."""

    def __init__(self, settings: dict[str, Any], run_dir: Path, run_id: str, name: str) -> None:
        """`settings` are all of the run's, as in its config.yaml."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or it reports even offline
        import wandb

        self._settings = settings
        self._name = name
        self._run_id = run_id
        self._run: Any = None
        self._folder = run_dir / "wandb"
        if not settings["run"]["wandb"]["offline"]:
            try:
                self._run = self._start(mode=None)
                return
            except wandb.errors.UsageError as error:  # such as no API key
                raise UserError(f"run.wandb: {error} Or set run.wandb.offline=true.") from None
            except Exception as error:
                logger.warning(
                    "wandb did not start, so it logs offline. Upload that later with: wandb sync "
                    "%s/offline-run-*\nThe cause: %s",
                    self._folder,
                    _cause(error),
                )
                _end_service()
        try:
            self._run = self._start(mode="offline")
        except wandb.errors.UsageError as error:
            raise UserError(f"run.wandb: {error}") from None
        except Exception as error:
            self._give_up(error)

    def log(self, row: Row) -> None:
        try:
            if self._run:
                self._run.log(row)
        except Exception as error:
            self._give_up(error)

    def finish(self, failed: bool) -> None:
        try:
            if self._run:
                self._run.finish(exit_code=int(failed))
        except Exception as error:
            logger.warning(
                "wandb did not finish: %s\nUpload the rest with: wandb sync %s/latest-run",
                _cause(error),
                self._folder,
            )
            _end_service()

    def _start(self, mode: Any) -> Any:
        import wandb

        settings = self._settings
        patience = min(PATIENCE_SECONDS, settings["guard"]["io_timeout"] / 4)
        run = wandb.init(
            project=settings["run"]["wandb"]["project"],
            entity=settings["run"]["wandb"]["entity"],
            mode=mode,
            id=self._run_id,
            resume="allow",
            name=self._name,
            dir=self._folder.parent,
            config=settings,
            allow_val_change=True,
            settings=wandb.Settings(
                init_timeout=patience, finish_timeout=patience, finish_timeout_raises=True
            ),
        )
        # wandb's own step cannot go back, and a resumed run's does.
        run.define_metric("*", step_metric="step")
        return run

    def _give_up(self, error: Exception) -> None:
        logger.warning(
            "wandb failed, so rows now go to the run folder alone. The cause: %s", _cause(error)
        )
        self._run = None
        _end_service()


def _end_service() -> None:
    """After a failure, wandb's helper process would hold on to the run's id, and fail at exit."""
    import wandb

    with suppress(Exception):
        wandb.teardown()


def _cause(error: Exception) -> str:
    return str(error) or type(error).__name__
