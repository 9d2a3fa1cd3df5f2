"""The built-in plugins. They use only what ``mpirun_kit.plugin`` offers to any other."""
