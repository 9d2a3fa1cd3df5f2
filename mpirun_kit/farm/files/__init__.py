"""Declared files, and waits for files."""
