"""Remembering which part of one of the caller's arrays the result of a branch is.

A branch gives its arrays by value. If one is a view of an argument and is then returned, the caller
must get that view. So its window comes out of the branch too, which is dead code in any other case.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treadle.graph import ops
from treadle.graph.build import resuming
from treadle.graph.ir import Block, Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.tracing.boxes import NO, YES, Box, Part
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer


def _parts(x: Tracer) -> list[Part]:
    box, theirs = x.box, current().world.arrays
    if box is not box.owner:
        return []
    found = [Part(YES, box, ())] if box in theirs else list(box.parts)
    found += [
        Part(alias.same, other, ())
        for other, alias in box.linked().items()
        if other in theirs and alias.whole and alias.same is not NO
        if (other.value.dtype, other.value.rank) == (x.dtype, box.value.rank)
    ]
    return [part._replace(path=path) for part in found if (path := (*part.path, *x.path))]


def _mapped(path: Sequence[Any], change: Callable[[Size], Size]) -> tuple[Any, ...]:
    def size(n: Size) -> Size:
        return n if isinstance(n, int) else change(n)

    return tuple(x.map(size) if isinstance(x, Window) else tuple(map(size, x)) for x in path)


def send(
    blocks: Sequence[Block], arrays: Sequence[list[tuple[Any, Tracer]]]
) -> list[tuple[Any, Part]]:
    """Add to the branches' results what says where each one's arrays lie. Each has a key."""
    sent = []
    for block, own in zip(blocks, arrays):
        values: list[Value] = []

        def note(n: Size, values: list[Value] = values) -> Size:
            values.append(ops.size_value(n))
            return n

        with resuming(block):
            for key, x in own:
                for part in _parts(x):
                    values.append(part.holds)
                    _mapped(part.path, note)
                    sent.append((key, part))
        for each in blocks:
            each.results += [x if each is block else ops.constant(0, x.dtype) for x in values]
    return sent


def receive(sent: list[tuple[Any, Part]], values: Iterator[Value], boxes: dict[Any, Box]) -> None:
    for key, part in sent:
        holds, path = next(values), _mapped(part.path, lambda _: ops.as_size(next(values)))
        if key in boxes:
            boxes[key].parts += (Part(holds, part.whole, path),)
