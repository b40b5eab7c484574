"""Calls of NumPy and SciPy that are not traced. Each is made now, or else in every call."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import TraceError, UnsupportedError, located
from treadle.graph import dtypes
from treadle.tracing import trees
from treadle.tracing.operands import lift
from treadle.tracing.outside import plans, proxies, purity, python_calls
from treadle.tracing.outside.proxies import Proxy, holds_proxy
from treadle.tracing.source import chains, choices, deferred, failures, lists, origins, state
from treadle.tracing.source.lending import Lent
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, UnknownValue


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
    if is_remade and plans.is_untraced(function, args, kwargs):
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


def before_running(function: Any, discarded: bool) -> None:
    """A method is about to run as it is. If it looks as if it changes its object, say so."""
    owner = purity.owner_of(function)
    is_object = owner is not None and not isinstance(owner, type)
    if is_object and (discarded or purity.changes_its_object(function)):
        state.before_change(owner)


def run_untraced(
    plain: Callable[[Any], Any], function: Any, discarded: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """A NumPy or SciPy function that has no traced version. Its arguments may be known anyway.

    `plain` makes an argument fit for code that knows nothing of stand-ins.
    """
    if any(type(x) is choices.Choice and not choices.holds_numbers(x) for x in args):
        return choices.apply(
            lambda *each: run_untraced(plain, function, discarded, *each, **kwargs), *args
        )
    given = [*args, *kwargs.values()]
    has_state = isinstance(function, type) and purity.takes_steps(function)
    has_state |= any(map(is_impure, given))
    is_live = has_state or holds_proxy(given) or any(map(_is_live, given))
    plan = plans.plan(function, args, kwargs) if is_live else None
    if plan is not None and plan.is_untraced and not plan.has_local_code:
        writes = discarded or kwargs.get("output") is not None
        writes |= purity.changes_its_object(real := proxies.real(function))
        writes |= purity.is_given_an_output(real, args, kwargs)
        # An object that the traced code has made is handed over as a copy, which a query drops.
        is_made = getattr(function, "__name__", "") == "__init__"
        writes |= bool(plan.objects) and (is_made or plan.world.runs_once())
        query = not (writes or has_state or plan.runs_users_code)
        if query or discarded or plan.world.runs_once():
            return python_calls.call(function, args, kwargs, discarded=discarded, query=query)

    lent = Lent()

    def known(x: Any) -> Any:
        if type(x := plain(x)) in (list, tuple):
            return type(x)(map(known, x))
        if type(x) is types.FunctionType and not isinstance(function, type):
            return functools.wraps(x)(lambda *a, **k: answer(x(*a, **k)))
        if type(x) is np.ndarray and not x.flags.writeable and dtypes.is_supported(x.dtype):
            x = lift(x)
        if not isinstance(x, Tracer) or not current().can_evaluate(x.value):
            return x
        return lent.array(x)

    def answer(x: Any) -> Any:
        """Code in C may not notice that it has failed to read what a function gave it."""
        if deferred.is_traced(x := known(x)):
            raise UnknownValue
        return x

    before_running(function, discarded)
    traced, args, kwargs = (args, kwargs), known(args), {k: known(x) for k, x in kwargs.items()}
    try:
        made = lent.call(function, args, kwargs)
        return settled(made, function, *traced, *args, *kwargs.values())
    except RuntimeError as error:
        is_plain = not deferred.is_traced(given) and not any(map(callable, given))
        if type(error) is not RuntimeError or not is_plain:
            raise
        raise failures.raised(error) from None  # It is Python's too, if this branch ever runs.
    except (UnknownValue, ValueError, SystemError, TypeError) as error:
        is_compiled = type(getattr(function, "__func__", function)) is not types.FunctionType
        kinds = (TypeError, ValueError) if inspect.isbuiltin(function) else (TypeError,)
        is_declined = type(error) in kinds and is_compiled and deferred.is_traced(args)
        if not (is_declined or isinstance(chains.underlying(error), UnknownValue)):
            raise
        module = getattr(function, "__module__", None) or purity.module_of(function)
        name = f"{module}.{getattr(function, '__name__', '')}"
        advice = "Write it with other functions, or call it through td.callback."
        raise _Untraceable(located(f"{name} cannot be compiled. {advice}")) from None


def _is_live(x: Any) -> bool:
    """Whether it is a float or an array that may differ in every call: no use to guard."""
    if type(x) in (list, tuple):
        return any(map(_is_live, x))
    is_int = isinstance(x, Tracer) and not x.ndim and dtypes.kind(x.dtype) in "biu"
    return isinstance(x, lists.Rows) or (
        isinstance(x, Tracer) and not is_int and x.value.data is None
    )


class _Untraceable(UnknownValue, UnsupportedError):
    """As an `UnknownValue`, it lets a loop be unrolled, which may make the arguments known."""
