"""What a `for` can run over as a compiled loop: a length, and an item at each index."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from treadle.errors import TraceError, located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64
from treadle.graph.sizes import Size
from treadle.tracing.operands import lift, require, size_of, value_of
from treadle.tracing.outside import proxies
from treadle.tracing.source import choices, lists, mixed, state
from treadle.tracing.source.layouts import is_numeric
from treadle.tracing.tensors import TracedTensor
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, python_int, wrap

_MANY = 16  # A list of more numbers than this is a table, not something to unroll.


@dataclass(eq=False)
class Indexed:
    """An iterator, by index. Python can also advance it, if the arguments decide its length."""

    length: Size
    item: Callable[[Size], Any]
    unrolls: bool = False  # Its items are Python objects, which need a known index.
    hints: ops.Hints | None = None  # If given, it is always a loop.
    factors: Sequence[Indexed] = ()  # If given, it is their product, and a loop for each.
    # These two are lists so that a snapshot restores them.
    spent: list[None] = field(default_factory=list)  # See `spend`.
    taken: list[int] = field(default_factory=lambda: [0])  # How many items `next` has given.
    sources: list[tuple[Any, Size]] = field(default_factory=list)  # Lists, with their lengths.

    def __reaches__(self) -> list[Any]:
        return [self.item, self.spent, self.taken]

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        refuse_spent(self)
        state.before_advancing(self)
        (index,) = self.taken
        if index >= python_int(self.length):
            raise StopIteration
        self.taken[0] += 1
        return self.item(index)

    def rest(self) -> Indexed:
        """A new iterator over the items that are left."""
        (start,) = self.taken
        if not start:
            return replace(self, spent=[], taken=[0])
        length = sizes.positive(self.length - start)
        return Indexed(length, lambda k: self.item(k + start), self.unrolls)


def refuse_spent(iterator: Indexed | Generator) -> None:
    if iterator.spent:
        advice = "Make it again, or make a list of it."
        raise TraceError(located(f"this iterator has been used by another loop. {advice}"))


def spend(x: Any) -> None:
    """Give an iterator to a loop, for good: only the run knows how far that loop gets."""
    if isinstance(x, Indexed | Generator):
        x.refuse_spent() if isinstance(x, Generator) else refuse_spent(x)
        x.spent.append(None)


class Range:
    """A `range` with a traced bound."""

    def __init__(self, start: Size, stop: Size, step: Size) -> None:
        self._bounds = start, stop, step

    start = property(lambda self: python_int(self._bounds[0]))
    stop = property(lambda self: python_int(self._bounds[1]))
    step = property(lambda self: python_int(self._bounds[2]))

    def __finished__(self) -> Any:
        return range, (self.start, self.stop, self.step)

    def __length__(self) -> Size:
        start, stop, step = self._bounds
        if sizes.at_least(step, 1):
            return sizes.positive(sizes.ceildiv(stop - start, step))
        return sizes.positive(-((start - stop) // step))

    def at(self, index: Size) -> Any:
        return python_int(self._bounds[0] + index * self._bounds[2])

    def __len__(self) -> int:
        return int(python_int(self.__length__()))

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop, self.step))

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.at(lists.position(index, self.__length__(), "range index out of range"))
        (window,) = self.__traced__()[index].path
        first, step = size_of(self.at(window.starts[0])), window.steps[0][0] * self._bounds[2] or 1
        return Range(first, first + window.shape[0] * step, step)

    def __traced__(self) -> Tracer:
        start, _, step = map(ops.size_value, self._bounds)
        return wrap(ops.add(ops.mul(ops.iota([self.__length__()]), step), start))


def range_(*args: Any) -> Any:
    bounds = [size_of(x) for x in args]
    if (known := sizes.static(bounds)) is not None or not 0 < len(args) < 4:
        return range(*known) if known is not None else range(*args)
    start, stop, step = [0, *bounds, 1] if len(args) == 1 else [*bounds, 1][:3]
    if step == 0:
        raise ValueError(located("range() arg 3 must not be zero"))
    require(ops.ne(ops.size_value(step), 0), ValueError, "range() arg 3 must not be zero")
    # The length is found from this sum, so it has to fit.
    span = python_int(stop) - python_int(start) + (python_int(step) - 1 if step != -1 else 0)
    value_of(span, INT64)
    trace = current()
    if (trace.example(step) or 0) > 0 and not trace.is_negative(step - 1):
        step = sizes.maximum(step, 1)  # The same number, but now the prover knows its sign.
    return Range(start, stop, step)


def indexed(x: Any) -> Indexed | None:
    """A new iterator over `x` by index, if there can be one."""
    x = proxies.iterated(choices.narrowed(x))
    if isinstance(x, Indexed):
        return x.rest()
    if isinstance(x, range):
        x = Range(x.start, x.stop, x.step)
    if isinstance(x, Range):
        return Indexed(x.__length__(), x.at)
    if isinstance(x, Tracer | np.ndarray) and is_numeric(x):
        if not x.ndim:
            raise TypeError(located("iteration over a number or a 0-d array"))
        length = x.dims[0] if isinstance(x, Tracer) else len(x)
        return Indexed(length, lambda k: (x if isinstance(k, int) else lift(x))[python_int(k)])
    if isinstance(x, TracedTensor) and lift(x).ndim:
        return Indexed(lift(x).dims[0], lambda k: x[python_int(k)])
    if choices.holds_numbers(x):
        return Indexed(size_of(choices.length_of(x)), lambda k: x[python_int(k)])
    if type(x) not in (list, tuple):
        return None
    table = lists.is_growing(x) or (len(x) > _MANY and _are_alike(x))
    length = lists.length_of(x)

    def item(k: Size) -> Any:
        # A short list of numbers is a table too, beside a sequence whose length comes from data.
        by_table = table or (current().example(k) is None and _are_alike(x))
        return lists.item_at(x, python_int(k)) if by_table else x[python_int(k)]

    return Indexed(length, item, unrolls=not table, sources=[(x, length)])


def is_number(x: Any) -> bool:
    """Whether `x` is a scalar, a list that is known by a number, or a tuple of them."""
    if isinstance(x, tuple):
        return all(map(is_number, x))
    return isinstance(x, mixed.Mixed | state.Reference) or (
        is_numeric(x) and not getattr(x, "ndim", 0)
    )


def _are_alike(items: Sequence[Any]) -> bool:
    lengths = {len(x) if isinstance(x, tuple) else None for x in items}
    return len(lengths) == 1 and all(map(is_number, items))


def _compilable(iterables: Sequence[Any]) -> list[Indexed] | None:
    """All of them by index, unless Python may as well do the job."""
    found = [indexed(x) for x in iterables]
    parts = [x for x in found if x is not None]
    iterators = [x for x in iterables if isinstance(x, Indexed)]
    take_turns = len(set(iterators)) < len(iterators)  # As in `zip(it, it)`.
    if len(parts) < len(found) or all(x.unrolls for x in parts) or take_turns:
        return None
    for iterator in iterators:
        spend(iterator)
    return parts


def _plain(x: Any) -> Any:
    return lists.expanded(x) if lists.is_growing(x := choices.narrowed(x)) else x


def _combined(parts: Sequence[Indexed], length: Size, item: Callable[[Size], Any]) -> Indexed:
    hints = next((x.hints for x in parts if x.hints), None)
    sources = [source for x in parts for source in x.sources]
    return Indexed(length, item, any(x.unrolls for x in parts), hints, sources=sources)


def zip_(*iterables: Any, strict: bool = False) -> Any:
    if lists.is_growing(iterables):  # `zip(*pairs)` gives the columns.
        rows = lists.as_rows(iterables)
        return iter([(lists.column(rows, k),) for k in range(len(lists.parts_of(rows.sample())))])
    if (parts := _compilable(iterables)) is None:
        return zip(*map(_plain, iterables), strict=strict)
    length = parts[0].length
    for part in parts[1:]:
        if strict:
            same = ops.eq(ops.size_value(length), ops.size_value(part.length))
            require(same, ValueError, "zip() was given lengths {} and {}", length, part.length)
        length = sizes.minimum(length, part.length)
    return _combined(parts, length, lambda k: tuple(x.item(k) for x in parts))


def enumerate_(iterable: Any, start: Any = 0) -> Any:
    if (parts := _compilable([iterable])) is None:
        return enumerate(choices.narrowed(iterable), start)
    (x,), first = parts, python_int(size_of(start))
    return _combined(parts, x.length, lambda k: (first + python_int(k), x.item(k)))


def reversed_(sequence: Any) -> Any:
    if (parts := _compilable([sequence])) is None:
        return reversed(choices.narrowed(sequence))
    (x,) = parts
    return _combined(parts, x.length, lambda k: x.item(x.length - 1 - k))


def product(*iterables: Any, repeat: int = 1) -> Any:
    if (parts := _compilable(iterables * repeat)) is None:
        return itertools.product(*map(_plain, iterables), repeat=repeat)

    def item(k: Size) -> tuple[Any, ...]:
        found = []
        for part in reversed(parts):
            found.append(part.item(k % part.length))
            k = k // part.length
        return tuple(found[::-1])

    made = _combined(parts, sizes.product(x.length for x in parts), item)
    made.factors = parts
    return made


def ndindex(*shape: Any) -> Any:
    lengths = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return product(*map(range_, lengths))


def ndenumerate(array: Any) -> Any:
    places = ndindex(array.shape)
    return Indexed(places.length, lambda k: (places.item(k), lift(array)[places.item(k)]))


def count(start: Any = 0, step: Any = 1) -> Any:
    return Indexed(ops.FOREVER, lambda k: start + python_int(k) * step)


class SharedCells:
    """A comprehension has one cell for each variable, but each `step` of a `Clause` has its own.

    So the cells of earlier steps are given the later values, and a closure binds late.
    """

    def __init__(self) -> None:
        self.cells: dict[str, list[types.CellType]] = {}

    def __call__(self, reader: types.FunctionType) -> bool:
        for name, cell in zip(reader.__code__.co_freevars, reader.__closure__ or ()):
            for older in self.cells.setdefault(name, []):
                older.cell_contents = cell.cell_contents
            self.cells[name].append(cell)
        return True


class Generator:
    """An iterator that runs converted code. A loop over it runs that code around its own body."""

    def __init__(self) -> None:
        self.spent: list[None] = []  # See `spend`.
        self.running: Iterator[Any] | None = None  # Set once Python has begun to iterate it.

    @property
    def can_push(self) -> bool:
        """Whether a loop may do so, and need not be unrolled."""
        return self.running is None

    def refuse_spent(self) -> None:
        refuse_spent(self)

    def __iter__(self) -> Iterator[Any]:
        self.refuse_spent()
        self.running = self.running or self._run()
        return self.running

    def __next__(self) -> Any:
        return next(iter(self))

    def _run(self) -> Iterator[Any]:
        raise NotImplementedError


@dataclass(eq=False)
class Clause(Generator):
    """One `for` clause of a comprehension. For an item, `step` gives `[(result, *tests)]`, all
    as functions; the result is the next clause unless this one is the `innermost`."""

    iterable: Any
    step: Callable[[Any], list[tuple[Callable[[], Any], ...]]]
    innermost: bool
    is_argument: bool = False  # It is written in a call, so nothing can use it afterwards.

    def __post_init__(self) -> None:
        super().__init__()

    def __reaches__(self) -> list[Any]:
        return [self.iterable, self.step, self.spent]

    def _run(self) -> Iterator[Any]:
        for item in _plain(self.iterable):
            ((result, *tests),) = self.step(item)
            if all(test() for test in tests):
                yield from [result()] if self.innermost else result()
