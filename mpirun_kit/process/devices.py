"""Which GPUs this process has, and what to call them. Ranks import this, so it imports next to nothing."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

# For each variable, the folder and the prefix of the files of the devices that it selects among.
_FILES = {
    "CUDA_VISIBLE_DEVICES": ("/dev", "nvidia"),
    "ROCR_VISIBLE_DEVICES": ("/dev/dri", "renderD"),
    "HIP_VISIBLE_DEVICES": ("/dev/dri", "renderD"),
}
_NO_DEVICE = ("", "-1", "NoDevFiles")
_NVIDIA, _SYS = "/proc/driver/nvidia/gpus", "/sys"


def openable(variable: str) -> list[str] | None:
    """The device files that this process may open, in the order of their indexes. None if the node has no such file.

    A driver numbers from 0 the devices that a cgroup lets it see.
    """
    folder, prefix = _FILES.get(variable, ("", ""))
    try:
        endings = [name[len(prefix) :] for name in os.listdir(folder) if name.startswith(prefix)]
    except OSError:
        return None
    paths = [f"{folder}/{prefix}{number}" for number in sorted(map(int, filter(str.isdigit, endings)))]
    if not paths:
        return None
    if prefix == "renderD":  # an MI300 has spare ones for partitions, on platform devices
        listed = [f"{folder}/{name}" for name in _amd_gpus()]
        paths = listed or [path for path in paths if not _is_on_platform_bus(os.path.basename(path))]
    return [path for path in paths if os.access(path, os.R_OK | os.W_OK)]


def _amd_gpus() -> dict[str, str]:
    """The render node and PCI address of each GPU or partition that AMD's compute driver shows, in its order."""
    folder, gpus = f"{_SYS}/class/kfd/kfd/topology/nodes", {}
    for node in sorted(map(int, os.listdir(folder))) if os.path.isdir(folder) else ():
        lines = (line.partition(" ") for line in _text(f"{folder}/{node}/properties").splitlines())
        facts = {key: int(value) for key, _, value in lines if value.isdigit()}
        if minor := facts.get("drm_render_minor"):  # 0 for a CPU
            bus, slot = divmod(facts.get("location_id", 0) >> 3, 32)  # the low bits number a GPU's partitions
            gpus[f"renderD{minor}"] = f"{facts.get('domain', 0):04x}:{bus:02x}:{slot:02x}.0"
    return gpus


def _is_on_platform_bus(name: str) -> bool:
    return os.path.realpath(f"{_SYS}/class/drm/{name}/device/subsystem").endswith("/platform")


def named(value: str) -> list[str]:
    """The devices in a value of the variable."""
    return [name for name in value.split(",") if name not in _NO_DEVICE]


def visible(variable: str, environ: Mapping[str, str]) -> list[str] | None:
    """The names of this process's GPUs. None if the node does not show them, so that only a site file can know."""
    if variable in environ:
        return named(environ[variable])
    files = openable(variable)
    return None if files is None else [str(index) for index in range(len(files))]


def select(indexes: Iterable[int], variable: str, environ: Mapping[str, str]) -> str:
    """The value of ``variable`` that shows these of the GPUs. Raises LookupError if the node has too few."""
    wanted = list(indexes)
    names = visible(variable, environ)
    if names is None:
        return ",".join(map(str, wanted))
    if max(wanted) >= len(names):
        source = f"{variable}={environ[variable]}" if variable in environ else "by the device files that can be opened"
        raise LookupError(
            f"it needs GPU number {max(wanted) + 1} of {os.uname().nodename}, which has {len(names)} ({source}). "
            "Ask for GPUs on the job card, and check 'gpus' in the site file."
        )
    return ",".join(names[index] for index in wanted)


def numa_nodes(variable: str, environ: Mapping[str, str], tiles: int = 1) -> list[int | None]:
    """The NUMA node of each of this process's GPUs, or None for one of which the kernel does not say.

    ``tiles`` is how many devices one GPU shows.
    """
    gpus = _nvidia_gpus() if variable == "CUDA_VISIBLE_DEVICES" else _render_gpus()
    names = visible(variable, environ)
    found: list[int | None] = []
    for name in map(str, range(len(gpus) * tiles)) if names is None else names:
        number = name.partition(".")[0]
        if number.isdigit():
            named_gpus = gpus[int(number) // tiles :]
        else:
            named_gpus = [gpu for gpu in gpus if gpu[0].startswith(name)]
        found.append(named_gpus[0][1] if named_gpus else None)
    return found


def _render_gpus() -> list[tuple[str, int | None]]:
    """No UUID, and the NUMA node, of each of AMD's or Intel's. A partition is where its GPU is."""
    buses, gpus = _amd_gpus(), []
    for name in map(os.path.basename, openable("ROCR_VISIBLE_DEVICES") or ()):
        device = f"bus/pci/devices/{buses.get(name)}" if _is_on_platform_bus(name) else f"class/drm/{name}/device"
        gpus.append(("", _numa_node(f"{_SYS}/{device}")))
    return gpus


def _nvidia_gpus() -> list[tuple[str, int | None]]:
    """The UUID and NUMA node of each that can be opened. CUDA numbers like GPUs in the order of their buses."""
    files, gpus = openable("CUDA_VISIBLE_DEVICES") or (), []
    if files and os.path.isdir(_NVIDIA):
        for bus in sorted(os.listdir(_NVIDIA)):
            lines = (line.partition(":") for line in _text(f"{_NVIDIA}/{bus}/information").splitlines())
            facts = {key: value.strip() for key, _, value in lines}
            if f"nvidia{facts.get('Device Minor')}" in map(os.path.basename, files):
                gpus.append((facts.get("GPU UUID", ""), _numa_node(f"{_SYS}/bus/pci/devices/{bus}")))
    return gpus


def _numa_node(device: str) -> int | None:
    text = _text(f"{device}/numa_node").strip()
    return int(text) if text.isdigit() else None  # -1 where the firmware does not say


def _text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def count(environ: Mapping[str, str]) -> int:
    """How many GPUs this process has, where no site says which kind."""
    variable = next((name for name in _FILES if name in environ), "CUDA_VISIBLE_DEVICES")
    return len(visible(variable, environ) or ())
