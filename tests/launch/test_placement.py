"""The five rules of placement, over random machines, cards and requests. Nothing is launched.

Ranks are taken through the same code that pins them on a node, with the node's topology made up.
"""

import collections
import os
import random
import shlex
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpirun_kit import InvalidValue, MPITooManyRanks, exe, mpi, mpirun, openmp, plan
from mpirun_kit.process import devices, rank_start, topology

LEFT_BY_OTHERS = {
    "SLURM_DISTRIBUTION": "cyclic",
    "SLURM_NTASKS_PER_GPU": "1",
    "SLURM_MEM_PER_GPU": "10",
    "SLURM_TRES_BIND": "gres/gpu:per_task:1",
    "SLURM_NTASKS_PER_CORE": "2",
}


class World:
    """A job on nodes that are alike, as Slurm's variables would describe it."""

    def __init__(self, chance):
        domains, per_domain, self.threads = chance.randint(1, 3), chance.randint(2, 6), chance.choice([1, 2, 2, 4])
        self.cores, self.nodes = domains * per_domain, chance.randint(1, 4)
        self.gpus, self.megabytes = chance.randint(0, 4), chance.choice([1000, 4000])
        self.tasks = chance.choice([0, 0, 1, 2, self.cores])
        adjacent = chance.random() < 0.5
        self.core_of = {
            core * self.threads + thread if adjacent else thread * self.cores + core: core
            for core in range(self.cores)
            for thread in range(self.threads)
        }
        threads_of = [[cpu for cpu in sorted(self.core_of) if self.core_of[cpu] == core] for core in range(self.cores)]
        self.machine = [threads_of[start : start + per_domain] for start in range(0, self.cores, per_domain)]
        self.environ = {
            "SLURM_JOB_NODELIST": f"n[1-{self.nodes}]",
            "SLURM_JOB_CPUS_PER_NODE": f"{self.cores * self.threads}(x{self.nodes})",
            "SLURM_THREADS_PER_CORE": str(self.threads),
            "SLURM_MEM_PER_NODE": str(self.megabytes),
            "SLURM_GPUS_ON_NODE": str(self.gpus),
            "SLURM_NTASKS_PER_NODE": str(self.tasks or ""),
        }

    def start(self, script, rank):
        """The CPUs and GPUs that a rank gives itself."""
        words = shlex.split(script)
        given = dict(word.split("=", 1) for word in words[words.index(rank_start.__file__) + 1 : words.index("--")])
        env = {given["rank"]: str(rank), "CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{n}" for n in range(self.gpus))}
        with (
            mock.patch.multiple(rank_start, create=True, topology=topology, devices=devices),
            mock.patch.multiple(topology, allowed=lambda: sorted(self.core_of), domains=lambda _: self.machine),
            mock.patch.object(os, "sched_setaffinity") as pin,
        ):
            rank_start._prepare(given, env)
        return pin.call_args.args[1], env["CUDA_VISIBLE_DEVICES"].split(",")


def request(chance, world):
    def group(number):
        rank = openmp(mpi(f"program{number}"), chance.choice([1, 1, 2, 3, 4])).gpus((chance.random() < 0.2 and 1) or 0)
        rank = rank.memory(f"{chance.choice([100, 450])}M") if chance.random() < 0.3 else rank
        return rank * chance.randint(1, chance.choice([3, world.cores * world.nodes]))

    return sum(group(number) for number in range(chance.randint(1, 3)))


def can_place(ranks, world, cpus_each, tasks_each):
    """Whether the ranks go on the nodes in order. Filling each node in turn is best for that."""
    nodes, used = 1, collections.Counter()
    limits = {"cpus": cpus_each, "gpus": world.gpus, "memory": world.megabytes << 20, "tasks": tasks_each}
    for rank in ranks:
        need = collections.Counter(cpus=rank.openmp, gpus=rank.gpus_each, memory=rank.memory_each, tasks=1)
        if any(need[name] > limit for name, limit in limits.items()):
            return False
        if any(used[name] + need[name] > limit for name, limit in limits.items()):
            nodes, used = nodes + 1, collections.Counter()
        used += need
    return nodes <= world.nodes


@settings(max_examples=250)
@given(st.integers(0, 10**9))
def test_the_five_rules(seed):
    chance = random.Random(seed)
    world = World(chance)
    job = request(chance, world)
    ranks, all_cpus = [rank for rank, _ in job.expand_iter(True)], world.cores * world.threads
    with mock.patch.dict(os.environ, world.environ):
        if not can_place(ranks, world, all_cpus, len(ranks)):
            with pytest.raises(MPITooManyRanks):
                plan(job, launcher="hydra")
            return
        planned, by_srun = (plan(job, launcher=name) for name in ("hydra", "srun"))
        with mock.patch.dict(os.environ, LEFT_BY_OTHERS):
            inherited = plan(job, launcher="srun")
    assert inherited.details.layout == by_srun.details.layout
    assert set(LEFT_BY_OTHERS) <= set(inherited.details.unset)
    assert "--mem=0" in by_srun.argv
    on_host = collections.defaultdict(list)
    hosts = [host.name for host, count in planned.details.layout.hosts for _ in range(count)]
    for group in planned.details.layout.groups:
        [script] = [text for path, text in planned.files.items() if path.endswith(f"/rank{group.first}.sh")]
        for number in range(group.first, group.first + group.ranks):
            on_host[hosts[number]].append((ranks[number], *world.start(script, number)))
    by_card = world.tasks and can_place(ranks, world, all_cpus, world.tasks)
    on_cores = can_place(ranks, world, world.cores, world.tasks if by_card else len(ranks))
    for own in on_host.values():
        threads = sum(rank.openmp for rank, _, _ in own)
        cores = [core for _, mask, _ in own for core in {world.core_of[cpu] for cpu in mask}]
        masks = [cpu for _, mask, _ in own for cpu in mask]
        gpus = [name for rank, _, names in own if rank.gpus_each for name in names]
        assert len(set(cores)) == min(threads, world.cores)
        assert len(masks) == len(set(masks)) and all(len(mask) >= rank.openmp for rank, mask, _ in own)
        assert not on_cores or len(cores) == threads <= world.cores
        assert not by_card or len(own) <= world.tasks
        assert sum(rank.memory_each for rank, _, _ in own) <= world.megabytes << 20
        assert len(gpus) == len(set(gpus)) == sum(rank.gpus_each for rank, _, _ in own)
    if len(ranks) == sum(rank.openmp for rank in ranks) and not on_cores and not by_card and job.threads:
        plain = not any(rank.gpus_each or rank.memory_each for rank in ranks)
        assert not plain or min(map(len, on_host.values())) >= world.cores, "a node has idle cores"


@pytest.fixture
def job(monkeypatch):
    def enter(cpus_per_node, nodes=1, **more):
        monkeypatch.setenv("SLURM_JOB_NODELIST", f"far[1-{nodes}]")
        monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", f"{cpus_per_node}(x{nodes})")
        for name, value in more.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return enter


def test_perlmutter_uses_every_core_before_any_hardware_thread(job):
    job(256, nodes=2)
    assert {"--nodes=2", "--threads-per-core=1"} <= set(plan(mpi("a") * 256, site="perlmutter").argv)
    assert "300 threads" not in (crowded := plan(mpi("a") * 300, site="perlmutter")).warnings[0]
    assert [ranks for _, ranks in crowded.details.layout.hosts] == [150, 150]


def test_perlmutters_ranks_choose_among_the_nodes_gpus(job):
    job(128, GPUS_ON_NODE=4, GPUS=4)
    argv = plan(mpi("a").gpus(1) * 4, site="perlmutter").argv
    assert "--gpus-per-node=4" in argv and "--gpus-per-task=1" not in argv


def test_a_sites_cores_are_not_found_by_comparing_counts(job):
    job(64, THREADS_PER_CORE=1)
    assert plan(mpi("a") * 64, site="frontier").warnings == ()
    del os.environ["SLURM_THREADS_PER_CORE"]
    job(112)
    assert "112 threads share the 56 cores" in plan(mpi("a") * 112, site="lumi").warnings[0]
    job(256)
    with pytest.raises(MPITooManyRanks, match="128 CPUs"):
        plan(mpi("a") * 129, site="gaeac5")


def test_gpu_bind_gives_way_where_ranks_choose():
    argv = plan(mpi("a").gpus(1) * 8 + mpi("b") * 2, site="frontier").argv
    assert "--gpu-bind=none" in argv and "--gpu-bind=closest" not in argv


def test_auroras_tiles_are_devices_in_the_flat_hierarchy(monkeypatch):
    assert plan(mpi("a").gpus(1) * 12, site="aurora").nodes == 2
    monkeypatch.setenv("ZE_FLAT_DEVICE_HIERARCHY", "FLAT")
    assert plan(mpi("a").gpus(1) * 12, site="aurora").nodes == 1


def test_memory_spreads_ranks_or_is_refused_with_the_arithmetic(job):
    job(40, nodes=3, MEM_PER_NODE=96 << 10)
    assert "--ntasks-per-node=16" in plan(mpi("upp").memory("6G") * 48, site="hera").argv
    with pytest.raises(MPITooManyRanks, match=r"(?s)96G of memory.*49 ranks x 1 CPU and 6G.*294G of memory on 4 nodes"):
        plan(mpi("upp").memory("6G") * 49, site="hera")
    with pytest.raises(MPITooManyRanks, match="20 ranks x 6G = 120G of memory on one node, which has 96G"):
        plan(mpi("upp").memory("6G").rpn(20) * 20, site="hera")


def test_memory_that_nobody_knows_is_named():
    assert "memory is not known" in plan(mpi("a").memory("1G"), launcher="srun").warnings[0]
    with pytest.raises(MPITooManyRanks, match="this machine"):
        plan(mpi("a").memory("900T"), launcher="hydra")


@pytest.mark.parametrize("amount", [6, "6", "-1G", "lots", True, None, "0G"])
def test_an_amount_needs_its_unit(amount):
    with pytest.raises(InvalidValue, match="such as 512M"):
        mpi("a").memory(amount)


def test_only_pinned_processes_get_a_sites_openmp_binding(tmp_path):
    (tmp_path / "free.yaml").write_text("extends: wcoss2\nbinding: none\nbatch_node: false")
    assert plan(mpi("a"), site="wcoss2").env["OMP_PLACES"] == "cores"
    assert "OMP_PLACES" not in {**plan(mpi("a"), site="free.yaml").env, **plan(exe("a"), site="free.yaml").env}
    assert plan(mpirun(mpi("a")).env(OMP_PLACES="sockets"), site="free.yaml").env["OMP_PLACES"] == "sockets"


def test_an_index_is_never_invented():
    assert devices.select([1], "V", {"V": "GPU-a,GPU-b"}) == "GPU-b"
    with pytest.raises(LookupError, match=r"GPU number 2 of .* which has 1 \(V=3\)"):
        devices.select([0, 1], "V", {"V": "3"})
