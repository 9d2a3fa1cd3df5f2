"""The shell that runs lines of text: its words, the functions that it inherits, and commands for it.

Agents import this, so it imports little.
"""

import codecs
import contextlib
import functools
import os
import re
import shlex
from collections.abc import Collection, Mapping

_KEYWORDS = frozenset(
    "! [[ ]] { } case coproc do done elif else esac fi for function if in select then time until while".split()  # noqa: SIM905
)
SHELL_WORDS = _KEYWORDS.union(
    """. : [ alias bg bind break builtin caller cd chdir command compgen complete continue declare dirs disown echo
    enable eval exec exit export fc fg getopts hash help history jobs kill let local logout mapfile popd printf pushd
    pwd read readarray readonly return set shift shopt source suspend test times trap type typeset ulimit umask unalias
    unset wait""".split()  # noqa: SIM905
)
_WORD = re.compile(r"[A-Za-z_]\w*")
_ASKED_FOR = re.compile(r"(?:\$\{?[#!]?|(?i:env(?:iron)?(?:\.get)?)[(\[{]\s*[\"']?)([A-Za-z_]\w*)", re.ASCII)
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\`$]|\$[A-Za-z]|\$\{[A-Za-z]\w*\})*"|\$\{[A-Za-z]\w*\}""")
_SYNTAX = re.compile(r"""[\\'"`(){}#\n]|<<|\$[^A-Za-z]|\$$|(?<![&>])&(?![&>])|[|&<>]\s*(?:$|;)|^\s*[;|&]|;\s*[;|&]""")
_FIRST_WORD = re.compile(r"(?:^|[;|]|&&)[&|]?\s*(?:[A-Za-z_]\w*=[^\s;|&<>]*\s+)*([^\s;|&<>]*)")

SH = "/bin/sh"
_escape = codecs.getencoder("unicode_escape")


@functools.lru_cache(maxsize=1)
def plain_programs(text: str) -> list[str] | None:
    """The program of each command in a plain line, or None for a line that needs a parser.

    A plain line has only words, quotes, ``$NAME`` and redirects, in commands that ``;``, ``|``, ``&&`` and ``||`` join.
    """
    bare = _QUOTED.sub("=", text) if "'" in text or '"' in text or "{" in text else text
    if _SYNTAX.search(bare):
        return None
    words = _FIRST_WORD.findall(bare)
    return words if "=" not in "".join(words) and all(words) and _KEYWORDS.isdisjoint(words) else None


def variables_in(text: str, known: Collection[str]) -> set[str]:
    """The words that are ``known`` names, and those that are written as variables and may be set another time."""
    return {word for word in _WORD.findall(text) if word in known}.union(_ASKED_FOR.findall(text))


@functools.cache
def default_shell() -> str:
    """The path of bash wherever there is one, or else of sh."""
    folders = ("/bin", "/usr/bin", *os.environ.get("PATH", "").split(os.pathsep))
    paths = (os.path.join(folder, "bash") for folder in folders if os.path.isabs(folder))
    return next((path for path in paths if os.access(path, os.X_OK)), SH)


def is_default(shell: str) -> bool:
    """Whether a ``#!`` line, with its options, asks for the default shell."""
    return os.path.basename(shell.split()[0]) in ("sh", "bash")


def is_bash(shell: str) -> bool:
    return is_default(shell) and default_shell() != SH


def exported_functions(environ: Mapping[str, str]) -> dict[str, str]:
    """The definitions that bash's ``export -f`` has put in the environment, by name."""
    names = (re.fullmatch(r"BASH_FUNC_(.+)(?:%%|\(\))", name) for name in environ if name[:10] == "BASH_FUNC_")
    return {found[1]: environ[found[0]] for found in names if found}


def quoted(text: bytes) -> bytes:
    """The text as one word of bash, in ASCII."""
    return b"$'%b'" % _escape(text.decode("latin-1"))[0].replace(b"'", b"\\'")


def numbered(text: bytes, number: int) -> bytes:
    """A command that runs this text as if it began on that line. Anywhere else, bash would undo the assignment."""
    return b'builtin eval %b "${0:$((LINENO = %d)):0}"' % (quoted(text), number)


def entering(directory: str | None) -> bytes:
    """A command that enters the directory, unless this process is there already."""
    with contextlib.suppress(FileNotFoundError):
        if directory is None or directory == os.getcwd():
            return b""
    return os.fsencode(f"cd {shlex.quote(directory or '')} || exit 126; ")
