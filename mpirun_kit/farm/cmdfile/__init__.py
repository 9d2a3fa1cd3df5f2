"""Files of shell lines."""
