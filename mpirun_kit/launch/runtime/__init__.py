"""Running a plan. ``launch.running`` is the way in."""
