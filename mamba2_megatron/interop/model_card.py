"""What the user of an export must be told, on the terminal and in its README.md."""

from mamba2_megatron.interop.fillers import Fitted
from mamba2_megatron.interop.formats import MambaSsm, NemotronH, Wrapped
from mamba2_megatron.interop.formats.base import Format
from mamba2_megatron.model.size import parameter_count

GROUPED_NORM_SINCE = "5.23.0"

CARD = """\
---
library_name: {library}
pipeline_tag: text-generation
---

# Language model exported by mamba2-megatron

{parameters:,} parameters, of width {config.d_model}. The layers are `{config.pattern}`, where M is
Mamba-2, * is attention and - is an MLP.

```python
from {module} import {loader}

model = {loader}.from_pretrained("path/to/this/folder"{arguments})
```
"""


def caveats(target: Format, fitted: Fitted, needs_grouped_norm: bool) -> list[str]:
    found = []
    if isinstance(target, Wrapped):
        found.append(
            "No class in transformers computes this model, so the folder wraps mamba2-megatron's "
            "own. Loading it needs that package and trust_remote_code=True."
        )
    if needs_grouped_norm:
        found.append(
            f"With {fitted.config.n_groups} groups, it needs transformers {GROUPED_NORM_SINCE} or "
            "later. Older versions can normalise the groups wrongly, so it refuses to load there."
        )
    elif isinstance(target, NemotronH):
        found.append("It needs transformers 5: version 4 has no NemotronH.")
    if fitted.fillers:
        found.append(
            f"To fit {target.class_name}, it has all-zero layers: {fitted.fillers} of "
            f"{len(fitted.origins)}. They change no output, and do not learn in fine-tuning."
        )
    if fitted.copies_head:
        found.append(
            f"{target.class_name} cannot tie weights, so the output projection is a copy of the "
            "embedding. Fine-tuning will move them apart."
        )
    return found


def model_card(target: Format, fitted: Fitted, needs_grouped_norm: bool) -> str:
    own = isinstance(target, MambaSsm)
    card = CARD.format(
        library="mamba-ssm" if own else "transformers",
        parameters=parameter_count(fitted.original),
        config=fitted.original,
        module="mamba_ssm" if own else "transformers",
        loader=target.class_name if own else "AutoModelForCausalLM",
        arguments=", trust_remote_code=True" if isinstance(target, Wrapped) else "",
    )
    return card + "".join(f"\n{line}\n" for line in caveats(target, fitted, needs_grouped_norm))
