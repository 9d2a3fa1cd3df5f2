"""Where ranks go: a job's hosts, and the arithmetic that lays ranks out on them."""
