"""Decides from one round of observations whether a job is working. Pure."""

from typing import Literal

Verdict = Literal["progressing", "busy", "hung", "stalled", "unknown"]
