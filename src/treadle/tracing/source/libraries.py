"""Calls of the Python that other people wrote, which is converted as the user's own is.

A call that is handed traced values must be converted. One that Python could also make is converted
*on trial*. If that fails, or comes to a call with an effect, tracing starts over and leaves the
whole call to Python. A trial has made no such call by then, so no effect happens twice.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.tracing.outside import plans, proxies, purity, python_calls
from treadle.tracing.outside.script import Ref
from treadle.tracing.source import branches, failures, numba_functions, origins, state
from treadle.tracing.trace import Again, current
from treadle.tracing.tracer import Tracer

_MOST_FUNCTIONS = 100  # A trial that converts more is no piece of arithmetic.
_ARITHMETIC = {"numpy", "scipy", "math", "cmath", "numba"}
_ROUTINES = (types.FunctionType, types.BuiltinFunctionType, type(np.sum))


def _behind(real: Any) -> Any:
    """The Python function or the class to convert for a callable. None if there is none."""
    if isinstance(real, type):
        return real if origins.is_library_class(real) else None
    if (way := numba_functions.way_to_python(real)) is not None:
        return operator.attrgetter(way)(real)
    real = real.__func__ if type(real) is types.MethodType else real
    real = real if type(real) is types.FunctionType else type(real).__call__
    if type(real) is not types.FunctionType:
        return None
    is_library = origins.is_library_function(purity.decorated(real) or real)
    return real if is_library or purity.wraps_users_function(real) else None


def callee(
    function: Any, discarded: bool, in_python: Callable[..., Any], construct: Callable[..., Any]
) -> Callable[..., Any]:
    """What to call for a function that is not the user's: its conversion, or else `in_python`."""
    if (code := _behind(real := proxies.real(function))) is None:
        return in_python
    key = code if isinstance(code, type) else code.__code__

    def call(*args: Any, **kwargs: Any) -> Any:
        def convert() -> Any:
            return _convert(function, code, construct, args, kwargs)

        # Only the user's own calls are left for the native code to make.
        can_wait, trace = discarded and not python_calls.is_by_library(), current()
        is_traced = any(isinstance(x, Tracer) and not trace.can_evaluate(x.value) for x in args)
        plan = None if is_traced and not can_wait else plans.plan(function, args, kwargs)
        if plan is None or not _python_can(plan, real, can_wait):
            return convert()
        if key not in (failed := trace.world.habits.unconverted):
            promising = _is_promising(plan, real, code)
            return _on_trial(key, convert) if promising else in_python(*args, **kwargs)
        if can_wait:
            trace.world.late.excuse = f"\n{plan.name} could not be compiled: {failed[key]}"
        return in_python(*args, **kwargs)

    return call


def _is_scipy(real: Any) -> bool:
    """Whether it is one of SciPy's pure functions, which can also be run while tracing."""
    return purity.is_numeric(real) and purity.is_pure(real)


def _python_can(plan: plans.Plan, real: Any, can_wait: bool) -> bool:
    if _is_scipy(real):
        return plan.is_untraced
    can_be_early = purity.is_query(real) or plan.world.runs_once()
    return can_wait or (plan.is_untraced and can_be_early and not plan.has_local_code)


def _is_promising(plan: plans.Plan, real: Any, code: Any) -> bool:
    """Whether to try converting a call that Python could make."""
    is_inner = bool(state.context().libraries)
    if plan.objects or plan.changes or not plan.is_untraced:
        return True
    if _is_scipy(real):
        return plan.runs_users_code or (is_inner and not plan.is_constant)
    if purity.is_numeric(real):  # It draws, or it reads or writes a file.
        return False
    is_repeated = not purity.is_query(real) and not plan.world.runs_once()
    return is_inner or is_repeated or _is_arithmetic(code)


def _is_arithmetic(code: Any) -> bool:
    """Whether a function or a class looks like numerical code, by what its module imports."""
    if origins.package_of(purity.module_of(code)) in origins.FRAMEWORKS:
        return False
    for x in list(origins.namespace_of(code).values()):
        is_named = isinstance(x, types.ModuleType | np.ufunc) or type(x) in _ROUTINES
        if is_named and origins.package_of(purity.module_of(x)) in _ARITHMETIC:
            return True
    return False


def _on_trial(key: Any, convert: Callable[[], Any]) -> Any:
    trace = current()
    world, pinned = trace.world, len(trace.pinned)
    world.trials.append((key, len(world.functions) + _MOST_FUNCTIONS))
    try:
        with branches.with_fallback(world.runs_once()):
            result = convert()
        if len(trace.pinned) > pinned:
            world.give_up("it would compile again for every value")
    except Exception as error:
        if not failures.is_the_programs(error):
            world.give_up(str(error))
        raise
    finally:
        world.trials.pop()
    return result


def _convert(function: Any, code: Any, construct: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    world, context = current().world, state.context()
    if any(len(world.functions) > most for _, most in world.trials[-1:]):
        world.give_up("it calls too many functions")
    by_numba = numba_functions.way_to_python(proxies.real(function)) is not None
    if isinstance(code, type):
        adopt(code)
        run: Callable[..., Any] = functools.partial(construct, code)
    else:
        if any(context.libraries[-1:]) and not by_numba:
            numba_functions.refuse_stub(code)
        run = _shadow(function)
    with context.in_library(by_numba):
        return run(*args, **kwargs)


def adopt(cls: type, exists: bool = False) -> None:
    """Treat the objects of a library's class as the user's are. One of them `exists` already."""
    world = current().world
    if origins.is_library_class(cls):
        world.enter(world.script.constant(cls, cls.__name__))
        if cls not in world.habits.adopted:
            world.habits.adopted.add(cls)
            if exists and state.context().regions:  # Their snapshots have passed it over.
                raise Again


def _shadow(function: Any) -> Callable[..., Any]:
    """A callable as its converted Python function, bound to the shadow of its `self`."""
    world, real = current().world, proxies.real(function)
    script, ref = world.script, world.ref_of(function)
    owner = function
    if (way := numba_functions.way_to_python(real)) is not None:
        shadow = _converted(script.part(ref or script.constant(real), f"{{}}.{way}"))
        return numba_functions.as_called(real, shadow, any(state.context().libraries[-1:]))
    if type(real) is types.FunctionType:
        return _converted(ref or script.constant(real, real.__name__))
    if type(real) is not types.MethodType:
        inner = type(real).__call__
    elif ref is None:
        inner, owner = real.__func__, real.__self__
    else:
        script.guard(ref, "{0}.__func__ is {1}", inner := real.__func__)
        owner = world.value(script.part(ref, "{}.__self__"))
    adopt(type(owner), exists=True)
    return types.MethodType(_converted(script.constant(inner, inner.__name__)), owner)


def _converted(ref: Ref) -> Callable[..., Any]:
    world = current().world
    world.enter(ref)  # So that its next call is judged anew, and does not find the shadow.
    shadow: Callable[..., Any] = world.function(ref)
    return shadow
