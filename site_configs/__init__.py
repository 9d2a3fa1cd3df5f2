"""The bundled site files."""
