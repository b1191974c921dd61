"""A model in this process, read as if it were one of our checkpoints."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.language_model import LanguageModel


class InMemory:
    tokenizer_folder = None

    def __init__(self, model: LanguageModel) -> None:
        if not isinstance(model, LanguageModel):
            raise UserError(f"This takes a LanguageModel, and was given a {type(model).__name__}.")
        if model.tp.size > 1:
            raise UserError("This rank holds only a share of the model. Use its run's checkpoint.")
        declared = {spec.parameter for spec in model.param_specs}
        if extra := model.state_dict().keys() - declared:
            raise UserError(
                f"The model has {min(extra)}, which its settings have no place for, so it would "
                "be lost. Merge any adapters into the weights first."
            )
        try:
            self.weights = model.stored_views()
        except RuntimeError as error:  # a weight's rows could not be split as declared
            raise UserError(f"The model's weights do not fit its settings: {error}") from error
        self.model_config = model.config.with_plugins(())
        self.note: dict[str, Any] = {}

    def read(self, name: str) -> Tensor:
        """One whole weight, by its name in our checkpoints, in fp32 on the CPU."""
        return self.weights[name].to("cpu", torch.float32).contiguous()

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """Overwrite each piece of a weight."""
        for name, piece in pieces.items():
            piece.values.copy_(self.weights[name][piece.box.within()])
