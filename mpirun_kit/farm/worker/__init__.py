"""The processes in which users' functions and actors run."""
