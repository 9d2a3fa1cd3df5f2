"""Finding and reading site files. ``launch.site`` says what one may hold."""
