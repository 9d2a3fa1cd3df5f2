"""What the coordinator does about lost nodes, stragglers and tasks that can no longer fit."""

from __future__ import annotations

import time
from collections.abc import Collection

from mpirun_kit.farm.coordinator import Coordinator
from mpirun_kit.farm.protocol import ACTOR, CALL, CHUNK, SHELL, Fault
from mpirun_kit.farm.task import READY, Attempt, Place, Task

_YOUNGEST_STRAGGLER = 1.0


def lose_node(coordinator: Coordinator, node: int) -> None:
    """One node has stopped answering, and the others go on."""
    coordinator.scheduler.drop(node)
    lost = []
    for number, attempt in [(n, a) for n, a in coordinator.attempts.items() if a.claims[0][0] == node or a.claims[1:]]:
        if any(claim[0] == node for claim in attempt.claims):
            if attempt.pools and attempt.place and not attempt.doubt:
                coordinator.tell(number, "kill")  # its other nodes stay reserved until the launch has gone
            else:
                lost.append(coordinator.close(number))
    _requeue(coordinator, lost, {node})


def lose_all(coordinator: Coordinator, dead: Collection[int] | None) -> None:
    """The agents have gone. ``dead`` holds the nodes that went with them, or is None if no task is to blame."""
    lost = [coordinator.close(number, release=False) for number in list(coordinator.attempts)]
    coordinator.scheduler.set_nodes({})
    coordinator.outbox.clear()
    coordinator.directory.forget_workers()
    _requeue(coordinator, lost, dead)


def _requeue(coordinator: Coordinator, lost: list[Attempt], dead: Collection[int] | None) -> None:
    """A task that was there for two deaths next runs alone on its node, and then alone in the farm.

    It is failed only when it was the sole suspect, so that an innocent task never is.
    """
    now, ledger = time.time(), coordinator.ledger
    tasks = [attempt for attempt in lost if attempt.task.kind.kind != ACTOR and attempt.task.state == READY]
    suspects = {a for a in tasks if dead is not None and (not dead or any(claim[0] in dead for claim in a.claims))}
    for attempt in reversed(lost):
        task, place = attempt.task, (attempt.place or Place(now))._replace(end=now)
        if task.kind.kind == ACTOR:
            coordinator.directory.ended(task.name, Fault("crash", "was lost with its agent"))
            continue
        if task in coordinator.withdrawing:
            coordinator.withdrawing.pop(task)(True)
        strikes = task.troubled().strikes = task.troubled().strikes + (attempt in suspects)
        if (
            task.state == READY
            and not task.attempts
            and strikes > 2
            and attempt in suspects
            and (len(suspects) == 1 or strikes > 3)
        ):
            give_up(coordinator, task, place, Fault("crash", f"took its node or agent down {strikes} times"))
            continue
        if attempt.place is not None:
            ledger.attempt_ended(task, "interrupted", place)
        if task.state == READY and not task.attempts:
            coordinator.push(task, again=True)


def give_up(coordinator: Coordinator, task: Task, place: Place, fault: Fault) -> None:
    coordinator.completed += 1
    if task.kind.kind == ACTOR:
        coordinator.directory.ended(task.name, fault)
    elif task.kind.kind != CHUNK:
        coordinator.ledger.fail(task, place, fault)
    elif len(items := task.payload[1]) == 1:
        task.payload[0].finish(coordinator.ledger, items, [fault], place)
    else:  # which item it was is not known, so the halves are tried, each under suspicion
        for half in reversed(task.payload[0].split(items, 2)):
            half.troubled().strikes = 2
            coordinator.push(half, again=True)


def fail_misfits(coordinator: Coordinator) -> None:
    fault = Fault("refused", "no longer fits: nodes were lost, or actors hold the CPUs that it needs")
    for task in coordinator.scheduler.misfits():
        if task.state == READY and not task.attempts:
            give_up(coordinator, task, Place(time.time()), fault)


def speculate(coordinator: Coordinator, now: float) -> None:
    """Give idle slots a copy of the tasks that have run the longest, on another node if one has room."""
    idle, attempts = coordinator.scheduler.idle_nodes(), coordinator.attempts
    oldest = now - max(_YOUNGEST_STRAGGLER, 2 * coordinator.mean if coordinator.completed else 0)
    candidates = []
    for number, attempt in attempts.items() if idle else ():
        task = attempt.task
        repeatable = task.kind.kind in (CALL, SHELL) or (task.kind.kind == CHUNK and len(task.payload[1]) == 1)
        if repeatable and task.state == READY and task.attempts[-1] == number and attempt.place:  # noqa: SIM102
            if attempt.place.start < oldest and task.troubled().copies < coordinator.policy.speculate:
                candidates.append((attempt.place.start, number))
    for _, number in sorted(candidates)[: len(idle)]:
        task, nodes = attempts[number].task, coordinator.scheduler.nodes
        roomy = [n for n in idle if nodes[n].cpus - nodes[n].load >= task.kind.shape.cpus]
        roomy = [n for n in roomy if nodes[n].gpus - nodes[n].gpu_load >= task.kind.shape.gpus]
        if roomy:
            idle.remove(node := max(roomy, key=lambda n: n != attempts[number].claims[0][0]))
            task.troubled().copies += 1
            coordinator.scheduler.push(task, task.kind.shape._replace(node=node))


def pass_on_pauses(coordinator: Coordinator) -> None:
    for watch, (paused, numbers) in list(coordinator.watched.items()):
        if not numbers:
            del coordinator.watched[watch]
        elif watch.paused != paused:
            coordinator.watched[watch] = not paused, numbers
            for number in numbers:
                coordinator.tell(number, "pause", not paused)
