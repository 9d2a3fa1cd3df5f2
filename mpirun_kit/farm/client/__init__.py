"""What runs on the caller's own threads, and on those that tell it what happened."""
