"""The README.md of an export."""

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.data.tokenizer_folder import FIRST_PADDING
from mamba2_megatron.interop.formats.base import Format
from mamba2_megatron.interop.formats.fillers import Fitted
from mamba2_megatron.interop.formats.serving import llama_cpp_note, vllm_note
from mamba2_megatron.model.size import parameter_count

CARD = """\
---
library_name: {library_name}
pipeline_tag: text-generation
---

# Language model exported by mamba2-megatron

{parameters:,} parameters, of width {config.d_model}. The layers are `{config.pattern}`, where
{legend}.

```python
{loading}
```
"""
PADDING = (
    "`suppress_tokens` in generation_config.json holds the ids that the tokenizer lacks, from "
    f"`{FIRST_PADDING}` on. If you add tokens to the tokenizer, take their ids off that list."
)


def serving_notes(target: Format, config: ModelConfig) -> list[str]:
    if target.library_name != "transformers":
        return []
    return [
        vllm_note(target.unserved_by_vllm(config)),
        llama_cpp_note(target.unserved_by_llama_cpp(config), target.llama_cpp_evidence(config)),
    ]


def model_card(target: Format, fitted: Fitted, suppresses_padding: bool) -> str:
    config = fitted.original
    card = CARD.format(
        library_name=target.library_name,
        parameters=parameter_count(config),
        config=config,
        legend=", ".join(f"`{letter}` is {kind.name}" for letter, kind in config.kinds.items()),
        loading=target.loading_code(config),
    )
    notes = target.caveats(fitted) + serving_notes(target, fitted.config)
    notes += [PADDING] * suppresses_padding
    return card + "".join(f"\n{note}\n" for note in notes)
