"""All that is needed only to read what an earlier release stored."""
