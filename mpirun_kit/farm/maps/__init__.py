"""The items of a map: reading, sending, storing and resuming them."""
