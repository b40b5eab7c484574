"""Treadle compiles NumPy code, with its loops and branches, to one native function."""

from treadle.errors import (
    CheckError,
    FormatError,
    ShapeError,
    TraceError,
    TreadleError,
    UnsupportedError,
)
