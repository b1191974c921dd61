"""An export's check of itself. Only one layer's weights are in memory at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.interop.formats.base import Format
from mamba2_megatron.interop.formats.fillers import Fitted
from mamba2_megatron.interop.load import empty_model
from mamba2_megatron.interop.pretrained import Pretrained
from mamba2_megatron.interop.weight_files import PICKLE, list_tensors
from mamba2_megatron.model.block import Hidden
from mamba2_megatron.model.init import assemble
from mamba2_megatron.model.kind import LayerKind
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.parallel.param_spec import ParamSpec

Read = Callable[[str], Tensor]
# More than three of our chunks, so that a lost state or a lost attention window shows.
TOKENS = 400
THEIR_CHUNK = 32  # small, as their plain PyTorch form takes memory in proportion to it
TOLERANCE = 1e-3  # of what a layer adds to the residual
# Rounding may settle a near tie between two experts either way, which changes that token alone.
MOST_REROUTED_TOKENS = 2


class ExportDiffers(UserError):
    def __init__(self, how: str) -> None:
        super().__init__(f"The export is not the same model, so nothing was written: {how}.")


def require_transformers(least: str) -> None:
    """Refuse now what `check_function` would refuse once all the weights had been written."""
    if Version(installed := version("transformers")) < Version(least):
        raise UserError(
            f"This export needs transformers {least} or later, and so does checking it. Upgrade "
            f"from {installed}, or add --no-check."
        )


def check_round_trip(folder: Path, config: ModelConfig, read: Read) -> None:
    """The files must import as the same architecture and the same bits."""
    names = [part.name for part in param_specs(config)]
    # A pickle is mapped, and only opening it anew lets go of the part that has been read.
    at_once = max(64, len(names) // 16) if (folder / PICKLE).exists() else len(names)
    for start in range(0, len(names), at_once):
        written = Pretrained(folder)
        if written.model_config != config:
            raise ExportDiffers(f"it reads back as {written.model_config}")
        for name in names[start : start + at_once]:
            if not torch.equal(written.read(name), read(name).float()):
                raise ExportDiffers(f"{name} reads back with other values")


@torch.no_grad()
def check_function(folder: Path, target: Format, fitted: Fitted, read: Read) -> None:
    """transformers, given the files, must compute what our model does from the source.

    Each of its layers starts from our residual, so rounding does not build up with depth.
    """
    import transformers

    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(fitted.config.vocab_size, (1, TOKENS), generator=generator)
    ours = _OurModel(fitted, read, tokens)
    depth = target.depth(fitted.config)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would advise installing GPU kernels
    try:
        model = _streaming_model(folder, target)
        for index, layer in enumerate(model.base_model.layers):
            letters = fitted.config.pattern[index * depth : (index + 1) * depth]
            kinds = [fitted.config.kinds[letter] for letter in letters]
            layer.register_forward_hook(partial(_compare_layer, ours, index, kinds))
        theirs = model(tokens, use_cache=False).logits
    except (UserError, TransientError):
        raise
    except Exception as error:  # an old version may fail in any way
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"transformers {transformers.__version__} could not run the export to check it "
            f"({type(error).__name__}: {reason}), so nothing was written. Upgrade transformers, "
            "or add --no-check."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    logits = ours.logits()
    _compare("the logits", theirs, logits, logits.norm())


class _OurModel:
    """Runs a few layers at a time, and reads each one's weights just while it runs."""

    def __init__(self, fitted: Fitted, read: Read, tokens: Tensor) -> None:
        self._model = empty_model(fitted.original, "meta", torch.float32)
        self._read = read
        self._specs: dict[nn.Module, list[ParamSpec]] = {}  # of each layer, and each other module
        for part in self._model.param_specs:
            top, index, *_ = part.parameter.split(".")
            module = self._model.get_submodule(f"{top}.{index}" if top == "layers" else top)
            self._specs.setdefault(module, []).append(part)
        self._origins = iter(fitted.origins)
        with self._loaded(self._model.embedding):
            self._residual = self._model.embed(tokens)

    @property
    def residual(self) -> Tensor:
        """In their units."""
        return self._residual * self._model.config.residual_multiplier

    def advance(self, layers: int) -> None:
        """Through this many layers of the fitted model, whose fillers do nothing."""
        for index in islice(self._origins, layers):
            if index is not None:
                with self._loaded(self._model.layers[index]):
                    hidden = self._model.run_layers(self._residual, SequenceContext(), [index])
                    self._residual = hidden.summed()

    def logits(self) -> Tensor:
        with self._loaded(self._model.norm_f, self._model.lm_head or self._model.embedding):
            return self._model.logits(Hidden(self._residual))

    @contextmanager
    def _loaded(self, *modules: nn.Module) -> Iterator[None]:
        nn.ModuleList(modules).to_empty(device="cpu")
        specs = [part for module in modules for part in self._specs[module]]
        assemble(self._model, specs, self._model.tp, lambda part: self._read(part.name))
        yield
        nn.ModuleList(modules).to_empty(device="meta")


def _streaming_model(folder: Path, target: Format) -> Any:
    """Their model, in which each layer reads its weights from the files just while it runs."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.chunk_size = config.mamba_chunk_size = THEIR_CHUNK
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    body, tensors = model.base_model, list_tensors(folder)
    if getattr(body, "rotary_emb", None) is not None:  # its table is computed, not stored
        body.rotary_emb = type(body.rotary_emb)(config)
    names = {module: name for name, module in model.named_modules()}
    if config.tie_word_embeddings:
        names[model.lm_head] = names[model.get_input_embeddings()]

    def read(name: str, shape: torch.Size) -> Tensor:
        whole = torch.empty(shape, dtype=torch.float32, device="cpu")
        stored = target.stored_as(name, shape)
        for own_name, values in zip(stored, whole if len(stored) > 1 else [whole], strict=True):
            if tensors[own_name].shape != values.shape:
                raise ExportDiffers(f"transformers wants {own_name} of shape {tuple(values.shape)}")
            tensors[own_name].read_into([0] * values.ndim, values)
        return whole

    def load(module: nn.Module, inputs: Any) -> None:
        state = {k: read(f"{names[module]}.{k}", t.shape) for k, t in module.state_dict().items()}
        module.load_state_dict(state, assign=True)

    def free(module: nn.Module, inputs: Any, output: Any) -> None:
        module.to_empty(device="meta")

    for module in (*body.children(), *body.layers, model.lm_head):
        if module is not body.layers and module.state_dict():
            module.register_forward_pre_hook(load)
            module.register_forward_hook(free)
    return model


def _compare_layer(
    ours: _OurModel, index: int, kinds: list[LayerKind], layer: nn.Module, inputs: Any, output: Any
) -> Any:
    """A forward hook, which hands our residual on in place of theirs."""
    before = ours.residual
    ours.advance(len(kinds))
    after = ours.residual
    theirs = output[0] if isinstance(output, tuple) else output
    if any(kind.expert_count() for kind in kinds):
        worst = (theirs - after)[0].norm(dim=-1).topk(MOST_REROUTED_TOKENS).indices
        theirs = theirs.index_copy(1, worst, after[:, worst])
    # The second term allows for rounding the sum, when a layer adds little to a large residual.
    scale = (after - before).norm() + after.norm() / 100
    _compare(f"the outputs of layer {index}", theirs, after, scale)
    return (after, *output[1:]) if isinstance(output, tuple) else after


def _compare(what: str, theirs: Tensor, ours: Tensor, scale: Tensor) -> None:
    if not (error := (theirs - ours).norm()) <= TOLERANCE * scale:
        raise ExportDiffers(f"in transformers {what} are off by {error / scale:.1%}")
