"""What a site file may say, and how each value is checked. docs/sites.md describes each key.

A launcher's options are read here too, since users and sites write them alike.
"""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

from mpirun_kit.cluster import schema
from mpirun_kit.cluster.schema import NAME, SWITCH, TEXT, ByName, ListOf, Scalar, Section, one_of, whole_number
from mpirun_kit.errors import InvalidValue, SiteError, term
from mpirun_kit.plugins import known_texts
from mpirun_kit.process.topology import OPENMP_BINDING
from mpirun_kit.units import size

FORMAT_VERSION = 1
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


def split_options(words: Iterable[str]) -> list[tuple[str, ...]]:
    """Words grouped into options, each with the values that follow it."""
    options: list[tuple[str, ...]] = []
    for word in words:
        if options and not re.match(r"--?[A-Za-z]", word):
            options[-1] += (word,)
        else:
            options.append((word,))
    return options


def option_name(word: str) -> str:
    """The name in ``--cpu-bind=cores``, however it is spelt."""
    name = word.partition("=")[0].lstrip("-")
    return known_texts.OPTION_ALIASES.get(name, name)


def option_names(words: Iterable[str]) -> set[str]:
    """The names of the options among some words."""
    return {option_name(word) for word in words if word.startswith("-")}


def count_option(words: Iterable[str]) -> str | None:
    """The first of ``words`` that sets a number of ranks, nodes or CPUs."""
    return next((word for word in words if known_texts.COUNT_OPTIONS.fullmatch(word.partition("=")[0])), None)


def options_problem(entries: tuple[str, ...]) -> str:
    """What is wrong with options that are to be given to a launcher, if anything."""
    try:
        words = option_words(entries)
    except ValueError as error:
        return f"{error}. Check the quotes."
    if words and not words[0].startswith("-"):
        return f"{words[0]!r} is not an option. Start it with a dash."
    if split := next((option for option in split_options(words) if "=" in option[0] and option[1:]), None):
        return (
            f"{split[1]!r} follows the whole option {split[0]}. Inside [...] "
            f'YAML splits at commas, so quote it: "{",".join(split)}".'
        )
    if word := count_option(words):
        return (
            f"{word} sets a count of ranks, nodes or CPUs, and those come from the launch. "
            f"Remove it, and use {term('counts')}."
        )
    return ""


def option_words(entries: Iterable[str]) -> list[str]:
    """The words of some entries, each split as a shell would."""
    return [word for entry in entries for word in shlex.split(entry)]


def _stack_bytes(text: str) -> int:
    if text.lower() == "unlimited":
        return -1
    if not (match := re.fullmatch(r"([1-9]\d{0,8}) ?([KMG])(i?B)?", text, re.IGNORECASE)):
        raise InvalidValue(f"{text!r} is not a size. Write unlimited, or a number with K, M or G.")
    return int(match[1]) << 10 * (1 + "KMG".index(match[2].upper()))


def _joined(name: str, of_site: str, exported: str) -> str:
    """Join two search paths. The exported folders come first, or where the site writes ``$PATH`` or its like."""
    entries = [f"${name}" if entry == f"${{{name}}}" else entry for entry in of_site.split(":")]
    entries = entries if f"${name}" in entries else [f"${name}", *entries]
    own = exported.split(":") if exported else []
    return ":".join(dict.fromkeys(folder for entry in entries for folder in (own if entry == f"${name}" else [entry])))


def _directives_problem(directives: tuple[str, ...]) -> str:
    for directive in directives:
        if not directive.startswith("-") or not directive.isprintable():
            return (
                f"{directive!r} is not one line that starts with a dash. Leave out the scheduler's prefix, "
                "and inside [...] quote a directive that holds a comma."
            )
    return ""


COUNT = whole_number(1, 1_000_000)
UP_TO_1024 = whole_number(1, 1024)
GPUS = whole_number(0, 1024)
MEMORY = Scalar("a size, such as 256G", lambda text: text if size(text, "memory") else None)
STACK = Scalar("a size, or unlimited", lambda text: text if _stack_bytes(text) else None)
DIRECTIVES = ListOf(TEXT, _directives_problem)
FOLDERS = ListOf(Scalar("a folder's whole path", lambda text: text if text.startswith("/") else None))
OPTIONS = ListOf(TEXT, options_problem)


class Recognise(NamedTuple):
    """How a site's machines are told from others."""

    variables: Annotated[Mapping[str, str], ByName(TEXT, TEXT)] = {}
    hosts: Annotated[tuple[str, ...], ListOf(TEXT)] = ()
    paths: Annotated[tuple[str, ...], ListOf(TEXT)] = ()


class GpuNodes(NamedTuple):
    """A site's nodes with GPUs, where they differ from its others."""

    cores: Annotated[int, COUNT]
    gpus: Annotated[int, GPUS]
    memory: Annotated[str | None, MEMORY] = None
    directives: Annotated[tuple[str, ...] | None, DIRECTIVES] = None
    card_needs: Annotated[tuple[str, ...] | None, DIRECTIVES] = None
    numa_domains: Annotated[int, UP_TO_1024] = 1


class LauncherSettings(NamedTuple):
    """What a site changes about one launcher."""

    path: Annotated[str | None, TEXT] = None
    add: Annotated[tuple[str, ...], OPTIONS] = ()
    add_with_gpus: Annotated[tuple[str, ...], OPTIONS] = ()
    remove: Annotated[tuple[str, ...], OPTIONS] = ()


class Site(NamedTuple):
    """A site's settings, with those that it extends folded in. Each annotated field is a key of a site file.

    Stored plans hold the fields in order, so a new one goes last.
    """

    version: Annotated[int, COUNT] = FORMAT_VERSION
    extends: Annotated[str | None, TEXT] = None
    recognise: Annotated[Recognise, Section(Recognise)] = Recognise()
    scheduler: Annotated[str | None, NAME] = None
    launcher: Annotated[str | None, NAME] = None
    cores: Annotated[int | None, COUNT] = None
    hyperthreads: Annotated[int, COUNT] = 1
    count_hyperthreads: Annotated[bool, SWITCH] = False
    gpus: Annotated[int | None, GPUS] = None
    gpu_nodes: Annotated[GpuNodes | None, Section(GpuNodes)] = None
    gpu_variable: Annotated[str, TEXT] = "CUDA_VISIBLE_DEVICES"
    binding: Annotated[str, one_of("depth", "core", "none")] = "depth"
    launchers: Annotated[Mapping[str, LauncherSettings], ByName(NAME, Section(LauncherSettings))] = {}
    env: Annotated[Mapping[str, str], ByName(schema.VARIABLE, TEXT)] = {}
    stack: Annotated[str | None, STACK] = None
    batch_node: Annotated[bool, SWITCH] = False
    sync: Annotated[bool, SWITCH] = True
    turbo_khz: Annotated[int | None, whole_number(100_000, 10**12)] = None
    serial_runner: Annotated[str, one_of("farm", "cfp", "mpiserial")] = "farm"
    name: str = ""  # from the file's path
    file: str = ""
    spare_hyperthreads: Annotated[bool, SWITCH] = False
    memory: Annotated[str | None, MEMORY] = None
    gpu_tiles: Annotated[int, COUNT] = 1
    launches_per_node: Annotated[int | None, COUNT] = None
    directives: Annotated[tuple[str, ...], DIRECTIVES] = ()
    card_needs: Annotated[tuple[str, ...], DIRECTIVES] = ()
    numa_domains: Annotated[int, UP_TO_1024] = 1
    observe: Annotated[bool, SWITCH] = True
    system_folders: Annotated[tuple[str, ...], FOLDERS] = ()
    node_test: Annotated[str | None, TEXT] = None

    def for_cards(self, scheduler: str, gpus: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """What a job card adds, and the options that it must have. No other scheduler could read them."""
        if self.scheduler not in (None, scheduler):
            return (), ()
        own = self.gpu_nodes if gpus and self.gpu_nodes else self
        return (
            self.directives if own.directives is None else own.directives,
            self.card_needs if own.card_needs is None else own.card_needs,
        )

    def variables(self, exported: Mapping[str, str], pinned: bool) -> dict[str, str]:
        """What ``env`` changes. An exported value stays, and a search path gains the site's folders.

        OpenMP's binding is left out for a process with no CPUs of its own.
        """
        left_out = () if pinned else OPENMP_BINDING
        changes = {name: value for name, value in self.env.items() if name not in exported and name not in left_out}
        for name in filter(self.env.__contains__, _SEARCH_PATHS):
            if (path := _joined(name, self.env[name], exported.get(name, ""))) != exported.get(name):
                changes[name] = path
        return changes

    def tiles_shown(self, environ: Mapping[str, str]) -> int:
        """How many devices one GPU is."""
        name = "ZE_FLAT_DEVICE_HIERARCHY"
        return self.gpu_tiles if environ.get(name, self.env.get(name)) == "FLAT" else 1

    @property
    def stack_bytes(self) -> int | None:
        """The stack limit: -1 for unlimited, None to leave it alone."""
        return None if self.stack is None else _stack_bytes(self.stack)

    @property
    def stack_command(self) -> str:
        """The shell's command that sets that limit, or nothing."""
        size = self.stack_bytes
        return "" if size is None else f"ulimit -S -s {'unlimited' if size < 0 else size // 1024}"


NO_SITE = Site()
SITE_FILE = schema.YamlFormat(
    "site file", FORMAT_VERSION, Section(Site), SiteError, "template.yaml shows each key with a right value."
)


def site_from(values: dict[str, Any], path: str) -> Site:
    """Make a site of what the file ``path`` holds, merged with those that it extends."""

    def built(kind: schema.ValueKind, value: Any, key: str) -> Any:
        """The value with a record in place of each section. A key without a value is left out."""
        if isinstance(kind, (Scalar, ListOf)):
            return tuple(value) if isinstance(kind, ListOf) else value
        given = {name: entry for name, entry in value.items() if entry is not None}
        if isinstance(kind, ByName):
            return {name: built(kind.value, entry, key) for name, entry in given.items()}
        if missing := [name for name in kind.keys if name not in given and name not in kind.record._field_defaults]:
            raise SiteError(f"{path}: {key}: needs {' and '.join(missing)}. {SITE_FILE.advice}")
        return kind.record(**{name: built(kind.keys[name], entry, name) for name, entry in given.items()})

    site: Site = built(SITE_FILE.schema, values, "")
    return site
