"""Subscripts and operators in converted code."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from treadle.errors import Limit, TraceError, located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, kind
from treadle.tracing import foreign, tensors
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import holds_tracer, lift, python_number, size_of, value_of
from treadle.tracing.outside import proxies
from treadle.tracing.outside.proxies import Proxy
from treadle.tracing.source import (
    branches,
    builtin,
    calls,
    choices,
    constant_calls,
    deferred,
    failures,
    lists,
    mixed,
    origins,
    standins,
    state,
)
from treadle.tracing.source.choices import Choice, narrowed
from treadle.tracing.source.functions import run_prelude
from treadle.tracing.source.layouts import is_numeric
from treadle.tracing.source.sequences import Generator, Indexed, Range, is_number
from treadle.tracing.source.storage import StandIn
from treadle.tracing.trace import Again, current
from treadle.tracing.tracer import Form, Tracer

_MOST_BRANCHES = 64  # For picking from Python objects with an index from data.
_GRIDS = (np.r_, np.c_, np.mgrid, np.ogrid)


def _is_traced_index(index: Any) -> bool:
    if isinstance(index, slice):
        return holds_tracer((index.start, index.stop, index.step))
    return any(map(_is_traced_index, index)) if type(index) is tuple else holds_tracer(index)


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and is_numeric(x)


def writable(x: Any) -> Any:
    """`x`, about to be changed in place. A plain array is not the function's own, so it refuses."""
    return lift(x) if _is_array(x) else x


def _special(x: Any, name: str) -> Callable[..., Any] | None:
    """The converted special method of a user's class, or that of a proxy."""
    if isinstance(x, StandIn):
        return getattr(x, name) if hasattr(type(x), name) else None
    if isinstance(x, Proxy):
        has_it = getattr(type(x), name, None) is not None
        return functools.partial(proxies.remote(x).special, name) if has_it else None
    if not isinstance(x, Tracer) and (traced := calls.traced_special(x, name)) is not None:
        return traced
    method = getattr(type(x), name, None) if origins.is_open_class(type(x)) else None
    return calls.callee(method.__get__(x)) if hasattr(method, "__code__") else None  # type: ignore[union-attr]


def _opened(x: Any, name: str, key: Any) -> Any:
    """`x`, read whole if it is a container from outside that cannot do this as it is."""
    return (
        x
        if not isinstance(x, Proxy) or proxies.remote(x).handles(name, key)
        else proxies.resolved(x)
    )


def _is_table(x: Any) -> bool:
    return is_number(x) or (type(x) in (list, tuple) and all(map(_is_table, x)))


def _from_data(index: Tracer) -> bool:
    """Whether no guard, and no unrolling of the loops around, could make an index known."""
    inputs = sizes.symbols_of([size_of(index)])
    return not current().can_decide(index.value) and any(getattr(x, "node", None) for x in inputs)


def _as_index(x: Any, index: Any) -> Any:
    if isinstance(x, StandIn) and issubclass(x.like, dict):  # A key keeps its type.
        return index
    index = mixed.as_index(index)
    return (
        tensors.plain(index) if isinstance(x, Tracer | np.ndarray | list | tuple | range) else index
    )


def get_item(x: Any, index: Any) -> Any:
    index = _as_index(x, index)
    if isinstance(x, Tracer):
        return x[index]
    if isinstance(x := _opened(x, "__getitem__", index), Proxy):
        return x[index]
    if isinstance(x, StandIn):
        return x.__getitem__(index)
    if isinstance(x, dict) and not standins.has_few_keys(x, index):
        standins.before_key(x, index, adds=type(x) is collections.defaultdict)
    if isinstance(x, Choice) or isinstance(index, Choice):
        return choices.apply(
            get_item, narrowed(x), index if isinstance(x, dict) else narrowed(index)
        )
    traced = _is_traced_index(index)
    if _is_array(x):
        if traced:
            return lift(x)[index]
        result = x[index]
        return result if np.may_share_memory(x, result) else constant_calls.new(result)
    if isinstance(x, list | tuple) and (traced or lists.is_growing(x)):
        return _sequence_item(x, index)
    if isinstance(x, range) and traced:
        return Range(x.start, x.stop, x.step)[index]
    if _is_run_time_key(x, index):
        return _sequence_item(list(x.values()), _key_position(list(x), index))
    if traced and not all(
        current().can_decide(y.value) for y in mixed.leaves(index) if isinstance(y, Tracer)
    ):
        state.needs_stand_in(x, at_once=False)
    if any(x is grid for grid in _GRIDS):
        return FUNCTIONS[x](index) if traced else constant_calls.new(x[index])
    return method(index) if (method := _special(x, "__getitem__")) else x[index]


def _is_run_time_key(x: Any, key: Any) -> bool:
    """Whether a dict with integers for keys is looked up with one from data."""
    if not (isinstance(x, dict) and x and isinstance(key, Tracer) and kind(key.dtype) in "iu"):
        return False
    return _from_data(key) and all(isinstance(other, int) for other in x)


def _key_position(keys: list[int], key: Any, missing: str = "{}") -> Any:
    place = ops.size_value(-1)
    for k, candidate in enumerate(keys):
        place = ops.select(value_of(key == candidate), ops.size_value(k), place)
    ops.check(ops.le(0, place), ops.Failure(KeyError, missing, verbatim=True), key.value)
    return python_number(place)


def _sequence_item(x: Any, index: Any) -> Any:
    if isinstance(index, slice):
        bounds = [y for y in (index.start, index.stop, index.step) if isinstance(y, Tracer)]
        decided = all(current().can_decide(y.value) for y in bounds)
        if lists.is_growing(x) or (x and not decided and all(map(_is_table, x))):
            return lists.sliced(x, index)
        return x[index]
    if isinstance(index, Tracer) and (known := ops.known(index.value)) is not None:
        index = operator.index(known)
    if lists.is_growing(x) or not x or isinstance(index, int):
        return lists.item_at(x, index)
    # Integers may be axes or sizes that Python needs, so a guard is better for them, if it can be.
    plain = current().can_decide(index.value) and not all(isinstance(y, float) for y in x)
    if not plain and all(map(_is_table, x)):
        return lists.item_at(x, index)
    if _from_data(index) and len(x) <= _MOST_BRANCHES:
        place = ops.size_value(lists.position(index, len(x)))
        return x[0] if len(x) == 1 else branches.choose(place, [lambda y=y: y for y in x])
    return lists.item_at(x, index) if _from_data(index) else x[index]


def set_item(x: Any, index: Any, value: Any) -> None:
    index = _as_index(x, index)
    if isinstance(x := _opened(narrowed(x), "__setitem__", index), Proxy):
        x[index] = value
    elif isinstance(x, Choice):
        choices.apply(lambda option: set_item(option, index, value), x)
    elif isinstance(x, Tracer) or _is_array(x):
        lift(x)[index] = tensors.plain(value)
    elif method := _special(x, "__setitem__"):
        method(index, value)
    else:
        state.before_change(x)
        standins.before_key(x, index, value, adds=True)
        if _is_run_time_key(x, index):
            place = _key_position(
                list(x), index, Limit("a compiled loop cannot add the key {} to a dict")
            )
            stores = [lambda key=key: x.__setitem__(key, value) for key in x]
            branches.choose(ops.size_value(size_of(place) if stores[1:] else 0), stores)
        elif not isinstance(x, list):
            x[str(index) if isinstance(index, deferred.Text) else index] = value
        elif isinstance(index, slice):
            if lists.is_growing(x) and index != slice(None):
                raise TraceError(
                    located("cannot assign to a slice of a run-time list. Join slices with +.")
                )
            x[index] = builtin.ALWAYS[list](value)
        elif lists.is_growing(x) or _needs_table(x, index):
            lists.set_item(x, narrowed(index), value)
        else:
            x[index] = value


def _needs_table(x: list[Any], index: Any) -> bool:
    if not isinstance(index := narrowed(index), Tracer) or ops.known(index.value) is not None:
        return False
    return _from_data(index) or all(map(is_number, x))


class _Items:
    def __init__(self, x: Any) -> None:
        self.x = x

    def __getitem__(self, index: Any) -> Any:
        item = get_item(self.x, index)
        return standins.made(item) if isinstance(index, slice) else item

    def __setitem__(self, index: Any, value: Any) -> None:
        set_item(self.x, index, value)

    def __delitem__(self, index: Any) -> None:
        index = mixed.as_index(index)
        self.x = proxies.resolved(self.x)
        state.before_change(self.x)
        standins.before_key(self.x, index)
        if lists.is_growing(self.x) and isinstance(index, slice) and index != slice(None):
            raise TraceError(
                located("cannot delete a slice of a run-time list. Join slices with +.")
            )
        if isinstance(index, slice):
            del self.x[index]
        elif type(self.x) is list and (lists.is_growing(self.x) or isinstance(index, Tracer)):
            lists.pop(self.x, index)
        else:
            del self.x[index]


class Updated(_Items):
    """The `x` of `x[index] += y`."""

    def __getitem__(self, index: Any) -> Any:
        item = proxies.resolved(get_item(writable(self.x), index))
        if type(item) is list:
            state.before_change(item)
        return writable(item)


def items(x: Any) -> Any:
    """The `x` of `x[index]`."""
    return x if isinstance(x, Tracer) else _Items(x)


def _repeated(x: Any, times: Any) -> Any:
    """`x * times` as a run-time list, if it is to be one."""
    if not (type(x) is list and x and isinstance(times, Tracer) and not times.ndim):
        return None
    if not all(isinstance(y, lists.Rows) or is_number(y) for y in x):
        # Such items can no longer be written to, so a refusal brings Python's own list back.
        fit = all(y is None or is_numeric(y) or type(y) is list for y in x)
        if not fit or (where := standins.place()) in current().world.habits.repeats:
            return None
        state.context().repeats.add(where)
    return lists.repeated(x, size_of(times)) if kind(times.dtype) in "iu" else None


def binary(name: str, a: Any, b: Any) -> Any:
    result = _binary(name, a, b)
    is_new = type(a) in (list, set, dict) or type(b) is list or isinstance(a, StandIn)
    return standins.made(result) if is_new else result


def _binary(name: str, a: Any, b: Any) -> Any:
    if name == "mul":
        for x, times in ((a, b), (b, a)):
            if (found := _repeated(x, mixed.as_index(times))) is not None:
                return found
    if name == "mod" and isinstance(a, str):
        return deferred.formatted(operator.mod, a, b)
    if (
        not isinstance(a, Tracer)
        and (method := _special(a, f"__{name}__"))
        and (result := method(b)) is not NotImplemented
    ):
        return result
    if (
        not (isinstance(a, Tracer) and not a.weak)
        and not _is_array(a)
        and not isinstance(b, Tracer)
        and (method := _special(b, f"__r{name}__"))
        and (result := method(a)) is not NotImplemented
    ):
        return result
    return _operate(name, a, b)


def _operate(name: str, a: Any, b: Any) -> Any:
    try:
        return constant_calls.new(getattr(operator, f"__{name}__")(*_operands(a, b)))
    except TypeError as error:
        number = b if a is None else a if b is None else None
        if type(error) is not TypeError or not isinstance(number, Tracer):
            raise
        # Python fails here too, if it comes here, so unrolling the loops around would not help.
        text = str(error).replace("Tracer", builtin.ON_DYNAMIC[type](number).__name__)
        raise failures.raised(TypeError(located(text))) from None


def _operands(a: Any, b: Any) -> tuple[Any, Any]:
    """NumPy cannot see traced values inside a list."""
    if isinstance(a, np.ndarray | np.generic) and isinstance(b, Proxy):
        return lift(a), b
    if isinstance(a, tensors.TracedTensor) or isinstance(b, tensors.TracedTensor):
        return a, b
    if isinstance(b, list | tuple) and holds_tracer(b) and is_numeric(a) and not lift(a).weak:
        return lift(a), lists.for_numpy(b)
    if isinstance(a, list | tuple) and holds_tracer(a) and is_numeric(b) and lift(b).ndim:
        return lists.for_numpy(a), lift(b)
    return a, b


def in_place(name: str, a: Any, b: Any) -> Any:
    if type(a) is list:
        state.before_change(a)
        b = builtin.ALWAYS[list](b) if name == "add" else b
    elif isinstance(a, set | dict) and isinstance(b, StandIn):
        state.needs_stand_in(a, at_once=True)
        raise TraceError(located("cannot change this container by one that changes at run time"))
    elif (method := _special(a, f"__i{name}__")) and (result := method(b)) is not NotImplemented:
        return result
    elif not hasattr(a, f"__i{name}__"):
        return binary(name, a, b)
    elif not isinstance(a, Tracer | Proxy) and not is_numeric(a):
        state.before_change(a)
    return getattr(operator, f"__i{name}__")(writable(a), b)


def _is(a: Any, b: Any) -> Any:
    if isinstance(b, Choice | Tracer) and not isinstance(a, Choice | Tracer):
        a, b = b, a
    if isinstance(a, Choice):
        return choices.apply(_is, a, b) if is_numeric(b) else choices.is_option(a, b)
    if isinstance(a, Tracer) and a.weak and a.dtype == BOOL and isinstance(b, bool):
        return operator.eq(a, b)
    if (
        isinstance(a, Tracer)
        and isinstance(b, Tracer)
        and a.form is b.form is Form.ARRAY
        and (alias := a.box.linked().get(b.box))
        and alias.whole
        and not a.path
        and not b.path
    ):
        return python_number(alias.same)
    if isinstance(a, state.Reference) and type(a) is type(b):
        return a.number == b.number  # type: ignore[attr-defined]
    world = current().world
    first, second = world.ref_of(a), world.ref_of(b)
    if a is not b and first and second and all(foreign.is_array(x.value) for x in (first, second)):
        return world.are_one(first, second)
    copies = {world.given[id(x)] for x in (a, b) if id(x) in world.given}
    is_outside = all(id(x) in world.given or world.ref_of(x) for x in (a, b))
    if copies and is_outside and a is not b and a.__class__ is b.__class__:
        world.by_path |= copies  # The caller's own containers may be one, where these are two.
        raise Again
    world.compares_identity |= all(world.ref_of(x) and not world.knows(x) for x in (a, b))
    return a is b


def _in(x: Any, container: Any) -> Any:
    if isinstance(container := _opened(container, "__contains__", x), Proxy):
        if method := _special(container, "__contains__"):
            return branches.truth(method(x))
        return x in container
    if isinstance(container, StandIn):
        return branches.truth(container.__contains__(x))
    if isinstance(container, dict | set) and len(container) > standins.FEW:
        standins.before_key(container, x)
    if isinstance(container, Choice) or isinstance(x, Choice):
        return choices.apply(_in, x, narrowed(container))
    if isinstance(container, tensors.TracedTensor):
        return branches.truth((container == x).any())
    if isinstance(container, Tracer) or (_is_array(container) and holds_tracer(x)):
        return branches.truth((lift(container) == x).any())
    if method := _special(container, "__contains__"):
        return branches.truth(method(x))
    if (
        isinstance(container, Range | range)
        and isinstance(x, Tracer | int)
        and (isinstance(container, Range) or isinstance(x, Tracer))
    ):
        start, stop, step = cast("Any", (container.start, container.stop, container.step))
        steps = (x - start) // step
        return (steps >= 0) & (steps < -((start - stop) // step)) & ((x - start) % step == 0)
    if isinstance(container, set | frozenset | dict | collections.deque) and holds_tracer(x):
        container = list(container)
    if isinstance(container, list | tuple | Indexed | Generator) and builtin.is_dynamic(
        (x, container)
    ):
        same = type(container) in (list, tuple) and any(y is x for y in container)
        return same or run_prelude("contains", container, x)
    return (str(x) if isinstance(x, deferred.Text) else x) in container


def _compare_numbers(a: tuple[Any, ...], name: str, b: tuple[Any, ...]) -> Any:
    """Two tuples of numbers of one length, with no branch."""
    holds = branches.truth(getattr(operator, name)(a[-1], b[-1]))
    for x, y in zip(a[-2::-1], b[-2::-1]):
        if name == "ne":
            holds = branches.truth(x != y) | holds
        else:
            holds = branches.truth(x == y) & holds
            if name != "eq":
                holds = branches.truth(x < y if name in ("lt", "le") else x > y) | holds
    return holds


def _compare(a: Any, name: str, b: Any) -> Any:
    if name in ("is", "is not", "in", "not in"):
        holds = _is(a, b) if name.startswith("is") else _in(a, b)
        return branches.not_(holds) if "not" in name else holds
    if any(isinstance(a, t) and isinstance(b, t) for t in (list, tuple)) and holds_tracer((a, b)):
        if len(a) == len(b) and all(map(mixed.is_scalar, (*a, *b))):
            return _compare_numbers(a, name, b)
        if name in ("eq", "ne"):
            same = run_prelude("equal", a, b)
            return same if name == "eq" else branches.not_(same)
        a, b = run_prelude("order", a, b), 0
    method = None if isinstance(a, Tracer) else _special(a, f"__{name}__")
    if method and (result := method(b)) is not NotImplemented:
        return result
    return _operate(name, a, b)


def compare(a: Any, name: str, b: Any, *rest: Any) -> Any:
    """`a < b <= c ...`. The rest are pairs of an operator and a function that gives an operand."""
    holds = _compare(a, name, b)
    if not rest:
        return holds
    return branches.and_(holds, lambda: compare(b, rest[0], rest[1](), *rest[2:]))


def subject(x: Any) -> Any:
    """The subject of a `match` that Python runs itself, and so must see as it really is."""
    x = choices.decided(x) if isinstance(x, Choice) else x
    if isinstance(x, StandIn):
        raise TraceError(located("cannot `match` a container that changes at run time. Use `if`."))
    if type(x) in (list, tuple) and deferred.is_traced(x):
        parts = [subject(y) for y in (lists.expanded(x) if lists.is_growing(x) else x)]
        unchanged = len(parts) == len(x) and all(map(operator.is_, parts, x))
        return x if unchanged else type(x)(parts)
    return str(x) if isinstance(x, deferred.Text) else x


def pattern_class(cls: Any) -> Any:
    """The class in `case int():`, made to match a tracer that stands for one of its instances."""
    if cls not in (bool, int, float, complex) and cls.__module__ not in ("numpy", "numbers"):
        return cls
    rule = {"__instancecheck__": lambda _, x: builtin.ON_DYNAMIC[isinstance](x, cls)}
    # As a subclass of `int`, it gives the subject itself to the `n` of `case int(n):`.
    return type("Matcher", (type,), rule)(cls.__name__, (int,), {})


def spread(x: Any, length: int | None = None) -> Any:
    """A value that Python is about to take apart, into `length` parts if that is given."""
    x = narrowed(x)
    if isinstance(x, StandIn) or (length is not None and isinstance(x, Generator) and x.can_push):
        x = builtin.ALWAYS[list](x)
    if lists.is_growing(x):
        return lists.expanded(x, length)
    if (
        length is not None
        and isinstance(x, Tracer)
        and x.ndim
        and current().example(x.dims[0]) is None
    ):
        failure = ops.Failure(ValueError, f"expected {length} values to unpack, but got {{}}")
        count = ops.size_value(x.dims[0])
        ops.check(ops.eq(count, length), failure, count)
        return [x[k] for k in range(length)]
    if length is not None and isinstance(x, Choice):
        return choices.apply(lambda option: tuple(spread(option, length)), x)
    return x
