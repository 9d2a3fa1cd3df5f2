"""The names that scripts take from ``produtil.mpiprog``."""

from mpirun_kit.errors import ComplexProgInput, MPIProgSyntaxError, NotSerialProg
from mpirun_kit.expr.ranks import MPIRank
from mpirun_kit.expr.ranks import MPIRanks as MPIRanksBase

__all__ = ["ComplexProgInput", "MPIProgSyntaxError", "MPIRank", "MPIRanksBase", "NotSerialProg"]
