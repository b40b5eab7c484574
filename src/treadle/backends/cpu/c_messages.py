"""A failure's message in pieces for C's `printf`."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import string
from collections.abc import Iterator

from treadle.backends.artifact import Check
from treadle.graph.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from treadle.loops import code
from treadle.loops.code import Reg

_FLOAT_FORM = re.compile(r"[+]?\d*(\.\d+)?[efg]")  # What Python and C spell alike.


def pieces(site: Check, words: Reg) -> Iterator[tuple[str, Reg | None]]:
    """Each format, with the one number that it takes. `words` describes the check's details."""
    starts = [0, *itertools.accumulate(1 + x.rank for x in site.details)]
    automatic = itertools.count()
    for text, field, form, _ in string.Formatter().parse(_message(site)):
        text = text.replace("%", "%%")
        if field is None:
            yield text, None
            continue
        k = int(field) if field.isdigit() else -1 if field else next(automatic)
        dtype = site.details[k].dtype
        if (
            k < 0
            or site.details[k].rank
            or not (dtype.kind in "biu" or dtype in (FLOAT32, FLOAT64))
        ):
            yield text + "...", None
            continue
        number = code.pointer_to(words[starts[k]], dtype)[0]
        if form and _FLOAT_FORM.fullmatch(form):
            yield f"{text}%{form}", code.cast(number, FLOAT64)
        elif dtype.kind == "f":
            yield text + "%g", code.cast(number, FLOAT64)
        else:
            yield text + ("%llu" if dtype == UINT64 else "%lld"), code.cast(number, INT64)
    if site.source is not None:
        file = os.path.basename(site.source.file).strip("<>").replace("%", "%%")
        yield f" ({file}:{site.source.line})", None


def _message(site: Check) -> str:
    failure = site.failure
    if failure.message is not None:
        name = getattr(failure.error, "__name__", "Error")
        return f"{name}: {failure.message}" if failure.message else name
    with contextlib.suppress(Exception):
        if not site.details:  # It depends on nothing, so its text can be had now.
            error = failure.error()
            return f"{type(error).__name__}: {error}".replace("{", "{{").replace("}", "}}")
    return "an exception was raised"
