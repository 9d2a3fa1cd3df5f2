"""What passes between the farm's threads and processes, and how."""
