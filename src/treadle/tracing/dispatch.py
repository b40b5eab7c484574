"""The table through which tracing reaches the library, which fills it when it is imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# NumPy's functions and ufuncs, each with the version to call while tracing.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
