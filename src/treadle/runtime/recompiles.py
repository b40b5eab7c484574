"""Saying once why a function compiles again for every value of a float or an array."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence

import numpy as np

from treadle.errors import Source, located, user_source
from treadle.runtime.signature import Traced
from treadle.tracing.outside.world import Habits

_PATIENCE = 3  # A setting that takes fewer values than this is worth a program for each.


class Recompiles:
    def __init__(self) -> None:
        self._reasons: collections.Counter[str] = collections.Counter()
        self._has_warned = False

    def note(self, name: str, programs: Sequence[Traced], habits: Habits, reason: str) -> None:
        """A function has made the last of these programs, for this reason."""
        self._reasons[reason] += 1
        if self._has_warned or (why := self._why(programs, habits, reason)) is None:
            return
        self._has_warned = True
        file, line, _ = user_source() or Source("", 0)
        message = f"{name} compiles again for every value of {why}"
        warnings.warn_explicit(message, RuntimeWarning, file, line)

    def _why(self, programs: Sequence[Traced], habits: Habits, reason: str) -> str | None:
        for parameter in programs[-1].parameters:
            if parameter.pinned is not None and parameter.dtype.kind in "fc":
                alike = (x for p in programs for x in p.parameters if x.name == parameter.name)
                values = {np.asarray(x.pinned).tobytes() for x in alike if x.pinned is not None}
                if len(values) >= _PATIENCE:
                    advice = "Use NumPy's functions on it, or td.callback."
                    why = f"{parameter.name}, since Python needs that value while tracing. {advice}"
                    return located(why, habits.pinned_at.get(parameter.name))
        is_outside = reason.endswith(" has changed") and self._reasons[reason] >= _PATIENCE - 1
        if is_outside and habits.fixed_because:
            why = "since it can be traced only with the values from outside as constants"
            return f"{reason.removesuffix(' has changed')}, {why}:\n{habits.fixed_because}"
        return None
