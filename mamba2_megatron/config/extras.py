"""The libraries that come with the package's extras."""

from importlib.util import find_spec

from mamba2_megatron.errors import UserError

MODULES = {"eval": "lm_eval", "plot": "matplotlib", "tensorboard": "tensorboard", "wandb": "wandb"}


def require_extra(extra: str, needed_by: str, alternative: str = "") -> None:
    if find_spec(MODULES[extra]) is None:
        raise UserError(
            f"{needed_by} needs {MODULES[extra]}: pip install 'mamba2-megatron[{extra}]', or in a "
            f"checkout launch/install.sh {extra}. {alternative}".strip()
        )
