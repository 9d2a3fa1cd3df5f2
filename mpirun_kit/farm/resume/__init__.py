"""What became of each task, and whether an earlier run's result serves."""
