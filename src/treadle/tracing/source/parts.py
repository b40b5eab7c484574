"""Remembering which part of another array the result of a loop or branch is.

Those give their arrays by value. If one is a view and then leaves the function, the caller must get
that view. So the sizes of its path come out too, once a trace has shown that they are needed.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.graph import ops
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.tracing.boxes import NO, YES, Box, Part
from treadle.tracing.source import state
from treadle.tracing.tracer import Tracer

_LONGEST_PATH = 5  # A loop that reshapes and slices in turn would lengthen one for ever.


class Fact(NamedTuple):
    """One number about an array that may be a view: the first says if it is, the rest are sizes."""

    whole: Any  # An older box, or the key of another array that is passed by value.
    ranks: tuple[tuple[int, ...], ...]  # Of each step of the path, and of what a window looks at.
    position: int

    @property
    def blank(self) -> Value:
        return ops.size_value(0) if self.position else NO


def _joined(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    if first and second and isinstance(first[-1], Window) and isinstance(second[0], Window):
        return (*first[:-1], first[-1].then(second[0]), *second[1:])
    return (*first, *second)


def _parts(x: Tracer) -> list[Part]:
    box = x.box
    if box is not box.owner or x.copied is not None:
        return []
    found = [Part(YES, box, ()), *box.parts]
    found += [Part(same, other, ()) for other, same in box.twins().items()]
    found = [part._replace(path=_joined(part.path, x.path)) for part in found]
    return [part for part in found if 0 < len(part.path) <= _LONGEST_PATH]


def _is_passed(box: Box, serial: int) -> bool:
    """Whether a region must pass a box on for it to last. One that has no name is always passed."""
    return box.serial >= serial or box in state.context().unnamed


def dropped(arrays: Sequence[Tracer], serial: int) -> list[Box]:
    """The boxes of which several of these arrays are parts, and none is the whole."""
    wholes = (dict.fromkeys(part.whole for part in _parts(x)) for x in arrays)
    counts = collections.Counter(itertools.chain(*wholes))
    kept = {x.box for x in arrays if x.is_whole}
    found = [box for box, n in counts.items() if n > 1 and _is_passed(box, serial)]
    return [box for box in found if box not in kept][: len(arrays) // 2]


def _sizes(step: Any) -> list[Size]:
    return step.sizes() if isinstance(step, Window) else list(step)


def facts(x: Tracer, serial: int, arrays: Sequence[tuple[Any, Tracer]]) -> dict[Fact, Value]:
    """Where `x` lies in boxes older than `serial`, and in the `arrays` that are passed with it."""
    found: dict[Fact, Value] = {}
    for holds, whole, path in _parts(x):
        ranks = tuple(
            (len(step.shape), len(step.starts)) if isinstance(step, Window) else (len(step),)
            for step in path
        )
        values = [holds, *(ops.size_value(n) for step in path for n in _sizes(step))]
        passed = [key for key, y in arrays if y.box is whole and y.is_whole]
        for key in passed[:1] if _is_passed(whole, serial) else [whole]:
            for position, value in enumerate(values):
                fact = Fact(key, ranks, position)
                found[fact] = ops.select(holds, value, found[fact]) if fact in found else value
    return found


def _step(ranks: tuple[int, ...], sizes: Iterator[Size]) -> Any:
    def take(count: int) -> tuple[Size, ...]:
        return tuple(next(sizes) for _ in range(count))

    shape = take(ranks[0])
    if len(ranks) == 1:
        return shape
    return Window(shape, take(ranks[1]), tuple(take(ranks[1]) for _ in shape))


def restore(known: Mapping[tuple[Any, Fact], Value], boxes: Mapping[Any, Box]) -> None:
    """Give the new boxes their parts. Each fact comes with its array's key, in `facts`' order."""
    groups: dict[Any, list[Value]] = {}
    for (key, fact), value in known.items():
        groups.setdefault((key, fact.whole, fact.ranks), []).append(value)
    for (key, whole, ranks), (holds, *values) in groups.items():
        if key in boxes and holds is not NO and isinstance(box := boxes.get(whole, whole), Box):
            sizes = map(ops.as_size, values)
            boxes[key].parts += (Part(holds, box, tuple(_step(x, sizes) for x in ranks)),)
