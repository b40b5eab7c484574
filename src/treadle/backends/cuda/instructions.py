"""The instructions that a GPU adds to the loop IR.

Threads work in teams: one thread, a warp, a block or the whole grid. All threads of a team run the
same scalar code, on equal values, and divide only the work inside a `region`. Nothing else differs
between them, so they all reach each barrier. `barriers.py` adds those afterwards.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.cuda import tuning
from treadle.graph.dtypes import BOOL, INT64, UINT32, UINT64
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Instruction, Type
from treadle.lower.context import KernelReport

WORD, WORDS = Type(INT64), Type(INT64, 1, True)


class Scope(enum.IntEnum):
    THREAD = 0
    WARP = 1
    BLOCK = 2
    GRID = 3

    def __str__(self) -> str:
        return self.name.lower()


def thread() -> Reg:
    """This thread's position in its block."""
    return code.pure("thread", WORD)


def block() -> Reg:
    return code.pure("block", WORD)


def blocks() -> Reg:
    return code.pure("blocks", WORD)


def barrier(scope: Scope) -> None:
    """Wait for the team's other threads, and see all that they have written."""
    code.instruction("barrier", None, detail=scope)


def atomic_add(pointer: Reg, value: Reg) -> None:
    code.instruction("atomic_add", None, pointer, value)


def exchange(x: Reg, mask: int) -> Reg:
    """`x` as it is in the lane whose number differs by `mask`. The whole warp must take part."""

    def half(bits: Reg) -> Reg:
        sent = code.cast(bits, UINT32)
        return code.cast(code.instruction("exchange", sent.type, sent, detail=mask), UINT64)

    bits = code.bitcast(as_word(x), UINT64)
    other = half(bits) | half(bits >> 32) << 32 if x.dtype.itemsize == 8 else half(bits)
    return from_word(code.bitcast(other, INT64), x.type)


def as_word(x: Reg) -> Reg:
    """An int64 whose low bytes are those of `x`."""
    if x.type.pointer:
        return code.address(x)
    bits = code.bitcast(x, np.dtype(f"u{x.dtype.itemsize}")) if x.dtype.kind == "f" else x
    return code.cast(bits, INT64)


def from_word(word: Reg, kind: Type) -> Reg:
    if kind.pointer:
        return code.pointer_to(word, kind.dtype)
    if kind.dtype == BOOL:
        return word.ne(0)
    return code.bitcast(code.cast(word, np.dtype(f"u{kind.dtype.itemsize}")), kind.dtype)


def append(instruction: Instruction) -> None:
    code.here()[-1][0].append(instruction)


def define(register: Any, value: Reg) -> None:
    """Give a value to a register that other code has used already."""
    append(Instruction("pointer" if value.type.pointer else "bitcast", (value,), register))


@contextmanager
def region(teams: Scope | None = None) -> Iterator[None]:
    """Code in which threads differ: each by itself, or in smaller `teams`."""
    append(made := Instruction("region", (), None, teams, (), ([],)))
    with code.inside(made.bodies[0]):
        yield


class Team(NamedTuple):
    scope: Scope
    block_threads: int  # Of the launch.

    @property
    def width(self) -> int:
        """Its threads; for the grid, about as many as it may have."""
        return (1, tuning.WARP, self.block_threads, tuning.DEVICE_THREADS)[self.scope]

    @property
    def per_block(self) -> int:
        return max(self.block_threads // self.width, 1)

    def size(self) -> Reg:
        return blocks() * self.block_threads if self.scope is Scope.GRID else code.const(self.width)

    def rank(self) -> Reg:
        """This thread's position in the team."""
        if self.scope is Scope.GRID:
            return block() * self.block_threads + thread()
        return code.const(0) if self.scope is Scope.THREAD else thread() & self.width - 1

    def among(self, outer: Scope) -> tuple[Reg, Reg]:
        """This team's position in a larger one, and how many like it are there."""
        whole, shift = self._replace(scope=outer), self.width.bit_length() - 1
        return whole.rank() >> shift, whole.size() >> shift


@dataclass
class Kernel:
    """The detail of a `kernel`: code for one team. Its argument is the most blocks worth having."""

    team: Team
    reports: list[KernelReport]
    shared_bytes: int = 0
