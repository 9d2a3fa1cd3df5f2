"""From a call to a task: its checks, its pickles, its key and its digest. Callers and workers both run this."""
