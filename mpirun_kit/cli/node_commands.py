"""The commands ``screen`` and ``suspects``."""

import json

from mpirun_kit.cli import common
from mpirun_kit.cluster.plugin_api.launcher import Request
from mpirun_kit.errors import InvalidValue
from mpirun_kit.expr.build import mpi, mpirun
from mpirun_kit.expr.commands import Target
from mpirun_kit.expr.ranks import side_by_side
from mpirun_kit.launch.bad_nodes import records
from mpirun_kit.launch.bad_nodes import screen as screening
from mpirun_kit.launch.resolve import plan_stage
from mpirun_kit.launch.stages import missing_program
from mpirun_kit.placement.allocation import host_list
from mpirun_kit.units import counted


def screen(words: list[str]) -> int:
    parser = common.parser_for(
        "screen", "Probe all of the job's nodes. Exit 1 if one is bad, and otherwise 2 if one could not be judged."
    )
    parser.add_argument("programs", nargs="*", metavar="PROG", help="a program that each node must be able to load")
    parser.add_argument("--json", action="store_true", help="print each node's verdict as JSON")
    common.add_machine(parser)
    given = parser.parse_intermixed_args(words)
    target, exclude = Target(given.launcher or None, given.site or None), host_list(given.exclude, "--exclude")
    planned = None
    if given.programs:
        [stage] = mpirun(side_by_side([mpi(each) for each in given.programs]), mpiimpl=target).stages
        if refusal := missing_program(planned := plan_stage(stage, Request(exclude=exclude))):
            raise InvalidValue(refusal[1])
    verdicts = screening.screen(target, exclude, planned)
    kinds = [each.verdict for each in verdicts.values()]
    if given.json:
        print(json.dumps({name: each._asdict() for name, each in verdicts.items()}, indent=2))
    else:
        print(
            *screening.findings(verdicts), f"{kinds.count('good'):,} of {counted(len(kinds), 'node')} passed.", sep="\n"
        )
    return 1 if "bad" in kinds else 2 if "unknown" in kinds or not kinds else 0


def suspects(words: list[str]) -> int:
    parser = common.parser_for("suspects", "Say which nodes keep failing first, from the records of many jobs.")
    parser.add_argument("files", nargs="+", metavar="FILE", help="a file that 'run --record' wrote")
    print(*records.suspects(parser.parse_args(words).files), sep="\n")
    return 0
