"""What this process runs on: its job, the size of the nodes, and the launchers at hand."""
