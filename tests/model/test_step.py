"""The train step in one process, which is in turn the oracle for every layout."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mamba2_megatron.model import loss
from tests.model import oracle
from tests.parallel.jobs import HYBRID, Run, wake_the_state


def gradients(step):
    return {name: parameter.grad.clone() for name, parameter in step.parameters.items()}


class Operations(TorchDispatchMode):
    """Counts each operation by its name and the shape of its result."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        self.seen[op._opname, tuple(tensors[0].shape) if tensors else ()] += 1
        return result


@pytest.mark.parametrize(
    ("settings", "tied"),
    [
        ("micro_batch=1", True),
        ("micro_batch=4 packed=0", False),
        ("recompute=selective", True),
        ("recompute=full", True),
    ],
)
def test_loss_gradients_and_norm_match_the_definition(settings, tied, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_TOKENS", 24)
    run = Run(replace(HYBRID, tie_embeddings=tied), global_batch=4).on(settings)
    step = run.build(seed=None)
    step.load(wake_the_state)
    step.forward_backward(*run.batch(1))  # must leave nothing behind
    exact_loss, exact = oracle.loss_and_gradients(run.model, step.parameters, *run.batch(0))

    assert oracle.relative_error(step.forward_backward(*run.batch(0)), exact_loss) < 1e-6
    assert oracle.relative_error(step.total_loss(*run.batch(0)) / 4, exact_loss) < 1e-6
    for name, gradient in gradients(step).items():
        assert oracle.relative_error(gradient, exact[name]) < 1e-5, name
    norm = torch.cat([gradient.flatten() for gradient in exact.values()]).norm()
    assert oracle.relative_error(step.gradient_norm(), norm) < 1e-6


def test_loaded_weights_are_never_initialised_over():
    run = Run()
    step = run.build(seed=None)
    step.load(lambda part: part.initial(5) + 0.01)
    step.forward_backward(*run.batch(0))
    for part in step.model.param_specs:
        assert torch.equal(step.parameters[part.name], part.initial(5) + 0.01)


def test_a_small_update_to_dt_bias_survives_bf16():
    run = Run(precision="bf16")
    step, name = run.build(), "layers.0.mixer.dt_bias"
    step.parameters[name].detach().fill_(-5)
    step.forward_backward(*run.batch(0))
    before = gradients(step)[name]
    step.parameters[name].detach().add_(1e-4)
    step.forward_backward(*run.batch(0))
    used = step.model.get_parameter(name)
    assert (used + 5).tolist() == pytest.approx([1e-4] * len(used), rel=0.01)
    assert not torch.equal(gradients(step)[name], before)
    assert step.model.layers[0].mixer.in_proj.weight.dtype == torch.bfloat16


def test_bf16_gradients_accumulate_in_fp32():
    run = Run(precision="bf16", micro_batch=1, seq_len=8)
    step, (tokens, _) = run.build(), run.batch(0)
    step.forward_backward(tokens[:1])
    once = gradients(step)
    step.forward_backward(tokens[:1].expand(32, -1))  # in bf16, these sums would drift by 1%
    for name, gradient in gradients(step).items():
        assert oracle.relative_error(gradient, once[name]) < 1e-5, name


def test_the_same_batch_gives_the_same_bits():
    run = Run(precision="bf16")
    first, second = run.build(), run.build()
    second.forward_backward(*run.batch(1))
    assert first.forward_backward(*run.batch(0)) == second.forward_backward(*run.batch(0))
    torch.testing.assert_close(gradients(first), gradients(second), rtol=0, atol=0)


def test_the_hot_path_is_lean(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_TOKENS", 20)
    run = Run(replace(HYBRID, pattern="MMM"), precision="bf16", seq_len=30, packed=False)
    step = run.build()
    with Operations() as operations:
        step.forward_backward(*run.batch(0))
    seen = operations.seen
    # 4 micro-batches of 60 tokens; 152 projected columns and 104 logits, padded to 192 and 128.
    assert seen["mm", (60, 192)] == 4 * 3
    assert seen["mm", (20, 128)] == 4 * 3
    assert not [shape for _, shape in seen if shape[-2:] in ((60, 128), (30, 128), (60, 104))]
    assert seen["_foreach_copy_", ()] == len(step.weights.groups)  # the casts, once a step
    assert not seen["_local_scalar_dense", ()]


def test_recomputation_keeps_less():
    def bytes_kept(recompute):
        run, kept = Run(recompute=recompute, micro_batch=8), {}
        step = run.build()

        def pack(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            step.forward_backward(*run.batch(0))
        return sum(tensor.untyped_storage().size() for tensor in kept.values())

    assert bytes_kept("none") > 2 * bytes_kept("selective") > 4 * bytes_kept("full")
