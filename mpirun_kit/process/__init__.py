"""Starting, waiting for, watching and stopping trees of processes."""
