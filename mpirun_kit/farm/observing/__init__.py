"""Turns what the observer has recorded on a node into what a task used and what it left."""
