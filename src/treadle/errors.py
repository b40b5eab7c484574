"""The errors that Treadle raises, and the place in the user's code that each one names."""

from __future__ import annotations

import linecache
import os
import sys
from typing import NamedTuple

import numpy as np

# Frames in these folders are never "the user's line".
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (__file__, np.__file__))


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {text}" if text else "")


def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def _is_helper(module: str | None) -> bool:
    return module in ("contextlib", "optree.ops", "torch") or str(module).startswith("torch.")


def user_source() -> Source | None:
    """The innermost line on the stack that is the user's own."""
    frame = sys._getframe(1)
    while is_library_file(frame.f_code.co_filename) or _is_helper(frame.f_globals.get("__name__")):
        if frame.f_back is None:
            return None
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)


def located(message: str, source: Source | None = None) -> str:
    """`message` followed by the line that it is about, by default the one now running."""
    source = source or user_source()
    return f"{message}\n  at {source}" if source else message


def how_to_install(extra: str) -> str:
    """Treadle is on no index, so a command with its name would not find it."""
    return f'In a clone of Treadle, run: pip install ".[{extra}]"'


class TreadleError(Exception):
    """The base of Treadle's own errors."""


class TraceError(TreadleError, TypeError):
    """Python did something with a traced value that cannot be compiled."""


class WrongType(TraceError):
    """Python would raise a `TypeError` for the real value too, so a `try` may catch this."""


class Limit(str):
    """The message of a run-time error that Python would not raise, so no `try` may catch it."""


class ShapeError(TreadleError, ValueError):
    """Sizes that must agree do not."""


class CheckError(TreadleError, ValueError):
    """A `td.check` failed at run time."""


class TorchCheckError(CheckError, RuntimeError):
    """One of PyTorch's own run-time checks failed in an imported graph, with PyTorch's type too."""


class UnsupportedError(TreadleError, NotImplementedError):
    """Valid code that Treadle has no implementation for."""


class FormatError(TreadleError):
    """A saved file is damaged, or comes from a newer release."""
