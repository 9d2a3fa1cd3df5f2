"""The step of ``pip install`` that compiles the observer. Where it cannot, the kit is installed without one."""

import os
import re
import shlex
import shutil
import subprocess

from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

_FLAGS = ("-shared", "-fPIC", "-O2", "-std=gnu11", "-fvisibility=hidden", "-Wl,-Bsymbolic-functions")
_FEWER_PAGES = "-Wl,-z,noseparate-code"  # every program pays for each
_OF_LIBC = re.compile(r"linux-|ld[-6]|lib(c|dl)\.so")


class BuildObserver(build_ext):
    """Compiles the observer. It is loaded into users' programs, so it gets no flag of Python's and only libc."""

    def get_ext_filename(self, name: str) -> str:
        return os.path.join(*name.split(".")) + ".so"

    def build_extension(self, extension: Extension) -> None:
        target = self.get_ext_fullpath(extension.name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        named = shlex.split(os.environ.get("CC") or shutil.which("gcc") or "cc")
        for compiler in (named, ["/usr/bin/gcc"]):  # Cray's cc would link MPI in, and Intel's its own libraries
            try:
                subprocess.run([*compiler, *_FLAGS, _FEWER_PAGES, *extension.sources, "-o", target, "-ldl"], check=True)
                needed = subprocess.run(["ldd", target], capture_output=True, text=True, check=True).stdout
            except (OSError, subprocess.CalledProcessError):
                break
            if all(_OF_LIBC.match(os.path.basename(line.split()[0])) for line in needed.splitlines()):
                return
        if os.path.exists(target):
            os.remove(target)
        raise CompileError("there is no C compiler that can build the observer")
