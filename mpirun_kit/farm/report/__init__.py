"""Reads a state folder for people: status, results, the report and the console."""
