"""The weights of a new run: drawn from the seed, or taken from `train.init_from`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from mamba2_megatron.checkpoint.rank_group import RankGroup
from mamba2_megatron.checkpoint.shards import StoredTensors
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.model_tokenizer import disagreement, inherit, saved_tokenizer
from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.changes import is_allowed
from mamba2_megatron.training.engine import Engine

logger = logging.getLogger(__name__)


class InitialWeights(StoredTensors, Protocol):
    """What `train.init_from` names. A `Checkpoint` is one."""

    @property
    def tokenizer_folder(self) -> Path | None: ...


# Called on every rank, and only if the run has no checkpoint of its own.
OpenInitialWeights = Callable[[RankGroup], InitialWeights]


def set_initial_weights(
    engine: Engine,
    source: InitialWeights | None,
    config: Config,
    tokenizer: TokenizerRecord | None,
) -> TokenizerRecord | None:
    """Return the run's tokenizer: that of the data, with the settings that the source's has."""
    if source is None:
        engine.draw(config.train.seed)
        return tokenizer
    learnt = _tokenizer_of(source, config, tokenizer)
    engine.take_weights(source)
    logger.info("Starting from the weights of %s.", config.train.init_from)
    return inherit(tokenizer, learnt, source.tokenizer_folder)


def _tokenizer_of(
    source: InitialWeights, config: Config, of_data: TokenizerRecord | None
) -> TokenizerRecord | None:
    folder = source.tokenizer_folder
    may_differ = is_allowed("data.tokenizer", config.run.allow_changes)
    consent = "'run.allow_changes=[data.tokenizer]'"
    try:
        learnt = saved_tokenizer(folder)
    except UserError as error:
        if may_differ:
            return None
        raise UserError(f"train.init_from: {error} To train without it, add {consent}.") from error
    if learnt and of_data and not may_differ and (how := disagreement(learnt, of_data)):
        raise UserError(
            f"train.init_from={config.train.init_from} {how}. Prepare the data with "
            f"--tokenizer {folder}, or add {consent}."
        )
    return learnt
