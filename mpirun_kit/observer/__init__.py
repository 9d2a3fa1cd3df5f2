"""The observer: a small C library, loaded through LD_PRELOAD, that sees what cannot be seen from outside a process."""
