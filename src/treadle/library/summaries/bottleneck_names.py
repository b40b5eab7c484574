"""Bottleneck's reductions, which libraries use in place of NumPy's where it is installed."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import python_number

_NAMES = "median nanargmax nanargmin nanmax nanmean nanmedian nanmin nanstd nansum nanvar"


def _reduce(name: str, a: Any, axis: Any = None, ddof: int = 0) -> Any:
    options = {"ddof": ddof} if name in ("nanstd", "nanvar") else {}
    result = FUNCTIONS[getattr(np, name)](a, axis=axis, **options)
    return result if result.ndim else python_number(result.value)


def _register() -> None:
    for name in _NAMES.split():
        FUNCTIONS[getattr(sys.modules["bottleneck"], name)] = functools.partial(_reduce, name)


FUNCTIONS.when_imported("bottleneck", _register)
