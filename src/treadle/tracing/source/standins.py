"""When a container is Python's own, and when a class of `containers` stands in for it.

Every container starts as Python's own, and the place in the source that made it is noted. If it
turns out to need more, as a dict does that is given a key from data, tracing starts over, and that
place makes stand-ins. So a container is never converted while it has names, and they stay right.
"""

from __future__ import annotations

import array
import collections
import functools
import heapq
import sys
from collections.abc import Iterator
from typing import Any

from treadle.errors import located
from treadle.graph.dtypes import INT64
from treadle.graph.ir import values_in
from treadle.tracing.operands import size_of
from treadle.tracing.outside import proxies
from treadle.tracing.source import choices, deferred, lists, mixed, state
from treadle.tracing.source.containers import queues, ragged, tables
from treadle.tracing.source.functions import converted, run_prelude
from treadle.tracing.source.jumps import RUNTIME
from treadle.tracing.source.sequences import Generator, Indexed, is_number
from treadle.tracing.source.storage import StandIn
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, UnknownValue

FEW = 16  # So many keys are compared one by one.
_DICTS = (dict, collections.defaultdict, collections.OrderedDict, collections.Counter)


def place() -> Any:
    """The place in the source that is running. None in Treadle's own converted code."""
    frame: Any = sys._getframe(1)
    while frame is not None and RUNTIME not in frame.f_code.co_freevars:
        frame = frame.f_back
    if frame is None or (code := frame.f_code).co_filename.startswith(state.FOLDERS):
        return None
    known = state.context().positions
    if id(code) not in known:
        known[id(code)] = code, list(code.co_positions())
    return code.co_filename, known[id(code)][1][frame.f_lasti // 2]


def made(x: Any) -> Any:
    """A container that has just been made, or its stand-in. Anything else is left as it is."""
    if type(x) not in (list, set, collections.deque, *_DICTS) or (where := place()) is None:
        return x
    if (group := current().world.habits.stand_ins.get(where)) is None:
        state.context().made[id(x)] = x, {where}
        return x
    if type(x) is list:
        return _pooled(group, x)
    new: Any
    if type(x) is collections.deque:
        (new := queues.TracedDeque(x.maxlen)).extend(list(x))
    elif type(x) is set:
        (new := tables.TracedSet(set)).update(list(x))
    else:
        new = (tables.TracedCounter if type(x) is collections.Counter else tables.TracedDict)(
            type(x)
        )
        new.default_factory = new.new_value = getattr(x, "default_factory", None)
        if new.new_value is list:
            new.new_value = functools.partial(_pooled, group, ())
        run_prelude("add_pairs", new, list(x.items()))
    return new


def _pooled(group: Any, items: Any) -> Any:
    classes = state.context().pools
    if group not in classes:
        classes[group] = type("TracedList", (ragged.TracedList,), {"pool": (pool := ragged.Pool())})
        for column in vars(pool).values():
            current().world.watch(column)  # So that every loop and branch sees it.
    return classes[group](0)._start_with(list(items))


def _is_index(x: Tracer) -> bool:
    """Whether unrolling the loops around would make a number known."""
    symbols = values_in([size_of(x)]) if x.weak and x.dtype == INT64 else [x.value]
    return all(y in current().examples or (y.node is None and y.high is not None) for y in symbols)


def _is_simple(x: Any) -> bool:
    return x is None or is_number(x) or type(x) is list


def before_key(container: Any, key: Any, *value: Any, adds: bool = False) -> None:
    """One of Python's dicts or sets is about to be given a key, which may be traced."""
    if not isinstance(container, dict | set) or not deferred.is_traced(key):
        return
    trace, parts = current(), list(mixed.leaves(key))
    tracers = [x for x in parts if isinstance(x, Tracer)]
    is_choice = any(isinstance(x, choices.Choice) for x in parts)
    is_known = not is_choice and all(trace.can_decide(x.value) for x in tracers)
    if is_known and not (adds and tracers and state.context().held_errors):  # In a compiled loop.
        return
    # Python objects, and the order of a set, are better served by unrolling if that will do.
    values = [*value, *(container.values() if isinstance(container, dict) else ())]
    unrolls = not is_choice and all(map(_is_index, tracers))
    unrolls &= bool(trace.fallbacks) or isinstance(container, set)
    state.needs_stand_in(container, at_once=all(map(_is_simple, values)) and not unrolls)
    has_its_keys = isinstance(container, dict) and len(container) > 0
    is_fixed = adds and not has_its_keys and not state.places_of(container)
    if is_fixed and not all(trace.can_evaluate(x.value) for x in tracers):
        name = type(container).__name__
        problem = f"a key from data cannot be added to a {name} that the function did not make"
        raise UnknownValue(located(f"{problem}. Work on a copy, `{name}(...)`, and return that."))


def has_few_keys(container: Any, key: Any) -> bool:
    """Whether a lookup with this key needs no table."""
    plain = type(container) is dict or isinstance(key, choices.Choice)
    return plain and 0 < len(container) <= FEW


def _is_lazy(items: Any, pairs: bool) -> bool:
    """Whether Python's own constructor cannot take these items."""
    if type(items) in (list, tuple) and not lists.is_growing(items):
        return deferred.is_traced([x[0] if pairs and type(x) is tuple and x else x for x in items])
    if isinstance(items, dict):
        return False
    return isinstance(items, Generator | Indexed) or deferred.is_traced(items)


def _listed(items: Any) -> Any:
    items = choices.narrowed(proxies.resolved(items))
    if isinstance(items, Iterator) and not isinstance(items, Generator | Indexed | proxies.Proxy):
        state.before_advancing(items)
        return list(items)
    return items


def fill(container: Any, *given: Any, **named: Any) -> None:
    """`container.update(...)`, or a deque's `extend`."""
    given = tuple(map(_listed, given))
    cls: Any = container.like if isinstance(container, StandIn) else type(container)
    native = container.extend if cls is collections.deque else container.update
    pairs = issubclass(cls, dict) and cls is not collections.Counter
    if isinstance(container, StandIn) or not any(_is_lazy(x, pairs) for x in given):
        native(*given, **named)
        return
    if any(isinstance(x, StandIn) for x in given):
        state.needs_stand_in(container, at_once=True)
    adder = {set: "add_members", collections.deque: "add_items", collections.Counter: "add_counts"}
    for items in given:
        run_prelude(adder.get(cls, "add_pairs"), container, items)
    if named:
        native(**named)


def _dict(cls: Any, /, *given: Any, **named: Any) -> Any:
    factory = given[: cls is collections.defaultdict]
    if len(given := given[len(factory) :]) > 1:
        return cls(*factory, *given)  # It says what is wrong.
    fill(new := made(cls(*factory)), *given, **named)
    return new


def _deque(iterable: Any = (), maxlen: Any = None) -> Any:
    if isinstance(maxlen, Tracer):  # Python's own would compile again for each length.
        new: Any = queues.TracedDeque(run_prelude("checked_length", maxlen))
    else:
        new = made(collections.deque(maxlen=maxlen))
    fill(new, iterable)
    return new


def _array(typecode: str, items: Any = (), /) -> Any:
    if typecode not in "bBhHiIlLqQfd" or isinstance(items, bytes | bytearray | str):
        return ragged.TracedArray(typecode, array.array(typecode, items).tolist())
    (new := ragged.TracedArray(typecode)).extend(items)
    return new


def _from_keys(cls: Any, keys: Any, value: Any = None, /) -> Any:
    if not _is_lazy(keys := _listed(keys), pairs=False):
        return made(cls.fromkeys(keys, value))
    run_prelude("add_keys", new := made(cls()), keys, value)
    return new


def method(owner: Any, name: str) -> Any:
    """A method of one of Python's dicts, sets or deques, which may be given traced keys."""
    native = getattr(owner, name)
    if name == ("extend" if type(owner) is collections.deque else "update"):
        return functools.partial(fill, owner) if type(owner) in CONSTRUCTORS else native

    def call(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, StandIn) for x in args[:1]) and isinstance(owner, set):
            state.needs_stand_in(owner, at_once=True)
        if args and name in ("get", "pop", "setdefault", "add", "discard", "remove"):
            if name != "get" or not has_few_keys(owner, args[0]):
                before_key(owner, *args, adds=name in ("add", "setdefault"))
            if name == "get" and deferred.is_traced(args[0]):
                return run_prelude("get", owner, *args)
        result = native(*args, **kwargs)
        return made(result) if name == "copy" else result

    return call


def for_numpy(x: Any) -> Any:
    """An argument of a NumPy function, with no stand-in for it or for its rows."""
    if isinstance(x, StandIn) and hasattr(type(x), "__traced__"):
        return for_numpy(x.__traced__())
    if type(x) in (list, tuple):
        rows = (y.sample() if isinstance(y, lists.Rows) and y.pool is None else y for y in x)
        if state.context().pools and any(isinstance(y, ragged.TracedList) for y in rows):
            return (
                converted(ragged.as_matrix)(x) if lists.is_growing(x) else list(map(for_numpy, x))
            )
    return x


def _heap(name: str) -> Any:
    return lambda *args, **kwargs: converted(getattr(queues, name))(*args, **kwargs)


CONSTRUCTORS: dict[Any, Any] = {
    **{cls: functools.partial(_dict, cls) for cls in (*_DICTS, set)},
    collections.deque: _deque,
    array.array: _array,
    dict.fromkeys: functools.partial(_from_keys, dict),
}
_HEAP = "heappush heappop heapreplace heappushpop heapify nsmallest nlargest"
HEAPS = {getattr(heapq, name): _heap(name) for name in _HEAP.split()}
