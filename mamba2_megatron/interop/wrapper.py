"""The classes that an export with `trust_remote_code` derives from."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.model.language_model import LanguageModel

NEW_ROW_STD = 0.02  # transformers' usual initializer_range


class WrapperConfig(PretrainedConfig):
    model_type = "mamba2_megatron"

    def __init__(self, model_settings: dict[str, Any] | None = None, **others: Any) -> None:
        self.model_settings = model_settings or {}
        # A tied model has one tensor, so there is nothing for transformers to tie.
        others["tie_word_embeddings"] = False
        super().__init__(**others)


class WrapperForCausalLM(PreTrainedModel, GenerationMixin):
    """It keeps no KV cache: `generate` reads the whole text again for each token."""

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

    def set_input_embeddings(self, value: Any) -> None:
        self.model.embedding = value

    def get_output_embeddings(self) -> nn.Module | None:
        """None in a tied model, whose embedding is also its LM head."""
        return self.model.lm_head

    def set_output_embeddings(self, new_embeddings: Any) -> None:
        self.model.lm_head = new_embeddings

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
    ) -> nn.Embedding:
        before = self.model.config.vocab_size
        table = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        if not mean_resizing:  # transformers has left the new rows to `_init_weights`
            for weight in {table.weight, self.model.head_weight}:
                nn.init.normal_(weight.data[before:], std=NEW_ROW_STD)
        self.model.config = replace(self.model.config, vocab_size=table.num_embeddings)
        self.config.model_settings["vocab_size"] = table.num_embeddings
        return table

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **others: Any,
    ) -> CausalLMOutput:
        if others.get("past_key_values") is not None:
            raise ValueError("This model keeps no KV cache, so it takes no past_key_values.")
        if input_ids is not None and inputs_embeds is None:
            residual = self.model.embed(input_ids)
        elif input_ids is None and inputs_embeds is not None:
            residual = self.model.first_residual(inputs_embeds)
        else:
            raise ValueError("Give exactly one of input_ids and inputs_embeds.")
        # Padding is a document of its own, so the text does not see it.
        context = self.model.context(attention_mask, residual.device)
        logits = self.model.logits(self.model.run_layers(residual, context))
        loss = None
        if labels is not None:
            count = others.get("num_items_in_batch")
            loss = self.loss_function(logits, labels, logits.shape[-1], num_items_in_batch=count)
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **others: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": attention_mask}
