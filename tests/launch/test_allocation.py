import itertools
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpirun_kit import MPIEnvironmentInvalid, MPITooManyRanks, mpi, mpirun, openmp, plan
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.placement.allocation import expand_counts, expand_hosts
from mpirun_kit.placement.layout import Need, Room, fill


def read_allocation(environ):
    return registry().read_job(environ)


def test_compressed_counts():
    assert expand_counts("2(x3),1", "V") == [2, 2, 2, 1]
    assert expand_counts("72(x2),36", "V") == [72, 72, 36]
    with pytest.raises(MPIEnvironmentInvalid, match="SLURM_JOB_CPUS_PER_NODE"):
        read_allocation({"SLURM_JOB_NODELIST": "n1", "SLURM_JOB_CPUS_PER_NODE": "2(x"})


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["n", "x1c-"]),
            st.integers(0, 200),
            st.integers(0, 12),
            st.integers(0, 5),
            st.sampled_from(["", "-ib"]),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_host_lists_keep_order_padding_and_suffix(runs):
    text = ",".join(f"{p}[{low:0{w}}-{low + n:0{w}}]{s}" for p, low, n, w, s in runs)
    assert expand_hosts(text, "V") == [f"{p}{i:0{w}}{s}" for p, low, n, w, s in runs for i in range(low, low + n + 1)]


@pytest.mark.parametrize(
    "text", ["n[1-", "n1]", "n[3-1]", "n[]", "n[a-b]", "n[[1]]", ",", "n[1-999999999]", "a[1-999]b[1-999]", "n;x"]
)
def test_a_broken_host_list_names_its_variable_and_a_cure(text):
    with pytest.raises(MPIEnvironmentInvalid, match=r"SLURM_JOB_NODELIST.*should look like"):
        read_allocation({"SLURM_JOB_NODELIST": text})


def test_a_heterogeneous_job():
    env = {"SLURM_HET_SIZE": "2", "SLURM_JOB_NODELIST_HET_GROUP_0": "a", "SLURM_JOB_CPUS_PER_NODE_HET_GROUP_0": "4"}
    env |= {"SLURM_JOB_NODELIST_HET_GROUP_1": "b[1-2]", "SLURM_JOB_CPUS_PER_NODE_HET_GROUP_1": "8,6"}
    assert [(h.name, h.cpus, h.component) for h in read_allocation(env).hosts] == [
        ("a", 4, 0),
        ("b1", 8, 1),
        ("b2", 6, 1),
    ]


def test_a_pbs_node_file():
    Path("nodes").write_bytes(b"\xef\xbb\xbfz.site\r\nz.site\r\n\r\na\r\nz.site")
    allocation = read_allocation({"PBS_NODEFILE": "nodes", "PBS_SELECT": "1:ncpus=128:ngpus=4+1:ncpus=64"})
    assert [(h.name, h.tasks, h.cpus, h.gpus) for h in allocation.hosts] == [("z.site", 3, 128, 4), ("a", 1, 64, None)]
    with pytest.raises(MPIEnvironmentInvalid, match="PBS_NODEFILE=absent: No such file"):
        read_allocation({"PBS_NODEFILE": "absent"})


def test_the_local_machine_is_the_affinity_mask(kit):
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    code += "from mpirun_kit.cli.main import main; main(['info'])"
    assert f"({os.uname().nodename}), 1 CPU," in kit.script(code).stdout


NEEDS = st.lists(
    st.builds(Need, st.integers(1, 20), st.integers(1, 5), st.integers(0, 1), st.integers(0, 3)), min_size=1, max_size=5
)


@given(NEEDS, st.lists(st.tuples(st.integers(5, 16), st.integers(3, 6)), min_size=1, max_size=4))
def test_a_layout_keeps_order_and_shares_nothing(needs, sizes):
    room = (sizes + [(16, 6)]) * 100
    layout = fill(needs, [Room(*size) for size in room])
    nodes = [span.node for spans in layout for span in spans]
    assert nodes == sorted(nodes)
    taken = []
    for need, spans in zip(needs, layout, strict=True):
        assert sum(span.ranks for span in spans) == need.ranks
        for span in spans:
            assert span.cpu + span.ranks * need.cpus <= room[span.node][0]
            assert span.gpu + span.ranks * need.gpus <= room[span.node][1]
            taken += itertools.product([span.node], ["cpu"], range(span.cpu, span.cpu + span.ranks * need.cpus))
            taken += itertools.product([span.node], ["gpu"], range(span.gpu, span.gpu + span.ranks * need.gpus))
        if need.per_node:
            assert {span.ranks for span in spans[:-1]} <= {need.per_node}
            assert all(nodes.count(span.node) == 1 for span in spans)
    assert len(taken) == len(set(taken))


def test_what_does_not_fit_is_refused_with_the_arithmetic(slurm_job):
    with pytest.raises(MPITooManyRanks) as caught:
        plan(openmp(mpi("atm"), 4) * 8 + mpi("io") * 2)
    for text in ("4 nodes of 8 CPUs", "atm: 8 ranks x 4 CPUs = 32 CPUs", "34 CPUs on 5 nodes", "more nodes"):
        assert text in str(caught.value)
    with pytest.raises(MPITooManyRanks, match="3 ranks x 4 CPUs = 12 on one node, which has 8"):
        plan(openmp(mpi("a"), 4).rpn(3) * 3)


def test_a_workstation_is_oversubscribed_with_a_warning_but_has_no_spare_gpus(monkeypatch):
    assert "Oversubscribed" in plan(mpi("a") * 10_000, launcher="hydra").warnings[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(MPITooManyRanks, match="2 GPUs"):
        plan(mpi("a").gpus(1) * 2, launcher="hydra")


@pytest.mark.parametrize(
    ("env", "ranks", "expected"),
    [
        ({}, mpi("a"), (32, 1)),
        ({}, openmp(mpi("a"), 3), (8, 3)),
        ({}, mpi("a").rpn(2), (8, 1)),
        ({"TOTAL_TASKS": "8", "SLURM_NTASKS": "4"}, openmp(mpi("a"), 4), (8, 4)),
        ({"SLURM_NTASKS": "4", "SLURM_CPUS_PER_TASK": "8"}, mpi("a"), (4, 8)),
        ({"SLURM_NTASKS_PER_NODE": "3"}, mpi("a"), (12, 1)),
        ({"SLURM_NTASKS": "8"}, openmp(mpi("a")), (8, 4)),
        ({"SLURM_NTASKS": "8", "OMP_NUM_THREADS": "2"}, openmp(mpi("a")), (8, 2)),
        ({"PRODUTIL_RUN_NODESIZE": "6"}, mpi("a"), (24, 1)),
    ],
)
def test_allranks_is_as_the_card_says(slurm_job, monkeypatch, env, ranks, expected):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    planned = plan(mpirun(ranks, allranks=True))
    assert {f"--ntasks={expected[0]}", f"--cpus-per-task={expected[1]}"} <= set(planned.argv)
    assert planned.env["OMP_NUM_THREADS"] == str(expected[1])
