"""Decides whether a launch succeeded and, if not, which rank failed first and why."""
