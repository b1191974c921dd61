"""The weights of a new run: drawn from the seed, or taken from `train.init_from`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from torch import Tensor

from mamba2_megatron.checkpoint.rank_group import RankGroup
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.tokenizer import TokenizerRecord, load_tokenizer
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.changes import is_allowed
from mamba2_megatron.training.engine import Engine

logger = logging.getLogger(__name__)


class InitialWeights(Protocol):
    """What `train.init_from` names. A `Checkpoint` is one."""

    @property
    def tokenizer_folder(self) -> Path | None: ...

    def read(self, name: str) -> Tensor:
        """One whole weight, by its name in our checkpoints. Called from several threads."""


# Called on every rank, and only if the run has no checkpoint of its own.
OpenInitialWeights = Callable[[RankGroup], InitialWeights]


def set_initial_weights(
    engine: Engine,
    source: InitialWeights | None,
    config: Config,
    tokenizer: TokenizerRecord | None,
) -> None:
    if source is None:
        engine.load(lambda part: part.initial(config.train.seed))
        return
    origin, folder = config.train.init_from, source.tokenizer_folder
    if tokenizer and folder and not is_allowed("data.tokenizer", config.run.allow_changes):
        theirs = load_tokenizer(str(folder))
        if theirs.fingerprint != tokenizer.fingerprint:
            raise UserError(
                f"train.init_from={origin} learnt the tokenizer {theirs.name}, and the data has "
                f"{tokenizer.name}. Prepare the data with --tokenizer {folder}, or add "
                "'run.allow_changes=[data.tokenizer]'."
            )
    engine.load(lambda part: source.read(part.name))
    logger.info("Starting from the weights of %s.", origin)
