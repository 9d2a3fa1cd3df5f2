"""The coordinator: one state machine, with no input or output."""
