"""Where arrays live, as far as the scheduler knows while it writes code."""

from __future__ import annotations

from dataclasses import dataclass, replace

from treadle.graph import sizes
from treadle.graph.dtypes import DType
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window, restrided
from treadle.loops.code import Reg


@dataclass(eq=False)
class Memory:
    """A piece of memory. Two of them never overlap where either is written.

    With a `slot` it is all of that heap slot, which can be swapped for another or regrown.
    """

    slot: int | None = None


@dataclass(frozen=True)
class Ref:
    """Element `i` of an array is at `pointer + offset + sum(i * strides)`.

    With no pointer, it is that sum itself: an iota. With a register that is not a pointer, every
    element is that scalar.
    """

    pointer: Reg | None
    shape: Shape
    strides: Shape
    offset: Size = 0
    memory: Memory | None = None

    @staticmethod
    def dense(pointer: Reg, shape: Shape, memory: Memory | None = None) -> Ref:
        return Ref(pointer, shape, dense_strides(shape), 0, memory or Memory())

    @property
    def in_memory(self) -> bool:
        return self.pointer is not None and self.pointer.type.pointer

    def through(self, window: Window) -> Ref:
        def distance(steps: Shape) -> Size:
            return sizes.total([d * s for d, s in zip(steps, self.strides) if d != 0 and s != 0])

        strides = tuple(map(distance, window.steps))
        offset = self.offset + distance(window.starts)
        return Ref(self.pointer, window.shape, strides, offset, self.memory)

    def reshaped(self, shape: Shape) -> Ref | None:
        """The same elements in another shape, if strides can express that."""
        strides = restrided(self.shape, self.strides, shape)
        return None if strides is None else replace(self, shape=shape, strides=strides)

    def same_elements(self, other: Ref) -> bool:
        pairs = zip(self.shape, self.strides, other.strides)
        place = (self.pointer, self.offset, self.shape) == (
            other.pointer,
            other.offset,
            other.shape,
        )
        return place and all(n == 1 or a == b for n, a, b in pairs)

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape))
        return self.in_memory and all(n == 1 or a == b for n, a, b in pairs)


def dense_strides(shape: Shape) -> Shape:
    strides: list[Size] = [1]
    for n in reversed(shape[1:]):
        strides.append(strides[-1] * n)
    return tuple(reversed(strides)) if shape else ()


def byte_count(dtype: DType, shape: Shape) -> Size:
    return sizes.product(shape) * dtype.itemsize
