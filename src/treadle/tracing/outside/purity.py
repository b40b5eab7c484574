"""Which callees are known to be pure. A list of the impure ones could never be complete."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import logging
import time
import types
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from treadle.tracing.source.origins import (
    is_standard,
    is_unplaced,
    is_users_class,
    is_users_function,
    package_of,
)

# These work on whatever they are given through Python's protocols, so they can be given shadows.
_TRANSPARENT = {
    "builtins", "abc", "bisect", "cmath", "collections", "contextlib", "copy", "dataclasses",
    "enum", "fractions", "functools", "heapq", "inspect", "itertools", "json", "math", "numbers",
    "operator", "optree", "re", "statistics", "string", "struct", "textwrap", "treadle", "types",
    "typing",
}  # fmt: skip
_NUMERIC = {"numpy", "scipy", "ml_dtypes"}
_IMPURE_MODULES = (
    "numpy.random", "numpy.lib._npyio", "numpy.lib.npyio", "numpy.lib._datasource",
    "numpy.lib.format", "numpy.lib._format_impl", "scipy.io", "scipy.datasets",
)  # fmt: skip
_IMPURE_NAMES = {
    "builtins": {"breakpoint", "input", "open", "print"},
    "contextlib": {"chdir", "redirect_stderr", "redirect_stdout"},
    "numpy": {
        "fromfile", "fromregex", "fromtextfile", "genfromtxt", "get_printoptions", "geterr", "load",
        "loadtxt", "memmap", "printoptions", "rand", "randn", "save", "savetxt", "savez",
        "savez_compressed", "set_printoptions", "seterr", "tofile",
    },
    "scipy": {"load_npz", "rand", "random", "rvs", "save_npz"},
    "struct": {"pack_into"},
    "statistics": {"kde_random", "samples"},
}  # fmt: skip
WRITERS = {np.copyto, np.put, np.place, np.putmask, np.fill_diagonal, np.put_along_axis}
_WRITING = {"fill", "partition", "put", "resize", "sort", "__setitem__"}
# Methods that change their object, and may have a result too.
_CHANGING = {"add_points", "iternext", "merge", "pop", "popitem", "setdefault"}
_CHANGING |= {"__next__", "__setitem__"}
_SAMPLERS = ("scipy.stats._qmc", "scipy.stats._sampling", "scipy.stats._unuran")  # With state.
_SEEDS = {"rng", "seed", "random_state"}

# The methods by which an object is only looked at.
QUERIES = {
    "get", "items", "keys", "values", "__abs__", "__bool__", "__complex__", "__contains__",
    "__dir__", "__eq__", "__float__", "__format__", "__fspath__", "__ge__", "__getitem__",
    "__gt__", "__hash__", "__index__", "__int__", "__invert__", "__le__", "__len__", "__lt__",
    "__ne__", "__neg__", "__pos__", "__repr__", "__round__", "__str__",
}  # fmt: skip
ARITHMETIC = [
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor",
    "lshift", "rshift", "divmod",
]  # fmt: skip
_OPERATORS = {f"__{side}{name}__" for name in ARITHMETIC for side in ("", "r")}
IN_PLACE = {f"__i{name}__" for name in ARITHMETIC}
_LOGGING = ("debug", "info", "warning", "error", "exception", "critical", "log")
_OUTPUTS = (print, warnings.warn, *(getattr(logging, name) for name in _LOGGING))
_CLOCKS = [
    getattr(time, name + unit)
    for name in ("time", "perf_counter", "monotonic", "process_time")
    for unit in ("", "_ns")
]


def owner_of(function: Any) -> Any:
    """The object that a method is bound to, or None."""
    bound = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
    owner = function.__self__ if type(function) in bound else None
    return None if isinstance(owner, types.ModuleType) else owner


def module_of(x: Any) -> str:
    """Where a module, a function or a class comes from; for an instance, where its class does."""
    if type(x) is types.ModuleType:
        return x.__name__
    x = x.__func__ if type(x) is types.MethodType else x
    if type(x) is types.FunctionType:  # A decorator's wrapper claims the module of what it wraps.
        return str(x.__globals__.get("__name__", ""))
    if (owner := owner_of(x)) is not None and not getattr(x, "__module__", None):
        x = owner
    x = getattr(x, "__objclass__", x) if inspect.ismethoddescriptor(x) else x
    named = isinstance(x, type) or inspect.isroutine(x)
    x = x if named else type(x)
    is_users = isinstance(x, type) and is_users_class(x)
    if isinstance(x, type) and not is_users and is_unplaced(x):
        return ""
    return "__main__" if is_users else str(getattr(x, "__module__", None) or "")


def _package(x: Any) -> str:
    return package_of(module_of(x)).lstrip("_")


def is_ours(x: Any) -> bool:
    return _package(x) == "treadle"


def is_numeric(x: Any) -> bool:
    """Whether it is NumPy's or SciPy's."""
    return _package(x) in _NUMERIC


def is_trusted(x: Any) -> bool:
    """Whether it comes from a package that is pure but for a few known names."""
    package = _package(x)
    known = package in _TRANSPARENT or package in _NUMERIC
    return known and not module_of(x).startswith(_IMPURE_MODULES)


def is_pure(function: Any) -> bool:
    """Whether a call's result follows from its arguments, and it changes nothing else."""
    if (inner := decorated(function)) is not None and not is_pure(inner):
        return False
    if is_memoised(function) and is_numeric(function.__wrapped__):
        return is_pure(function.__wrapped__)
    if not is_trusted(function) or wraps_users_function(function):
        return False
    package, owner = _package(function), owner_of(function)
    if owner is not None and module_of(owner).startswith(_SAMPLERS):
        return False
    if getattr(function, "__name__", None) in _IMPURE_NAMES.get(package, ()):
        return False
    return package != "scipy" or isinstance(function, np.ufunc) or not _takes_a_seed(function)


def _takes_a_seed(function: Any) -> bool:
    try:
        return not _SEEDS.isdisjoint(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return False


def wraps_users_function(function: Any) -> bool:
    """Whether a library's decorator, such as `contextmanager`, made it from one of the user's."""
    if type(function) is not types.FunctionType:
        return is_memoised(function)
    inner = vars(function).get("__wrapped__")
    return not is_ours(function) and type(inner) is types.FunctionType and is_users_function(inner)


def decorated(function: Any) -> types.FunctionType | None:
    """The function that one of Python's own decorators, such as `singledispatch`, made it from."""
    if type(function) is not types.FunctionType or not is_standard(function):
        return None
    inner = vars(function).get("__wrapped__")
    return inner if type(inner) is types.FunctionType else None


def is_query(function: Any) -> bool:
    """Whether a call only looks at outside objects, so that it need not keep its place."""
    owner, name = owner_of(function), getattr(function, "__name__", "")
    if is_memoised(function) or function is logging.getLogger or name in _OPERATORS:
        return True
    if owner is not None and name in QUERIES:  # A queue's `get` takes an item away.
        return name != "get" or hasattr(type(owner), "__getitem__") or type(owner) is ContextVar
    writes = changes_its_object(function) or (isinstance(owner, np.ndarray) and name in _WRITING)
    return is_numeric(function) and is_pure(function) and not (writes or takes_steps(function))


def is_given_an_output(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call of one of NumPy's functions writes to an argument, named or not."""
    if isinstance(owner_of(function), np.ufunc) and function.__name__ == "at":
        return True
    position = getattr(function, "nin", None)
    if isinstance(owner_of(function), np.ndarray) and args:  # Its function takes the array first.
        function, args = getattr(np, function.__name__, None), (None, *args)
    if position is None and len(args) > 1 and type(function) is type(np.sum):
        position = _place_of_out(function)
    outputs = () if position is None else args[position : position + getattr(function, "nout", 1)]
    return any(x is not None for x in (kwargs.get("out"), *outputs))


@functools.cache
def _place_of_out(function: Any) -> int | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return names.index("out") if "out" in names else None


def is_for_its_effect(function: Any) -> bool:
    """Whether it is a method in Python that gives only None, and so changes something."""
    inner = function.__func__ if type(function) is types.MethodType else None
    return type(inner) is types.FunctionType and _returns_nothing(inner.__code__)


def changes_its_object(function: Any) -> bool:
    """Whether a method of Python's, NumPy's or SciPy's is known to."""
    name = getattr(function, "__name__", "")
    return name in _CHANGING or name in IN_PLACE or is_for_its_effect(function)


@functools.lru_cache(maxsize=4096)
def _returns_nothing(code: types.CodeType) -> bool:
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return False
    returned = [
        step.argval if step.opname == "RETURN_CONST" else _loaded(before, step)
        for before, step in itertools.pairwise(dis.get_instructions(code))
        if step.opname.startswith("RETURN_")
    ]
    return bool(returned) and all(x is None for x in returned)


def _loaded(before: dis.Instruction, step: dis.Instruction) -> Any:
    """The constant that an instruction finds on the stack, or else `...`."""
    return before.argval if before.opname == "LOAD_CONST" and not step.is_jump_target else ...


def takes_steps(function: Any) -> bool:
    """Whether it may belong to one of SciPy's solvers, which keep their state between calls."""
    return module_of(function).startswith(("scipy.integrate", "scipy.optimize"))


def is_memoised(function: Any) -> bool:
    return type(function) is functools._lru_cache_wrapper


def users_handlers(logger: Any) -> list[Any]:
    """The handlers that the user wrote, among those of a logger. They may do anything."""
    own = [x for x in getattr(logger, "handlers", ()) if is_users_class(type(x))]
    return own + users_handlers(logger.parent) if getattr(logger, "propagate", False) else own


def is_output(function: Any) -> bool:
    """Whether it only tells somebody something, and returns None."""
    if isinstance(owner := owner_of(function), logging.Logger | logging.LoggerAdapter):
        name = function.__name__.partition("_")[0]  # Also `warning_once` and its like.
        return name in _LOGGING and not users_handlers(getattr(owner, "logger", owner))
    return any(function is other for other in _OUTPUTS)


def is_clock(function: Any) -> bool:
    return any(function is clock for clock in _CLOCKS)


def names_the_present(given: Any) -> bool:
    """Whether NumPy would read the clock, if it made times of these."""
    if type(given) in (list, tuple):
        return any(map(names_the_present, given))
    return type(given) is str and given.lower() in ("now", "today")
