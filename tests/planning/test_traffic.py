"""The planner's bytes against those that real ranks hand to gloo, and its view of the links."""

from collections import Counter

import pytest
import torch.distributed as dist

from mamba2_megatron.estimation.hardware import Cluster
from mamba2_megatron.estimation.traffic import Network, bytes_sent
from mamba2_megatron.model.cost import Collective, Transfer
from mamba2_megatron.parallel.mesh import Mesh
from tests.parallel import traffic
from tests.planning.dry_gpu import batch, build
from tests.planning.jobs import workload
from tests.ranks import Ranks
from tools.echo_group import as_rank

TINY = (
    "pattern=M*-M d_model=32 vocab_size=104 d_state=8 head_dim=8 attn_head_dim=8 attn_kv_heads=2 "
    "attn_conv=4 mlp_width=48 seq_len=32"
)


@pytest.fixture(scope="module")
def ranks():
    with Ranks() as started:
        yield started


def groups(mesh):
    axes = {"tp": mesh.tp, "cp": mesh.cp, "pp": mesh.pp}
    found = {axis: submesh.get_group() for axis, submesh in axes.items() if submesh is not None}
    for axis, name in ("shards", "shard"), ("replicas", "replicate"):
        if mesh.fsdp is not None and name in mesh.fsdp.mesh_dim_names:
            found[axis] = mesh.fsdp.get_group(name)
    members = {axis: tuple(dist.get_process_group_ranks(group)) for axis, group in found.items()}
    return {axis: ranks for axis, ranks in members.items() if len(ranks) > 1}


def really_sent(settings):
    """In this rank's second step, by axis."""
    work = workload(settings)
    step = build(work.config)
    step.load(lambda part: part.initial(0))
    step.forward_backward(*batch(work))
    with traffic.record() as launches:
        step.forward_backward(*batch(work))
    members, sent = groups(step.mesh), Counter()
    for transfer in traffic.transfers(launches):
        if transfer.kind == "recv" or transfer.nbytes <= 8:  # the loss, as one number
            continue
        # Context parallelism and FSDP may share their ranks, but never a kind of transfer.
        direct = transfer.kind in ("send", "alltoall")
        axes = ("cp", "pp") if direct else ("tp", "shards", "replicas")
        [axis] = [axis for axis in axes if members.get(axis) == transfer.group]
        others = 1 - 1 / len(transfer.group)
        sent[axis] += transfer.nbytes * {"send": 1, "allreduce": 2 * others}.get(
            transfer.kind, others
        )
    return sent


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "dp=3",  # whose shards are padded
        "dp=4 keep_gathered=false shard_within=2 pattern=M*-",
        "dp=4 shard_within=2 tie_embeddings=false",
        "dp=2 shard_within=1 precision=fp32",
        "tp=2",
        "tp=2 recompute=full attn_kv_heads=1",
        "tp=2 sp=true n_groups=2 recompute=full",
        "tp=2 sp=true tp_chunks=4 recompute=full",
        "tp=4 sp=true attn_kv_heads=4",
        "tp=2 sp=true dp=2",
        "tp=2 sp=true pattern=MM precision=fp8 recompute=full",
        "tp=2 pattern=- seq_len=2100",  # two chunks of logits
        "cp=2",
        "cp=2 recompute=selective reset_at_documents=true",
        "cp=3 seq_len=48",  # which divides no head count
        "cp=4 recompute=full",
        "cp=2 tp=2 sp=true",
        "pp=3 micro_batches=4",
        "pp=2 interleave=2 dp=2 tie_embeddings=false",
        "pp=2 tp=2 sp=true",
        "pp=2 cp=2",
    ],
)
def test_the_planned_bytes_are_sent(ranks, settings):
    work = workload(f"{TINY} {settings}")
    sent, stage_ranks = (
        ranks.run(work.gpus, really_sent, f"{TINY} {settings}"),
        work.gpus // work.layout.pp,
    )
    for rank in work.ranks:
        alike = sent[rank.index * stage_ranks : (rank.index + 1) * stage_ranks]
        most = {axis: max(one[axis] for one in alike) for axis in set().union(*alike)}
        planned = {axis: size for axis, size in bytes_sent(work, rank).items() if size}
        assert planned == pytest.approx(most, rel=1e-9)


@pytest.mark.parametrize(
    ("settings", "per_node"),
    [
        ("tp=2 cp=2 dp=2 pp=2", 8),
        ("tp=2 cp=2 dp=4 shard_within=4", 4),
        ("tp=4 dp=3", 6),
        ("cp=2 dp=3 pp=2", 8),
    ],
)
def test_an_axis_leaves_the_node_if_the_mesh_says_so(settings, per_node):
    work = workload(settings, Cluster(gpus_per_node=per_node))
    leaves = Counter()
    for rank in range(work.gpus):
        with as_rank(rank, work.gpus):
            for axis, members in groups(Mesh(work.layout)).items():
                leaves[axis] |= len({member // per_node for member in members}) > 1
    assert {axis: Network(work).leaves_the_node(axis) for axis in leaves} == leaves


@pytest.mark.parametrize(
    ("settings", "axis", "kind", "share_sent", "ports"),
    [
        ("dp=4 tp=4", "shards", Collective.ALL_GATHER, 3 / 4, 2),  # two ranks a node
        ("dp=4 tp=4", "shards", Collective.ALL_REDUCE, 6 / 4, 2),
        ("cp=16", "cp", Collective.ALL_TO_ALL, 1 / 2, 1),  # the half that is for the other node
        ("dp=8 pp=2", "pp", Collective.SEND, 1, 1),
    ],
)
def test_a_large_transfer_across_nodes_runs_at_its_ports_rate(
    settings, axis, kind, share_sent, ports
):
    seconds = Network(workload(settings)).seconds(Transfer(axis, kind, 10**12))
    assert seconds == pytest.approx(1000 * share_sent / (47 * ports), rel=1e-3)
