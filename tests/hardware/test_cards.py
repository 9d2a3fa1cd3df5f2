"""Job cards by requests, on real Slurm with cgroups. Every rank reports what it can really use."""

import collections
import itertools
from typing import NamedTuple

import pytest
from support.hardware import CORES_IN_A_DOMAIN, NUMBERINGS, essential
from support.hardware_requests import REQUESTS
from support.machines import SUPPORT, install

from mpirun_kit import mpi


class Share(NamedTuple):
    """What a card gives the job on one node."""

    cores: int
    cpus: int
    megabytes: int
    gpus: int = 0
    tasks: int = 0


WHOLE = Share(8, 16, 1024, 4)
CARDS = {
    "-N1 --exclusive": [WHOLE],
    "-N1 -n8": [Share(4, 8, 512, tasks=8)],
    "-N2 --exclusive --hint=nomultithread": [Share(8, 8, 512, 4, tasks=1)] * 2,
    "-N3 --ntasks-per-node=2 -c4 --mem=450": [Share(4, 8, 450, tasks=2)] * 3,
    "-N2 --ntasks-per-node=4 -c2 --mem-per-cpu=100 --gres=gpu:2": [Share(4, 8, 800, 2, tasks=4)] * 2,
    "-N2 --ntasks-per-node=4 --gpus-per-task=1": [Share(2, 4, 256, 4, tasks=4)] * 2,
    "-N2 --exclusive --gpus-per-node=2": [WHOLE] * 2,
    "-N2 -n8 --gpus=4 --mem=500": [Share(3, 6, 500, 3, tasks=6), Share(1, 2, 500, 1, tasks=2)],
    "-N1 --gpus=4 --ntasks-per-gpu=1": [Share(2, 4, 256, 4, tasks=4)],
}


def ranks_of(name):
    return [rank for rank, _ in REQUESTS[name](mpi("probe")).expand_iter(True)]


def placements(ranks, shares):
    """Every way to put the ranks on the nodes in order, that the nodes can hold."""
    for nodes in itertools.combinations_with_replacement(range(len(shares)), len(ranks)):
        on_nodes = [[rank for rank, at in zip(ranks, nodes, strict=True) if at == node] for node in range(len(shares))]
        if all(
            sum(rank.openmp or 1 for rank in own) <= share.cpus
            and sum(rank.gpus_each for rank in own) <= share.gpus
            and sum(rank.memory_each for rank in own) <= share.megabytes << 20
            for own, share in zip(on_nodes, shares, strict=True)
        ):
            yield on_nodes


def assert_cell(name, shares, reports):
    ranks = ranks_of(name)
    assert [report.rank for report in reports] == list(range(len(ranks)))
    assert [report.threads for report in reports] == [rank.openmp or 1 for rank in ranks]
    hosts = sorted({report.host for report in reports})
    by_node = [[pair for pair in zip(ranks, reports, strict=True) if pair[1].host == host] for host in hosts]
    options = list(placements(ranks, shares))

    def by_card(option):
        return all(len(own) <= share.tasks for own, share in zip(option, shares, strict=False))

    def on_cores(option):
        return all(sum(r.openmp or 1 for r in own) <= share.cores for own, share in zip(option, shares, strict=False))

    chosen = [[rank for rank, _ in own] for own in by_node]
    assert chosen + [[]] * (len(shares) - len(chosen)) in options
    if not ranks[0].per_node and any(map(by_card, options)):
        assert by_card(chosen), "the card"
        options = list(filter(by_card, options))
    assert on_cores(chosen) or not any(map(on_cores, options)), "a node has idle cores"
    for own, share in zip(by_node, shares, strict=False):
        assert_node(own, share)


def assert_node(own, share):
    threads = sum(report.threads for _, report in own)
    cores = collections.Counter(core for _, report in own for core in report.cores)
    cpus = collections.Counter(cpu for _, report in own for cpu in report.cpus)
    assert len(cores) == min(threads, share.cores), "cores"
    assert set((cores if threads <= share.cores else cpus).values()) == {1}, "shared"
    assert all(len(report.cpus) >= report.threads for _, report in own), "squeezed"
    if threads <= share.cores == 2 * CORES_IN_A_DOMAIN:
        assert all(len(report.domains) == 1 for _, report in own), "NUMA"
    assert {report.megabytes for _, report in own} == {share.megabytes}, "memory"
    assert all(max(report.named_gpus, default=-1) < len(report.open_gpus) for _, report in own), "invented GPUs"
    gpus = [report.gpus for rank, report in own if rank.gpus_each]
    assert list(map(len, gpus)) == [rank.gpus_each for rank, _ in own if rank.gpus_each], "GPUs"
    assert len(set().union(*gpus)) == sum(map(len, gpus)), "shared GPUs"


def assert_row(machine, card, mpi_name, launcher, names):
    words = install(mpi_name).python, SUPPORT / "hardware_requests.py", machine.probe, launcher, *names
    output = machine.job(card, " ".join(map(str, words)))
    for name in names:
        fits = any(placements(ranks_of(name), CARDS[card]))
        assert f"OUTCOME {name} {0 if fits else 'refused'}\n" in output, output
        try:
            if fits:
                assert_cell(name, CARDS[card], machine.reports(output, name))
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}\n{output}") from None


ESSENTIAL = {
    ("apart", "-N1 --exclusive"),
    ("apart", "-N2 --ntasks-per-node=4 -c2 --mem-per-cpu=100 --gres=gpu:2"),
    ("adjacent", "-N3 --ntasks-per-node=2 -c4 --mem=450"),
    ("adjacent", "-N2 --ntasks-per-node=4 --gpus-per-task=1"),
}


def rows():
    for row in itertools.product(NUMBERINGS, CARDS):
        yield essential(*row) if row in ESSENTIAL else row


@pytest.mark.parametrize(("machine", "card"), list(rows()), indirect=["machine"])
def test_srun(machine, card):
    assert_row(machine, card, "mpich", "srun", list(REQUESTS))


@pytest.mark.parametrize(
    ("machine", "mpi_name"),
    [("apart", "mpich"), ("apart", "openmpi4"), ("adjacent", "mpich"), essential("adjacent", "openmpi4")],
    indirect=["machine"],
)
def test_an_mpiexec(machine, mpi_name):
    """Each numbering takes other cards."""
    cards = {
        "apart": ("-N2 --ntasks-per-node=4 --gpus-per-task=1", "-N1 --exclusive"),
        "adjacent": ("-N2 -n8 --gpus=4 --mem=500",),
    }
    for card in cards[machine.numbering]:
        assert_row(machine, card, mpi_name, install(mpi_name).launcher, ["threes", "odd", "gpus", "coupled"])
