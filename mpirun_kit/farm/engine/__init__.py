"""Runs the coordinator, and does its input and output."""
