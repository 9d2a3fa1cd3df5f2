"""Options that several commands take."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from mpirun_kit.errors import InvalidValue

if TYPE_CHECKING:
    from mpirun_kit.process.watch import Watch


def parser_for(command: str, description: str, usage: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"mpirun-kit {command}", usage, description, allow_abbrev=False)


def add_machine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--launcher", metavar="L", help="a launcher's name, in place of detection")
    parser.add_argument("--site", metavar="S", help="a site's name or file, in place of detection")


def add_watch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", metavar="T", help="judge the work after T without progress")
    parser.add_argument("--on-hang", choices=("warn", "kill"), help="what to do when it is hung (default: warn)")
    parser.add_argument("--stall", metavar="T", help="treat busy work as hung after T without progress")
    parser.add_argument("--watch-file", action="append", metavar="F", help="a file whose growth is progress")


def watch_from(options: argparse.Namespace) -> Watch | None:
    if options.watch is None:
        if options.on_hang or options.stall or options.watch_file:
            raise InvalidValue("--on-hang, --stall and --watch-file need --watch T, the time without progress.")
        return None
    from mpirun_kit.process.watch import Watch

    return Watch(options.watch, on_hang=options.on_hang or "warn", stall=options.stall, files=options.watch_file or ())
