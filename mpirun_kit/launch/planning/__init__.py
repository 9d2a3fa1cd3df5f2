"""The steps from an expression to a plan. ``launch.planner`` is the way in."""
