"""The words that a shell takes for its own, and those that name variables. Agents import this, so it imports little."""

import functools
import re
from collections.abc import Collection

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
