"""The classes that an export with `trust_remote_code` derives from."""

from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.model.language_model import LanguageModel


class WrapperConfig(PretrainedConfig):
    model_type = "mamba2_megatron"

    def __init__(self, model_settings: dict[str, Any] | None = None, **others: Any) -> None:
        self.model_settings = model_settings or {}
        # A tied model has one tensor, so there is nothing for transformers to tie.
        others["tie_word_embeddings"] = False
        super().__init__(**others)


class WrapperForCausalLM(PreTrainedModel, GenerationMixin):
    """It keeps no cache: `generate` reads the whole text again for each token."""

    config_class = WrapperConfig
    base_model_prefix = "model"
    _no_split_modules = ["Block"]  # noqa: RUF012

    def __init__(self, config: WrapperConfig) -> None:
        super().__init__(config)
        self.model = LanguageModel(ModelConfig(**config.model_settings))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """The model has initialised itself."""

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **others: Any,
    ) -> CausalLMOutput:
        # Padding is a document of its own, so the text does not see it.
        logits = self.model(input_ids, documents=attention_mask)
        loss = None
        if labels is not None:
            count = others.get("num_items_in_batch")
            loss = self.loss_function(logits, labels, logits.shape[-1], num_items_in_batch=count)
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **others: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": attention_mask}
