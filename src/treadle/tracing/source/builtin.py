"""Python's own functions and list methods, for arguments that are known only at run time."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from treadle.graph import ops
from treadle.graph.dtypes import BOOL, COMPLEX128, kind
from treadle.tracing.dispatch import FUNCTIONS, traced_method
from treadle.tracing.integers import arithmetic
from treadle.tracing.integers import values as ints
from treadle.tracing.operands import PYTHON_TYPES, lift, python_number, value_of
from treadle.tracing.outside import proxies
from treadle.tracing.source import (
    branches,
    choices,
    deferred,
    failures,
    lists,
    loops,
    maths,
    mixed,
    sequences,
    standins,
    state,
    unmasked,
)
from treadle.tracing.source.functions import run_prelude
from treadle.tracing.source.generators import Yielding
from treadle.tracing.source.sequences import Generator, Indexed, Range
from treadle.tracing.source.storage import StandIn, in_any_order
from treadle.tracing.tensors import TracedTensor
from treadle.tracing.tracer import Form, Tracer, python_int


def is_dynamic(x: Any) -> bool:
    """Whether Python's own function could not be given `x`."""
    if isinstance(x, list | tuple):
        return hasattr(type(x), "__stands_for__") or any(map(is_dynamic, x))
    stands_in = isinstance(x, Generator | Indexed | Range) or hasattr(type(x), "__stands_for__")
    return stands_in or deferred.is_traced(x)


def _callee(function: Any) -> Callable[..., Any]:
    from treadle.tracing.source.calls import callee  # That module's tables are in this one.

    return callee(function)


def _len(x: Any) -> Any:
    if isinstance(x := choices.narrowed(x), proxies.Proxy) and hasattr(type(x), "__len__"):
        if proxies.remote(x).handles("__len__"):
            return proxies.remote(x).special("__len__")
        x = proxies.resolved(x)
    if isinstance(x := unmasked.data_of(x), Tracer | TracedTensor) and (x := lift(x)).ndim:
        return python_int(x.dims[0])
    if lists.is_growing(x):
        return python_int(lists.length_of(x))
    if isinstance(x, choices.Choice):
        return choices.apply(_len, x)
    if isinstance(x, StandIn):
        return x.__len__()
    if (length := traced_method(x, "__len__")) is not None:
        return length(x)
    return python_int(x.__length__()) if isinstance(x, Range) else len(x)


def _stand_in(x: Any) -> Any:
    """An object of the type that `x` would have in plain Python."""
    if isinstance(x, Tracer):
        if x.form is Form.ARRAY:
            return np.empty((0,) * x.ndim, x.dtype)
        return PYTHON_TYPES[kind(x.dtype)]() if x.weak else x.dtype.type()
    if isinstance(x, failures.Pending):
        return x.cls.__new__(x.cls)
    if isinstance(x, Generator):
        return (y for y in range(0))
    if hasattr(type(x), "__stands_for__"):
        return x.__stands_for__()
    return range(0) if isinstance(x, Range) else "" if isinstance(x, deferred.Text) else x


def _isinstance(x: Any, classes: Any) -> Any:
    def test(y: Any) -> bool:
        ours = [cls for cls in (Tracer, TracedTensor) if isinstance(y, cls)]
        return any(cls in mixed.leaves(classes) for cls in ours) or isinstance(
            _stand_in(y), classes
        )

    return choices.apply(test, x)


def _by_type(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *rest: choices.apply(lambda y: function(_stand_in(y), *rest), x)


def _of_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return choices.apply(functools.partial(function, **kwargs), *map(choices.narrowed, args))


def _complex(real: Any = 0.0, imag: Any = None) -> Any:
    if imag is None:
        value = maths.real(real) if ints.is_int(real) else maths.scalar(real)
        return python_number(ops.cast(value, dtype=COMPLEX128))
    return python_number(ops.make_complex(maths.real(real), maths.real(imag)))


def _pick(name: str, a: Any, b: Any) -> Any:
    """`min(a, b)` or `max(a, b)`, of two numbers."""
    if not deferred.is_traced((a, b)):
        return min(a, b) if name == "min" else max(a, b)
    if all(ints.is_int(x) and lift(x).dtype != BOOL for x in (a, b)):
        return ints.python(arithmetic.extreme(name, ints.of(a), ints.of(b)))
    return mixed.selected(value_of(branches.truth(b < a if name == "min" else b > a)), b, a)


def _extreme(name: str, *args: Any, **options: Any) -> Any:
    items = choices.narrowed(args[0]) if len(args) == 1 else tuple(map(choices.narrowed, args))
    if type(items) in (list, tuple) and items and not options and all(map(mixed.is_scalar, items)):
        return functools.reduce(functools.partial(_pick, name), items)
    items = items if "key" in options else in_any_order(items)
    return run_prelude("extreme", name, items, **options)


def _next(iterator: Any, *default: Any) -> Any:
    state.before_advancing(iterator)
    is_once = isinstance(iterator, sequences.Clause) and iterator.is_argument
    if is_once or (isinstance(iterator, Yielding) and iterator.is_ours and iterator.can_push):
        return run_prelude("first", iterator, *default)
    return next(iterator, *default)


def _iter(x: Any, *sentinel: Any) -> Any:
    if not sentinel and isinstance(x := loops.opened(x), Generator):
        return x
    as_it_is = sentinel or isinstance(x, Indexed) or not is_dynamic(x)
    found = None if as_it_is else sequences.indexed(x)
    return iter(x, *sentinel) if found is None else found


def _list(items: Any = ()) -> list[Any]:
    items = loops.opened(items)
    if isinstance(items, Generator | Indexed | Range | Tracer | TracedTensor | choices.Choice):
        return loops.collect(items)
    state.before_advancing(items)
    return list(items)


def _sorted(items: Any, /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    items = _list(in_any_order(items) if key is None else items)
    score: Callable[[Any], Any] = (lambda x: x) if key is None else _callee(key)
    if lists.is_growing(items):
        scores = loops.collect(
            Indexed(lists.length_of(items), lambda k: score(lists.item_at(items, python_int(k))))
        )
    else:
        scores = [score(x) for x in items]
    if not deferred.is_traced(scores) or not items:
        return [
            items[k] for k in sorted(range(len(items)), key=scores.__getitem__, reverse=reverse)
        ]
    keys = lists.widest_array(scores)[:: -1 if reverse else 1]
    order = (
        FUNCTIONS[np.lexsort](keys.T[::-1])
        if keys.ndim > 1
        else FUNCTIONS[np.argsort](keys, stable=True)
    )
    order = (keys.shape[0] - 1 - order)[::-1] if reverse else order
    rows = [lists.as_rows(items)]
    return loops.collect(
        Indexed(order.dims[0], lambda k: lists.item_at(rows, order[python_int(k)]))
    )


def _is_pushed(x: Any) -> bool:
    return isinstance(x, Generator) and x.can_push


def _is_of_container(x: Any) -> bool:
    return isinstance(x, Yielding) and any(isinstance(y, StandIn) for y in x.args[:1])


def _zip(*iterables: Any, strict: bool = False) -> Any:
    """One generator can be pushed, beside sequences."""
    iterables = tuple(map(loops.opened, iterables))
    if sum(map(_is_pushed, iterables)) > 1:  # Those of containers can be read beforehand.
        iterables = tuple(_list(x) if _is_of_container(x) else x for x in iterables)
    pushed = [k for k, x in enumerate(iterables) if _is_pushed(x)]
    others = [x for x in iterables if not _is_pushed(x)]
    sized = all(isinstance(x, Tracer | np.ndarray | list | tuple | range | Range) for x in others)
    if len(pushed) != 1 or strict or not sized:
        return sequences.zip_(*iterables, strict=strict)
    return run_prelude("zip_beside", iterables[pushed[0]], pushed[0], *others)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if _is_pushed(iterable := loops.opened(iterable)):
        return run_prelude("numbered", iterable, start)
    return sequences.enumerate_(iterable, start)


def _islice(items: Any, *bounds: Any) -> Any:
    if isinstance(items, Iterator) and not _is_pushed(items):  # It may be used again.
        return itertools.islice(items, *bounds)
    return run_prelude("islice", items, slice(*bounds))


def _map(function: Any, *iterables: Any) -> Any:
    if any(map(_is_pushed, iterables)):
        return run_prelude("map", function, _zip(*iterables))
    rows = sequences.zip_(*iterables)
    if not isinstance(rows, Indexed):
        return itertools.starmap(_callee(function), rows)
    return Indexed(rows.length, lambda k: _callee(function)(*rows.item(k)), rows.unrolls)


def _filter(function: Any, items: Any) -> Any:
    test = branches.truth if function is None else lambda x: branches.truth(_callee(function)(x))
    kept = sequences.Clause(items, lambda x: [(lambda: x, lambda: test(x))], True)
    return kept if is_dynamic(items) else iter(kept)


def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return base**exp
    return run_prelude("modular_power", *map(maths.index, (base, exp, mod)))


def _total(name: str, items: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run_prelude(name, in_any_order(items), *args, **kwargs)


def _reversed(x: Any) -> Any:
    return x.__reversed__() if isinstance(x, StandIn) else sequences.reversed_(x)


def _prelude(name: str) -> Callable[..., Any]:
    return functools.partial(run_prelude, name)


# These replace Python's own only if an argument is dynamic.
ON_DYNAMIC: dict[Any, Callable[..., Any]] = {
    len: _len,
    bool: branches.truth,
    int: maths.to_int,
    float: lambda x: python_number(maths.real(x)),
    complex: _complex,
    round: functools.partial(_of_each, maths.round_),
    pow: _pow,
    isinstance: _isinstance,
    type: _by_type(type),
    callable: _by_type(callable),
    dir: _by_type(dir),
    np.isscalar: _by_type(np.isscalar),
    hasattr: _by_type(hasattr),
    min: functools.partial(_extreme, "min"),
    max: functools.partial(_extreme, "max"),
    sum: functools.partial(_total, "sum"),
    any: functools.partial(_total, "any"),
    all: functools.partial(_total, "all"),
    range: sequences.range_,
    str: functools.partial(deferred.formatted, str),
    repr: functools.partial(deferred.formatted, repr),
    format: functools.partial(deferred.formatted, format),
    bisect.bisect_left: _prelude("bisect_left"),
    bisect.bisect_right: _prelude("bisect_right"),
    itertools.islice: _islice,
    itertools.accumulate: _prelude("accumulate"),
    itertools.pairwise: _prelude("pairwise"),
    itertools.takewhile: _prelude("takewhile"),
    np.ndenumerate: sequences.ndenumerate,
    np.fromiter: lambda items, *rest, **named: FUNCTIONS[np.fromiter](
        lists.widest_array(_list(items)), *rest, **named
    ),
    **maths.MATH,
    **standins.HEAPS,
}
ALWAYS: dict[Any, Callable[..., Any]] = {
    next: _next,
    iter: _iter,
    list: lambda items=(): standins.made(_list(items)),
    tuple: lambda items=(): tuple(_list(items)),
    sorted: lambda *args, **kwargs: standins.made(_sorted(*args, **kwargs)),
    map: _map,
    filter: _filter,
    zip: _zip,
    enumerate: _enumerate,
    reversed: _reversed,
    functools.reduce: _prelude("reduce"),
    itertools.product: sequences.product,
    itertools.count: sequences.count,
    np.ndindex: sequences.ndindex,
    **standins.CONSTRUCTORS,
}
_CHANGING = {"append", "extend", "insert", "pop", "remove", "reverse", "sort", "clear"}
_CHANGING |= {"update", "setdefault", "popitem"}


def container_method(owner: Any, name: str) -> Any:
    """A method of a list, a tuple, a dict, a set or a deque."""
    native = getattr(owner, name)
    if name in _CHANGING:
        state.before_change(owner)
    if not isinstance(owner, list | tuple):
        return standins.method(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if name == "copy":
            return standins.made(native(*args))
        if name == "extend":
            return native(_list(*args))
        if name == "sort" and isinstance(owner, list):
            owner[:] = _sorted(owner, **kwargs)
            return None
        if name in ("index", "count", "remove") and len(args) == 1 and is_dynamic((owner, args)):
            return run_prelude(name, owner, *args)
        if name in ("pop", "insert"):
            args = (*mixed.as_index(args[:1]), *args[1:])
        dynamic = lists.is_growing(owner) or (bool(args) and isinstance(args[0], Tracer))
        if dynamic and isinstance(owner, list):
            if name == "pop":
                return lists.pop(owner, *args)
            if name == "reverse":
                owner[:] = lists.sliced(owner, slice(None, None, -1))
                return None
            if name == "insert" and (isinstance(args[0], Tracer) or args[0] != 0):
                before, after = (
                    lists.sliced(owner, s) for s in (slice(args[0]), slice(args[0], None))
                )
                owner[:] = [*before, args[1], *after]
                return None
        return native(*args, **kwargs)

    return call
