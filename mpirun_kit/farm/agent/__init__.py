"""The process on each node that starts tasks and reports how they end."""
