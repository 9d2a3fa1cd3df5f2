"""Decides whether an earlier run's result can be reused."""
