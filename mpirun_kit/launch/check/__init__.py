"""Launches a probe in place of each program, and compares what it sees with what was asked."""
