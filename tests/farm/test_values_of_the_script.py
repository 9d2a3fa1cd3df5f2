"""A task gives what the script would get by calling its function, and runs again just when that could differ."""

import json
import os
import random
import shutil
import textwrap
from pathlib import Path

import pytest
from support.machines import lines_of

from mpirun_kit.farm import status

PARAMS = """
import dataclasses, enum, functools, json, threading, types
A = B = C = D = E = F = G = H = I = J = K = L = M = N = 1
DT = 1
CONFIG = {"dt": 1, "nested": {"levels": [1, 1]}}
ALIAS = CONFIG["nested"]
LOADED = json.load(open("config.json"))
NAMES = types.SimpleNamespace(size=1)
class Model:
    scale = 1
    def __init__(self):
        self.dt, self.lock = 1, threading.Lock()
    def configure(self, dt):
        self.dt = dt
    def step(self):
        return self.dt
    @classmethod
    def scaled(cls):
        return cls.scale
    @property
    def doubled(self):
        return 2 * A
@dataclasses.dataclass(frozen=True)
class Grid:
    size: int = 1
class Scheme(enum.Enum):
    FAST = 1
model, grid = Model(), Grid()
LEFT, RIGHT = {"n": 1}, {"n": 1}
LEFT["other"], RIGHT["other"] = RIGHT, LEFT
def set_b(value):
    global B
    B = value
def times(factor):
    return lambda: factor
def first():
    return "first"
def second():
    return "second"
def with_default(levels=[1]):
    return levels[0]
def remembering(function):
    calls = {"offset": 1}
    @functools.wraps(function)
    def wrapper():
        return function() + calls["offset"]
    wrapper.set = calls.__setitem__
    return wrapper
@remembering
def decorated():
    return C
scheme, closure, TABLE = first, times(1), {"d": lambda: D}
"""
PHYSICS = """
import params
from params import CONFIG, model
DERIVED = 10 * params.DT
def dt(): return params.DT
def derived(): return DERIVED
def config(): return CONFIG["dt"]
def levels(): return params.ALIAS["levels"][1], params.ALIAS is CONFIG["nested"]
def loaded(): return params.LOADED["x"]
def names(): return params.NAMES.size
def method(): return model.step()
def of_class(): return params.Model.scaled(), params.Scheme.FAST.value
def of_property(): return params.Model().doubled
def by_call(): return params.B
def frozen(): return params.grid.size
def chosen(): return params.scheme()
def closure(): return params.closure()
def default(): return params.with_default()
def decorated(): return params.decorated()
def table(): return params.TABLE["d"]()
def imported():
    from params import E
    return E
def ring(): return params.LEFT["other"]["other"]["n"], params.RIGHT["other"]["n"]
def tune(config, value): config["dt"] = value
"""
# Each change, and the readers that reach what it changes.
CHANGES = {
    "params.DT = @": "dt",
    "setattr(params, 'D' + 'T', @)": "dt",
    "physics.DERIVED = @": "derived",
    "physics.tune(params.CONFIG, @)": "config levels",
    "alias = physics.CONFIG; alias.update(dt=@)": "config levels",
    "params.CONFIG['nested']['levels'][1] = @": "config levels",
    "params.LOADED['x'] = @": "loaded",
    "vars(params.NAMES)['size'] = @": "names",
    "params.model.configure(@)": "method",
    "type(params.model).scale = @": "method of_class of_property",
    "vars(params)['A'] = @": "method of_class of_property",
    "params.set_b(@)": "by_call",
    "params.grid = params.Grid(@)": "frozen",
    "params.scheme = [params.first, params.second, lambda: 'own'][@ % 3]": "chosen",
    "params.closure = params.times(@)": "closure",
    "params.with_default.__defaults__[0][0] = @": "default",
    "params.decorated.set('offset', @)": "decorated",
    "params.C = @": "decorated",
    "params.D = @": "table",
    "params.E = @": "imported",
    "params.LEFT['n'] = @": "ring",
    "params.N = @": "",
}
READERS = sorted({name for names in CHANGES.values() for name in names.split()})
SCRIPT = """
import json, params, physics
from mpirun_kit.farm import Farm
with Farm("state", slots=2) as farm:
    pairs = []
    for changes in {rounds!r}:
        exec("\\n".join(changes))
        for name in {readers!r}:
            function = getattr(physics, name)
            pairs.append((name, function(), farm.submit(function)))
    print(json.dumps([(name, own, future.result()) for name, own, future in pairs]))
"""


def run(kit, text, *args, **options):
    Path("job.py").write_text(textwrap.dedent(text))
    return kit.run(kit.python, "-B", "job.py", *args, **options)


def write_modules():
    Path("params.py").write_text(PARAMS)
    Path("physics.py").write_text(PHYSICS)
    Path("config.json").write_text('{"x": 1}')


@pytest.mark.parametrize("seed", range(int(os.environ.get("MPIRUN_KIT_TEST_EXAMPLES", 3))))
def test_generated_changes(kit, seed):
    def answers(*rounds):
        triples = json.loads(run(kit, SCRIPT.format(rounds=rounds, readers=READERS)).stdout)
        assert [(name, got) for name, _, got in triples] == [(name, own) for name, own, _ in triples], rounds

    def spelled(changes):
        return [each.replace("@", str(chance.randrange(2, 99))) for each in changes]

    write_modules()
    chance = random.Random(seed)
    answers(*(spelled(chance.sample(sorted(CHANGES), 6)) for _ in range(4)))
    shutil.rmtree("state")
    answers(first := spelled(chance.sample(sorted(CHANGES), 8)))
    last = chance.choice([each for each in sorted(CHANGES) if "% 3" not in each])
    answers([*first, last.replace("@", "100")])
    assert status("state")["reused"] == len(READERS) - len(CHANGES[last].split()), (first, last)


@pytest.mark.parametrize(
    ("old", "new", "again"),
    [
        ('return "second"', 'return "edited"', []),
        ("DT = 1", "UNUSED = 2\nDT = 1", []),
        ('return "first"', 'return "edited"', ["chosen"]),
        ('return function() + calls["offset"]', 'return function() - calls["offset"]', ["decorated"]),
        ("FAST = 1", "FAST = 2", ["of_class"]),
    ],
)
def test_only_the_code_that_a_function_reaches_counts(kit, old, new, again):
    write_modules()
    readers = ["chosen", "decorated", "dt", "of_class"]
    run(kit, text := SCRIPT.format(rounds=[[]], readers=readers))
    Path("params.py").write_text(PARAMS.replace(old, new))
    triples = json.loads(run(kit, text).stdout)
    assert [own for _, own, _ in triples] == [got for _, _, got in triples]
    assert status("state")["reused"] == len(readers) - len(again)


@pytest.mark.parametrize("reading", ["getattr(params, name)", "vars(params)[name]", "read(params, name)"])
def test_a_module_that_is_handed_on_counts_whole(kit, reading):
    Path("params.py").write_text("DT = 1\n")
    text = f"""
        import sys, params
        from mpirun_kit.farm import Farm
        params.DT, read = sys.argv[1], getattr
        with Farm("state") as farm:
            print(farm.submit(lambda name: {reading}, "DT").result())
    """
    assert [run(kit, text, dt).stdout for dt in (2, 3)] == ["2\n", "3\n"]


def test_what_cannot_be_sent_is_named_unless_the_module_or_setup_makes_it(kit):
    Path("io_lib.py").write_text("log = None\nown = open('own', 'a')\ndef write(): return log.name, own.name\n")
    text = """
        import io_lib, threading
        from mpirun_kit.farm import Farm
        io_lib.log, guard = open("log", "a"), threading.Lock()
        def start(_):
            io_lib.log = open("from-setup", "a")
        with Farm() as farm:
            print(farm.submit(io_lib.write).exception())
            print(farm.submit(lambda: guard.locked()).exception())
        with Farm(setup=start) as farm:
            print(*farm.submit(io_lib.write).result())
    """
    in_module, in_script, with_setup = run(kit, text).stdout.splitlines()
    assert "io_lib.log is a TextIOWrapper" in in_module and "setup=" in in_module
    assert "the global guard" in in_script and "setup=" in in_script
    assert with_setup == "from-setup own"


def test_no_two_workers_draw_the_same_numbers_and_a_sweep_of_them_resumes(kit):
    Path("noise.py").write_text("import random\nsource = random.Random()\ndef draw(): return source.random()\n")
    text = """
        import noise, time
        from random import gauss
        from mpirun_kit.farm import Farm
        def sample(_):
            time.sleep(0.1)
            return gauss(0, 1), noise.draw()
        with Farm("state", slots=2) as farm:
            draws = [task.result() for task in [farm.submit(sample, index) for index in range(8)]]
        print(*(len(set(each)) for each in zip(*draws)))
    """
    assert ([run(kit, text).stdout for _ in range(2)], status("state")["reused"]) == (["8 8\n"] * 2, 8)


def test_a_workers_cache_outlasts_other_tasks(kit):
    Path("tables.py").write_text(
        "_cache, DT = {}, 1\n"
        "def load():\n    if not _cache:\n        print('loaded', file=open('loads', 'a'))\n        _cache[1] = 1\n"
        "def step(): return DT\n"
    )
    text = """
        import tables
        from mpirun_kit.farm import Farm
        with Farm(slots=1) as farm:
            for tables.DT in range(3):
                farm.submit(tables.load), farm.submit(tables.step)
    """
    run(kit, text)
    assert lines_of("loads") == ["loaded"]


def test_a_large_value_that_is_changed_in_place_is_never_old(kit):
    Path("params.py").write_text("GRID = bytearray(3 << 20)\nDT = 0\ndef value(): return GRID[-1], DT\n")
    text = """
        import params
        from mpirun_kit.farm import Farm
        with Farm(slots=1) as farm:
            futures = []
            for params.GRID[-1], params.DT in (1, 1), (1, 2), (2, 2), (1, 3):
                futures.append(farm.submit(params.value))
            print(*(each for future in futures for each in future.result()))
    """
    assert run(kit, text).stdout == "1 1 1 2 2 2 1 3\n"


def test_a_reload_holds_for_the_tasks_that_are_added_after_it(kit):
    text = """
        import importlib, pathlib
        from mpirun_kit.farm import Farm
        pathlib.Path("physics.py").write_text("def member(): return 'old'")
        import physics
        with Farm(slots=1) as farm:
            before = farm.add(physics.member, after=farm.wait_for("go"))
            pathlib.Path("physics.py").write_text("def member(): return 'corrected'")
            importlib.reload(physics)
            print(farm.submit(physics.member).result())
            pathlib.Path("go").touch()
            print(before.result())
    """
    assert run(kit, text).stdout.split() == ["corrected", "old"]


def test_the_time_zone_the_warning_filters_and_the_command_line_are_the_scripts(kit):
    text = """
        import os, sys, time, warnings
        from mpirun_kit.farm import Farm
        with Farm("state", slots=1) as farm:
            os.environ["TZ"] = "XXX-3"
            print(farm.submit(lambda: time.localtime(0).tm_hour).result())
            print(farm.submit(lambda: sys.argv[1] + "{PDY}".format(**os.environ)).result())
            warnings.simplefilter("error", RuntimeWarning)
            print(type(farm.submit(warnings.warn, "overflow", RuntimeWarning).exception()).__name__)
    """
    for word, day in ("a", 25), ("b", 25), ("b", 26):
        assert run(kit, text, word, env={"PDY": day}).stdout.split() == ["3", f"{word}{day}", "RuntimeWarning"]


def test_a_copied_case_gives_no_path_into_the_old_one_and_says_why(kit, monkeypatch):
    text = """
        from pathlib import Path
        from mpirun_kit.farm import Farm
        class Mean:
            def show(self): pass
        with Farm("state") as farm:
            farm.submit(Mean)
            print(farm.submit(Path.resolve, Path("a")).result(), *farm.map(Path.resolve, [Path("b")]))
            farm.submit(str, Path.cwd()), farm.submit(abs, -1)
    """
    Path("first").mkdir()
    monkeypatch.chdir("first")
    run(kit, text)
    monkeypatch.chdir(shutil.copytree(".", "../second"))
    done = run(kit, text)
    assert (done.stdout.split(), status("state")["reused"]) == ([str(Path.cwd() / name) for name in "ab"], 2)
    assert "where the case was before" in done.stderr and "the case has moved" in done.stderr


def test_a_dry_run_says_what_would_run_and_runs_nothing(kit):
    text = """
        import sys
        from mpirun_kit import exe
        from mpirun_kit.farm import Farm
        def member(number):
            print(number, file=open("ran", "a"))
            return number * int(sys.argv[1])
        with Farm("state") as farm:
            made = farm.add(exe("touch")["marker"])
            print(farm.add(abs, -1, after=farm.wait_for("marker", until=made)).result())
            farm.map(member, range(3))
            print(farm.add(sum, [farm.add(member, 7)]).result())
    """
    dry = {"MPIRUN_KIT_DRY_RUN": 1}
    assert "['marker'] would run, since no run has finished it" in run(kit, text, 1, env=dry).stdout
    assert os.listdir() == ["job.py"]
    run(kit, text, 1)
    journal = Path("state/journal.jsonl").read_bytes()
    assert run(kit, text, 1, env=dry).stdout.splitlines() == ["1", "7", "0 tasks would run, and 8 would be reused."]
    assert run(kit, text, 2, env=dry).stdout.splitlines()[1:5] == [
        "member(number=7) would run, since the command line changed",
        "sum(...) would run, since a task before it ran again",
        "3 items of map(member)#1 would run",
        "5 tasks would run, and 3 would be reused.",
    ]
    assert (len(lines_of("ran")), Path("state/journal.jsonl").read_bytes()) == (4, journal)


def test_code_that_is_replaced_in_place_as_a_notebook_does(kit):
    Path("physics.py").write_text("def step(x):\n    return x + 1\n")
    text = """
        import physics
        from mpirun_kit.farm import Farm
        def patch(source):
            exec(source, vars(physics), new := {})
            physics.step.__code__ = new.pop("step").__code__
            vars(physics).update(new)
            print(farm.submit(physics.step, 10).result(), physics.step(10))
        with Farm("state", slots=1) as farm:
            for source in (first := open("physics.py").read(), "def step(x): return -x", first):
                patch(source)
            print(edited := "def twice(x): return 2 * x\\ndef step(x): return twice(x)", file=open("physics.py", "w"))
            patch(edited)
    """
    assert run(kit, text).stdout.splitlines() == ["11 11", "-10 -10", "11 11", "20 20"]


INDIRECT = {
    "a pickle": (
        "import pickle\nclass Model:\n    def step(self): return 11\n"
        "def work(): return pickle.loads(b'cphysics\\nModel\\n.')().step()",
        "",
    ),
    "a subclass": (
        "class Scheme: pass\ndef work(): return Scheme.__subclasses__()[0].RATE",
        "class Moist(physics.Scheme):\n    RATE = 11",
    ),
    "a handler": (
        "import functools\n@functools.singledispatch\ndef step(x): return 0\ndef work(): return step(1)",
        "@physics.step.register\ndef _(x: int): return 11",
    ),
    "a dict": ("STEPS = {}\ndef work(): return STEPS['a']()", "def step(): return 11\nphysics.STEPS['a'] = step"),
    "a cache": (
        "import functools\n@functools.cache\ndef config(): return {'dt': 1}\ndef work(): return config()['dt']",
        "physics.config()['dt'] = 11",
    ),
    "an enum": (
        "import enum\nGas = enum.Enum('Gas', 'OZONE')\ndef work(): return Gas.OZONE.rate",
        "physics.Gas.OZONE.rate = 11",
    ),
}


@pytest.mark.parametrize("way", INDIRECT)
def test_what_a_function_reaches_by_way_of(kit, way):
    text = """
        import physics, plugin
        from mpirun_kit.farm import Farm
        with Farm("state") as farm:
            print(farm.submit(physics.work).result())
    """
    for answer, reused in (("11", 0), ("11", 1), ("120", 0)):
        Path("physics.py").write_text(INDIRECT[way][0].replace("11", answer))
        Path("plugin.py").write_text("import physics\n" + INDIRECT[way][1].replace("11", answer))
        assert (run(kit, text).stdout.strip(), status("state")["reused"]) == (answer, reused)


def test_a_workers_cache_does_not_outlive_the_values_that_filled_it(kit):
    Path("physics.py").write_text("import functools\nK = 0\n@functools.cache\ndef scaled(x): return K * x")
    text = """
        import physics
        from mpirun_kit.farm import Farm
        with Farm(slots=1) as farm:
            for physics.K in 1, 2:
                print(farm.submit(physics.scaled, 10).result())
    """
    assert run(kit, text).stdout.split() == ["10", "20"]


@pytest.mark.parametrize(("name", "call"), [("TZ", "time.tzname[0]"), ("ZONE", "subprocess.getoutput('echo $ZONE')")])
def test_a_variable_that_python_itself_does_not_read(kit, name, call):
    text = f"""
        import subprocess, time
        from mpirun_kit.farm import Farm
        with Farm("state") as farm:
            print(farm.submit(lambda: {call}).result())
    """
    assert [run(kit, text, env={name: zone}).stdout[:3] for zone in ("UTC0", "EST5")] == ["UTC", "EST"]
