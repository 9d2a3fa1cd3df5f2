"""A resumed script prints what a fresh one would, and reuses what no change has touched."""

import os
import textwrap
from pathlib import Path

import pytest

from mpirun_kit import TaskFailed, exe
from mpirun_kit.farm import Farm, current, results, status

HEAD = "import importlib, os, sys\nfrom mpirun_kit.farm import Farm\n"


def printed(kit, text, *args, env=None):
    """With how many tasks were reused."""
    Path("job.py").write_text(HEAD + textwrap.dedent(text))
    env = {"PYTHONDONTWRITEBYTECODE": 1, **(env or {})}
    return kit.run(kit.python, "job.py", *args, env=env).stdout.strip(), status("state")["reused"]


PARAMS = """
import dataclasses, pathlib
ONE = 1
CONFIG = dict(dt=ONE)
TABLE = [ONE] * 365
DT = ONE * 1
@dataclasses.dataclass
class Run:
    dt: int = 1
run = Run()
class Constants:
    dt = 1
def configure(dt):
    global DT
    DT = pathlib.PurePath(str(dt))
"""
SETTINGS = {
    "params.CONFIG['dt'] = dt": "params.CONFIG['dt']",
    "CONFIG.update(dt=dt)": "params.CONFIG['dt']",
    "params.TABLE[300] = dt": "params.TABLE[300]",
    "params.run.dt = dt": "physics.run.dt",
    "params.Constants.dt = dt": "params.Constants.dt",
    "params.configure(dt)": "params.DT",
}


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_reaches_the_tasks_that_are_added_after_it(kit, setting):
    Path("params.py").write_text(PARAMS)
    Path("physics.py").write_text("from params import run\n")
    text = f"""
        import params, physics
        from params import CONFIG
        def step():
            return str({SETTINGS[setting]})
        with Farm("state", slots=1) as farm:
            futures = []
            for dt in map(int, sys.argv[1:]):
                {setting}
                futures.append(farm.submit(step))
            print(*(future.result() for future in futures))
    """
    assert [printed(kit, text, 60, 30), printed(kit, text, 60, 20)] == [("60 30", 0), ("60 20", 1)]


def test_the_objects_of_a_map_bring_their_modules_settings_and_variables(kit):
    Path("model.py").write_text("import os\nDT = 1\nclass Member:\n    def run(self): return DT, os.environ['PDY']\n")
    text = """
        import model
        model.DT = int(sys.argv[1])
        with Farm("state") as farm:
            print(*next(farm.map(lambda member: member.run(), [model.Member()])))
    """
    runs = [printed(kit, text, dt, env={"PDY": day}) for dt, day in ((60, 25), (60, 25), (30, 25), (30, 26))]
    assert runs == [("60 25", 0), ("60 25", 1), ("30 25", 0), ("30 26", 0)]


@pytest.mark.parametrize(
    "reading", ["'FAST' in os.environ", "setting('FAST')", "os.path.expandvars('$FAST')", "os.environ.get('TEMP')"]
)
def test_a_variable_that_the_code_names(kit, reading):
    text = f"""
        def setting(name):
            return os.environ.get(name)
        with Farm("state") as farm:
            print(farm.submit(lambda: {reading}).result() == ({reading}))
    """
    assert [printed(kit, text), printed(kit, text, env={"FAST": 1, "TEMP": 280})] == [("True", 0)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "return importlib.import_module(f'schemes.{name}').VALUE",
        "return importlib.import_module(whole).VALUE",
        "sys.path.insert(0, 'schemes'); import cloud; return cloud.VALUE",
        "return by_hand.VALUE",
    ],
)
def test_a_module_that_is_reached_by_a_computed_name(kit, body):
    Path("schemes").mkdir()
    text = f"""
        import importlib.util
        spec = importlib.util.spec_from_file_location("by_hand", "schemes/cloud.py")
        spec.loader.exec_module(by_hand := importlib.util.module_from_spec(spec))
        def run(name, whole):
            {body}
        with Farm("state") as farm:
            print(farm.submit(run, "cloud", "schemes.cloud").result())
    """
    for value, reused in ((1, 0), (1, 1), (2, 0)):
        Path("schemes/cloud.py").write_text(f"VALUE = {value}\n")
        assert printed(kit, text) == (str(value), reused)


def test_an_optional_module_that_appears(kit):
    Path("params.py").write_text("try:\n    from local import DT\nexcept ImportError:\n    DT = 1\n")
    text = "import params\nwith Farm('state') as farm: print(farm.submit(lambda: params.DT).result())"
    assert printed(kit, text) == ("1", 0)
    Path("local.py").write_text("DT = 7\n")
    assert printed(kit, text) == ("7", 0)


def test_tasks_that_differ_only_in_a_variable_are_known_by_it(kit):
    text = """
        with Farm("state", keep_done=True) as farm:
            futures = []
            for member in sys.argv[1:]:
                os.environ["MEMBER"] = member
                futures.append(farm.submit(os.getenv, "MEMBER"))
            print(*(future.result() for future in futures))
    """
    assert [printed(kit, text, "m1", "m3"), printed(kit, text, "m1", "m2", "m3")] == [("m1 m3", 0), ("m1 m2 m3", 2)]


def test_layout_a_docstring_and_an_attribute_with_a_globals_name_are_no_change(kit):
    text = """
        import time
        start = time.time()
        def first(hours):
            {}
        with Farm("state") as farm:
            print(farm.submit(first, range(3, 9)).result())
    """
    squeezed = "try: return hours.start\n            except AttributeError: pass"
    spread = '''"""The first."""
            try:
                return hours.start
            except AttributeError:
                pass'''
    runs = [printed(kit, text.format(body)) for body in (squeezed, spread, spread.replace("start", "stop"))]
    assert runs == [("3", 0), ("3", 1), ("9", 0)]


def test_a_key_does_not_vouch_for_the_data_of_an_object_with_slots(kit):
    text = """
        import dataclasses, typing
        @dataclasses.dataclass(slots=True)
        class Slots:
            dt: int
            def run(self): return self.dt
        class Fields(typing.NamedTuple):
            dt: str
            def run(self): return self.dt
        with Farm("state") as farm:
            print(*(farm.add(kind(sys.argv[1]).run, key=kind.__name__).result() for kind in (Slots, Fields)))
    """
    assert [printed(kit, text, 1), printed(kit, text, 1), printed(kit, text, 2)] == [("1 1", 0), ("1 1", 2), ("2 2", 0)]


@pytest.mark.parametrize("keep_done", [False, True])
def test_two_maps_with_one_name_and_the_same_items_keep_their_own_results(keep_done):
    for reused in (0, 4, 4):
        with Farm("state", keep_done=keep_done) as farm:
            both = list(farm.map(lambda n: n + 100, [1, 2])), list(farm.map(lambda n: -n, [1, 2]))
        assert (both, status("state")["reused"]) == (([101, 102], [-1, -2]), reused)
        assert [each.value for each in results("state")] == [101, 102, -1, -2]


def test_keep_done_does_not_fill_a_failed_item_from_another_map():
    with Farm("state") as farm:
        with pytest.raises(ZeroDivisionError):
            list(farm.map(lambda n: 6 // n, [2, 0]))
        list(farm.map(lambda n: -n - 1, [2, 0]))
    with Farm("state", keep_done=True) as farm:
        both = list(farm.map(lambda n: 99, [2, 0])), list(farm.map(lambda n: -n - 1, [2, 0]))
    assert both == ([3, 99], [-3, -1])


@pytest.mark.parametrize("vouching", [{"key": "parent"}, {}], ids=["key", "keep_done"])
def test_a_child_that_is_mended_gets_its_new_code(vouching):
    with Farm("state") as farm:
        assert farm.add(lambda: current().add_child(lambda: 1 / 0), **vouching).exception()
    with Farm("state", keep_done=not vouching) as farm:
        assert farm.add(lambda: current().add_child(lambda: 1 / 2), **vouching).result() == 0.5


def test_a_file_that_another_run_of_a_child_has_written():
    for text in "aba":
        with Farm("state") as farm:
            farm.add(lambda text: current().add_child(exe("echo")[text] > "out"), text)
        assert Path("out").read_text() == f"{text}\n"


def test_an_input_that_is_taken_away_and_an_empty_folder_that_is_added():
    def listed():
        with Farm("state") as farm:
            names = [farm.options(inputs=files).add(os.listdir, "obs", key=key) for key, files in declared()]
            return [sorted(each.result()) for each in names]

    def declared():
        return ("files", list(Path("obs").glob("*.txt"))), ("folder", "obs")

    Path("obs").mkdir()
    Path("obs/bad.txt").touch()
    assert listed() == [["bad.txt"]] * 2
    Path("obs/bad.txt").unlink()
    assert listed() == [[]] * 2
    Path("obs/02").mkdir()
    assert listed()[1] == ["02"]


def test_a_change_in_place_is_not_made_twice():
    def run(work):
        with Farm("state") as farm:
            farm.options(inputs="x", outputs="x").add(work)

    Path("x").write_text("1")
    run(lambda: Path("x").write_text(Path("x").read_text() + "a"))
    with pytest.raises(TaskFailed, match="in place a second time"):
        run(lambda: Path("x").write_text(Path("x").read_text() + "b"))
    Path("x").write_text("1")
    run(lambda: Path("x").write_text(Path("x").read_text() + "b"))
    assert Path("x").read_text() == "1b"


def test_a_name_that_is_given_another_object_leaves_the_old_one_alone_and_a_large_setting_arrives(kit):
    Path("params.py").write_text(
        "COARSE, FINE = {'dt': 600}, {'dt': 60}\nGRID = COARSE\nTABLE = None\n"
        "def load(size):\n    global TABLE\n    TABLE = bytes(size)\n"
    )
    text = """
        import params
        params.GRID = params.FINE
        params.load(2_000_000)
        with Farm("state") as farm:
            print(*farm.submit(lambda: (params.GRID["dt"], params.COARSE["dt"], len(params.TABLE))).result())
    """
    assert printed(kit, text) == ("60 600 2000000", 0)


HELPERS = """
import threading, time
AUTO = object()
PHYSICS = dict(dt=len("x"))
CONFIG = {"step": AUTO, "physics": PHYSICS, "title": ""}
started = log = None
_table, _is_loaded, _names = None, False, {}
class Options:
    lock = threading.Lock()
    hours = 1
def tic():
    global started
    started = time.time()
def table():
    global _table, _is_loaded
    if not _is_loaded:
        _table, _is_loaded = threading.Lock(), True
    return _table
def name(number):
    if number not in _names:
        _names[number] = f"m{number}"
    return _names[number]
def run():
    name(0)
    return CONFIG["step"] is AUTO, CONFIG["physics"] is PHYSICS, PHYSICS["dt"], Options.hours, bool(table())
"""


def test_a_modules_own_objects_caches_and_timers_stay_its_own(kit):
    Path("helpers.py").write_text(HELPERS)
    text = """
        import helpers
        helpers.tic(), helpers.table(), helpers.name(1)
        helpers.log = open("log", "w")
        helpers.CONFIG["physics"]["dt"] = helpers.Options.hours = int(sys.argv[1])
        with Farm("state") as farm:
            print(*farm.submit(helpers.run).result())
    """
    runs = [printed(kit, text, dt) for dt in (6, 6, 3)]
    assert runs == [("True True 6 6 True", 0), ("True True 6 6 True", 1), ("True True 3 3 True", 0)]


def test_a_worker_opens_the_log_that_a_module_opens_at_its_first_message(kit):
    Path("logs.py").write_text(
        "_file, _is_open = None, False\n"
        "def log(message):\n"
        "    global _file, _is_open\n"
        "    if not _is_open:\n"
        "        _file, _is_open = open('log', 'a'), True\n"
        "    print(message, file=_file, flush=True)\n"
    )
    text = """
        import logs
        logs.log("script")
        with Farm("state") as farm:
            print(farm.submit(logs.log, "task").result())
    """
    assert printed(kit, text) == ("None", 0)
    assert Path("log").read_text() == "script\ntask\n"
