"""What a call in converted code really calls."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.errors import UnsupportedError, located
from treadle.graph import dtypes
from treadle.tracing import tensors
from treadle.tracing.dispatch import DECLINED, FUNCTIONS, TORCH, Inlined, traced_method
from treadle.tracing.draws import methods as draws
from treadle.tracing.operands import holds_tracer, lift
from treadle.tracing.outside import filters, plans, proxies, purity, python_calls, unseen
from treadle.tracing.outside.proxies import Proxy, holds_proxy
from treadle.tracing.source import (
    builtin,
    choices,
    deferred,
    failures,
    libraries,
    lists,
    maths,
    origins,
    records,
    standins,
    state,
    unmasked,
)
from treadle.tracing.source.constant_calls import before_running, is_impure, run_untraced, settled
from treadle.tracing.source.functions import converted
from treadle.tracing.source.sequences import Generator, Indexed, Range
from treadle.tracing.source.unmasked import Unmasked
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, UnknownValue

# Running these now would put a large constant in the program where a fill will do.
_FILLS = {
    np.ndarray,
    np.zeros,
    np.ones,
    np.empty,
    np.full,
    np.zeros_like,
    np.ones_like,
    np.empty_like,
    np.full_like,
}
_JOINS = {"stack", "concatenate", "concat", "vstack", "hstack", "dstack", "column_stack"}
_OF_PIECES = {*_JOINS, "array", "asarray"}
# Those whose special methods `super()` gives as they are.
_BASES = (object, dict, list, set, collections.OrderedDict)
_OF_NUMBERS = {bool, complex, float, int, len, range, round, *maths.MATH}
_WRITING_METHODS = {"fill", "sort", "put", "partition", "resize", "setfield"}


def callee(function: Any, discarded: bool = False) -> Callable[..., Any]:
    """The version of `function` that understands traced values. Its result may be `discarded`."""
    function = proxies.resolved(current().world.inside(function))
    if (method := _of_library_object(function)) is not None:
        return method
    if _is_pytorchs(function) and (found := TORCH["callee"](function, discarded)) is not None:
        return found  # type: ignore[no-any-return]
    if isinstance(function, Proxy):
        if (draw := draws.compiled(function)) is not None:
            return draw
        ref = proxies.remote(function).ref
        if type(ref.value) is types.FunctionType and origins.is_users_function(ref.value):
            # Its package has been adopted since it was read.
            return current().world.function(ref)  # type: ignore[no-any-return]
        own = proxies.member_of(function.__class__, "__call__")
        is_users = type(own) is types.FunctionType and origins.is_users_function(own)
        return function if is_users or own is None else _library(function, discarded)
    if (own := _users(function)) is not None:
        return own
    if type(function) is functools.partial:
        inner = callee(function.func, discarded)
        return functools.partial(inner, *function.args, **function.keywords)
    if isinstance(function, choices.Choice):
        return lambda *a, **k: choices.apply(
            lambda f: callee(f, discarded)(*a, **k), choices.narrowed(function)
        )
    if type(function) is types.MethodWrapperType and function.__objclass__ in _BASES:
        unbound = getattr(function.__objclass__, function.__name__)
        return functools.partial(callee(unbound), function.__self__)
    if (
        isinstance(function, types.BuiltinMethodType | types.MethodType)
        and (method := _method(function.__self__, function.__name__)) is not None
    ):
        return method
    if isinstance(function, type):
        return _constructor(function, discarded)
    if not callable(function) or issubclass(type(function), Inlined):
        return function  # type: ignore[no-any-return]
    return _library(function, discarded)


def _of_library_object(function: Any) -> Callable[..., Any] | None:
    """A library's callable object, or a method of one, if that has a traced version."""
    real = proxies.real(function)
    if (owner := purity.owner_of(real)) is None:
        return traced_special(function, "__call__")
    if traced_method(proxies.real(owner), real.__name__) is None:
        return None
    if isinstance(function, Proxy):
        world = current().world
        owner = world.value(world.script.part(proxies.remote(function).ref, "{}.__self__"))
    return traced_special(owner, real.__name__)


def traced_special(owner: Any, name: str) -> Callable[..., Any] | None:
    """A method of a library's object, if it has a traced version. That may leave it to Python."""
    if (traced := traced_method(proxies.real(owner), name)) is None:
        return None

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [owner, *args, *kwargs.values()]
        is_pure = not isinstance(owner, type) or purity.is_pure(owner)
        if is_pure and not holds_proxy(given) and not any(map(builtin.is_dynamic, given)):
            plain = owner if name == "__call__" else getattr(owner, name)
            before_running(plain, False)
            return settled(plain(*args, **kwargs), plain, args, kwargs)
        made = _numpy(traced, functools.partial(traced, owner), args, kwargs, always=True)
        if made is not DECLINED:
            return made
        writes = name == "__setitem__"
        is_pure &= name not in purity.IN_PLACE
        method = owner if isinstance(owner, type) else getattr(owner, name)
        return python_calls.call(
            method, args, kwargs, discarded=writes, query=is_pure and not writes
        )

    return call


def _is_pytorchs(function: Any) -> bool:
    if "torch" not in sys.modules:
        return False
    module = purity.module_of(real := proxies.real(function))
    own = module == "torch" or module.startswith(("torch.", "treadle.torch._source"))
    if type(real) is types.BuiltinMethodType and isinstance(real.__self__, type):
        own |= tensors.is_from_torch(real.__self__)
    return own or tensors.is_module(real) or (type(real) is type and tensors.is_from_torch(real))


def _users(function: Any) -> Callable[..., Any] | None:
    """A function, a method or a callable object of the user's, converted."""
    owner = None
    if isinstance(function, types.MethodType):
        function, owner = function.__func__, function.__self__
    elif origins.is_users_class(type(function)) and not isinstance(function, type):
        function, owner = type(function).__call__, function
    own = converted(function) if isinstance(function, types.FunctionType) else None
    return own if own is None or owner is None else types.MethodType(own, owner)


def _method(owner: Any, name: str) -> Callable[..., Any] | None:
    if isinstance(owner, Proxy):
        return None
    if isinstance(owner, dict) or type(owner) in (list, tuple, set, collections.deque):
        return builtin.container_method(owner, name)  # type: ignore[no-any-return]
    if isinstance(owner, str) and name == "format":
        return functools.partial(deferred.formatted, owner.format)
    if isinstance(owner, str) and name == "join":
        return lambda items: deferred.formatted(owner.join, builtin.ALWAYS[list](items))
    if isinstance(owner, np.ufunc) and owner in FUNCTIONS:
        return lambda *a, **k: _numpy(
            getattr(owner, name), getattr(FUNCTIONS[owner], name), a, k, name == "at"
        )
    if (
        isinstance(owner, np.ndarray | np.generic)
        and dtypes.is_supported(owner.dtype)
        and name != "tofile"
    ):

        def traced(*args: Any, **kwargs: Any) -> Any:
            return getattr(lift(owner), name)(*args, **kwargs)

        writes = name in _WRITING_METHODS
        return lambda *a, **k: _numpy(getattr(owner, name), traced, a, k, writes, owner)
    return None


def _constructor(cls: Any, discarded: bool) -> Callable[..., Any]:
    if issubclass(cls, BaseException):
        return functools.partial(failures.exception, cls)
    if issubclass(cls, np.generic):
        return lambda *args: _cast(cls, *tensors.plain(args)) if holds_tracer(args) else cls(*args)
    if cls is contextlib.suppress:
        return failures.suppressing
    if cls is np.errstate:
        return _errstate
    if cls in builtin.ALWAYS or cls in builtin.ON_DYNAMIC or _reads_items(cls):
        return _library(cls, discarded)
    if cls.__name__ == "prange" and origins.package_of(cls.__module__) == "numba":
        return callee(range)
    if not (origins.is_users_class(cls) or issubclass(cls, tuple)):
        return (
            cls if purity.is_pure(cls) and not purity.is_numeric(cls) else _library(cls, discarded)
        )
    return functools.partial(_construct, cls)


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    unseen.expose(current().world, cls)
    if type(cls).__call__ is not type.__call__:
        return _special(type(cls).__call__)(cls, *args, **kwargs)
    if cls.__new__ is object.__new__:
        made = object.__new__(cls)
    else:
        made = _special(cls.__new__, cls)(cls, *args, **kwargs)
        libraries.adopt(type(made))
    if isinstance(made, cls) and (
        cls.__init__ is not object.__init__ or cls.__new__ is object.__new__
    ):
        if cls.__init__ is object.__init__:
            return cls(*args, **kwargs)  # It says what is wrong with any arguments.
        with _converting_post_init(made):
            _special(type(made).__init__, type(made))(made, *args, **kwargs)
    return made


@contextlib.contextmanager
def _converting_post_init(x: Any) -> Iterator[None]:
    """A dataclass's `__init__` has no source, so it finds the converted method on the object."""
    cls = type(x)
    is_generated = getattr(getattr(cls.__init__, "__code__", None), "co_filename", "") == "<string>"
    if not (is_generated and hasattr(cls, "__post_init__") and cls.__dictoffset__):
        yield
        return

    def post_init(*args: Any) -> None:
        del vars(x)["__post_init__"]
        _special(cls.__post_init__)(x, *args)

    vars(x)["__post_init__"] = post_init
    yield
    vars(x).pop("__post_init__", None)


def _special(method: Any, cls: type = object) -> Any:
    """One of the methods that make an object. It runs as it is unless it can be converted."""
    if type(method) is types.FunctionType and origins.is_generated(method):
        return records.with_live_defaults(method, cls, callee)
    is_library = type(method) is types.FunctionType and origins.is_library_function(method)
    return callee(method) if is_library else _users(method) or method


def _errstate(**modes: Any) -> Any:
    refuse_error_modes(modes)
    return np.errstate(**modes)


def refuse_error_modes(modes: dict[str, Any]) -> None:
    if asked := [f"{kind}={x!r}" for kind, x in modes.items() if x in ("raise", "call", "log")]:
        problem = f"compiled code cannot notice floating-point errors, as {asked[0]} asks of NumPy"
        advice = "Test the result with np.isfinite, under np.errstate(all='ignore') if need be."
        raise UnsupportedError(located(f"{problem}. {advice}"))


def _reads_items(cls: type) -> bool:
    """Whether a class looks at the items of a list, and so must not meet a `lists.Rows` there."""
    if cls.__module__ == "itertools":
        return cls is not itertools.chain  # That only passes them on.
    return cls is frozenset


def _cast(cls: Any, x: Any) -> Any:
    if isinstance(x, choices.Choice):
        return x.__apply__(functools.partial(_cast, cls))
    made = FUNCTIONS[np.array](x, cls)
    return made if made.ndim else made[()]


def _library(function: Any, discarded: bool = False) -> Callable[..., Any]:
    """A function that is not the user's: Python's, NumPy's, Treadle's or another library's."""
    if (own := filters.version_of(proxies.real(function))) is not None:
        return own
    if _works_through_protocols(real := proxies.real(function)):
        if real.__name__ == "__init__" and type(real) is types.MethodType:
            owner = real.__self__
            real = types.MethodType(_special(real.__func__, owner.__class__), owner)
        return functools.partial(_as_it_is, real)
    discarded = discarded or (purity.is_trusted(real) and purity.is_for_its_effect(real))
    if isinstance(function, Proxy):
        return libraries.callee(function, discarded, _unknown(function, discarded), _construct)
    known = type(function).__hash__ is not None and not isinstance(function, types.MethodType)
    if known and function in builtin.ALWAYS:
        return builtin.ALWAYS[function]
    if known and function in builtin.ON_DYNAMIC:
        return functools.partial(_python, function)
    if type(function) is operator.attrgetter:
        return functools.partial(_attributes, function.__reduce__()[1])
    if type(function) is operator.methodcaller:
        return functools.partial(_call_method, *function.__reduce__())
    if isinstance(function, np.vectorize) and np.vectorize in FUNCTIONS:
        traced = functools.partial(FUNCTIONS[np.vectorize], function)
        return lambda *a, **k: _numpy(function, traced, a, k)
    if known and function in FUNCTIONS:
        always = function in _FILLS or function in purity.WRITERS
        return lambda *a, **k: _numpy(function, FUNCTIONS[function], a, k, always)
    module = purity.module_of(function)
    if module.startswith("treadle.library"):
        return lambda *a, **k: _numpy(function, function, a, k, True)
    if not purity.is_pure(function) or isinstance(purity.owner_of(function), Proxy):
        return libraries.callee(function, discarded, _unknown(function, discarded), _construct)
    if purity.is_numeric(function):
        untraced = functools.partial(run_untraced, _plain, function, discarded)
        found = libraries.callee(function, discarded, untraced, _construct)
        return lambda *a, **k: found(*tensors.plain(a), **tensors.plain(k))
    if module in ("copy", "dataclasses"):
        return functools.partial(_copying, function)
    if module.startswith(("treadle.tracing", "treadle.runtime", "treadle.api", "treadle.saving")):
        return function  # type: ignore[no-any-return]
    before_running(function, discarded)
    return functools.partial(_as_it_is, function)


def _attributes(paths: Any, x: Any) -> Any:
    found = tuple(functools.reduce(builtin.ALWAYS[getattr], path.split("."), x) for path in paths)
    return found if len(found) > 1 else found[0]


def _copying(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It may make an object of its argument's class, whose methods then run as they are."""
    for x in args[:1]:
        unseen.expose(current().world, x.__class__)
    return function(*args, **kwargs)


def _call_method(make: Any, given: Any, x: Any) -> Any:
    """An `operator.methodcaller`, from the parts that it is pickled as."""
    is_partial = isinstance(make, functools.partial)
    (name, *args), kwargs = ((*make.args, *given), make.keywords) if is_partial else (given, {})
    return callee(builtin.ALWAYS[getattr](x, name))(*args, **kwargs)


def _works_through_protocols(function: Any) -> bool:
    """Whether it is what Python generates for a record, or a mixin's method, reached by `super`."""
    if type(function) is types.MethodType:
        is_mixin = purity.module_of(function) in ("collections.abc", "_collections_abc")
        if isinstance(function.__self__, Proxy):
            return is_mixin
        function = function.__func__ if function.__name__ == "__init__" else None
    return type(function) is types.FunctionType and origins.is_generated(function)


def _as_it_is(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a pure function now, on whatever it is given."""
    given = list(map(_plain, args))
    copies = [(x, y, list(y)) for x, y in zip(args, given) if type(x) is list and x is not y]
    result = function(*given, **{name: _plain(x) for name, x in kwargs.items()})
    for original, copy, before in copies:  # Of lists that grow at run time.
        if state.differs(copy, before, copy):
            state.before_change(original)
            original[:] = copy
            result = original if result is copy else result
    if type(result) is not str or "<traced " not in result:
        return result
    # It has shown a tracer, so the text must wait for the run.
    if isinstance(text := deferred.formatted(function, *args, **kwargs), str):
        raise UnknownValue(located("Python needs the text of a value that only the run knows"))
    return text


def _unknown(function: Any, discarded: bool) -> Callable[..., Any]:
    """A function that is not known to be pure. Python calls it, unless it needs traced values."""
    real = proxies.real(function)
    query, takes_tracers = purity.is_query(real) and not discarded, _takes_tracers(real)

    def call(*args: Any, **kwargs: Any) -> Any:
        if real is np.seterr:
            refuse_error_modes(
                dict(zip(("all", "divide", "over", "under", "invalid"), args)) | kwargs
            )
        is_query = query and not purity.is_given_an_output(real, args, kwargs)
        can_wait = discarded and purity.owner_of(real) is not None
        if takes_tracers and not can_wait and not plans.is_untraced(function, args, kwargs):
            return _as_it_is(_unwrapped(function), *args, **kwargs)
        return python_calls.call(function, args, kwargs, discarded=discarded, query=is_query)

    return call


def _takes_tracers(real: Any) -> bool:
    """Whether a callable is an array library's Python, which may run on traced values as it is."""
    if isinstance(real, type):
        code = real.__init__  # type: ignore[misc]
    else:
        code = real.__func__ if type(real) is types.MethodType else real
        code = code if type(code) is types.FunctionType else type(code).__call__
    if type(code) is not types.FunctionType or "random" in purity.module_of(real):
        return False
    return origins.package_of(purity.module_of(code)) in ("numpy", "torch", "jax")


def _unwrapped(function: Any) -> Any:
    """A callable as its Python function, bound to the shadow of its `self`."""
    world, real = current().world, proxies.real(function)
    script, ref = world.script, world.ref_of(function)
    if isinstance(real, type) or ref is None:
        return real
    if type(real) is types.FunctionType:
        script.guard(ref, "{0}.__code__ is {1}", real.__code__)
        return real
    if type(real) is not types.MethodType:
        return types.MethodType(type(real).__call__, function)
    script.guard(ref, "{0}.__func__ is {1}", real.__func__)
    return types.MethodType(real.__func__, world.value(script.part(ref, "{}.__self__")))


def _python(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One of Python's functions, which runs as it is if nothing that it is given is traced."""
    if args and isinstance(args[0], deferred.Text) and function not in (str, format, isinstance):
        return _as_it_is(function, *args, **kwargs)
    if args and isinstance(args[0], Proxy):
        if function is type and len(args) == 1:
            return args[0].__class__
        if function is len:
            return builtin.ON_DYNAMIC[len](*args)
        args = (
            (proxies.iterated(args[0]), *args[1:])
            if function in (sum, min, max, any, all)
            else args
        )
    if function in _OF_NUMBERS:
        args = tensors.plain(args)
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
    if isinstance(x, type):
        unseen.expose(current().world, x)
    if type(x) in (types.BuiltinFunctionType, types.FunctionType) and x in builtin.ON_DYNAMIC:
        return callee(x)  # As `np.isscalar`, which would not know a tracer.
    return converted(x) or x if type(x) is types.FunctionType else x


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
    if tensors.plain(given) is not given:

        def bare(*args: Any, **kwargs: Any) -> Any:
            return _numpy(plain, traced, args, kwargs, always, owner)

        return tensors.through_numpy(plain, bare, args, kwargs)
    writes = purity.is_given_an_output(plain, args, kwargs)
    always = always or (not isinstance(plain, type) and any(map(is_impure, given)))
    if any(isinstance(y, Unmasked) for x in given for y in choices.parts(x)[1]):
        traced, always = functools.partial(unmasked.call, plain, traced), True
    if holds_proxy(given) and not (always or writes) and plans.is_untraced(plain, args, kwargs):
        return python_calls.call(plain, args, kwargs, query=True)
    if not (always or writes or any(map(builtin.is_dynamic, given))):
        return settled(plain(*args, **kwargs), plain, args, kwargs, owner)
    if (answer := _answer_of(plain, given)) is not None:
        traced = answer
    elif plain in _FILLS and not _is_supported(kwargs.get("dtype"), *args[1:]):
        return FUNCTIONS[np.dtype, "fill"](plain, *args, **kwargs)
    args = [_as_argument(choices.narrowed(x)) for x in args]
    if args and lists.is_growing(args[0]) and getattr(plain, "__name__", "") in _JOINS:
        args[0] = lists.to_join(args[0], plain.__name__, kwargs.get("axis", [*args, 0][1]))
    elif args and getattr(plain, "__name__", "") in _OF_PIECES:
        args[0] = lists.with_pieces_as_arrays(args[0])
    names, count = list(kwargs), len(args)
    values = [*args, *map(_as_argument, kwargs.values())]
    typed = plain in (np.array, np.asarray) and (args[1:] or kwargs.get("dtype") is not None)
    if not (typed and args and lists.is_flat(args[0])):  # Else each number is cast by itself.
        values = [lists.for_numpy(x) for x in values]
    return choices.apply(lambda *xs: traced(*xs[:count], **dict(zip(names, xs[count:]))), *values)


def _answer_of(function: Any, given: list[Any]) -> Callable[..., Any] | None:
    """A NumPy function as one of its arguments has it, if that is no plain array."""
    if purity.module_of(function).partition(".")[0] != "numpy" or function is np.full:
        return None
    for x in given:
        for y in x if type(x) in (list, tuple) else [x]:
            if not isinstance(y, Tracer | int | float) and (
                answer := traced_method(proxies.real(y), "__array_function__")
            ):
                return functools.partial(answer, y, function)
    return None


def _is_supported(*candidates: Any) -> bool:
    """Whether none of these names a dtype that cannot be compiled, such as `object`."""
    named = (x for x in candidates if isinstance(x, type | np.dtype | str | list))
    try:
        return all(dtypes.is_supported(np.dtype(x)) for x in named if x not in ("C", "F", "K", "A"))
    except TypeError:
        return True


def _as_argument(x: Any) -> Any:
    x = standins.for_numpy(x)
    if isinstance(x, Generator | Indexed):
        return builtin.ALWAYS[list](x)
    return lift(x) if isinstance(x, Range) else str(x) if isinstance(x, deferred.Text) else x
