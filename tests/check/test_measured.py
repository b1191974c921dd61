"""`m2m plan --measured`. format_1.json has made-up figures, and is never changed."""

import json
import random
from pathlib import Path

import pytest

from mamba2_megatron.check.planning import measured_cluster
from mamba2_megatron.check.report import read_measured
from mamba2_megatron.cli.main import main
from mamba2_megatron.errors import UserError
from mamba2_megatron.estimation.hardware import MATMUL_EFFICIENCY
from mamba2_megatron.estimation.passes import gpu_seconds
from mamba2_megatron.estimation.traffic import Network
from mamba2_megatron.estimation.workload import Workload
from mamba2_megatron.model.cost import Collective, Kernels, Transfer
from tests.planning.jobs import workload

FROZEN = Path(__file__).with_name("format_1.json")
REPORT = json.loads(FROZEN.read_text())


def with_figures(**figures):
    return REPORT | {"measured": REPORT["measured"] | figures}


def test_large_matmuls_and_transfers_take_the_measured_time():
    config = workload("tp=4 pp=2 precision=bf16").config
    work = Workload(config, 8, measured_cluster(FROZEN))
    matmul = Kernels(flops=600e12, efficiency=MATMUL_EFFICIENCY)
    gather = Transfer("tp", Collective.ALL_GATHER, 2**28)  # as in the check, on a whole node
    send = Transfer("pp", Collective.SEND, 20e9)  # to the other node
    seconds = [gpu_seconds(work, matmul), *map(Network(work).seconds, (gather, send))]
    assert seconds == pytest.approx([1, 0.75 * 2**28 / 250e9, 1], rel=0.01)


def test_the_plan_says_what_was_measured_and_what_is_still_assumed(tmp_path, capsys):
    def plan(path, *options):
        assert main(["plan", "--gpus=8", "--no-data", f"--measured={path}", *options]) == 0
        return capsys.readouterr().out

    printed = plan(FROZEN)
    assert "600 TFLOP/s in matmuls, 250 GB/s within a node, 20 GB/s a GPU across nodes" in printed
    assert "H200" in printed and "assumed" not in printed

    one_node = tmp_path / "one_node.json"
    one_node.write_text(json.dumps(with_figures(network_gbps=None)))
    printed = plan(one_node, "--nvlink=64")
    assert f"Measured, in {one_node}: 600 TFLOP/s in matmuls.\n" in printed
    assert "assumed, at 64 GB/s on NVLink and 50 GB/s a GPU across" in printed

    assert main(["plan", "--gpus=8", f"--measured={FROZEN}", "--card=a100"]) == 2
    assert "Leave out --card" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved_reads_the_same(tmp_path, encoding):
    path = tmp_path / "saved.json"
    path.write_text(FROZEN.read_text() + "\n", encoding, newline="\r\n")
    assert read_measured(path) == read_measured(FROZEN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (REPORT | {"device": "cpu"}, "measured on CPUs"),
        (REPORT | {"format_version": 2}, "format version 2, and this release reads up to 1"),
        (REPORT | {"finished": False}, "did not finish"),
        (REPORT | {"checks": [{"name": "links", "status": "failed"}]}, r"failed \(links\)"),
        (REPORT | {"passed": False}, "a check that failed"),
        (with_figures(matmul_tflops=None), "damaged.*matmul_tflops is None"),
        (with_figures(nvlink_gbps=float("nan")), "damaged.*nvlink_gbps is nan"),
        (with_figures(network_gbps=0), "damaged.*network_gbps is 0"),
        (with_figures(memory_gib="80"), "damaged.*memory_gib is '80'"),
        (with_figures(gpus_per_node=2.5), "damaged.*gpus_per_node"),
        ({"gpus": 8}, "not a report of m2m check: it has no 'format_version'"),
        ([], "damaged"),
    ],
)
def test_a_file_that_proves_nothing_is_refused(tmp_path, content, message):
    path = tmp_path / "report.json"
    path.write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        read_measured(path)


def test_a_file_that_is_missing_cut_short_or_not_text_is_refused(tmp_path):
    path = tmp_path / "report.json"
    with pytest.raises(UserError, match=r"Cannot read --measured .*No such file"):
        read_measured(path)
    text = FROZEN.read_bytes().strip()
    cut = (text[:length] for length in range(0, len(text), 7))
    for content in *cut, random.Random(0).randbytes(1000), b"[" * 100_000:
        path.write_bytes(content)
        with pytest.raises(UserError, match="is damaged"):
            read_measured(path)
