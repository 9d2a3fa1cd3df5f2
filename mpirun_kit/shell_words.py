"""The words that a shell takes for its own, and those that name variables. Agents import this, so it imports little."""

import re
from collections.abc import Collection

SHELL_WORDS = frozenset(
    """! . : [ [[ ]] { } alias bg bind break builtin caller case cd chdir command compgen complete continue coproc
    declare dirs disown do done echo elif else enable esac eval exec exit export fc fg fi for function getopts hash
    help history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly return select
    set shift shopt source suspend test then time times trap type typeset ulimit umask unalias unset until wait
    while""".split()  # noqa: SIM905
)
_WORD = re.compile(r"[A-Za-z_]\w*")
_ASKED_FOR = re.compile(r"(?:\$\{?[#!]?|(?i:env(?:iron)?(?:\.get)?)[(\[{]\s*[\"']?)([A-Za-z_]\w*)", re.ASCII)


def variables_in(text: str, known: Collection[str]) -> set[str]:
    """The words that are ``known`` names, and those that are written as variables and may be set another time."""
    return {word for word in _WORD.findall(text) if word in known}.union(_ASKED_FOR.findall(text))
