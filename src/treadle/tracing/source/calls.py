"""What a call in converted code really calls."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import itertools
import logging
import random
import sys
import time
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from treadle.errors import UnsupportedError, located
from treadle.graph import dtypes
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import holds_tracer, lift
from treadle.tracing.source import builtin, choices, deferred, failures, lists, origins, state
from treadle.tracing.source.functions import converted
from treadle.tracing.source.sequences import Generator, Indexed, Range
from treadle.tracing.source.state import SideEffect
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, UnknownValue

# Running these now would put a large constant in the program where a fill will do.
_FILLS = {
    np.zeros,
    np.ones,
    np.empty,
    np.full,
    np.zeros_like,
    np.ones_like,
    np.empty_like,
    np.full_like,
}
_WRITERS = {np.copyto, np.put, np.place, np.putmask, np.fill_diagonal, np.put_along_axis}
_JOINS = {"stack", "concatenate", "concat", "vstack", "hstack", "dstack", "column_stack"}
_WRITING_METHODS = {"fill", "sort", "put", "partition", "resize", "setfield"}
_LOGGING = ("debug", "info", "warning", "error", "critical", "log")
_REPORTS = {warnings.warn, *(getattr(logging, name) for name in _LOGGING)}
_CLOCKS = {time.time, time.perf_counter, time.monotonic, time.sleep, input}


def callee(function: Any) -> Callable[..., Any]:
    """The version of `function` that understands traced values."""
    if (own := _users(function)) is not None:
        return own
    if type(function) is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, choices.Choice):
        return lambda *a, **k: choices.apply(
            lambda f: callee(f)(*a, **k), choices.narrowed(function)
        )
    if (
        isinstance(function, types.BuiltinMethodType | types.MethodType)
        and (method := _method(function.__self__, function.__name__)) is not None
    ):
        return method
    if isinstance(function, type):
        return _constructor(function)
    if not callable(function) or hasattr(type(function), "compile_count"):
        return function  # type: ignore[no-any-return]
    return _library(function)


def _users(function: Any) -> Callable[..., Any] | None:
    """A function, a method or a callable object of the user's, converted."""
    owner = None
    if isinstance(function, types.MethodType):
        function, owner = function.__func__, function.__self__
    elif origins.is_users_class(type(function)) and not isinstance(function, type):
        function, owner = type(function).__call__, function
    own = converted(function) if isinstance(function, types.FunctionType) else None
    return own if own is None or owner is None else types.MethodType(own, owner)


def _draws_numbers(owner: Any) -> bool:
    module = sys.modules.get("numpy.random")  # It is slow to import.
    return module is not None and isinstance(owner, module.Generator | module.RandomState)


def _method(owner: Any, name: str) -> Callable[..., Any] | None:
    if isinstance(owner, dict) or type(owner) in (list, tuple):
        return builtin.container_method(owner, name)  # type: ignore[no-any-return]
    if isinstance(owner, str) and name == "format":
        return functools.partial(deferred.formatted, owner.format)
    if isinstance(owner, str) and name == "join":
        return lambda items: deferred.formatted(owner.join, builtin.ALWAYS[list](items))
    if name == "rvs" or (_draws_numbers(owner) and name not in ("seed", "spawn")):
        raise SideEffect(
            located(
                "NumPy's random numbers would be drawn once, while tracing, and be the same in "
                "every call. Use td.random with a key, or pass the draws in as an argument."
            )
        )
    if isinstance(owner, logging.Logger) and name in _LOGGING:
        return functools.partial(_report, getattr(owner, name))
    if isinstance(owner, io.IOBase):
        _refuse_in_region("using a file", "Use print or td.callback.")
    if isinstance(owner, random.Random):
        _refuse_in_region("a draw from Python's `random`", "Use td.random with a key.")
    if isinstance(owner, np.ufunc) and owner in FUNCTIONS:
        return lambda *a, **k: _numpy(
            getattr(owner, name), getattr(FUNCTIONS[owner], name), a, k, name == "at"
        )
    if isinstance(owner, np.ndarray | np.generic) and dtypes.is_supported(owner.dtype):

        def traced(*args: Any, **kwargs: Any) -> Any:
            return getattr(lift(owner), name)(*args, **kwargs)

        writes = name in _WRITING_METHODS
        return lambda *a, **k: _numpy(getattr(owner, name), traced, a, k, writes, owner)
    return None


def _report(function: Any, /, *args: Any, **kwargs: Any) -> None:
    """A warning or a log record, which waits for the run if that decides anything about it."""
    if state.context().regions or deferred.is_traced(args):
        deferred.at_run_time(function, *args, **kwargs)
    else:
        function(*args, **kwargs)


def _refuse_in_region(what: str, advice: str) -> None:
    if state.context().regions:
        problem = f"{what} in a compiled loop or branch would happen only once, while tracing"
        raise SideEffect(located(f"{problem}. {advice}"))


def _constructor(cls: type) -> Callable[..., Any]:
    if issubclass(cls, BaseException):
        return functools.partial(failures.exception, cls)
    if issubclass(cls, np.generic):
        return lambda *args: _cast(cls, *args) if holds_tracer(args) else cls(*args)
    if cls is contextlib.suppress:
        return failures.suppressing
    if cls in builtin.ALWAYS or cls in builtin.ON_DYNAMIC or _reads_items(cls):
        return _library(cls)
    init = getattr(cls, "__init__", None)
    plain = type(cls).__call__ is type.__call__ and cls.__new__ is object.__new__
    if not (plain and isinstance(init, types.FunctionType) and (own := converted(init))):
        return cls

    def construct(*args: Any, **kwargs: Any) -> Any:
        own(made := object.__new__(cls), *args, **kwargs)
        return made

    return construct


def _reads_items(cls: type) -> bool:
    """Whether a class looks at the items of a list, and so must not meet a `lists.Rows` there."""
    if cls.__module__ == "itertools":
        return cls is not itertools.chain  # That only passes them on.
    return cls in (set, frozenset, collections.deque, collections.Counter)


def _cast(cls: Any, x: Any) -> Any:
    if isinstance(x, choices.Choice):
        return x.__apply__(functools.partial(_cast, cls))
    made = FUNCTIONS[np.array](x, cls)
    return made if made.ndim else made[()]


def _library(function: Any) -> Callable[..., Any]:
    """A function that is not converted: Python's, NumPy's, Treadle's, or one with no source."""
    known = type(function).__hash__ is not None and not isinstance(function, types.MethodType)
    if known and function in builtin.ALWAYS:
        return builtin.ALWAYS[function]
    if known and function in builtin.ON_DYNAMIC:
        return functools.partial(_python, function)
    if known and function in _REPORTS:
        return functools.partial(_report, function)
    if known and function in _CLOCKS:
        _refuse_in_region(f"{function.__name__}()", "Call it through td.callback.")
    if isinstance(function, np.vectorize) and np.vectorize in FUNCTIONS:
        traced = functools.partial(FUNCTIONS[np.vectorize], function)
        return lambda *a, **k: _numpy(function, traced, a, k)
    if known and function in FUNCTIONS:
        always = function in _FILLS or function in _WRITERS
        return lambda *a, **k: _numpy(function, FUNCTIONS[function], a, k, always)
    module = getattr(function, "__module__", None) or ""
    if module.startswith("treadle.library"):
        return lambda *a, **k: _numpy(function, function, a, k, True)
    if origins.package_of(module) in ("numpy", "scipy") or isinstance(function, np.ufunc):
        return functools.partial(_untraced, function)
    if module in ("copy", "dataclasses", "treadle.tracing.effects"):
        return function  # type: ignore[no-any-return]
    return functools.partial(_foreign, function)


def _foreign(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    state.context().touched.update(map(id, [getattr(function, "__self__", None), *args]))
    return function(*map(_plain, args), **{name: _plain(x) for name, x in kwargs.items()})


def _python(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One of Python's functions, which runs as it is if nothing that it is given is traced."""
    if args and isinstance(args[0], deferred.Text) and function not in (str, format, isinstance):
        return _foreign(function, *args, **kwargs)
    # What an iterator or a dict's view holds, or a key gives, is seen only by running it.
    hidden = function in (sum, min, max, any, all) and bool(args)
    hidden = hidden and ("key" in kwargs or not isinstance(args[0], Sequence | np.ndarray))
    if any(map(builtin.is_dynamic, args)) or (hidden and isinstance(args[0], Iterable)):
        return builtin.ON_DYNAMIC[function](*args, **kwargs)
    return function(*args, **kwargs)


def _plain(x: Any) -> Any:
    """An argument for code that knows nothing of the runtime's stand-ins."""
    if isinstance(x, deferred.Text):
        return str(x)
    if lists.is_growing(x):
        return type(x)(lists.expanded(x))
    return x


def _numpy(
    plain: Any,
    traced: Any,
    args: Any,
    kwargs: dict[str, Any],
    always: bool = False,
    owner: Any = None,
) -> Any:
    """A NumPy function. It runs now if nothing that it is given is traced."""
    given = [*args, *kwargs.values()]
    writes = kwargs.get("out") is not None or len(args) > getattr(plain, "nin", len(args))
    if not (always or writes or any(map(builtin.is_dynamic, given))):
        return _own(plain(*args, **kwargs), [owner, *given])
    if plain in _FILLS and not _is_supported(kwargs.get("dtype"), *args[1:]):
        return plain(*args, **kwargs)
    args = [_as_argument(choices.narrowed(x)) for x in args]
    if args and lists.is_growing(args[0]) and getattr(plain, "__name__", "") in _JOINS:
        args[0] = lists.to_join(args[0], plain.__name__, kwargs.get("axis", [*args, 0][1]))
    names, count = list(kwargs), len(args)
    values = [*args, *map(_as_argument, kwargs.values())]
    typed = plain in (np.array, np.asarray) and (args[1:] or kwargs.get("dtype") is not None)
    if not (typed and args and lists.is_flat(args[0])):  # Else each number is cast by itself.
        values = [lists.for_numpy(x) for x in values]
    return choices.apply(lambda *xs: traced(*xs[:count], **dict(zip(names, xs[count:]))), *values)


def _is_supported(*candidates: Any) -> bool:
    """Whether none of these names a dtype that cannot be compiled, such as `object`."""
    named = (x for x in candidates if isinstance(x, type | np.dtype | str | list))
    try:
        return all(dtypes.is_supported(np.dtype(x)) for x in named if x not in ("C", "F", "K", "A"))
    except TypeError:
        return True


def _as_argument(x: Any) -> Any:
    if isinstance(x, Generator | Indexed):
        return builtin.ALWAYS[list](x)
    return lift(x) if isinstance(x, Range) else str(x) if isinstance(x, deferred.Text) else x


def _untraced(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A NumPy or SciPy function that has no traced version. Its arguments may be known anyway."""

    def known(x: Any) -> Any:
        if type(x := _plain(x)) in (list, tuple):
            return type(x)(map(known, x))
        if not isinstance(x, Tracer) or not current().can_decide(x.value):
            return x
        array = x.concrete("an array").view()
        array.flags.writeable = False
        return deferred.as_form(array, x.form)

    args, kwargs = known(args), {name: known(x) for name, x in kwargs.items()}
    try:
        return _own(function(*args, **kwargs), [*args, *kwargs.values()])
    except UnknownValue:
        name = f"{getattr(function, '__module__', 'numpy')}.{getattr(function, '__name__', '')}"
        advice = "Write it with other functions, or call it through td.callback."
        raise _Untraceable(located(f"{name} cannot be compiled. {advice}")) from None


class _Untraceable(UnknownValue, UnsupportedError):
    """As an `UnknownValue`, it lets a loop be unrolled, which may make the arguments known."""


def _own(result: Any, given: list[Any]) -> Any:
    """NumPy's result. Arrays that it made are the function's own, and may be written to."""
    if isinstance(result, tuple) and hasattr(result, "_make"):
        return result._make(_own(x, given) for x in result)
    if type(result) in (tuple, list) and result and isinstance(result[0], np.ndarray):
        return type(result)(_own(x, given) for x in result)
    if type(result) is np.ndarray and any(
        isinstance(x, np.ndarray) and np.may_share_memory(x, result) for x in given
    ):
        return result
    return new(result)


def new(x: Any) -> Any:
    """A result that nothing else holds. If it is an array, it can now take traced values."""
    if type(x) is np.ndarray and dtypes.is_supported(x.dtype) and x.flags.writeable:
        x = lift(x)
        x.box.frozen = None
    return x
