"""From an expression and a machine to a plan, and from a plan to a running command."""
