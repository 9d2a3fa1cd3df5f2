"""Commands and sets of ranks as frozen values, which know nothing of the machine."""
