"""The words that a shell takes for its own, and not for programs. Agents import this, so it imports nothing."""

SHELL_WORDS = frozenset(
    """! . : [ [[ ]] { } alias bg bind break builtin caller case cd chdir command compgen complete continue coproc
    declare dirs disown do done echo elif else enable esac eval exec exit export fc fg fi for function getopts hash
    help history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly return select
    set shift shopt source suspend test then time times trap type typeset ulimit umask unalias unset until wait
    while""".split()  # noqa: SIM905
)
