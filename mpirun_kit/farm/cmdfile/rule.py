"""Decides whether each line of a file is set-up, work or a wait, and refuses what would not mean the same side by side.

docs/command-files.md gives the rule. Pure.
"""

import collections
import enum
import os
import os.path
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from mpirun_kit.farm.cmdfile import parsing
from mpirun_kit.farm.cmdfile.parsing import ASSIGNING, SOURCING, WRITE, Command, Parsed, is_change, own_commands, parse
from mpirun_kit.shells import SHELL_WORDS, exported_functions, plain_programs
from mpirun_kit.units import brief

_RANKS = re.compile(r"([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*|[0-9]+)[ \t]+(?=\S)")
OTHER_RANKS = re.compile(r"\*[ \t]+\S")
DISBATCH = re.compile(r"#DISBATCH[ \t]+(\w+)[ \t]?(.*)", re.IGNORECASE)
SWARM = re.compile(r"#SWARM\s")
_THEIRS = (
    r"LAUNCHER_(?:JID|TSK_ID|NPROCS|NJOBS|PPN|NHOSTS)|DISBATCH_\w+|PARALLEL_(?:SEQ|JOBSLOT)|SWARM_PROC_ID"
    r"|SLURM_(?:PROC|LOCAL|NODE)ID|PMIX?_RANK|OMPI_COMM_WORLD_(?:LOCAL_)?RANK|ALPS_APP_PE|PALS_(?:LOCAL_)?RANKID"
    r"|FLUX_TASK_RANK|MP_CHILD|HQ_(?:TASK_ID|ENTRY)"
)
NOTABLE_VARIABLE = re.compile(f"{_THEIRS}|BASH_SOURCE|PIPESTATUS|RANDOM|SECONDS")
_THEIR_VARIABLE = re.compile(rf"\$\{{?({_THEIRS})\b")
_NOT_BARE = re.compile(r"""(?s)'[^']*'|"(?:[^"\\]|\\.)*"|\\.|\$\{[^}]*\}|\s#[^\n]*|<<.*""")
_PARALLEL = re.compile(r"\{(?:[#%]|[1-9]?(?:\.|/[/.]?|))\}|\s::::?\s")
_TAKES_BRACES = re.compile(r"\b(?:parallel|xargs|find|fd|sem)\b")
_SETS_RANKS = re.compile(r"\b(?:srun|mpiexec|mpirun|aprun|flux|parallel|mpiserial|hq)\b")
_RUNS_QUOTED = re.compile(r"sh +-\w*c\b|\beval\b")

_WAIT_FOR = "for _each in {}; do wait $_each || _status=$?; done"
# What is then left in the shell's own list has been started by a function or an eval.
_WAIT_FOR_EACH = "; ".join(["unset IFS", _WAIT_FOR.format("${_started-}"), _WAIT_FOR.format("$(jobs -p)")])
_KILLS = re.compile(r"""(^|/|[;&|'"] *)(p?kill|killall)\b(?! -0)""")  # kill -0 only asks whether a process lives

OWN_SHELL = "each line of work has a shell of its own"
VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_WORD = re.compile(r"[A-Za-z_]\w*")
_PID_WORD = re.compile(r"""(>>? *|mkdir +(?:-p +)?|touch +)?"?([^\s;&|<>"]*\$\$[^\s;&|<>"]*)""")
_DIRECTORIES = ("cd", "pushd", "popd")
_ENDINGS = {"EXIT", "ERR", "0"}
_SOURCED_AS_WORK = (
    "sources a script as work, since it gives arguments or runs other commands, so later lines would not get what the "
    "script sets. If they need that, source it on a line of its own, with any arguments given by 'set --' before. "
    "If not, put the line in parentheses"
)
_FOR_ITSELF = (
    f"does work and has {{}}, which would not hold for later lines, since {OWN_SHELL}. If they need that, give it a "
    "line of its own. If not, put the line in parentheses"
)
_ENDS_FILE = f"does work and may end the file without a failure, but {OWN_SHELL}. Give the test and the exit a line"

_OWN_NAME = re.compile(rb"BASH_SOURCE(\[0\])?(?!\[)")
_LONG_LOOP = re.compile(r"for +(?:\(\(|\w+ +in +(?:[^;\n]*[$`*{]|(?:[^\s;]+ +){3}[^\s;]))|while +(?:IFS=\S* +)?read ")
_LOOP_ADVICE = (
    "this loop runs as one line, on one slot. To spread its commands, write one on each line, as "
    "'for ...; do echo \"COMMAND\"; done > FILE' would."
)


def ranks_of(text: str) -> tuple[list[range], str]:
    """The ranks in front of a line, as ``srun --multi-prog`` takes them, and the rest of it."""
    if not (match := _RANKS.match(text)):
        return [], text
    bounds = (part.partition("-") for part in match[1].split(","))
    return [range(int(first[:18]), int((last or first)[:18]) + 1) for first, _, last in bounds], text[match.end() :]


def for_each_rank(ranks: list[range], text: str) -> Iterator[str]:
    for offset, rank in enumerate(rank for part in ranks for rank in part):
        yield text.replace("%t", str(rank)).replace("%o", str(offset))


def dialect_problem(text: str, line: Parsed, known: set[str]) -> str:
    """Why a command would not do here what it does under its own runner. ``known`` are the file's own variables."""
    bare = _NOT_BARE.sub("_", text)
    names = [name for name in sorted(line.needs) if _THEIR_VARIABLE.fullmatch(f"${name}")]
    if _RUNS_QUOTED.search(bare) and not _SETS_RANKS.search(bare):
        names += _THEIR_VARIABLE.findall(text)
    for name in names:
        is_exported = name.startswith(("LAUNCHER", "DISBATCH")) and name in os.environ  # by the user, then
        if not is_exported and name not in known and f"{name}=" not in text:
            return f"names ${name}, which is another runner's and tells no lines apart here. Use $MPIRUN_KIT_LINE"
    if (braces := _PARALLEL.search(bare)) and not _TAKES_BRACES.search(bare):
        return (
            f"has {braces[0].strip()}, which is not replaced as GNU parallel would. "
            "Let 'parallel --dry-run' write the lines, or use $MPIRUN_KIT_LINE. If it is meant as text, quote it"
        )
    if any(each.name in ("setenv", "foreach") or each.words[:3:2] == ("set", "=") for each in line.commands):
        return "is written for csh, but lines run in bash. Put it in a script with #!/bin/csh, or write it for bash"
    return ""


def leaves_work(line: Parsed) -> bool:
    return line.last_background >= 0 and all(each.name != "wait" for each in line.commands[line.last_background :])


def starts_daemon(line: Parsed, is_certain: bool) -> bool:
    """Whether it leaves a daemon. ``nohup``, ``setsid`` and ``server & echo $! > pid`` are not certain to be one."""
    names = {os.path.basename(command.name) for command in line.commands} if leaves_work(line) else set()
    if is_certain:
        return not names.isdisjoint(("disown", "Xvfb"))
    pairs = zip(line.commands, line.commands[1:], strict=False)
    stores_pid = any(re.search(r"\$\{?!", one.words[-1]) and other.name == WRITE for one, other in pairs)
    return bool(names) and (stores_pid or not names.isdisjoint(("nohup", "setsid")))


def waiting_for_background(text: str, line: Parsed) -> str:
    if leaves_work(line):
        text = _waiting_for_jobs(text, line)
    if line.feeds_process:  # bash cannot wait for that process. But it inherits a pipe, which closes when it has ended
        text = f"{{ {{ {text}\n}} 29>&1 >&28 28>&- | {{ read -r _ || :; }}; exit ${{PIPESTATUS[0]}}; }} 28>&1"
    return text


def _waiting_for_jobs(text: str, line: Parsed) -> str:
    """Add a wait for the line's jobs. It fails if any of them does, unless the line itself kills something."""
    if any(_KILLS.search(" ".join(each.words if each.name == "trap" else each.words[:2])) for each in line.commands):
        return text if "trap" in line.calls else f"{text}\n_status=$?; wait; exit $_status"
    source, ends = text.encode("utf-8", "surrogateescape"), sorted(line.backgrounds)
    pieces = [source[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    noting = b' _started="${_started-} $!";'.join(pieces).decode("utf-8", "surrogateescape")
    waiting = _WAIT_FOR_EACH
    if "$!" in text:  # which it may hand to a script that stops that job
        waiting = waiting.replace("_status=$?", "{ _own=$?; [ $_own = 143 ] || _status=$_own; }")
    return f"{noting}\n_status=$?; {waiting}; exit $_status"


class Refusal(Exception):
    """A line is refused. ``problem`` ends the sentence. ``number`` is needed unless that line is being judged."""

    def __init__(self, problem: str, number: int = 0) -> None:
        self.problem, self.number = problem, number


class OwnShells:
    """Raises Refusal for a line that needs another's shell. Lines may share a variable that is ``inherited``."""

    def __init__(self, environ: Collection[str], inherited: Collection[str]) -> None:
        self._environ, self._inherited = environ, inherited
        self.set_up: set[str] = set()  # variables
        self.needed_at_exit: set[str] = set()
        self._private: dict[str, int] = {}  # variables and functions that a line of work has set, with its number
        self._exported: set[str] = set()  # among those
        self._defaulted: set[str] = set()  # among those, the ones that were only extended or given a default
        self._named_by_pid: dict[str, int] = {}  # words with $$ for files that a line has made, with its number
        self._makers: dict[str, set[int]] = collections.defaultdict(set)  # of changes that may be for later lines
        self._due: Refusal | None = None  # if any line follows
        self._due_at_wait: Refusal | None = None
        self._open_job = 0  # the number of a line that ended by sourcing a script

    def concern(self, text: str) -> bool:
        """Whether a plain line needs to be checked."""
        if self._due or self._open_job:
            return True
        return bool(self._private) and not self._private.keys().isdisjoint(_WORD.findall(text))

    def check(self, number: int, text: str, line: Parsed, is_setup: bool) -> None:
        if self._due:
            raise self._due
        if self._open_job and not is_setup and line.calls.isdisjoint(SOURCING):
            raise Refusal(_SOURCED_AS_WORK, self._open_job)
        for name in sorted(line.needs & {"?", "_", "PIPESTATUS"}):
            raise Refusal(f"asks for ${name}, but the command before it may still be running. Put both on one line")
        if "!" in line.needs:
            raise Refusal(f"names $!, but {OWN_SHELL}. Put it on the line that starts that work")
        for name in () if is_setup else sorted(line.needs & self.set_up & {"RANDOM", "SECONDS"}):
            raise Refusal(f"names ${name}, which the file has set going, but {OWN_SHELL}. Copy it on a line of its own")
        for name in sorted(self._used_by(line) & self._private.keys()):
            if name not in self._inherited or name in self.set_up:
                raise Refusal(
                    f"names {name}, which line {self._private[name]} sets as it does other work, but {OWN_SHELL}. "
                    f"Set {name} on a line of its own, or put both commands on one line"
                )
        for making, word in (named := _PID_WORD.findall(text) if "$$" in text else []):
            if word in self._named_by_pid and not making and [each for _, each in named].count(word) == 1:
                raise Refusal(
                    f"names {word}, as line {self._named_by_pid[word]} does, but {OWN_SHELL} and so another $$. "
                    "Set a variable to that name on a line of its own"
                )
        self._named_by_pid.update((word, number) for making, word in named if making and not is_setup)

    def _used_by(self, line: Parsed) -> set[str]:
        quoted = VARIABLE.findall(" ".join(word for command in line.commands for word in command.words))
        quoted += (word for command in line.commands if command.name == "printenv" for word in command.words)
        used = line.needs - (line.extends & self._defaulted)
        used |= self._exported.intersection(quoted) - line.sets - line.exports
        if not line.calls.isdisjoint(SOURCING):  # which may use any of the file's variables
            used |= self.set_up - line.assigns
        return used | (line.calls - line.functions.keys())

    def note_setup(self, line: Parsed) -> None:
        for name in (*line.assigns, *line.functions):
            self._private.pop(name, None)
            self._exported.discard(name)
        self.set_up |= line.assigns | (line.needs & {"SECONDS"})

    def note_variables(self, number: int, line: Parsed) -> None:
        """Remember what a line that is not set-up has set."""
        for name in sorted(line.assigns & self.needed_at_exit):
            raise Refusal(
                f"sets {name} as it does work, so the EXIT trap would not see it. Give that a line of its own"
            )
        self._private.update(dict.fromkeys((*line.assigns, *line.exports - self.set_up, *line.functions), number))
        self._exported |= line.exports | {name for name in line.assigns if name in self._environ}
        self._defaulted = (self._defaulted - line.assigns) | (line.assigns & line.extends)

    def note_work(self, number: int, commands: list[Command]) -> None:
        """Remember the changes that later lines might count on. ``commands`` are those of the line's own shell."""
        if any(
            each.words == ("exit", "0") or (each.words == ("exit",) and not each.place.fallback) for each in commands
        ):
            self._due_at_wait = self._due_at_wait or Refusal(_ENDS_FILE, number)
        if commands and parsing.ends_file_on_test(commands):
            self._due = Refusal(_ENDS_FILE, number)
        main = [each for each in commands if each.name != "exit" and (is_change(each) or not each.place.fallback)]
        if main and main[-1].name in SOURCING and main[-1].words[1:]:
            self._open_job = number
        elif main and _is_for_later(main[-1], main[:-1]):
            self._due = Refusal(_FOR_ITSELF.format(brief(" ".join(main[-1].words), 60)), number)
        for at in reversed(range(len(main))):  # the changes that nothing on the line itself makes use of
            name, *words = (command := main[at]).words
            if name == "trap" and _ENDINGS.isdisjoint(words):  # a signal may come at any later command
                continue
            if name in SOURCING or (name not in _DIRECTORIES and _is_for_later(command, main[:at])):
                self._makers[" ".join([name, *words[:1]]).partition("=")[0]].add(number)
            elif not (parsing.is_listed(name) or name in parsing.FILE_TOOLS) or _prints_variable(command):
                break

    def note_wait(self) -> None:
        self._due, self._open_job = self._due or self._due_at_wait, 0

    def finish(self, last_work: int) -> None:
        """Refuse a change that one line alone makes, which may be for the rest. One that several make is their own."""
        for change, (number, *others) in self._makers.items():
            if not others and number < last_work:
                raise Refusal(_SOURCED_AS_WORK if change.split()[0] in SOURCING else _FOR_ITSELF.format(change), number)


def _prints_variable(command: Command) -> bool:
    return command.name in ("echo", "printf") and "$" in "".join(command.words)


def _is_for_later(command: Command, before: list[Command]) -> bool:
    """Whether it makes a lasting change that neither undoes an earlier one of its line nor only notes a status."""
    text = " ".join(command.words)
    if not is_change(command) or command.name in ASSIGNING or "$?" in text or re.match(r"printf |set [-+][xv]+$", text):
        return False
    kinds = _DIRECTORIES if command.name in _DIRECTORIES else () if command.name == "export" else (command.name,)
    return not any(each.name in kinds for each in before)


class Sharing(enum.Enum):
    """What the lines of a file share."""

    SHELL = "all that a script's lines would"
    SETTINGS = "the same, but no line ends the file, and a line that does more than source a script is work"
    NONE = "each line is work, as a rank's is"


class Meaning(NamedTuple):
    """What becomes of a line. It may have a barrier before or after it, and may be nothing but that."""

    is_work: bool = True
    setup: Parsed | None = None
    text: str = ""  # for the shell, if that differs
    waits_before: bool = False
    waits_after: bool = False
    is_guard: bool = False  # its failure, or for a wait an earlier line's, stops what comes after the next wait
    daemon_text: str | None = None  # in place of the text, if it has what is taken for a daemon unless a wait follows
    advice: str = ""


WORK = Meaning()


class Rule:
    """Goes through one file's lines in order. ``hidden`` are the farm's variables that lines of work do not get."""

    def __init__(self, environ: Mapping[str, str], sharing: Sharing, hidden: Collection[str] = ()) -> None:
        self._sharing, self._hidden = sharing, set(hidden)
        self._shells = OwnShells(environ, environ if sharing is Sharing.SETTINGS else ())
        self._functions: dict[str, str] = {}
        self._notable = set(parsing.NOTABLE)  # programs that make a plain line worth parsing
        self._last_work = 0  # its number
        self._has_background = False
        self.learn(exported_functions(environ))

    def learn(self, functions: Mapping[str, str]) -> None:
        self._functions.update((name, text) for name, text in functions.items() if name not in parsing.TOOLS)
        self._notable.update(functions)

    def meaning_of(self, number: int, text: str, is_for_ranks: bool) -> Meaning:
        """Judge the next line. Raises Refusal."""
        try:
            meaning = WORK if self._is_plain_work(text) else self._meaning_of(number, text, is_for_ranks)
        except RecursionError:
            raise Refusal("has quotations or substitutions nested too deeply. Put it in a script") from None
        if meaning.is_work:
            self._last_work = number
        return meaning

    def finish(self) -> None:
        """Raise Refusal for what only the whole file shows."""
        self._shells.finish(self._last_work)

    def _is_plain_work(self, text: str) -> bool:
        """Whether it is work that needs no parser, as most lines are. It may first enter a directory of its own."""
        if not (programs := plain_programs(text)) or ":::" in text or self._shells.concern(text):
            return False
        is_cd_for_work = programs[0] == "cd" and not parsing.is_listed(programs[-1]) and "||" not in text
        names = VARIABLE.findall(text) if "$" in text else ()
        if names and any(name in self._hidden or NOTABLE_VARIABLE.fullmatch(name) for name in names):
            return False
        return self._notable.isdisjoint(programs[is_cd_for_work:])

    def _meaning_of(self, number: int, text: str, is_for_ranks: bool) -> Meaning:
        line = parse(text, self._functions)
        if problem := dialect_problem(text, line, self._shells.set_up):
            raise Refusal(problem)
        commands = [each for each in own_commands(line) if not each.place.is_apart and each.name != WRITE]
        names = [command.name for command in commands]
        if is_for_ranks or self._sharing is Sharing.NONE or self._is_work_for_mpiserial(line, names):
            return self._task(text, line)
        if "wait" in names and line.last_background < 0 and (meaning := self._wait(number, line, commands)):
            return meaning
        is_setup = parsing.is_setup(line) or ("SECONDS" in line.needs & self._shells.set_up and line.calls == {"echo"})
        if line.is_unclear and not is_setup and (not names or parsing.may_hide_change(text, line)):
            raise Refusal("cannot be parsed far enough to tell set-up from work. If it is work, put it in a script")
        if is_setup and "!" in line.needs:  # such as pid=$!, which only a wait may name
            self._shells.note_variables(number, line)
            return Meaning(is_work=False)
        if names != ["exit"]:
            self._shells.check(number, text, line, is_setup)
        return self._setup(text, line) if is_setup else self._work(number, text, line, commands)

    def _is_work_for_mpiserial(self, line: Parsed, names: list[str]) -> bool:
        if self._sharing is not Sharing.SETTINGS:
            return False
        changes = {command.name for command in own_commands(line) if is_change(command)}
        return changes == {"exit"} or (not SOURCING.isdisjoint(names) and (len(names) > 1 or not changes))

    def _setup(self, text: str, line: Parsed) -> Meaning:
        may_redirect = self._sharing is Sharing.SHELL and not self._last_work
        if line.redirected and not (may_redirect and line.redirected <= {"1", "2"}):
            raise Refusal(
                "redirects the shell's own streams, which is followed only for a farm's output and errors, and only "
                "before the first work. Redirect each line, or use --logs"
            )
        for name in sorted(line.needs & {"MPIRUN_KIT_LINE", "MPIRUN_KIT_SLOT"}):
            raise Refusal(f"only changes the shell, and so has no {name}. Name that in the commands themselves")
        for _, action, *events in (each.words for each in line.commands if each.name == "trap" and each.words[2:]):
            if action != "-" and not {event.upper() for event in events} <= {"EXIT", "0", "ERR"}:
                raise Refusal(f"sets a trap for a signal, but {OWN_SHELL}. Set it on those, or trap only EXIT")
            if events != ["ERR"]:
                self._shells.needed_at_exit = parse(f"eval {action}", self._functions | line.functions).needs
        aliases = (word.partition("=") for each in line.commands if each.name == "alias" for word in each.words[1:])
        self.learn({name: f"() {{ eval {value}\n}}" for name, _, value in aliases if value})
        self.learn({name: _with_own_name(body, parse(body, {})) or body for name, body in line.functions.items()})
        self._shells.note_setup(line)
        self._hidden -= line.assigns
        return Meaning(is_work=False, setup=line, text=_with_own_name(text, line))

    def _work(self, number: int, text: str, line: Parsed, commands: list[Command]) -> Meaning:
        for name in sorted(line.needs & self._hidden):
            raise Refusal(
                f"names ${name}, which describes the whole job and is not given to a line. "
                "Copy it to another variable on a line of its own"
            )
        self._shells.note_variables(number, line)
        self._shells.note_work(number, commands)
        self._notable.update(line.functions)
        meaning = self._task(text, line)
        waits = any(each.words == ("wait",) for each in commands)
        if waits and (self._has_background or line.last_background < 0):  # for other lines too
            is_last = commands[-1].name == "wait"
            meaning = meaning._replace(waits_before=not is_last, waits_after=is_last or self._has_background)
        self._has_background = leaves_work(line) or (self._has_background and not waits)
        return meaning._replace(
            is_guard=any(command.name in ("exit", "eval", *SOURCING) for command in commands),
            advice=_LOOP_ADVICE if _LONG_LOOP.match(text) and not line.calls <= SHELL_WORDS else "",
        )

    def _wait(self, number: int, line: Parsed, commands: list[Command]) -> Meaning | None:
        """Judge a wait for other lines, on one that starts nothing in the background. Return None if it works too."""
        self._shells.note_wait()
        others = [each for each in own_commands(line) if each.name != "wait" and not each.place.fallback]
        if all(each.name in ("=", "exit", "[", "[[", "test", "true") for each in others):
            self._shells.note_variables(number, line)
            self._has_background = False
            return Meaning(is_work=False, waits_before=True, is_guard=any(each.name == "exit" for each in commands))
        if any(command.name == "wait" and command.words[1:] for command in commands):
            raise Refusal("waits for another line's process as it does other work. Give the wait a line of its own")
        return None

    def _task(self, text: str, line: Parsed) -> Meaning:
        if renamed := _with_own_name(text, line):
            text, line = renamed, parse(renamed, self._functions)
        waiting = waiting_for_background(text, line)
        if starts_daemon(line, is_certain=True):
            return Meaning(text=text, daemon_text=text)
        return Meaning(text=waiting, daemon_text=text if starts_daemon(line, is_certain=False) else None)


def _with_own_name(text: str, line: Parsed) -> str:
    """The line with $0 for its BASH_SOURCE, which is empty since no file is read, or nothing if it has none."""
    if not line.own_names:
        return ""
    source = text.encode("utf-8", "surrogateescape")
    renamed = _OWN_NAME.sub(lambda found: b"0" if found.start() in line.own_names else found[0], source)
    return renamed.decode("utf-8", "surrogateescape")
