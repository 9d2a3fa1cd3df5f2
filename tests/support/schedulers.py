"""Real OpenPBS and Flux, where they are installed: in /opt/pbs and /opt/flux, or under MPIRUN_KIT_TEST_SCHEDULERS.

One that is missing is a skip, even with MPIRUN_KIT_TEST_STRICT, since CI has neither.
"""

import os
import shlex
from pathlib import Path

import pytest
from support.machines import SUPPORT, Lab, execute, needs, needs_root, until

_FOLDER = Path(os.environ.get("MPIRUN_KIT_TEST_SCHEDULERS") or "/opt")
_TITLES = {"pbs": "OpenPBS", "flux": "Flux"}


def built(name, program):
    prefix = _FOLDER / name
    if not (prefix / program).exists():
        advice = f"name the folder that holds {name}/ in MPIRUN_KIT_TEST_SCHEDULERS"
        pytest.skip(f"{_TITLES[name]} is not installed: there is no {prefix / program}; {advice}")
    return prefix


class PbsLab(Lab):
    """Three OpenPBS nodes of eight advertised CPUs, with no ssh between them."""

    script = SUPPORT / "pbs-lab"
    programs = ("pg_config", "psql", "ip")

    def __init__(self, **settings):
        super().__init__(PBS_EXEC=str(built("pbs", "sbin/pbs_mom")), **settings)

    def qsub(self, install, command, *card, env=None, header=None):
        """Submit shell text, to run here with the test's variables. ``outcome`` gives its status and output."""
        settings = install.env(**env or {})
        kept = {name: value for name, value in settings.items() if os.environ.get(name) != value or "XDG" in name}
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in kept.items() if name != "PATH")
        text = header or "#!/bin/bash\n"
        text += f"trap : TERM\ncd {shlex.quote(os.getcwd())}\n{exports}n=job.${{PBS_JOBID%%[.[]*}}\n"
        text += f"{{\n{command}\n}} > $n.log 2>&1\necho $? > $n.tmp; mv $n.tmp $n.status\n"
        request = card if card or header else ("-l", "select=3:ncpus=8")
        words = ("qsub", "-f", "-j", "oe", "-o", "/dev/null", *request)
        return execute([*self.login, *words], input=text).stdout.partition(".")[0].partition("[")[0]

    def job(self, install, command, *card, env=None):
        code, log = self.outcome(self.qsub(install, command, *card, env=env))
        assert code == 0, log
        return log

    def cancel_all(self):
        if self._crashed:
            self._crashed = False
            self._do("down")
            return
        if jobs := execute([*self.login, "qselect"]).stdout.split():
            execute([*self.login, "qdel", *jobs], expect=None)
        until(lambda: not execute([*self.login, "qselect"]).stdout, 90)


def flux_instance(*inside, gpus=False):
    """Words that run a command in a new instance of three nodes n1 to n3, of eight made-up cores each.

    With ``gpus``, each also has four GPUs that are only names.
    """
    programs = built("flux", "bin/flux") / "bin"
    needs("unshare")
    needs_root("a Flux instance with host names")
    rename = 'unshare,-u,sh,-c,hostname n$((PMI_RANK+1)); exec "$@",sh'
    start = ("flux", "start", "-s3", "-Stbon.interface-hint=lo", "--test-exit-mode=leader", "--test-exit-timeout=1h")
    start += ("--conf=exec.kill-timeout=60s",)  # on a busy machine, the usual 5 s are too few to end a cancelled job
    if gpus:
        nodes = '[{"hosts":"n[1-3]","cores":"0-7","gpus":"0-3"}]'
        start += ("--conf=resource.noverify=true", f"--conf=resource.config={nodes}")
    setup = f'PATH={programs}:$PATH HWLOC_SYNTHETIC="core:8 pu:1" OMPI_MCA_btl_tcp_if_include=lo exec "$@"'
    return ("sh", "-c", setup, "sh", *start, f"--wrap={rename}", "env", "-u", "HWLOC_SYNTHETIC", *inside)
