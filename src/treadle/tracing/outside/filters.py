"""`warnings.catch_warnings` where Python cannot enter it once for the whole call.

Native code issues no warnings. So the filters are put around each call of Python in the block.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treadle.errors import UnsupportedError, located
from treadle.tracing.source import state
from treadle.tracing.trace import current

_SETTERS = (warnings.simplefilter, warnings.filterwarnings)


def version_of(function: Any) -> Callable[..., Any] | None:
    """What to call for one of the functions of `warnings`, if not Python's own."""
    context = state.context()
    if function is warnings.catch_warnings:
        is_needed = context.filters or context.libraries or not current().world.runs_once()
        return _block if is_needed else None
    is_setter = context.filters and any(function is setter for setter in _SETTERS)
    return functools.partial(_add, function) if is_setter else None


@contextlib.contextmanager
def _block(*, record: bool = False, action: Any = None, **options: Any) -> Iterator[None]:
    if record:
        raise UnsupportedError(located("warnings cannot be recorded here"))
    context = state.context()
    context.filters.append((len(context.regions), []))
    try:
        with warnings.catch_warnings():  # For the Python that runs while tracing.
            if action is not None:
                _add(warnings.simplefilter, action, **options)
            yield
    finally:
        context.filters.pop()


def _add(setter: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    context, given = state.context(), inspect.signature(setter).bind(*args, **kwargs).arguments
    depth, added = context.filters[-1]
    if given["action"] == "error" and issubclass(RuntimeWarning, given.get("category", Warning)):
        problem = "compiled code issues no floating-point warnings, so none can become an error"
        raise UnsupportedError(located(f"{problem}. Test the result with np.isfinite."))
    if len(context.regions) > depth:
        problem = "a compiled loop or branch cannot change the filters of warnings around it"
        raise state.Unmergeable(located(problem))
    if "lineno" in given:  # It may have been read from another filter, as a live number.
        given["lineno"] = operator.index(given["lineno"])
    added.append(functools.partial(setter, **given))
    added[-1]()


def _under(filters: Sequence[Callable[[], None]], function: Callable[..., Any], given: Any) -> Any:
    with warnings.catch_warnings():
        for add in filters:
            add()
        return function(given)


def around(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function under the filters of the blocks that are open now."""
    filters = [add for _, added in state.context().filters for add in added]
    return functools.partial(_under, filters, function) if filters else function
