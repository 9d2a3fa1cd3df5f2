"""The coordinator and its parts: one state machine, with no clock, thread, file or user's code."""
