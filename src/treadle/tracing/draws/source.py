"""A generator as traced code sees it: a source of the simplest draws."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import UnsupportedError, located, user_source
from treadle.graph import ops, sizes
from treadle.graph.draws import DRAW, draw
from treadle.graph.dtypes import FLOAT64, INT32, INT64, UINT64, DType
from treadle.graph.ir import Value
from treadle.graph.sizes import Shape, Size
from treadle.tracing.operands import broadcast_to, shape_of, value_of
from treadle.tracing.outside import generators
from treadle.tracing.outside.exports import CALL
from treadle.tracing.source.functions import converted
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, wrap
from treadle.transforms.rules import Tangents, jvp_rule


def _fitted(operands: Any, shape: Shape) -> list[Value]:
    values = map(value_of, operands)
    return [broadcast_to(x, shape) if x.shape else x for x in values]


class Source:
    """Its draws are NumPy scalars, or arrays of a `shape` to which the operands broadcast."""

    def __init__(self, lent: generators.Lent, is_legacy: bool) -> None:
        self._lent, self.is_legacy = lent, is_legacy
        # Of an array of counts. `RandomState` has C's `long`, which is 32 bits on Windows.
        self.integer = np.dtype("long") if is_legacy else INT64

    def routine(self, name: str, *operands: Any, dtype: DType = FLOAT64, shape: Shape = ()) -> Any:
        """One of the C routines that NumPy exports."""
        given = [self._lent.bits, *_fitted(operands, shape)]
        return wrap(draw(f"random_{name}", given, dtype, shape))

    def each(self, algorithm: Any, *operands: Any, shape: Shape = ()) -> Any:
        """`algorithm(self, *operands)`, which is converted, for each element in turn."""
        given, count = _fitted(operands, shape), sizes.product(shape)
        flat = [ops.reshape(x, [count]) if x.shape else x for x in given]

        def step(k: Size, _: Any) -> list[Value]:
            row = (wrap(ops.pick(x, 0, k) if x.shape else x) for x in flat)
            return [value_of(converted(algorithm)(self, *row))]

        return wrap(ops.reshape(ops.loop(count, [], step)[0], shape) if shape else step(0, ())[0])

    def in_python(
        self, call: Callable[..., Any], name: str, operands: Any, dtype: DType, shape: Shape
    ) -> Any:
        """`call(generator, *operands)`, for a rare method that has no compiled version."""
        world = current().world
        generators.prefer_early(world)
        leaf, world.reaches_out = world.script.hand(self._lent.lease), True
        world.python_calls.append((name, user_source()))

        def target(_: Any, *arrays: Any) -> list[Any]:
            given = (x if x.ndim else x.item() for x in arrays)
            return [np.asarray(call(CALL.get()[leaf].generator, *given), dtype)]

        values = [self._lent.bits, *map(value_of, operands)]
        return wrap(ops.callback(target, values, [(dtype, shape)])[0])

    def unit(self, size: Any = ()) -> Any:
        """From 0 up to 1."""
        return wrap(draw("next_double", [self._lent.bits], FLOAT64, shape_of(size)))

    def word(self) -> Any:
        """32 bits, as an int64."""
        bits = draw("next_uint32", [self._lent.bits], np.dtype(np.uint32))
        return wrap(ops.cast(bits, dtype=INT64))

    def masked(self, most: Any, shape: Shape = ()) -> Any:
        """An integer from 0 to `most`, by rejecting bits. `RandomState` and shuffles use it."""
        return self.routine("interval", _unsigned(most), dtype=INT64, shape=shape)

    def scaled(self, most: Any, shape: Shape = ()) -> Any:
        """The same by Lemire's method, which `Generator` uses for all else."""
        return self.routine("bounded_uint64", 0, _unsigned(most), 0, 0, dtype=INT64, shape=shape)

    def up_to(self, most: Any, size: Any = ()) -> Any:
        """The integers of this generator's `integers` or `randint`."""
        return (self.masked if self.is_legacy else self.scaled)(most, shape_of(size))

    def spare(self) -> tuple[Any, Any]:
        """Whether the last pair of normals has one left, and that one."""
        flag = draw("read", [self._lent.spare], INT32)
        return wrap(ops.ne(flag, 0)), wrap(draw("read", [ops.add(self._lent.spare, 8)], FLOAT64))

    def keep(self, spare: Any) -> None:
        """Set the spare normal, or None."""
        draw("write", [self._lent.spare, ops.constant(spare is not None, INT32)], INT32)
        number = value_of(0.0 if spare is None else spare, FLOAT64)
        draw("write", [ops.add(self._lent.spare, 8), number], FLOAT64)


def _unsigned(x: Any) -> Tracer:
    return wrap(ops.cast(value_of(x), dtype=UINT64))


def c_math(name: str, x: Any, *more: Any) -> Any:
    """A function of float64s, with the C library's last bits."""
    given = [value_of(y, FLOAT64) for y in (x, *more)]
    return wrap(draw(name, given, FLOAT64, given[0].shape))


def bit_length(n: Any) -> Any:
    """Of an int64 that is not negative."""
    rest, length = value_of(n, INT64), ops.constant(0, INT64)
    for shift in (32, 16, 8, 4, 2, 1):
        step = ops.select(ops.lt(rest, 1 << shift), ops.constant(0, INT64), shift)
        rest, length = ops.shift_right(rest, step), ops.add(length, step)
    return wrap(ops.add(length, rest))


@jvp_rule(DRAW)
def _slope(inputs: Any, outputs: Any, tangents: Tangents, routine: str, **_: Any) -> Tangents:
    """A location and a scale are applied after the draw, and a log-normal's `exp` after those."""
    if routine != "exp" or tangents[0] is None:
        problem = "a gradient passes through a draw's location and scale, and not through its shape"
        raise UnsupportedError(located(f"{problem}. Pass that through td.stop_gradient."))
    return [ops.mul(tangents[0], outputs[0])]
