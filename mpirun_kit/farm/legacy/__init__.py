"""The names and forms in what earlier releases stored."""
