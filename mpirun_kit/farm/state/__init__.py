"""A state folder: the journal, its owner, and what can be read from it."""
