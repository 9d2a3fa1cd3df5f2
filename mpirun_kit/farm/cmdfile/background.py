"""Makes a line wait for the work that it starts in the background, so that it is done when that work is. Pure."""

from mpirun_kit.farm.cmdfile.effects import effects_of

# The shell's own list has the jobs that a function or an eval has started.
_WAIT_FOR_EACH = "unset IFS; for _each in ${_started-} $(jobs -p); do wait $_each || _status=$?; done"


def waiting_for_jobs(text: str) -> str:
    """It fails if any of that work does, unless the line itself kills something."""
    effects = effects_of(text, {})
    if effects.kills:
        return text if "trap" in effects.names else f"{text}\n_status=$?; wait; exit $_status"
    ends = effects.outline.backgrounds
    pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    noting = ' _started="${_started-} $!";'.join(pieces)
    return f"{noting}\n_status=$?; {_WAIT_FOR_EACH}; exit $_status"


def waiting_for_substitutions(text: str) -> str:
    """bash cannot wait for the process of a ``>(...)``. But that inherits a pipe, which closes when it has ended."""
    return f"{{ {{ {text}\n}} 109>&1 >&108 108>&- | {{ read -r _ || :; }}; exit ${{PIPESTATUS[0]}}; }} 108>&1"
