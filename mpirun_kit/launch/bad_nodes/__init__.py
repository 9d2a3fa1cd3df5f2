"""Finds the bad nodes of a job, plans around them, and launches again without them."""
