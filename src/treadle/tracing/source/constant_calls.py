"""Calls of NumPy and SciPy on constants, which are made once, while tracing, where that will do."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from treadle.errors import TraceError
from treadle.graph import dtypes
from treadle.tracing import trees
from treadle.tracing.operands import lift
from treadle.tracing.outside import proxies, purity, python_calls
from treadle.tracing.outside.proxies import Proxy
from treadle.tracing.source import origins, state
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer


def is_impure(x: Any) -> bool:
    """Whether an argument is a library's function that may not give the same twice, as `rvs`."""
    if isinstance(x, Tracer) or not inspect.isroutine(real := proxies.real(x)):
        return False
    is_librarys = isinstance(x, Proxy) or purity.is_numeric(real)
    return is_librarys and not (purity.is_pure(real) or purity.is_query(real))


def settled(result: Any, function: Any, args: Any, kwargs: dict[str, Any], *others: Any) -> Any:
    """The result of a call that was made while tracing, unless every call must make its own."""
    world, given = current().world, [*args, *kwargs.values()]
    is_time = isinstance(result, np.ndarray | np.generic) and result.dtype.kind == "M"
    if is_time and purity.names_the_present(given):
        return python_calls.call(function, args, kwargs)
    if result is None and (owner := purity.owner_of(function)) is not None:
        _after_change(owner)
    is_remade = world.habits.remakes and origins.is_library_class(type(result))
    if is_remade and python_calls.is_untraced(function, args, kwargs):
        return python_calls.call(function, args, kwargs, query=not world.runs_once())
    return _own(result, [*given, *others])


def _after_change(owner: Any) -> None:
    """A method that gave nothing has changed its object. It is too late to unroll the loop."""
    try:
        state.before_change(owner)
    except (state.Unmergeable, state.Unseen) as error:
        raise TraceError(*error.args) from None


def _own(result: Any, given: list[Any]) -> Any:
    """NumPy's result. Arrays that it made are the function's own, and may be written to."""
    if isinstance(result, tuple) and hasattr(result, "_make"):
        return trees.with_items(result, (_own(x, given) for x in result))
    if type(result) in (tuple, list) and result and isinstance(result[0], np.ndarray):
        return type(result)(_own(x, given) for x in result)
    if type(result) is np.ndarray and any(
        isinstance(x, np.ndarray) and np.may_share_memory(x, result) for x in given
    ):
        return result
    if origins.is_library_class(type(result)):
        current().world.baked[id(result)] = result
    return new(result)


def new(x: Any) -> Any:
    """A result that nothing else holds. If it is an array, it can now take traced values."""
    if type(x) is np.ndarray and dtypes.is_supported(x.dtype) and x.flags.writeable:
        x = lift(x)
        x.box.frozen = None
    return x
