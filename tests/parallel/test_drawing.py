"""Ranks share the drawing of the initial weights, and get the bits that one process draws."""

import math
from unittest import mock

import pytest
import torch

from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.parallel.drawing import choose_drawers
from mamba2_megatron.parallel.param_spec import ParamSpec
from tests.parallel.jobs import HYBRID, Run


def draw_and_compare(run):
    """The names of the tensors that this rank drew."""
    weights = run.build().weights
    initial = ParamSpec.initial
    with mock.patch.object(ParamSpec, "initial", autospec=True, side_effect=initial) as spy:
        weights.draw(seed=5)
    for name, part in weights.parts.items():
        piece = Piece.of(weights.masters[name])
        assert torch.equal(piece.values, part.initial(5)[piece.box.within()]), name
    return [call.args[0].name for call in spy.call_args_list]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["dp=3", "dp=2 tp=2", "dp=4 shard_within=2", "dp=2 shard_within=1", "cp=2 pp=2"]
)
def test_each_tensor_is_drawn_once_and_has_the_bits_of_one_process(ranks, layout):
    run = Run(global_batch=24).on(layout)
    drawn = ranks.run(run.world_size, draw_and_compare, run)
    names = [part.name for part in param_specs(HYBRID)] * run.layout.tp
    names += ["embedding.weight"] * (run.layout.pp > 1)  # which both ends hold
    assert sorted(name for own in drawn for name in own) == sorted(names)
    assert all(drawn)


@pytest.mark.parametrize("ranks", [1, 3, 7, 100])
def test_no_rank_draws_more_than_its_share_and_one_tensor(ranks):
    sizes = {part.name: math.prod(part.shape) for part in param_specs(HYBRID)}
    loads = [0] * ranks
    for name, rank in choose_drawers(param_specs(HYBRID), ranks).items():
        loads[rank] += sizes[name]
    assert sum(loads) == sum(sizes.values())
    assert max(loads) <= sum(loads) / ranks + max(sizes.values())
