"""The two ways into converted code: a whole trace, and a function called during one."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from traceback import walk_tb
from typing import Any

from treadle.errors import BLOCK, located
from treadle.graph import sizes
from treadle.tracing import trees
from treadle.tracing.outside import proxies
from treadle.tracing.source import catching, chains, failures, lists, origins, recursion, state
from treadle.tracing.source.calls import callee
from treadle.tracing.trace import current
from treadle.tracing.tracer import UnknownValue

_MOST_LISTED = 256  # A list of a known length up to this is given back item by item.


def convert(function: Callable[..., Any]) -> Callable[..., Any]:
    """The version of a user's function to call while tracing."""
    adopt(function)
    return lambda *args, **kwargs: _listed(callee(function)(*args, **kwargs))


def adopt(function: Any) -> None:
    """A function that is handed to Treadle is the user's, even if pip installed its project."""
    while type(function) in (functools.partial, types.MethodType):
        function = function.func if type(function) is functools.partial else function.__func__
    function = proxies.real(function)
    function = function if type(function) is types.FunctionType else type(function).__call__
    if type(function) is types.FunctionType:
        origins.adopt_package(function)


def convert_body(function: Callable[..., Any]) -> Callable[..., Any]:
    """`convert`, for a function that `td.scan` or its kin traces once and runs many times."""

    def call(*args: Any) -> Any:
        snapshot = state.Snapshot([function])
        result = convert(function)(*args)
        if state.context().exits and current().journals[-1].before:
            raise state.ChangesState(located("a `try` is around this function's writes"))
        for key in snapshot.restore():
            raise state.ChangesState(
                located(
                    f"this function changes {snapshot.describe(key)}, but Python runs it only "
                    "while tracing. Return the new value, or use Python's own `for` or `if`."
                )
            )
        return result

    return call


def _is_whole(x: Any) -> bool:
    return lists.is_growing(x) or state.context().is_outside(x)


def _listed(result: Any) -> Any:
    """A result in which lists of a known length are pytrees again."""
    leaves, structure = trees.flatten(result, _is_whole)
    known = [
        lists.is_growing(x)
        and not state.context().is_outside(x)
        and sizes.static([n := lists.length_of(x)])
        and sizes.at_least(_MOST_LISTED, n)
        for x in leaves
    ]
    if not any(known):
        return result
    return structure.unflatten(
        type(x)(lists.expanded(x)) if k else x for x, k in zip(leaves, known)
    )


def call_traced(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Trace a whole call."""
    try:
        return proxies.resolved(convert(function)(*args, **kwargs))
    except (failures.Unreachable, failures.Pending) as error:
        failures.defer(error)
        return None
    except Exception as error:
        if not catching.is_programs(error):
            recursion.before_refusing()
            state.before_refusing()
        # What Python would have done before it raised must still be done.
        if current().world.has_done_something() and failures.defer(error):
            return None
        cause = chains.underlying(error)
        cause.__traceback__ = _as_written(cause.__traceback__)
        if isinstance(cause, UnknownValue):
            _note_missing_source(cause)
        if not failures.is_the_programs(cause):
            chains.add_chain(cause)
        if cause is not error:
            raise cause from None
        raise


def _note_missing_source(error: UnknownValue) -> None:
    """An `if` or `while` that would compile from a file fails without one: say that this is why."""
    missing = state.context().without_source
    running = [frame.f_code for frame, _ in walk_tb(error.__traceback__) if frame.f_code in missing]
    if running:
        error.add_note(
            f"The source of `{running[-1].co_qualname}` was not found, so its loops and branches "
            "were not compiled. Define it in a file or a notebook "
            "cell, and reload its module if the file has changed."
        )


def _as_written(traceback: types.TracebackType | None) -> types.TracebackType | None:
    """A traceback with one frame for each of the user's calls, and none of the conversion's."""
    kept: list[types.TracebackType] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if code is call_traced.__code__:
            kept.clear()  # What follows was saved by `failures.with_stack`, and is whole.
        elif not code.co_filename.startswith(state.FOLDERS):
            if code.co_qualname.endswith(BLOCK):
                owner = code.co_qualname.removesuffix(BLOCK)
                names = [x.tb_frame.f_code.co_qualname.removesuffix(BLOCK) for x in kept]
                del kept[max((k for k, x in enumerate(names) if x == owner), default=len(kept)) :]
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = types.TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
