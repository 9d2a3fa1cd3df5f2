"""Compares a run's tasks with the records of earlier formats."""
