"""Tasks, what they ask for, and which of them may start where."""
