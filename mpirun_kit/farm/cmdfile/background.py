"""Makes a line wait for the work that it starts in the background, so that it is done when that work is. Pure."""

from mpirun_kit.farm.cmdfile.effects import effects_of

_WAIT_FOR = "for _each in {}; do wait $_each || _status=$?; done"
# What is then left in the shell's own list has been started by a function or an eval.
_WAIT_FOR_EACH = "; ".join(["unset IFS", _WAIT_FOR.format("${_started-}"), _WAIT_FOR.format("$(jobs -p)")])


def waiting_for_jobs(text: str) -> str:
    """It fails if any of that work does, unless the line itself kills something."""
    effects = effects_of(text, {})
    if effects.kills:
        return text if "trap" in effects.names else f"{text}\n_status=$?; wait; exit $_status"
    ends = effects.outline.backgrounds
    pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    noting = ' _started="${_started-} $!";'.join(pieces)
    waiting = _WAIT_FOR_EACH
    if "$!" in text:  # which it may hand to a script that stops that job
        waiting = waiting.replace("_status=$?", "{ _own=$?; [ $_own = 143 ] || _status=$_own; }")
    return f"{noting}\n_status=$?; {waiting}; exit $_status"


def waiting_for_substitutions(text: str) -> str:
    """bash cannot wait for the process of a ``>(...)``. But that inherits a pipe, which closes when it has ended."""
    return f"{{ {{ {text}\n}} 109>&1 >&108 108>&- | {{ read -r _ || :; }}; exit ${{PIPESTATUS[0]}}; }} 108>&1"
