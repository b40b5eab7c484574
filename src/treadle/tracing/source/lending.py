"""Traced arrays whose contents are known, lent to a function that runs while tracing.

It gets copies, since all programs share a constant and code in C may ignore that one is read-only.
What it writes to them is then written to the traced arrays.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import UnsupportedError, located
from treadle.graph.dtypes import Array
from treadle.tracing.operands import lift
from treadle.tracing.outside.exports import as_form
from treadle.tracing.outside.loans import forbid_writes
from treadle.tracing.outside.plans import name_of
from treadle.tracing.outside.purity import owner_of
from treadle.tracing.outside.within import Within
from treadle.tracing.tracer import Tracer


class _Loan(NamedTuple):
    owner: Tracer
    contents: Array
    copy: Array


class Lent:
    def __init__(self) -> None:
        self.loans: dict[object, _Loan] = {}

    def array(self, x: Tracer) -> Any:
        """It is read-only, since a write through a view that the function returns would be lost."""
        if (key := (id(x), x.value)) not in self.loans:
            contents = x.concrete("an array")
            self.loans[key] = _Loan(x, contents, np.array(contents))
            self.loans[key].copy.flags.writeable = False
        return as_form(self.loans[key].copy, x.form)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            result = function(*args, **kwargs)
        except ValueError as error:
            calls_back = any(map(callable, (*args, *kwargs.values())))  # It must not do so twice.
            if not self.loans or calls_back or "read-only" not in str(error):
                raise
            result = self._writing(function, args, kwargs)
        for x, contents, copy in self.loans.values():
            if copy.tobytes() != contents.tobytes():
                x[...] = lift(copy.copy())
            result = _replaced(result, copy, x)
        kept = Within([result, owner_of(function)] if self.loans else [])
        for x, _, copy in self.loans.values():
            if kept.has(copy):
                forbid_writes(x, name_of(function))
        return result

    def _writing(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The call again from the start, for a function that has asked to write."""
        for x, contents, copy in self.loans.values():
            copy.flags.writeable = True
            copy[...] = contents
            copy.flags.writeable = not x.read_only
        result = function(*args, **kwargs)
        copies = [loan.copy for loan in self.loans.values()]
        for part in result if isinstance(result, tuple) else [result]:
            is_array = type(part) is np.ndarray and all(part.base is not x for x in copies)
            if not (is_array or part is None or np.isscalar(part)):
                problem = f"{name_of(function)} gives something that may write to a traced array"
                raise UnsupportedError(located(f"{problem}. Write to the array by its indices."))
        return result


def _replaced(result: Any, copy: Array, x: Tracer) -> Any:
    if type(result) is tuple:
        return tuple(x if part is copy else part for part in result)
    return x if result is copy else result
