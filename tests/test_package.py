"""What is installed, and what imports what."""

import ast
import collections
import graphlib
import os
import shutil
from pathlib import Path

import pytest
from support.machines import ROOT, THIS, execute, needs

LAYERS = ["expr", "observer", "process", "watch", "placement", "cluster", "launch", "table", "farm", "cli"]
FARM_LAYERS = """wire observing functions state tasks actors resume files maps upgrade core report worker agent
    engine client cmdfile executor""".split()  # noqa: SIM905
COORDINATOR = """core/* files/declared files/order files/waits maps/map_items resume/attempt_files resume/observations
    resume/results resume/reuse tasks/actions tasks/ready_queue tasks/tasks"""
SOURCE = (".py", ".pl", ".c", ".h")
# Lines. Remove a mechanism before you raise one.
CEILINGS = {
    ".": 925,
    "cli": 925,
    "cluster": 2625,
    "expr": 1260,
    "farm": 23500,
    "launch": 5450,
    "observer": 1050,
    "placement": 750,
    "plugins": 2325,
    "process": 2260,
    "table": 1350,
    "watch": 1150,
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def ours(folder):
    found = [(path.name, name.split(".")) for path in folder.rglob("*.py") for name in imports(path)]
    found = {(file, parts[1]) for file, parts in found if parts[0] == "mpirun_kit" and parts[1:]}
    assert found
    return found


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_run_one_way(layer):
    above = LAYERS[LAYERS.index(layer) + 1 :]
    assert [pair for pair in ours(ROOT / "mpirun_kit" / layer) if pair[1] in above] == []


def test_the_farms_imports_run_one_way():
    farm = ROOT / "mpirun_kit/farm"
    assert {path.stem for path in farm.iterdir() if path.name[0] != "_"} == set(FARM_LAYERS)
    for at, layer in enumerate(FARM_LAYERS[:-1]):
        paths = [*(farm / layer).glob("*.py"), *farm.glob(f"{layer}.py")]
        names = (name.split(".") for path in paths for name in imports(path))
        assert {name[2] for name in names if name[:2] == ["mpirun_kit", "farm"]} <= set(FARM_LAYERS[: at + 1]), layer


def test_the_coordinator_has_no_clock_thread_or_transport():
    paths = [path for pattern in COORDINATOR.split() for path in (ROOT / "mpirun_kit/farm").glob(f"{pattern}.py")]
    assert len(paths) >= len(COORDINATOR.split())
    outside = {name.partition(".")[0] for path in paths for name in imports(path) if name != "os.path"}
    assert outside & {"os", "time", "threading", "socket", "subprocess", "random"} == set()


@pytest.mark.parametrize(("folder", "most"), CEILINGS.items())
def test_a_folder_keeps_under_its_ceiling(folder, most):
    paths = (ROOT / "mpirun_kit").glob("*") if folder == "." else (ROOT / "mpirun_kit" / folder).rglob("*")
    assert sum(len(path.read_text().splitlines()) for path in paths if path.suffix in SOURCE) <= most


def test_every_folder_has_a_ceiling():
    assert {path.parent.name for path in (ROOT / "mpirun_kit").glob("*/*.py")} - {"site_configs"} <= CEILINGS.keys()


def test_a_class_name_has_one_meaning():
    """A record of the journal is always written with its module, as in ``records.Run``."""
    paths = [path for path in (ROOT / "mpirun_kit").rglob("*.py") if path.name != "records.py"]
    nodes = (node for path in paths for node in ast.parse(path.read_text()).body)
    names = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef) and node.name[0] != "_")
    assert [name for name, count in names.items() if count > 1] == []


def test_no_modules_import_each_other():
    """Imports inside functions count, and so do those for annotations."""
    files = [*(ROOT / "mpirun_kit").rglob("*.py"), *(ROOT / "mpirun_kit/plugins").glob("*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in files}
    graph = {
        name: {each for whole in imports(path) for each in (whole, whole.rpartition(".")[0]) if each in modules}
        for name, path in modules.items()
    }
    assert sorted(graphlib.TopologicalSorter(graph).static_order()) == sorted(modules)


def test_built_in_plugins_use_only_what_others_can():
    assert {part for _, part in ours(ROOT / "plugins")} == {"plugin", "plugins"}


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("mpirun_kit", "mpi4py yaml pluggy msgspec cloudpickle psutil tqdm"),
        ("mpirun_kit.farm.agent.serve, mpirun_kit.farm.agent.worker_pool", "mpi4py yaml pluggy dataclasses"),
        ("mpirun_kit.farm.worker.calls", "mpi4py yaml pluggy"),
        ("mpirun_kit.farm.executor", "mpi4py.MPI"),
    ],
)
def test_what_an_import_loads(kit, module, absent):
    loaded = kit.script(f"import sys, {module}; print(*sys.modules)").stdout.split()
    assert set(absent.split()) & set(loaded) == set()


@pytest.mark.parametrize(
    ("source", "has_compiler"),
    [("wheel", True), *(pytest.param("git", each, marks=pytest.mark.slow) for each in (True, False))],
)
def test_an_installed_copy_runs_the_example(any_mpi, monkeypatch, source, has_compiler):
    needs("gcc") if has_compiler else monkeypatch.setenv("CC", "/absent/cc")
    Path("clone").mkdir()
    for name in ("mpirun_kit", "plugins", "site_configs"):
        shutil.copytree(
            ROOT / name, f"clone/{name}", symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*.so")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "clone")
    pip, offline = (THIS.python, "-m", "pip"), ("--no-deps", "--no-index", "--no-build-isolation")
    if source == "wheel":
        execute([*pip, "wheel", *offline, "./clone"])
        [requirement] = Path().glob("*.whl")
    else:
        needs("git")
        commit = "git init && git add . && git -c user.name=test -c user.email=test@example.invalid commit -m test"
        execute(["sh", "-c", commit], cwd="clone")
        requirement = f"git+file://{os.getcwd()}/clone"
    execute([*pip, "install", *offline, "--target", "installed", requirement])
    shutil.rmtree("clone")
    assert [name for name in sorted(os.listdir("installed")) if "dist-info" not in name] == ["bin", "mpirun_kit"]
    assert Path("installed/mpirun_kit/farm/report/report.css").exists()
    assert Path("installed/mpirun_kit/observer/libobserver.so").exists() == has_compiler
    sources = [path.relative_to(ROOT) for path in (ROOT / "mpirun_kit").rglob("*.py")]
    assert [path for path in sources if not Path("installed", path).exists()] == []
    env = {"PYTHONPATH": os.path.abspath("installed")}
    code = "import mpirun_kit as kit; print(kit.plan(kit.mpi('atm'), site='hera').explain())"
    assert f"{env['PYTHONPATH']}/mpirun_kit/site_configs/hera.yaml" in any_mpi.script(code, env=env).stdout
    info = any_mpi.run(any_mpi.python, "-m", "mpirun_kit", "info", env=env).stdout
    assert ("Observer:    none: there was no C compiler" in info) != has_compiler
    assert "rank 4 of 5: ocn" in any_mpi.run(any_mpi.python, ROOT / "docs/examples/coupled.py", env=env).stdout


def test_a_launch_loads_only_what_it_needs(any_mpi):
    """Each file is dear on a parallel file system."""
    code = "import sys; from mpirun_kit.cli.main import main; main(['run', '-n', '2', 'true']); print(*sys.modules)"
    loaded = any_mpi.script(code).stdout.split()
    assert "mpirun_kit.plugins.hydra" in loaded
    assert {"yaml", "json", "tempfile", "msgspec", "importlib.metadata", "psutil", "mpi4py", "mpirun_kit.farm"} & set(
        loaded
    ) == set()


def test_a_python_that_was_built_for_an_old_linux(any_mpi):
    """As conda-forge's is."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os; [vars(os).pop(name, None) for name in ('memfd_create', 'pidfd_open')]"
    )
    script = """
        from mpirun_kit import mpi
        from mpirun_kit.farm import Farm

        with Farm(launcher=%r) as farm:
            print(farm.add(mpi("true") * 2).result(), *farm.map(abs, [-1]))
    """
    assert any_mpi.script(script % any_mpi.launcher, env={"PYTHONPATH": os.path.abspath("site")}).stdout == "0 1\n"
