"""Decides whether a running job is still working."""
