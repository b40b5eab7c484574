"""Boxes: the memory of arrays while tracing, and what is known of two being the same.

After `x = a if c else b`, the box of `x` may be the memory of `a` or of `b`, and only the run knows
which. So the boxes are linked by a run-time flag. A write to one outdates the other if the flag is
set, and a read of an outdated box finds the contents in the box that was written. All of that is
dead code unless the program really does read under the other name.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from treadle.errors import Source, TraceError, located
from treadle.graph import ops
from treadle.graph.build import at_source, current_source, open_blocks
from treadle.graph.ir import Block, Value
from treadle.graph.sizes import Shape
from treadle.graph.window import Window
from treadle.tracing.orders import Order, strides_of
from treadle.tracing.trace import current

serials = itertools.count()
NO, YES = ops.constant(False), ops.constant(True)

READ_ONLY = (
    "assignment destination is read-only: it is a diagonal, a broadcast or a sliding window of "
    "another array. Write to a copy of it, or to that array."
)
_LOCKED = (
    "cannot write to this array: it is a constant of the compiled function, is in a list that "
    "grows at run time, is shared with pandas, or has been kept by a call such as a queue's put. "
    "Write to a copy, or hand a copy over."
)
_OUTDATED = (
    "a write changed an array that may share memory with another, depending on a loop, a branch or "
    "its order in memory, and the other is used afterwards. Use .copy() where one is made from, or "
    "bound to, the other."
)


class Alias(NamedTuple):
    """How two boxes are linked."""

    same: Value  # Whether they share memory.
    whole: bool  # Whether each is then all of the other, element for element.


class Part(NamedTuple):
    """If `holds`, a box is what `path` shows of another. See `source.parts`."""

    holds: Value
    whole: Box
    path: tuple[Any, ...]


class Box:
    """The memory of one array."""

    __slots__ = (
        "aliases",
        "block",
        "flags",
        "frozen",
        "order",
        "order_decided",
        "outdated_at",
        "parts",
        "read_at",
        "serial",
        "value",
    )

    def __init__(self, value: Value, frozen: str | None = None, order: Order = "C") -> None:
        self.value = value
        self.frozen = frozen  # Why a write is refused, if it always is.
        self.order = order
        self.order_decided = False  # Whether an order has decided what shares this memory.
        self.block = open_blocks()[-1]  # Where `value` can be seen.
        self.serial = next(serials)
        self.read_at = -1  # A serial from the last time that it was read.
        self.aliases: dict[Box, Alias] = {}
        self.parts: tuple[Part, ...] = ()
        # "outdated"; "frozen" and "read-only", which forbid a write to this box; and "locked",
        # which forbids one to its aliases too. Each is a box, so that control flow carries it.
        self.flags: dict[str, Box] = {}
        self.outdated_at: Source | None = None

    @property
    def owner(self) -> Box:
        """The box that the memory belongs to. Flags and links are kept there."""
        return self

    def known_strides(self) -> Shape | None:
        return strides_of(self.order, self.value.shape)

    def get(self) -> Value:
        """What was last put in this box. See `read`."""
        if self.value.data is None and self.block not in open_blocks():
            raise TraceError(
                located(
                    "a traced value was used outside the loop, branch or function that made it. "
                    "Return it from there instead of keeping it in a list or an attribute."
                )
            )
        return self.value

    def set(self, value: Value) -> None:
        for log in current().journals[-1:]:
            if self.serial < log.serial:
                log.before.setdefault(self, (self.value, self.block))
        self.value, self.block = value, open_blocks()[-1]

    def flag(self, name: str) -> Value:
        if name == "frozen" and self.frozen is not None:
            return YES
        return self.flags[name].get() if name in self.flags else NO

    def set_flag(self, name: str, value: Value) -> None:
        if value is not self.flag(name):
            if name not in self.flags:
                self.flags[name] = Box(NO)
                self.flags[name].serial = self.serial
            self.flags[name].set(value)

    def version(self) -> tuple[Value, Value]:
        """What a write changes, whether it is to this box or to one that it may be."""
        return self.value, self.flag("outdated")

    def last_written(self) -> tuple[Value, Value]:
        """`version`, even of a box whose block has ended."""
        return self.value, self.flags["outdated"].value if "outdated" in self.flags else NO

    def link(self, other: Box, alias: Alias) -> None:
        self.aliases[other] = other.aliases[self] = alias
        current().links.append((self, other))

    def may_be_part_of(self, other: Box, shares: Value = YES) -> None:
        """Refuse to read either box after a write to the other, if it `shares` its memory."""
        for box, alias in {other: Alias(YES, False), **other.linked()}.items():
            self.link(box, Alias(ops.bit_and(alias.same, shares), False))

    def linked(self) -> dict[Box, Alias]:
        """The aliases that have not gone out of scope."""
        blocks = open_blocks() if self.aliases else []
        return {box: alias for box, alias in self.aliases.items() if box.block in blocks}

    def twins(self) -> dict[Box, Value]:
        """The boxes that may be the very same array, each with whether it is."""
        return {
            other: alias.same
            for other, alias in self.linked().items()
            if alias.whole and alias.same is not NO
            if (other.value.dtype, other.value.rank) == (self.value.dtype, self.value.rank)
        }

    def recovered(self) -> tuple[Value, Value]:
        """The contents after any writes under another name, and whether they could be found."""
        value = self.get()
        if not self.flags or (outdated := self.flag("outdated")) is NO:
            return value, YES
        found = ops.invert(outdated)
        for box, alias in self.linked().items():
            theirs = box.get()
            if alias.whole and (theirs.dtype, theirs.rank) == (value.dtype, value.rank):
                holds = ops.bit_and(alias.same, ops.invert(box.flag("outdated")))
                holds = ops.bit_and(holds, outdated)
                value, found = _either(holds, theirs, value), ops.bit_or(found, holds)
        return value, found

    def take_back(self, dropped: Container[Box]) -> None:
        """Recover the contents now, on a path where only boxes that are `dropped` hold them."""
        outdated, value = self.flag("outdated"), self.get()
        holders = {
            box: ops.bit_and(same, ops.invert(box.flag("outdated")))
            for box, same in self.twins().items()
        }
        is_safe = functools.reduce(
            ops.bit_or, (x for b, x in holders.items() if b not in dropped), NO
        )
        for box in (box for box in holders if box in dropped):
            holds = ops.bit_and(holders[box], ops.bit_and(outdated, ops.invert(is_safe)))
            value = _either(holds, box.get(), value)
            outdated = ops.bit_and(outdated, ops.invert(holds))
        self.set(value)
        self.set_flag("outdated", outdated)

    def read(self) -> Value:
        """The array's contents."""
        self.read_at = next(serials)
        if not self.flags:
            return self.get()
        outdated = self.flag("outdated")
        if outdated is NO or (current().can_decide(outdated) and not current().concrete(outdated)):
            return self.get()
        value, found = self.recovered()
        current().alias_reads += 1
        with at_source(self.outdated_at):
            _refuse_unless(found, _OUTDATED)
        return value

    def write(self, value: Value) -> None:
        if self.frozen is not None:
            raise TraceError(located(f"cannot write to this array: {self.frozen}"))
        if (read_only := self.flag("read-only")) is not NO:
            _refuse_unless(ops.invert(read_only), READ_ONLY, ValueError)
        current().order_matters |= self.order_decided
        locked = ops.bit_or(self.flag("locked"), self.flag("frozen")) if self.flags else NO
        for box, alias in self.linked().items():
            locked = ops.bit_or(locked, ops.bit_and(alias.same, box.flag("locked")))
            box.set_flag("outdated", ops.bit_or(box.flag("outdated"), alias.same))
            box.outdated_at = current_source()
            current().order_matters |= box.order_decided
        if locked is not NO:
            current().may_refuse_a_write = True
            _refuse_unless(ops.invert(locked), _LOCKED)
        self.set_flag("outdated", NO)
        self.set(value)


def _either(condition: Value, a: Value, b: Value) -> Value:
    """`a` if the condition holds, in which case it has the shape of `b`."""
    return ops.cond(condition, [lambda: [b], lambda: [ops.view(a, Window.whole(b.shape))]])[0]


def _refuse_unless(holds: Value, message: str, error: type[Exception] = TraceError) -> None:
    if holds is NO:
        raise error(located(message, current_source()))
    ops.check(holds, ops.Failure(error, message))


class Journal:
    """The writes made to older boxes while a loop's body or a branch was traced."""

    def __init__(self) -> None:
        self.serial = next(serials)
        self.before: dict[Box, tuple[Value, Block]] = {}
        self.after: dict[Box, Value] = {}

    def undo(self) -> None:
        for box, before in self.before.items():
            self.after[box] = box.value
            box.value, box.block = before

    def take_over(self, inner: Journal) -> None:
        """Count the writes of a later journal, which are to stay, as made under this one."""
        for box, before in inner.before.items():
            if box.serial < self.serial:
                self.before.setdefault(box, before)


@contextmanager
def journal() -> Iterator[Journal]:
    """Undo, on leaving, all writes to boxes that already exist; `after` keeps their last values."""
    log, journals = Journal(), current().journals
    journals.append(log)
    try:
        yield log
    finally:
        journals.pop()
        log.undo()
