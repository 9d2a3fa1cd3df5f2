"""Reads shell text: its commands, its words, and the files that it would run."""
