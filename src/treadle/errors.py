"""The errors that Treadle raises, and the place in the user's code that each one names."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import numpy as np

# Frames in these folders are never "the user's line".
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (__file__, np.__file__))
BLOCK = ".<block>"  # How the qualified name of a converted block's function ends.


class Source(NamedTuple):
    """A line of the user's code, or of an installed library that it calls."""

    file: str
    line: int
    caller: Source | None = None  # For a library's line, the one that called its function.

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {text}" if text else "")

    def with_callers(self) -> str:
        """The user's own line, and then those that lead from it to this one."""
        return str(self) if self.caller is None else f"{self.caller.with_callers()}\n  in {self}"


@functools.lru_cache(maxsize=4096)  # It is asked of every frame, for every node.
def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def _is_helper(module: str | None) -> bool:
    return module in ("contextlib", "optree.ops", "torch") or str(module).startswith("torch.")


def user_source() -> Source | None:
    """The innermost line on the stack that is not Treadle's or NumPy's."""
    return source_at(sys._getframe(1))


def source_at(frame: FrameType | None, inside: str | None = None) -> Source | None:
    """The same from a frame outwards, passing over the function of the block named `inside`."""
    while frame is not None:
        code = frame.f_code
        if is_library_file(code.co_filename) or _is_helper(frame.f_globals.get("__name__")):
            if inside is not None and code.co_name == "call_traced":
                return None
        elif inside and inside.startswith(code.co_qualname):
            inside = inside if code.co_qualname.endswith(BLOCK) else ""
        else:
            break
        frame = frame.f_back
    if frame is None:
        return None
    if "-packages" not in code.co_filename:
        return Source(code.co_filename, frame.f_lineno)
    block = code.co_qualname if code.co_qualname.endswith(BLOCK) else ""
    return Source(code.co_filename, frame.f_lineno, _caller_of(frame, block))


class _Callers(threading.local):
    known: dict[FrameType, Source | None] | None = None  # Of the open frames, outermost first.


_callers = _Callers()


@contextlib.contextmanager
def remembering_callers() -> Iterator[None]:
    """For a trace, which asks for the same long chain of a library's callers at every node."""
    outer, _callers.known = _callers.known, {}
    try:
        yield
    finally:
        _callers.known = outer


def _caller_of(frame: FrameType, block: str) -> Source | None:
    known = _callers.known
    if known is None or frame.f_code.co_flags & inspect.CO_GENERATOR:  # Its caller may change.
        return source_at(frame.f_back, block)
    if frame not in known:
        known[frame] = source_at(frame.f_back, block)
    while next(reversed(known)) is not frame:  # Those have returned.
        known.popitem()
    return known[frame]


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
