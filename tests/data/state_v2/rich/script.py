"""Release 0.1.0 wrote the state folder beside it, under Python 3.11, with all that a stored task can hold.

Each task that really runs leaves its name in $CASE/ran. Those that need the file $CASE/open failed in that run.
"""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import mpirun_kit
from mpirun_kit import Watch, exe, farm, mpi, mpiprog, mpirun, mpiserial, openmp, plugin, prog
from mpirun_kit.farm import Actor, Farm, current

# The public names of that release. A later one may drop those that its manual did not show, which are not here.
NAMES = {
    mpirun_kit: """alias batchexe bigexe exe mpi mpirun mpiserial openmp MPIRanks Runner checkrun run runbg runstr
        waitprocs plan check runsync symlink detect_mpi make_mpi Watch stand_in_for_produtil MpirunKitError
        MpirunKitWarning InvalidValue ProgSyntaxError InvalidRunArgument InvalidPipeline OverspecifiedStream
        MultipleStdin MultipleStdout MultipleStderr NotValidPosixSh MPIProgSyntaxError ComplexProgInput NotSerialProg
        MPIConfigError MPIMixed MPIAllRanksError MPIDisabled MPITooManyRanks MPIEnvironmentInvalid Unsupported
        NestedLaunch PluginError SiteError WrongSymlink ExitStatusException CommandTimeout JobHung FarmError
        FarmStopped StateError TaskFailed TaskSkipped ActorError""",
    farm: "Actor current Farm run_files status",
    prog: "ImmutableRunner NotValidPosixShString shbackslash",
    mpiprog: "MPIRank MPIRanksBase",
    plugin: """Allocation Batch BatchRunner Card Detection Enclosing Event Facts Group Host Launcher Layout Line NodeUse
        Program Request Route Sampler Scheduler Sign child_of clock_seconds count_from expand_counts expand_hosts
        output_of register signal_described""",
}
PUBLIC = [getattr(module, name) for module, names in NAMES.items() for name in names.split()]
COUPLED = openmp(mpi("atm"), 2).rpn(1).memory("1G").gpus(1) * 2 + mpi("ocn")["-v"].env(A="b").cd("ocean").turbo() * 3
PIPELINE = ((exe("sort") << "b\na\n") | exe("head")["-1"].clearenv()) > "low.txt"
BATCH = mpirun(mpiserial(exe("true")) * 2, label_io=True)
LARGE = bytes(70_000)


@dataclass
class Point:
    x: int
    y: int


class Echo(Actor):
    def handle(self, message):
        return message


def mark(name):
    with open(os.environ["CASE"] + "/ran", "a") as file:
        print(name, file=file)


def public():
    mark("public")
    return PUBLIC


def expressions(*given):
    mark("expressions")
    return [COUPLED, PIPELINE, BATCH, *given]


def handed_out():
    """What the kit's own calls return, as far as it can be pickled."""
    mark("handed out")
    try:
        mpirun_kit.checkrun(exe("false"))
    except mpirun_kit.ExitStatusException as error:
        failed = error
    failed.failure = failed.failure._replace(host="node")
    watch = Watch("1h", files=["log"])
    implementation = mpirun_kit.make_mpi("hydra")
    return failed, watch, watch.snapshot(), implementation, plugin.Host("n1", 4), plugin.Event("log", "a", "b")


def planned():
    mark("planned")
    os.chdir("/")
    return mpirun_kit.plan(mpi("atm") * 96 + openmp(mpi("ocn"), 2) * 40, site="none", launcher="pals")


def copy(source, target):
    mark("copy")
    Path(target).write_text(Path(source).read_text())


def length(name, value):
    mark(name)
    return len(value)


def scaled(factor, number):
    mark(f"scaled {number}")
    return Point(factor * number, number)


def late(name, value):
    mark(name)
    os.stat(os.environ["CASE"] + "/open")
    return value


def late_names(values):
    mark("late names")
    os.stat(os.environ["CASE"] + "/open")
    return values == PUBLIC


def note(name, test="true"):
    return ["sh", "-c", f"echo {name} >> $CASE/ran; {test}"]


def parent(echo):
    mark("parent")
    os.chdir("/")  # children are stored with their directory, and every machine has this one
    me, watch = current(), Watch("1h", probe=lambda: True)
    me.add_child(mpirun(mpi(note("mpi")) * 1) > "/dev/null", watch=watch)
    me.add_child(mpi(note("late mpi", "test -e $CASE/open")).env(A="b").memory("10M") * 1, watch=watch)
    me.add_child(exe("sh")[note("late command", "test -e $CASE/open")[1:]].env(A="b"))
    me.options(memory="10M", priority=1).add_child(length, "large child", LARGE)
    names = me.add_child(late_names, PUBLIC)
    return me.add_follow_on(late, "late follow-on", [names, me.add_child(late, "late job", COUPLED), echo.name])


with Farm(state="state", slots=1, shared={"b": 1, "a": 2}) as pool:
    tasks = {
        "public": pool.add(public),
        "expressions": pool.add(expressions, COUPLED * 2),
        "handed out": pool.submit(handed_out),
        "planned": pool.add(planned),
        "large": pool.add(late, "late large", LARGE),
        "length": pool.add(length, "length", LARGE),
        "job": pool.add(mpi(note("job")).env(A="b") * 1),
        "copy": pool.options(inputs=["in.txt"], outputs=["out.txt"]).add(copy, "in.txt", "out.txt"),
        "parent": pool.add(parent, pool.spawn(Echo, name="echo")),
    }
    tasks["waited"] = pool.add(length, "waited", pool.wait_for("out.txt"))
    points = list(pool.map(functools.partial(scaled, 2), range(2)))
    lengths = list(pool.map(length, ["large item"], [LARGE]))
    failed = [name for name, task in tasks.items() if task.exception()]

print(failed, points, lengths, tasks["length"].result(), tasks["waited"].result())
print(tasks["public"].result() == PUBLIC, tasks["expressions"].result() == [COUPLED, PIPELINE, BATCH, COUPLED * 2])
error, watch, snapshot, implementation, host, event = tasks["handed out"].result()
print(error.status, error.failure.cause, watch.patience, snapshot.verdict, implementation.name(), host.cpus, event.kind)
plan = tasks["planned"].result()
print(plan.launcher, plan.nodes, plan.argv[:3], "Ranks (136)" in plan.explain(), "ocn" in plan.to_shell())
if not failed:
    print(tasks["parent"].result() == [True, COUPLED, "echo"], tasks["large"].result() == LARGE)
