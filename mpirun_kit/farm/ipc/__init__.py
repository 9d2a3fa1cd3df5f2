"""How the caller, the agents and the workers reach each other."""
