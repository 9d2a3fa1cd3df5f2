"""What runs on each node: the agent, and the processes in which it runs tasks."""
