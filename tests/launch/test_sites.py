import json
import os
import resource
from pathlib import Path

import pytest
from support.machines import ROOT

import mpirun_kit
from mpirun_kit import (
    SiteError,
    WrongSymlink,
    batchexe,
    bigexe,
    exe,
    mpi,
    openmp,
    plan,
    runstr,
    runsync,
    site_configs,
    symlink,
)
from mpirun_kit.cluster import site_files
from mpirun_kit.cluster.site import Recognise
from mpirun_kit.cluster.site_files import known_sites, load_site

BUNDLED = sorted(path.stem for path in (ROOT / "site_configs").glob("*.yaml") if path.stem != "template")


def site(text, name="site.yaml"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_site_plans_and_says_where_it_comes_from(name):
    assert plan(openmp(mpi("a"), 2) * 100 + mpi("b"), site=name.upper()).site == name
    text = (ROOT / "site_configs" / f"{name}.yaml").read_text()
    assert "Facts from:" in text
    assert "has not been run" in text


@pytest.mark.parametrize(
    "path", [ROOT / "site_configs/template.yaml", ROOT / "tests/data/site_v1.yaml"], ids=["template", "version 1"]
)
def test_every_key_can_be_read(path):
    planned = plan(mpi("a").gpus(1).turbo() * 8, site=path)
    assert {"--mem=0", "--gpu-bind=closest", "--cpu-freq=2601000", "--nodes=2"} <= set(planned.argv)
    assert planned.env["OMP_STACKSIZE"] == "512M"


@pytest.mark.parametrize(
    ("host", "env", "expected"),
    [
        ("clogin03.cactus.wcoss2.ncep.noaa.gov", {}, "wcoss2"),
        ("NID003400.Dogwood.wcoss2.ncep.noaa.gov", {}, "wcoss2"),
        ("Orion-login-2.HPC.MsState.Edu", {}, "orion"),
        ("h3c12.example", {"SLURM_SUBMIT_HOST": "hfe05"}, "hera"),
        ("c6n0123", {}, "gaeac6"),
        ("dec0146", {}, "derecho"),
        ("hfe01", {"MACHINE_ID": "URSA"}, "ursa"),
        ("nid001234", {"NERSC_HOST": "perlmutter"}, "perlmutter"),
        ("nid001234", {}, ""),
        ("decaf", {}, ""),
    ],
)
def test_recognition(monkeypatch, host, env, expected):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", host, "", "", "")))
    assert site_files.choose_site(None, {**os.environ, **env})[0].name == expected


def test_the_users_folder_shadows_and_a_tie_is_refused(monkeypatch):
    site("extends: hera\ncores: 20", ".config/mpirun_kit/sites/hera.yaml")
    monkeypatch.setenv("MACHINE_ID", "hera")
    assert plan(mpi("a") * 40).nodes == 2
    site("recognise: {variables: {MACHINE_ID: Hera}}", ".config/mpirun_kit/sites/Mine.yml")
    os.utime(".config/mpirun_kit/sites", (1, 1))
    with pytest.raises(SiteError, match=r"several sites: .*mine.*MPIRUN_KIT_SITE"):
        plan(mpi("a"))


def test_one_setting_changes_the_binding(monkeypatch):
    job = openmp(mpi("a"), 8) * 784
    assert plan(job, site="wcoss2").argv[-2] == "depth"
    monkeypatch.setenv("MPIRUN_KIT_SITE", site("extends: wcoss2\nbinding: core"))
    assert plan(job).argv[-2] == "core"
    assert plan(job).env["OMP_PLACES"] == "cores"


def test_one_option_needs_no_brackets():
    assert (
        "--unbuffered" in plan(mpi("a"), site=site("extends: ursa\nlaunchers: {slurm_srun: {add: --unbuffered}}")).argv
    )


def test_options_belong_to_one_launcher_and_can_be_removed():
    path = site(
        "extends: ursa\nlaunchers:\n  slurm_srun: {add: [--mem=0], remove: [--hint=nomultithread, -K]}\n"
        "  openmpi: {add: [--mca btl self]}"
    )
    srun = plan(mpi("a"), site=path).argv
    assert {"--mem=0", "--distribution=block:block"} <= set(srun)
    assert not [word for word in srun if word.startswith(("--hint", "--kill", "--mca"))]
    assert "--mca" not in plan(mpi("a"), site=path, launcher="pbs_cray_intel").argv
    assert plan(mpi("a"), site=path, launcher="openmpi").argv[1:4] == ["--mca", "btl", "self"]
    assert not [word for word in plan(mpi("a"), site="ursa").argv if word.startswith("--cpu-bind")]
    assert "gives way" in plan(mpi("a") * 200, site="ursa").explain()


BOMB = f"launchers:\n  a: &a {{add: [{'-x, ' * 200}]}}\n" + "".join(f"  b{n}: *a\n" for n in range(200))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("coers: 4", "line 1: coers: is not a key. Did you mean 'cores'"),
        ("launchers: {hydra: {ad: [-l]}}", "launchers.hydra.ad: is not a key"),
        ("launchers: {hidra: {add: [-l]}}", "launchers.hidra: There is no launcher"),
        ("cores: 4\ncores: 8", "line 2: cores: is given twice"),
        ("cores: many", "cores: takes a whole number from 1 to 1,000,000, not 'many'"),
        ("cores: 010", "cores: .*'010'"),
        ("cores: 4.10", "cores: .*'4.10'"),
        ("cores: 12:30:00", "cores: .*'12:30:00'"),
        ("cores: 0", "cores: .*from 1"),
        ("gpu_nodes: {cores: 4}", "gpu_nodes: needs gpus"),
        ("gpu_nodes: 4", "gpu_nodes: takes indented"),
        ("memory: 240", "memory: '240' is not an amount of memory"),
        ("directives: ['#SBATCH -q a']", "directives: .*Leave out the scheduler's prefix"),
        ("sync: maybe", "sync: takes true or false"),
        ("binding: tight", "binding: .*depth, core or none"),
        ("env: {A: [1]}", "env.A: takes text, not a list"),
        ("env:\n  A:", "env.A: has no value"),
        ("stack: 8192", "stack: '8192' is not a size"),
        ("version: 2\nnew_key: 1", "version: .*upgrade"),
        ("extends: site.yaml", "extends: makes a cycle"),
        ("extends: absent.yaml", "extends: .*absent.yaml does not exist"),
        ("extends: hear", "extends: .*Did you mean 'hera'"),
        ("launchers: {pbs_cray_intel: {add: [-np 3]}}", "add: -np sets a count"),
        ("launchers: {slurm_srun: {add: [--ntasks=3]}}", "add: --ntasks=3 sets a count"),
        ("extends: wcoss2\nlaunchers: {pbs_cray_intel: {remove: [--cpu-bind]}}", "--cpu-bind cannot be removed"),
        ("env:\n\tA: 1", "line 2: not valid YAML.*tabs"),
        ("cores: !!python/object/apply:os.getpid []", "cores: "),
        (b"# caf\xe9\ncores: 4", "UTF-8"),
        ("", "has none"),
        ("env: " + "[" * 50_000, "nest"),
        (BOMB, "aliases"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_file_is_an_error_that_names_the_file_and_key(text, message):
    with pytest.raises(SiteError, match=rf"(?s)site\.yaml.*{message}"):
        plan(mpi("a"), site=site(text))


def test_a_missing_site():
    with pytest.raises(SiteError, match="does not exist"):
        plan(mpi("a"), site="absent.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_kept_as_written(encoding):
    text = (
        "Extends: Hera\r\n\r\nsync: No\r\nenv: {A: 12:30:00, B: no, C: 4.10, D: 010, E: 1e3, F: '', G: 2026-01-01}\r\n"
    )
    env = plan(exe("a"), site=site(text.encode(encoding))).env
    assert list(env.values()) == ["12:30:00", "no", "4.10", "010", "1e3", "", "2026-01-01"]


def test_the_stack_limit_and_variables_reach_programs_and_ranks(pals, monkeypatch):
    monkeypatch.setenv("MPIRUN_KIT_SITE", site("stack: 20M\nenv: {OMP_STACKSIZE: 1G}"))
    before, words = resource.getrlimit(resource.RLIMIT_STACK), ["sh", "-c", "echo $(ulimit -s) $OMP_STACKSIZE"]
    assert runstr(exe(words[0])[words[1:]]) == runstr(mpi(words)) == "20480 1G\n"
    assert "ulimit -S -s 20480" in "".join(plan(mpi(words)).files.values())
    assert resource.getrlimit(resource.RLIMIT_STACK) == before


def test_a_stack_limit_above_the_hard_one_is_reported(kit):
    code = "import resource as r; r.setrlimit(r.RLIMIT_STACK, (8 << 20, 8 << 20))\n"
    code += "from mpirun_kit import *; run(exe('true'))"
    assert (
        "above this job's hard limit (8192 KiB)" in kit.script(code, env={"MPIRUN_KIT_SITE": "orion"}, expect=1).stderr
    )


def test_serial_programs_go_to_a_compute_node_where_the_site_asks(pals, monkeypatch):
    monkeypatch.setenv("MPIRUN_KIT_SITE", "wcoss2")
    show = ["-c", "echo ${PALS_DEPTH-here} ${OMP_NUM_THREADS-} ${INSIDE_APRUN-} $(cat)"]
    assert runstr(exe("sh")[show] << "in") == runstr(bigexe("sh")[show] << "in") == "1 1 1 in\n"
    assert runstr(openmp(exe("sh")[show], 4) << "") == "4 4 1\n"
    assert runstr(openmp(exe("sh")[show]) << "") == "7 7 1\n"
    assert runstr(batchexe("sh")[show] << "") == "here\n"
    assert "--cpu-bind" in json.loads((pals / "pals.log").read_text().splitlines()[-1])
    monkeypatch.setenv("INSIDE_APRUN", "1")
    assert runstr(exe("sh")[show] << "") == "here 1\n"


def test_runsync(monkeypatch):
    calls = []
    monkeypatch.setattr(os, "sync", lambda: calls.append(os.environ["MPIRUN_KIT_SITE"]))
    for name in ("wcoss2", "hera"):
        monkeypatch.setenv("MPIRUN_KIT_SITE", name)
        runsync()
    assert calls == ["hera"]


def test_symlink_retries_once_on_a_compute_node(pals, monkeypatch):
    real = os.symlink
    symlink("first", "link")
    assert not (pals / "pals.log").exists()
    monkeypatch.setattr(os, "symlink", lambda source, link: real("garbled", link))
    symlink("-second", "link")
    assert os.readlink("link") == "-second"
    monkeypatch.setattr(os, "readlink", lambda link: "stale")
    with pytest.raises(WrongSymlink, match="reads back as 'stale'"):
        symlink("third", "link")
    assert len((pals / "pals.log").read_text().splitlines()) == 2


def test_symlink_does_not_replace_its_own_source():
    Path("data").write_text("precious")
    with pytest.raises(mpirun_kit.MpirunKitError):
        symlink("data", "data")
    assert Path("data").read_text() == "precious"


def test_the_index_of_the_bundled_sites_says_what_their_files_do():
    names = set(known_sites({})) - {"template"}
    in_files = {name: load_site(name, {}).recognise for name in names}
    assert {name: Recognise(**rule) for name, rule in site_configs.RECOGNISED_BY.items()} == in_files
