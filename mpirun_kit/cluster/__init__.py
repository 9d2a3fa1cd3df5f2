"""The machine that a job is on: its site, its scheduler, its launchers and its MPI libraries."""
