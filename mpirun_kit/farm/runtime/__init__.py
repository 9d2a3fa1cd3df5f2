"""The engine's thread, and the helpers that wait for it: for launchers, schedulers and file systems."""
