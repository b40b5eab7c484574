"""Conversion of Python's own statements, so that they compile when they depend on traced values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.tracing.trace import current


def convert(function: Callable[..., Any]) -> Callable[..., Any]:
    """The version of a user's function to call while tracing."""
    if hasattr(function, "__code__"):
        current().functions[getattr(function, "__func__", function)] = None
    return function
