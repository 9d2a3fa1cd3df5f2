"""The two halves of ``check``: the probe that ranks run, and the judgement of what it saw."""
