"""Long-lived objects with a mailbox, and their mail."""
