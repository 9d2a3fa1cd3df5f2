"""Which files count for a farm, and where the observer's logs go."""

import os

import mpirun_kit
from mpirun_kit.farm.engine.farm_nodes import FarmNodes
from mpirun_kit.farm.observing.states import Places, holds
from mpirun_kit.farm.wire.messages import Observing
from mpirun_kit.launch.sharing import claims_folder
from mpirun_kit.observer import library
from mpirun_kit.process import descriptors

# These differ between nodes and change with the system's patches, and no result should.
_SYSTEM = """/bin /etc /lib /lib32 /lib64 /opt/cray /proc /run /sbin /sys /usr /var/cache /var/lib /var/log /var/opt
    /var/run /var/spool ~/.cache ~/.nv"""


def observing_of(resources: FarmNodes, token: str, state: str | os.PathLike[str] | None) -> Observing:
    machine, home = resources.machine, os.getcwd()
    own = [os.path.dirname(mpirun_kit.__file__), claims_folder(), *([os.fspath(state)] if state else [])]
    own = [path for path in map(os.path.realpath, own) if not holds(path, home)]
    system = [os.path.expanduser(path) for path in _SYSTEM.split()]
    sites = [os.path.normpath(path) for path in machine.site.system_folders]
    counted = [home] if any(holds(path, home) for path in (*system, *sites)) else []
    in_order = ("-", own), ("+", counted), ("-", sites), ("+", ["/usr/local"]), ("-", system)
    rules = [sign + path for sign, paths in in_order for path in paths]
    return Observing(
        has_state=state is not None,
        places=tuple(Places.of(home, os.path.realpath(machine.environ.get("TMPDIR") or "/tmp"))),  # type: ignore[arg-type]
        rules="".join(f":{rule}" for rule in rules if ":" not in rule),
        logs=os.path.join(descriptors.memory_folder(), "mpirun_kit."),
        token=token,
        why_absent=library.why_absent(machine.environ, machine.site.observe),
    )
