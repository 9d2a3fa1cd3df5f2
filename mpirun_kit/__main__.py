"""``python -m mpirun_kit`` is the ``mpirun-kit`` command."""

from mpirun_kit.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
