"""What a job must be given for a launch to fit in it. A scheduler's plugin writes it as a job script's header."""

import itertools
import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mpirun_kit.cluster import site
from mpirun_kit.cluster.plugin_api.launcher import Details
from mpirun_kit.cluster.plugin_api.registry import registry
from mpirun_kit.cluster.plugin_api.scheduler import Card, NodeUse, Scheduler
from mpirun_kit.cluster.site import Site, option_words
from mpirun_kit.errors import InvalidValue, Unsupported, term, warn
from mpirun_kit.launch.bad_nodes.avoided import EXCLUDE_VARIABLE
from mpirun_kit.placement.allocation import LOCAL, MAX_NODES, host_list, summary
from mpirun_kit.placement.layout import SPARES, Group, Layout
from mpirun_kit.units import seconds, size, size_text, whole

ALL_MEMORY = "all"
_MEGABYTE = 1 << 20


class Wishes(NamedTuple):
    """What the user, or a job table, asks of a card beyond the launch."""

    time: Any = None  # seconds, or text with a unit
    queue: str | None = None
    qos: str | None = None
    account: str | None = None
    exclusive: bool | None = None
    node_memory: int | str | None = None
    directives: tuple[str, ...] = ()
    name: str | None = None
    spares: int = 0
    exclude: str | Iterable[str] = ()


def write(details: Details, wishes: Wishes, others: Sequence[Details] = ()) -> tuple[str, Scheduler, Card]:
    """Return a job script's header that its site would take, with the scheduler and the card that it is from.

    ``others`` are further launches that must fit in the job, one at a time.
    """
    layout = details.layout
    if layout is None:
        raise Unsupported("A card is for a launch, and this runs where the script does. Give ranks, as in mpi('prog').")
    if (scheduler := registry().scheduler(layout.allocation.scheduler)) is None:
        which = "no scheduler" if layout.allocation.scheduler == LOCAL else "a scheduler that no plugin offers"
        raise Unsupported(
            f"A card is for a scheduler, and this plan is for a machine with {which}. Name a site with {term('site')}, "
            "or write a site file that gives 'scheduler' and 'cores'."
        )
    if not layout.allocation.counted:
        warn(f"The card is for {layout.allocation.source}. Give 'cores' in a site file, or set PRODUTIL_RUN_NODESIZE.")
    if details.nodes_asked and details.nodes_asked > len(layout.load):
        raise Unsupported(
            f"{term('nodes')} asks for {details.nodes_asked} nodes, and the launch fills {len(layout.load)}. "
            f"Spread its ranks with {term('rpn')}, or leave {term('nodes')} out."
        )
    if wishes.exclusive not in (None, True, False):
        raise InvalidValue(f"exclusive= takes True, False or None, not {wishes.exclusive!r}.")
    site = details.site
    layouts = [layout, *(each.layout for each in others if each.layout)]
    uses = (_with_memory(_nodes(each, site), each, wishes) for each in layouts)
    nodes = tuple(_largest(list(filter(None, each))) for each in itertools.zip_longest(*uses))
    added_options, added_hosts = _from_added_options(details, scheduler)
    own = (*wishes.directives, *added_options)
    spares = whole(wishes.spares, term("spares"), 0)
    if len(nodes) + spares > MAX_NODES:
        raise InvalidValue(f"With {spares:,} spares the job would have more than the limit of {MAX_NODES:,} nodes.")
    exclude = tuple(dict.fromkeys((*details.excluded, *added_hosts, *host_list(wishes.exclude, term("exclude")))))
    variables = {SPARES: f"spares:{spares},nodes:{len(nodes) + spares},ranks:{layout.ranks}"} if spares else {}
    if exclude and spares and "exclude" not in scheduler.offers:  # the job may be given them, and then keeps off them
        variables[EXCLUDE_VARIABLE], exclude = ",".join(exclude), ()
    from_site, needs = site.for_cards(scheduler.name, any(node.gpus for node in nodes))
    card = Card(
        nodes=(*nodes, *[_largest(nodes)] * spares),
        whole_nodes=any(takes_whole_nodes(each, wishes) for each in (details, *others)),
        on_cores=all(each.on_cores for each in layouts) and not layout.allocation.by_threads,
        seconds=time_limit(wishes.time),
        account=_one_line(wishes.account, "account"),
        queue=_one_line(wishes.queue, "queue"),
        name=_one_line(wishes.name, "name"),
        directives=overlaid(from_site, own),
        qos=_one_line(wishes.qos, "qos"),
        exclusive=wishes.exclusive,
        users_directives=own,
        spares=spares,
        exclude=exclude,
        variables=tuple(variables.items()),
    )
    lines = list(scheduler.card(card))
    _require_offers(scheduler, card)
    for needed in needs:
        if not any(all(word in line for word in needed.split()) for line in lines):
            raise Unsupported(
                f"The site {site.name} takes no job card without {needed!r}, and this one lacks it. "
                f"Give that by its option, or with {term('directives')}."
            )
    lines += [f"export {name}={value}" for name, value in card.variables]
    return "".join(f"{line}\n" for line in ("#!/bin/bash", *lines)), scheduler, card


def _largest(uses: Sequence[NodeUse]) -> NodeUse:
    """A node that would do for any of these."""
    fullest = max(uses, key=lambda use: (use.cpus, use.ranks))
    is_known = all(use.megabytes for use in uses)
    return fullest._replace(
        gpus=max(use.gpus for use in uses),
        megabytes=max(use.megabytes for use in uses) if is_known else 0,
        needs_memory=any(use.needs_memory for use in uses),
    )


def directives_from(given: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(_directive, (given,) if isinstance(given, str) else given))


def overlaid(directives: Sequence[str], later: Sequence[str]) -> tuple[str, ...]:
    """Join directives, of which a later one replaces one that sets the same thing."""
    replaced = set(map(_option_of, later))
    return (*(line for line in directives if _option_of(line) not in replaced), *later)


def _directive(text: str) -> str:
    if not (isinstance(text, str) and text.strip().startswith("-") and text.isprintable()):
        raise InvalidValue(
            f"The directive {text!r} is not one line that starts with a dash. Leave out the scheduler's prefix."
        )
    return text.strip()


def _option_of(directive: str) -> str:
    """What a directive sets: ``--qos`` for ``--qos=a`` and ``--qos a``, and ``-lplace`` for ``-l place=excl``."""
    option, has_value, _ = directive.partition("=")
    return "".join(option.split()) if has_value else directive.split()[0]


def _from_added_options(details: Details, scheduler: Scheduler) -> tuple[list[str], list[str]]:
    """The launcher's added options that the job must be given too, and the hosts that they exclude."""
    directives, hosts = [], list[str]()
    own = [launcher for launcher in registry().launchers() if launcher.scheduler == scheduler.name]
    for option in site.split_options(option_words(details.added)):
        if excluded := [text for launcher in own if (text := launcher.excluded_by(option))]:
            hosts += host_list(excluded, option[0])
        elif details.of_scheduler and option[0].partition("=")[0] in scheduler.job_options:
            directives.append(shlex.join(option))
        else:
            warn(f"--add={' '.join(option)} is for the launcher. To put it on the card too, give --directive.")
    return directives, hosts


def _require_offers(scheduler: Scheduler, card: Card) -> None:
    """Refuse the requests that the plugin does not say that it writes."""
    asked = {name: getattr(card, name) for name in ("account", "queue", "name", "qos", "directives", "spares")}
    if card.exclude and "exclude" not in scheduler.offers:
        raise Unsupported(
            f"A card for the scheduler {scheduler.name} cannot exclude {summary(card.exclude)}. "
            f"Add {term('spares')}: the job's launches then keep off such nodes if it is given them."
        )
    asked["gpus"] = any(node.gpus for node in card.nodes)
    asked["memory"] = any(node.needs_memory for node in card.nodes)
    asked["shared" if card.exclusive is False else "exclusive"] = card.exclusive is not None
    if lacking := [request for request, value in asked.items() if value and request not in scheduler.offers]:
        raise Unsupported(
            f"The plugin of the scheduler {scheduler.name} does not put these on a card: {', '.join(lacking)}. "
            "Leave them out, or have the plugin write them and list them in its 'offers'."
        )


def takes_whole_nodes(details: Details, wishes: Wishes) -> bool:
    """Whether a card asks for whole nodes. By default only a launch of known needs on part of one node shares."""
    layout, node_memory = details.layout, wishes.node_memory
    assert layout is not None
    if wishes.exclusive is not None:
        return wishes.exclusive
    if _is_all(node_memory) or len(layout.load) + wishes.spares > 1 or any(group.per_node for group in layout.groups):
        return True
    [(host, _)] = layout.hosts
    [(_, cpus)] = layout.load.values()
    return cpus >= host.core_count or (node_memory is None and len({bool(group.memory) for group in layout.groups}) > 1)


def _is_all(node_memory: int | str | None) -> bool:
    return isinstance(node_memory, str) and node_memory.strip().lower() == ALL_MEMORY


def _with_memory(nodes: tuple[NodeUse, ...], layout: Layout, wishes: Wishes) -> tuple[NodeUse, ...]:
    """Each node asks for ``node_memory``, in place of the sum of its ranks' needs."""
    if wishes.node_memory is None:
        return nodes
    available = min((host.memory for host, _ in layout.hosts if host.memory), default=0)
    if is_all := _is_all(wishes.node_memory):
        if wishes.exclusive is False:
            raise Unsupported("A job that shares its nodes cannot have all their memory. Give node_memory a size.")
        megabytes = available // _MEGABYTE
    else:
        wanted = size(wishes.node_memory, "node_memory")
        needed: Counter[int] = Counter()
        for group in layout.groups:
            needed.update({part.node: part.ranks * group.memory for part in group.spans})
        asked = f"node_memory asks for {size_text(wanted)}"
        if available and wanted > available:
            raise Unsupported(
                f"{asked}, and a job can have {size_text(available)} of a node. Ask for less, or for all."
            )
        if wanted < max(needed.values()):
            raise Unsupported(
                f"{asked}, and the ranks of one node need {size_text(max(needed.values()))}. Ask for more."
            )
        megabytes = math.ceil(wanted / _MEGABYTE)
    return tuple(node._replace(megabytes=megabytes, needs_memory=True, all_memory=is_all) for node in nodes)


def _nodes(layout: Layout, site: Site) -> tuple[NodeUse, ...]:
    by_node: dict[int, list[tuple[Group, int]]] = {}
    for group in layout.groups:
        for part in group.spans:
            by_node.setdefault(part.node, []).append((group, part.ranks))
    memory_is_known = all(group.memory for group in layout.groups)
    uses = []
    for node, own in by_node.items():
        host = layout.allocation.hosts[node]
        devices = sum(count * group.gpus for group, count in own)
        tiles = site.gpu_tiles if site.gpus and host.gpus == site.gpus * site.gpu_tiles else 1
        memory = sum(count * group.memory for group, count in own) if memory_is_known else 0
        sizes = {group.cpus for group, _ in own}
        use = NodeUse(
            ranks=layout.load[node][0],
            cpus=layout.load[node][1],
            cpus_per_rank=sizes.pop() if len(sizes) == 1 else None,
            threads=min(group.threads for group, _ in own),
            gpus=math.ceil(devices / tiles),
            megabytes=math.ceil(memory / _MEGABYTE),
            needs_memory=any(group.memory for group, _ in own),
            cores=host.core_count if layout.allocation.counted else None,
        )
        uses.append(use)
    return tuple(uses)


def time_limit(time: float | str) -> int:
    """A job's limit in seconds. Text needs a unit, since sbatch and flux read a bare number as minutes."""
    if isinstance(time, str) and re.fullmatch(r"[\d.]+", text := time.strip()):
        raise InvalidValue(f"The time {time!r} has no unit. Write {text}m for minutes, or {text}s for seconds.")
    return math.ceil(seconds(time, "the job's time"))


def _one_line(text: str | None, what: str) -> str | None:
    if text is not None and not (isinstance(text, str) and text.strip() and text.isprintable()):
        raise InvalidValue(f"The card's {what} cannot be {text!r}. Give one line of text, or leave it out.")
    return text
