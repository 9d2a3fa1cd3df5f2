"""Helpers for file systems that lag behind."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from mpirun_kit.cluster.site_files import choose_site
from mpirun_kit.errors import MpirunKitError, WrongSymlink
from mpirun_kit.expr.build import mpi, mpirun
from mpirun_kit.expr.commands import Target
from mpirun_kit.launch.api import checkrun
from mpirun_kit.process.tree import new_token

if TYPE_CHECKING:
    from logging import Logger


def runsync(logger: Logger | None = None, *, mpiimpl: Target | None = None) -> None:
    """Flush this node's file buffers, unless the site says ``sync: false``."""
    site, _ = choose_site(mpiimpl.site if mpiimpl else None, os.environ)
    if logger is not None:
        logger.info("Syncing" if site.sync else f"Not syncing: the site {site.name} does not want it")
    if site.sync:
        os.sync()


def symlink(source: str | os.PathLike[str], link: str | os.PathLike[str], logger: Logger | None = None) -> None:
    """Make ``link`` point to ``source``, in place of any file there, and read it back.

    If it reads back wrong, try once more from a compute node, and then raise ``WrongSymlink``.
    """
    source = os.fspath(source)
    link = os.fspath(link)
    if os.path.lexists(link) and not os.path.islink(link):
        with contextlib.suppress(FileNotFoundError):
            if os.path.samefile(os.path.join(os.path.dirname(link), source), link):
                raise WrongSymlink(f"A link at {link} to {source} would replace the very file it points to.")
    temporary = os.path.join(os.path.dirname(link), f".link.{new_token()}")
    try:
        os.symlink(source, temporary)
        os.replace(temporary, link)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise OSError(error.errno, f"Cannot make a link to {source}: {error.strerror}", link) from None
    if (found := _read(link)) == source:
        return
    if logger is not None:
        logger.warning("%s reads back as %r, not %r. Trying again from a compute node.", link, found, source)
    retry = "and again after a retry from a compute node"
    try:
        checkrun(mpirun(mpi(["ln", "-sfn", "--", source, os.path.abspath(link)])), logger, timeout=300)
    except MpirunKitError as error:
        retry = f"and a retry from a compute node failed ({error})"
    if (found := _read(link)) != source:
        raise WrongSymlink(
            f"{link} should point to {source!r} but reads back as {found!r}, {retry}. Tell the site's staff."
        )


def _read(link: str) -> str | None:
    try:
        return os.readlink(link)
    except OSError:
        return None
