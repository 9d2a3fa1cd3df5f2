"""``mpiserial``: stands in for NOAA's program of that name, with its options, variables and exit status."""

import getopt
import os
import re
import sys

from mpirun_kit.cli.common import guarded
from mpirun_kit.errors import InvalidValue
from mpirun_kit.farm.cmdfile import reader, runner
from mpirun_kit.farm.cmdfile.rule import Sharing

_USAGE = """\
usage: mpiserial [OPTION...] -m FILE...    a free rank takes the next line (-j is the same)
       mpiserial [OPTION...] -M FILE...    line i runs on rank i
       mpiserial [OPTION...] [-s] WORD...  every rank runs this one shell command (put -- before its options)

  -a           stop at the first failure       -c           carry on after a failure (the default)
  -q -n -v -d  quiet, normal, verbose, debug   -S SECONDS   accepted; nothing polls

Start it once for each rank with any launcher, or alone. The exit status is the highest of the commands'.
It reads SCR_CMDFILE, SCR_PGMMODEL, SCR_IMMEDIATE_EXIT and SCR_VERBOSITY. With -m and no file, it reads cmdfile."""

_MODES = {"-m": "MPMD", "-j": "MPMD", "-M": "OLD_MPMD", "-s": "SPMD"}
_VERBOSITY = {"quiet": 0, "normal": 1, "verbose": 2, "debug": 3}


def _number(name: str, words: dict[str, int], default: int) -> int:
    text = os.environ.get(name, "").strip().lower()
    if text and text not in words and not re.fullmatch(r"-?[0-9]{1,9}", text):
        raise InvalidValue(f"{name}={text!r} is not understood. Use {', '.join(words)} or a number.")
    return words[text] if text in words else int(text or default)


def _run(argv: list[str]) -> int:
    try:
        flags, operands = getopt.gnu_getopt(argv, "acdhjmMnqsS:v")
    except getopt.GetoptError as error:
        print(f"mpiserial: {error}\n{_USAGE}", file=sys.stderr)
        return 1
    listed = os.environ.get("SCR_CMDFILE")
    mode = os.environ.get("SCR_PGMMODEL", "").strip().upper()
    if mode and mode not in _MODES.values():
        raise InvalidValue(f"SCR_PGMMODEL={mode!r} is not understood. Use SPMD, MPMD or OLD_MPMD.")
    abort = bool(_number("SCR_IMMEDIATE_EXIT", {"yes": 1, "true": 1, "no": 0, "false": 0}, 0))
    verbosity = _number("SCR_VERBOSITY", _VERBOSITY, 1)
    for flag, value in flags:
        mode = _MODES.get(flag, mode)
        abort = {"-a": True, "-c": False}.get(flag, abort)
        verbosity = {f"-{name[0]}": level for name, level in _VERBOSITY.items()}.get(flag, verbosity)
        if flag == "-S" and not re.fullmatch(r"[0-9]*\.?[0-9]+", value):
            raise InvalidValue(f"-S takes a number of seconds, not {value!r}.")
    mode = mode or ("MPMD" if listed and not operands else "SPMD")
    if ("-h", "") in flags or not (operands or (mode != "SPMD" and (listed or os.path.exists("cmdfile")))):
        print(_USAGE, file=sys.stderr)
        return 1
    size = runner.world_size()
    if mode == "SPMD":
        files = [reader.CommandFile("copy", numbers=list(range(1, size + 1)), commands=[" ".join(operands)] * size)]
    else:
        names = [*filter(None, [listed]), *operands] or ["cmdfile"]
        files = [reader.read(name, Sharing.SETTINGS if mode == "MPMD" else Sharing.NONE) for name in names]
    env = {"SCR_PGMMODEL": mode, "SCR_IMMEDIATE_EXIT": str(int(abort)), "SCR_VERBOSITY": str(verbosity)}
    env |= {"SCR_MPISERIAL_VERSION": "3.0", "SCR_ELOOP_SLEEP_USEC": "1000000"}
    summary, status = runner.run_serial(files, by_rank=mode != "MPMD", abort=abort, env=env)
    if status or verbosity > 1:
        print(summary, file=sys.stderr)
    return status


def main(argv: list[str] | None = None) -> int:
    return guarded("mpiserial", lambda: _run(sys.argv[1:] if argv is None else argv))
