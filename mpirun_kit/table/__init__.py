"""One table of a workflow's jobs, for all its machines."""
