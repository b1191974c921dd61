"""One test for each private part of torch that we use. A failure means that it has changed."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import mamba2_megatron
from mamba2_megatron import torch_internals
from mamba2_megatron.checkpoint.shards import Piece
from tests.ranks import Ranks

PRIVATE = re.compile(
    r"torch\.ops\.|\btorch(\.\w+)*\._(?!foreach_|_version__)|\bdist(\.\w+)*\._|\.__create_"
    r"|from torch\S* import _|_fsdp_param|untyped_storage\(\)\.(resize_|_)"
)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_no_other_module_makes_a_private_call():
    package = Path(mamba2_megatron.__file__).parent
    users = {path.name for path in package.rglob("*.py") if PRIVATE.search(path.read_text())}
    assert users == {"torch_internals.py"}


def test_torchrun_still_logs_the_messages_that_we_filter():
    modules = list(map(importlib.import_module, torch_internals.TORCHRUN_LOGGERS))
    assert tuple(module.logger.name for module in modules) == torch_internals.TORCHRUN_LOGGERS
    source = "".join(map(inspect.getsource, modules))
    for start in (*torch_internals.TORCHRUN_ROUTINE, torch_internals.TORCHRUN_SIGNALLED):
        assert '"' + start.replace("\n", "\\n") in source


def test_c10d_world_pg_map_lists_every_group(one_rank):
    assert torch_internals.process_groups() == [dist.group.WORLD]
    group = dist.new_group([0])
    assert torch_internals.process_groups() == [dist.group.WORLD, group]


def test_get_backend_gives_the_options_of_gloo(one_rank):
    assert torch_internals.gloo_options()._timeout == dist.default_pg_timeout


def test_resizing_a_storage_frees_and_restores_it_for_every_view():
    tensor = torch.ones(3, 4)
    view = tensor[1]
    torch_internals.free_storage(tensor)
    assert (view.untyped_storage().nbytes(), tensor.shape) == (0, (3, 4))
    assert torch_internals.restore_storage(tensor)
    tensor.fill_(2)
    assert not torch_internals.restore_storage(tensor)
    assert view.tolist() == [2] * 4


def test_checkpoint_offset_is_where_a_pickle_has_the_values(tmp_path):
    tensors = {"a": torch.arange(5.0), "b": torch.tensor([7.0, 9.0])}
    torch.save(tensors, tmp_path / "file")
    content = (tmp_path / "file").read_bytes()
    for name, blank in torch.load(tmp_path / "file", "meta").items():
        values = content[torch_internals.offset_in_pickle(blank) :][: blank.nbytes]
        assert values == tensors[name].numpy().tobytes()


def test_embedding_dense_backward_sums_by_row():
    values = torch.tensor([[1.0, 2], [10, 20], [100, 200]])
    sums = torch_internals.sum_by_row(values, torch.tensor([2, 0, 2]), 3)
    assert sums.tolist() == [[10, 20], [0, 0], [101, 202]]


def test_scaled_mm_multiplies_by_both_scales():
    a, b = torch.randint(-2, 3, (2, 16, 16), generator=torch.Generator().manual_seed(0)).float()
    fp8, scales = torch.float8_e4m3fn, (torch.tensor(0.5), torch.tensor(8.0))
    found = torch_internals.scaled_mm(a.to(fp8), b.to(fp8).T, *scales, torch.float32, False)
    assert torch.equal(found, 4 * a @ b.T)


def test_sm_carveout_experimental_can_be_set_and_cleared_in_silence(capfd):
    for sms in 24, 0:
        torch_internals.set_sm_carveout(sms)
        assert torch_internals.sm_carveout() == sms
    assert not capfd.readouterr().err


def test_aten_flash_attention_takes_our_arguments():
    """On the meta device, so only names and shapes. The tests of attention on a GPU see values."""
    q = torch.empty(10, 4, 64, dtype=torch.bfloat16, device="meta")
    k = v = q[:, :2]
    bounds = torch.empty(3, dtype=torch.int32, device="meta"), 6, 0.1
    y, log_sums = torch_internals.flash_attention_forward([q, k, v], *bounds)
    assert (y.shape, log_sums.shape, log_sums.dtype) == (q.shape, (4, 10), torch.float32)
    gradients = torch_internals.flash_attention_backward(y, [q, k, v], y, log_sums, *bounds)
    assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, v.shape]


def reduce_without_autograd():
    module = nn.Linear(2, 4, bias=False)
    fully_shard(module, mesh=init_device_mesh("cpu", (4,)))
    output = module(torch.zeros(2))
    module.unshard()
    module.weight.grad = torch.full((4, 2), float(dist.get_rank()))
    torch_internals.start_fsdp_reduction(module)
    del output
    return module.weight.grad.to_local().tolist()


def pieces_are_where_their_boxes_say():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tp"))
    for rows, placement in [(2, Shard(0)), (6, Shard(0)), (3, Shard(1)), (1, Replicate())]:
        whole = torch.arange(rows * 4.0).view(rows, 4)
        module = nn.ParameterList([distribute_tensor(whole, mesh["tp"], [placement])])
        holder = nn.Module()
        holder.weights = module
        fully_shard(holder, mesh=mesh["shard"])
        strided = list(map(torch_internals.is_strided_shard, module[0].placements))
        assert strided == [placement == Shard(0), False]
        piece = Piece.of(module[0])
        assert torch.equal(piece.values, whole[piece.box.within()])


@pytest.fixture(scope="module")
def ranks():
    with Ranks() as started:
        yield started


@pytest.mark.slow
def test_fsdp_param_group_post_backward_takes_the_mean_of_the_gradients(ranks):
    assert ranks.run(4, reduce_without_autograd) == [[[1.5, 1.5]]] * 4


@pytest.mark.slow
def test_strided_shard_cuts_the_rows_after_tensor_parallelism(ranks):
    ranks.run(4, pieces_are_where_their_boxes_say)
