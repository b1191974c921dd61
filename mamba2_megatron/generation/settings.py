"""From transformers' generation settings, a model's or a task's, to ours."""

from dataclasses import dataclass, fields
from typing import Any

from mamba2_megatron.data.tokenizer_folder import as_list
from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.sampling import Sampling

DEFAULT_NEW_TOKENS = 128
TRANSFORMERS_TOP_K = 50  # what it samples with when the settings name none
# Settings of transformers that change the text and that we lack, each with its idle value.
UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "min_length": 0,
    "penalty_alpha": 0,
    "token_healing": False,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "force_words_ids": [],
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "max_time"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "dola_layers", "watermarking_config"]),
}
UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
SAMPLING = tuple(field.name for field in fields(Sampling) if field.name != "seed")
KNOWN = {*SAMPLING, *UNSUPPORTED, *UNSUPPORTED_IN_SAMPLING, "do_sample", "stop_strings"}


@dataclass(frozen=True)
class GenerationSettings:
    """The content of a generation_config.json, with the user's or the task's choices on top."""

    values: dict[str, Any]

    def sampling(self, seed: int) -> Sampling:
        """Refuses a setting that it cannot follow."""
        values = {key: value for key, value in self.values.items() if value is not None}
        samples = values.get("do_sample") and values.get("temperature") != 0
        for key, idle in (UNSUPPORTED | (UNSUPPORTED_IN_SAMPLING if samples else {})).items():
            if values.get(key, idle) != idle:
                raise UserError(f"It sets {key} to {values[key]!r}, which this package lacks.")
        chosen = {key: values[key] for key in SAMPLING if key in values}
        chosen["suppress_tokens"] = tuple(as_list(chosen.get("suppress_tokens")))
        if samples:
            chosen = {"temperature": 1.0, "top_k": TRANSFORMERS_TOP_K} | chosen
        elif not values.get("do_sample"):  # then transformers does not look at these either
            chosen |= {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        return Sampling(**chosen, seed=seed)

    @property
    def stop_strings(self) -> list[str]:
        stops = self.values.get("stop_strings") or []
        return [stops] if isinstance(stops, str) else stops

    def max_new_tokens(self, prompt_tokens: int) -> int:
        new_tokens, total = self.values.get("max_new_tokens"), self.values.get("max_length")
        # Old versions of transformers saved their default of 20 as if it had been chosen.
        if new_tokens is None and total in (None, 20):
            return DEFAULT_NEW_TOKENS
        if new_tokens is None and type(total) is int:
            new_tokens = total - prompt_tokens
        if type(new_tokens) is not int or new_tokens < 1:
            raise UserError(
                "The model's max_new_tokens or max_length leaves no room after a prompt of "
                f"{prompt_tokens} tokens. Give --max-new-tokens."
            )
        return new_tokens
