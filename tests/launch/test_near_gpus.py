"""Ranks and their GPUs, on a node like those of Polaris, whose GPU i is by the NUMA domain 3 - i."""

import os
from pathlib import Path

import pytest

from mpirun_kit import mpi, plan
from mpirun_kit.launch.check import NodeCheck, ProbedRank
from mpirun_kit.launch.probe import ProbeReport
from mpirun_kit.process import devices, rank_start, topology


@pytest.fixture
def node(monkeypatch, tmp_path):
    """The kernel's files for 4 domains of 8 cores, and 4 GPUs whose buses are not in the order of their files."""
    files = {"system/node/online": "0-3"}
    for index in range(4):
        bus = f"0000:{index}7:00.0"
        files[f"system/node/node{index}/cpulist"] = f"{8 * index}-{8 * index + 7}"
        files[f"nvidia/{bus}/information"] = f"GPU UUID: \t GPU-{index}abc\nDevice Minor: \t {(index + 1) % 4}\n"
        files[f"sys/bus/pci/devices/{bus}/numa_node"] = f"{3 - index}\n"
        files[f"dev/nvidia{index}"] = ""
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(topology, "_SYSTEM", str(tmp_path / "system"))
    monkeypatch.setattr(topology, "allowed", lambda: list(range(32)))
    monkeypatch.setattr(devices, "_NVIDIA", str(tmp_path / "nvidia"))
    monkeypatch.setattr(devices, "_SYS", str(tmp_path / "sys"))
    monkeypatch.setitem(devices._FILES, "CUDA_VISIBLE_DEVICES", (str(tmp_path / "dev"), "nvidia"))
    monkeypatch.setattr(rank_start, "topology", topology, raising=False)
    monkeypatch.setattr(rank_start, "devices", devices, raising=False)


def started(job, monkeypatch, **inherited):
    """The CPUs and GPUs that each rank takes for itself."""
    planned, ranks = plan(job, site="polaris"), []
    for group in planned.details.layout.groups:
        [script] = (text for path, text in planned.files.items() if Path(path).name == f"rank{group.first}.sh")
        settings = dict(word.split("=", 1) for word in script.split() if "=" in word)
        for rank in range(group.first, group.first + group.ranks):
            env = {"PALS_RANKID": str(rank), **inherited}
            monkeypatch.setattr(
                os, "sched_setaffinity", lambda _, mask, env=env: env.update(mask=topology.ranges(mask))
            )
            rank_start._prepare(settings, env)
            ranks.append((env["mask"], env.get("CUDA_VISIBLE_DEVICES") if group.gpus else None))
    return ranks


def test_each_rank_is_by_its_gpu_and_the_others_take_what_is_left(node, monkeypatch):
    ranks = started(mpi("io").cpus(2) + mpi("atm").gpus(1).cpus(4) * 4, monkeypatch)
    assert ranks == [("4-5", None), ("24-27", "0"), ("16-19", "1"), ("8-11", "2"), ("0-3", "3")]


def test_gpus_that_the_scheduler_names_by_uuid(node, monkeypatch):
    ranks = started(mpi("atm").gpus(1) * 2, monkeypatch, CUDA_VISIBLE_DEVICES="GPU-2abc,GPU-0abc")
    assert ranks == [("8", "GPU-2abc"), ("24", "GPU-0abc")]


@pytest.mark.parametrize(("mask", "is_far"), [("0", True), ("24", False)])
def test_check_reports_a_far_gpu(mask, is_far):
    layout = plan(mpi("atm").gpus(1), site="polaris").details.layout
    seen = ProbeReport(0, 0, "n1", "1", mask, mask, 1, 64, [8] * 4, "0", ["/dev/nvidia0"], 1 << 40, ["24-31"])
    faults = list(
        NodeCheck(layout, layout.hosts[0][0], [ProbedRank(seen, layout.groups[0])], None, True, False).faults()
    )
    assert [fault.text for fault in faults] == ["Far GPU: rank 0 has CPUs 0 of n1, and its GPU is by 24-31"] * is_far


@pytest.mark.parametrize(
    ("in_use", "domains"), [((), [0, 1]), ((128, 136), [0, 1]), ((136, 137, 128, 129), [1, 1, 0, 0])]
)
def test_an_mi300_counts_once_for_each_partition(monkeypatch, tmp_path, in_use, domains):
    """Each of two GPUs has eight render nodes. AMD's compute driver, where it shows, lists those in use."""
    files = {f"sys/bus/pci/devices/0000:0{gpu + 1}:00.0/numa_node": gpu for gpu in range(2)}
    files["sys/class/kfd/kfd/topology/nodes/0/properties"] = "drm_render_minor 0\n"
    for number, minor in enumerate(in_use, 8):
        gpu, part = divmod(minor - 128, 8)
        properties = f"location_id {(gpu + 1) << 8 | part}\ndomain 0\ndrm_render_minor {minor}\n"
        files[f"sys/class/kfd/kfd/topology/nodes/{number}/properties"] = properties
    for index in range(16):
        device = tmp_path / f"sys/class/drm/renderD{128 + index}/device"
        device.mkdir(parents=True)
        (device / "subsystem").symlink_to(tmp_path / "sys/bus" / ("platform" if index % 8 else "pci"))
        files |= {f"dri/renderD{128 + index}": "", device / "numa_node": -1 if index % 8 else index // 8}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(devices, "_SYS", str(tmp_path / "sys"))
    monkeypatch.setitem(devices._FILES, "ROCR_VISIBLE_DEVICES", (str(tmp_path / "dri"), "renderD"))
    assert devices.numa_nodes("ROCR_VISIBLE_DEVICES", {}) == domains
