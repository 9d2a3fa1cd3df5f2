"""Finds plugins and loads them one at a time, so that a broken one harms only those who ask for it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any, TypeVar, cast

import pluggy

from mpirun_kit.cluster.plugin_api import hookspecs
from mpirun_kit.cluster.plugin_api.hookspecs import Event
from mpirun_kit.errors import MpirunKitError, PluginError, choices, warn

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from mpirun_kit.cluster.plugin_api.launcher import Launcher
    from mpirun_kit.cluster.plugin_api.scheduler import Scheduler
    from mpirun_kit.placement.allocation import Allocation
    from mpirun_kit.watch.meters import Sampler


def entry_points(group: str) -> Iterable[EntryPoint]:
    """Those of a group. ``importlib.metadata`` would add a tenth to a launch, so it is loaded only if there are any."""
    has_other_finders = any(hasattr(each, "find_distributions") for each in sys.meta_path if each is not PathFinder)
    if not has_other_finders and not any(_may_offer(folder or ".", group) for folder in sys.path):
        return ()
    from importlib import metadata

    return metadata.entry_points(group=group)


def _may_offer(folder: str, group: str) -> bool:
    try:
        names = os.listdir(folder)
    except OSError as error:
        return isinstance(error, NotADirectoryError)  # an archive
    for record in (name for name in names if name.lower().endswith((".dist-info", "egg-info"))):
        with contextlib.suppress(OSError), open(os.path.join(folder, record, "entry_points.txt"), "rb", 0) as file:
            if f"[{group}]".encode() in file.read():
                return True
    return False


T = TypeVar("T")

# Of two schedulers that both claim a job, the earlier is the one that can run inside the other's job.
_BUILT_IN = ("slurm", "flux", "pbs", "openmpi", "pbs_cray_intel", "hydra", "slurm_srun", "mpiserial")


class Registry:
    """The plugins of this process. ``broken`` holds why each one that failed did so."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("mpirun_kit")
        self._manager.add_hookspecs(hookspecs)
        self.broken: dict[str, str] = {}
        self.site_folders: list[str] = []
        self._launchers: dict[str, list[tuple[str, Launcher]]] = {}
        self._schedulers: list[Scheduler] = []
        disabled = os.environ.get("MPIRUN_KIT_DISABLE_PLUGINS", "").replace(",", " ").split()
        loaders: list[tuple[str, Callable[[], object]]] = [
            (name, functools.partial(importlib.import_module, f"mpirun_kit.plugins.{name}")) for name in _BUILT_IN
        ]
        for name, load in loaders + [(entry.name, entry.load) for entry in entry_points("mpirun_kit")]:
            if name not in disabled:
                try:
                    self.add(load(), name)
                except (Exception, SystemExit) as error:
                    self.broken[name] = f"{type(error).__name__}: {error}"

    def add(self, plugin: object, name: str) -> None:
        if self._manager.is_registered(plugin):  # as when it is installed too
            return
        name = f"{name} ({getattr(plugin, '__name__', id(plugin))})" if self._manager.has_plugin(name) else name
        try:
            self._manager.register(plugin, name)
            self._manager.check_pending()
            launchers = self._offered(plugin, "launchers")
            schedulers = self._offered(plugin, "schedulers")
            folders = list(map(os.fspath, self._offered(plugin, "site_folders")))
            named = [(launcher.name.lower(), launcher) for launcher in launchers]
            for scheduler in schedulers:
                if self.scheduler(scheduler.name):
                    raise PluginError(f"another plugin offers the scheduler {scheduler.name!r}; disable one of them")
        except BaseException:
            if self._manager.has_plugin(name):
                self._manager.unregister(name=name)
            raise
        self.site_folders += folders
        for key, launcher in named:
            self._launchers.setdefault(key, []).append((name, launcher))
        position = len(self._schedulers) if name in _BUILT_IN else 0
        self._schedulers[position:position] = schedulers

    def _offered(self, plugin: object, hook: str) -> list[Any]:
        own = [impl for impl in self._implementations(hook) if impl.plugin is plugin]
        return [item for impl in own for item in cast("Iterable[Any] | None", impl.function()) or ()]

    def schedulers(self) -> list[Scheduler]:
        return self._schedulers

    def scheduler(self, name: str | None) -> Scheduler | None:
        return next((each for each in self._schedulers if each.name == name), None)

    def job_scheduler(self, environ: Mapping[str, str]) -> Scheduler | None:
        """The scheduler whose job this process is in."""
        claiming = (each for each in self._schedulers if _ask(f"The scheduler {each.name}", each.in_job, environ))
        return next(claiming, None)

    def read_job(self, environ: Mapping[str, str]) -> Allocation | None:
        """The job that this process is in."""
        job: Allocation | None = self.call("allocation", environ=environ)
        if job is None and (scheduler := self.job_scheduler(environ)):
            job = _ask(f"The scheduler {scheduler.name}", scheduler.read, environ)
        return job and job.with_each_host_once()

    def in_job(self, environ: Mapping[str, str]) -> bool:
        return bool(self.job_scheduler(environ) or self.call("allocation", environ=environ))

    def launchers(self) -> list[Launcher]:
        return [offers[0][1] for offers in self._launchers.values()]

    def launcher(self, name: str, source: str = "") -> Launcher:
        """The launcher called ``name``. ``source`` says who asked."""
        key = name.strip().lower()
        aliased = (offer for offers in self._launchers.values() for offer in offers if key in offer[1].aliases)
        offers = self._launchers.get(key) or list(aliased)
        if len(offers) > 1:
            raise PluginError(
                f"The launcher {name!r} is offered by several plugins: {', '.join(plugin for plugin, _ in offers)}. "
                "Uninstall one, or name it in MPIRUN_KIT_DISABLE_PLUGINS."
            )
        if not offers:
            source = f" ({source})" if source else ""
            raise PluginError(
                f"There is no launcher {name!r}{source}. {choices(name, self._launchers)}{self.failures()}"
            )
        return offers[0][1]

    def failures(self) -> str:
        return "".join(f"\nThe plugin {name} failed to load: {why}" for name, why in self.broken.items())

    def call(self, hook: str, **arguments: Any) -> Any:
        """Call the plugins' implementations of a hook, which is named without its prefix."""
        plugins = ", ".join(impl.plugin_name for impl in self._implementations(hook))
        caller = functools.partial(getattr(self._manager.hook, f"mpirun_kit_{hook}"), **arguments)
        return _ask(f"The hook mpirun_kit_{hook} (of {plugins})", caller)

    def _implementations(self, hook: str) -> list[pluggy.HookImpl]:
        caller: pluggy.HookCaller = getattr(self._manager.hook, f"mpirun_kit_{hook}")
        return caller.get_hookimpls()

    def has(self, hook: str) -> bool:
        return bool(self._implementations(hook))

    def emit(self, kind: str, subject: object, message: str, facts: Mapping[str, Any] | None = None) -> None:
        """Tell the listeners. One that fails does not stop the work, nor the others."""
        for listener in self._implementations("event"):
            try:
                listener.function(*[Event(kind, str(subject), message, facts or {})][: len(listener.argnames)])
            except Exception as error:
                warn(f"The event hook of the plugin {listener.plugin_name} raised {error!r}.")

    def samplers(self) -> list[Sampler]:
        from mpirun_kit.watch.meters import NvidiaSampler

        offered: Iterable[Iterable[Sampler]] = self.call("samplers")
        return [NvidiaSampler(), *(sampler for samplers in offered for sampler in samplers)]


def _ask(who: str, question: Callable[..., T], *arguments: object) -> T:
    """Call a plugin's code, and blame it for any error that is not one of the kit's."""
    try:
        return question(*arguments)
    except MpirunKitError:
        raise
    except Exception as error:
        cure = "Mend the plugin, or name it in MPIRUN_KIT_DISABLE_PLUGINS."
        raise PluginError(f"{who} raised {error!r}. {cure}") from error


@functools.cache
def registry() -> Registry:
    return Registry()


def register(plugin: object) -> None:
    """Add a module or object with hook implementations, for this process only."""
    registry().add(plugin, getattr(plugin, "__name__", type(plugin).__name__))
