"""Writing a conversation out with the tokenizer's chat template."""

from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.errors import UserError


class ChatTemplate:
    """transformers renders it, in a sandbox, with the helpers that templates expect."""

    def __init__(self, tokenizer: TokenizerRecord) -> None:
        if not tokenizer.config.get("chat_template"):
            raise UserError(
                f"--chat needs a chat template, and the tokenizer {tokenizer.name} has none. Name "
                "one that has with --tokenizer, or leave out --chat."
            )
        from transformers import PreTrainedTokenizerFast

        config = tokenizer.full_config
        named = {key: config[key] for key in config if key.endswith("_token") and "add_" not in key}
        self._name = tokenizer.name
        self._renderer = PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend, chat_template=config["chat_template"], **named
        )

    def render(self, messages: list[dict[str, str]], *, new_turn: bool = True) -> str:
        """The text from which the assistant begins a new turn, or else continues the last."""
        try:
            text = self._renderer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=new_turn,
                continue_final_message=not new_turn,
            )
        except Exception as error:  # a template may fail in any way
            raise UserError(f"The chat template of {self._name} failed: {error}") from error
        return str(text)
