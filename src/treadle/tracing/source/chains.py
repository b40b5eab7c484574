"""Saying which library function could not be compiled, and how the user's code came to it."""

from __future__ import annotations

import os
import re
from traceback import walk_tb
from types import FrameType

from treadle.errors import BLOCK, Source, TreadleError
from treadle.tracing.source import origins
from treadle.tracing.tracer import UnknownValue


def _name(frame: FrameType) -> str:
    """A function's name, without the private module that it may be kept in."""
    module = re.sub(r"\._\w+$", "", str(frame.f_globals.get("__name__", "")))
    return f"{module}.{frame.f_code.co_qualname.removesuffix(BLOCK)}"


def underlying(error: Exception) -> Exception:
    """The refusal of a traced value, where code in C has raised an error of its own for that."""
    hidden = error.__cause__ or error.__context__
    is_numpys = type(error) is ValueError and "setting an array element" in str(error)
    if (is_numpys or type(error) is SystemError) and isinstance(hidden, Exception):
        found = underlying(hidden)
        if isinstance(found, UnknownValue):
            return found.with_traceback(error.__traceback__)
    return error


def add_chain(error: Exception) -> None:
    """Add the calls that led to an error in a library's code, and the way out."""
    chain: list[tuple[FrameType, int]] = []
    for frame, line in walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if origins.is_users_file(file, frame.f_globals.get("__name__")):
            chain = [(frame, line)]
        elif chain and origins.is_library_code(file, frame.f_globals.get("__name__")):
            chain.append((frame, line))
    if len(chain) < 2:
        return
    (own, line), *inner = chain
    first = next((_name(x) for x, _ in inner if "<" not in _name(x)), _name(inner[0][0]))
    lines = ["These calls lead there:", f"  at {Source(own.f_code.co_filename, line)}"]
    lines += [f"  in {_name(x)}, {os.path.basename(x.f_code.co_filename)}:{n}" for x, n in inner]
    lines.append(f"Call {first} through td.callback, or outside the compiled function.")
    if isinstance(error, TreadleError):
        error.args = ("\n".join([f"{first} cannot be compiled: {error}", *lines]),)
    else:
        error.add_note("\n".join([f"This came up while {first} was compiled.", *lines]))
