"""Turning what user code passes into graph values, with NumPy's promotion and broadcasting.

The stand-ins of `source/` are known here by their methods, since that package imports this module:
`__traced__()` gives one as an array, and `__rows__(items)` does so for a list that holds it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.errors import Limit, ShapeError, TraceError, UnsupportedError, WrongType, located
from treadle.graph import dtypes, ops, quantized, sizes
from treadle.graph.dtypes import BOOL, INT64, UINT64, Array, DType, kind
from treadle.graph.ir import Value, values_in
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.tracing import foreign
from treadle.tracing.integers import values as ints
from treadle.tracing.integers.values import IntBox
from treadle.tracing.orders import order_of
from treadle.tracing.quantized import Quantized
from treadle.tracing.trace import current, is_tracing
from treadle.tracing.tracer import Box, Form, Tracer, wrap

PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
CAPTURED = "it is a constant of the compiled function. Write to a copy."


def supported(dtype: Any) -> DType:
    """Anything that names a dtype, as one that can be compiled."""
    found: DType = np.dtype(dtype)
    if not dtypes.is_supported(found) or not found.isnative:
        raise UnsupportedError(located(f"arrays of dtype {found} cannot be compiled"))
    return found


def dtype_as_read(array: Any) -> DType:
    """The dtype of a real array's tracer, which has the machine's own byte order."""
    if array.dtype.isnative:
        return supported(array.dtype)
    if is_tracing():
        current().swaps_bytes = True
    return supported(array.dtype.newbyteorder("="))


def is_python_number(x: Any) -> bool:
    return isinstance(x, int | float | complex) and not isinstance(x, np.generic)


def python_number(value: Value) -> Any:
    """A scalar as a Python number: a real one if it is known, else a weak tracer."""
    if value.data is not None:
        return value.data.item()
    dtype = value.dtype if value.dtype == np.uint64 else np.dtype(PYTHON_TYPES[kind(value.dtype)])
    return wrap(ops.cast(value, dtype=dtype), Form.PYTHON)


def holds_tracer(x: Any) -> bool:
    """Whether `x` is a tracer or a stand-in for one, or nested lists and tuples with one inside."""
    if isinstance(x, list | tuple):
        return any(map(holds_tracer, x))
    return isinstance(x, Tracer) or hasattr(type(x), "__traced__") or hasattr(type(x), "__rows__")


def promoted(x: Any) -> Tracer:
    """`lift`, where the manual says that a number on one path is broadcast to another's array."""
    return lift(x.__promoted__() if hasattr(type(x), "__promoted__") else x)


def lift(x: Any) -> Tracer:
    """A tracer for an array, a number, or nested lists of them."""
    if isinstance(x, Tracer):
        return x
    if is_python_number(x):
        dtype = np.dtype(next(t for t in (bool, int, float, complex) if isinstance(x, t)))
        if dtype == INT64 and not -(2**63) <= x < 2**63:
            return Tracer(IntBox(ints.of(x)), Form.PYTHON)
        return wrap(ops.constant(x, dtype), Form.PYTHON)
    if hasattr(type(x), "__traced__"):  # A stand-in of our own, such as a value that may be None.
        return lift(x.__traced__())
    if isinstance(x, list | tuple):
        for row in x:
            if hasattr(type(row), "__rows__"):  # The list has a length that the run decides.
                return lift(row.__rows__(x))
    if isinstance(x, list | tuple) and holds_tracer(x):
        rows = [lift(row.__widest__() if hasattr(type(row), "__widest__") else row) for row in x]
        dtype = np.result_type(*(row.dtype for row in rows))
        if kind(dtype) == "f" and all(map(ints.is_int, rows)):  # Some may not fit an int64.
            dtype = UINT64
        shape = rows[0].dims
        parts = [conform(value_of(row, dtype), shape, "the rows of an array") for row in rows]
        return wrap(ops.concat([ops.broadcast(part, (1, *shape)) for part in parts], 0))
    if isinstance(x, Quantized):
        blocks = ops.constant(x._blocks, as_it_is=True)
        return dequantized(Tracer(Box(blocks, CAPTURED)), x._format)
    array = x if type(x) is np.ndarray else foreign.on_host(x)
    outside = array is not None
    array = np.asarray(x if array is None else array)
    if array.dtype.kind in "OUS":
        raise TraceError(located(f"expected an array or a number, not {type(x).__name__}"))
    dtype_as_read(array)
    value = ops.constant(_lasting(array))
    form = Form.SCALAR if isinstance(x, np.generic) else Form.ARRAY
    return Tracer(Box(value, CAPTURED if outside else None, order_of(array)), form)


def dequantized(blocks: Tracer, form: quantized.Format) -> Tracer:
    """The read-only matrix that these blocks hold."""
    matrix = blocks.seen_as(lambda stored: quantized.dequantize(stored, form), lambda x: x)
    matrix.read_only = True
    return matrix


def _lasting(array: Array) -> Array:
    """The array, or a copy if anybody could write to it."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    if isinstance(owner, np.ndarray) or not (array.flags.aligned and array.dtype.isnative):
        return np.array(array, dtype_as_read(array))
    return array


def value_of(x: Any, dtype: DType | None = None) -> Value:
    """`x` as a graph value, cast to `dtype`. A Python int must fit, as NumPy demands."""
    x = lift(x)
    if dtype is not None and isinstance(x.box, IntBox) and x.weak:
        if kind(dtype) not in "iu":
            return ints.converted(ints.of(x), dtype)
        wanted = x.dtype if ints.of(x).op == "word" else UINT64 if dtype == UINT64 else INT64
        x = wrap(ints.converted(ints.of(x), wanted), Form.PYTHON)
    value: Value = x.value
    if dtype is None or dtype == value.dtype:
        return value
    if x.weak and kind(value.dtype) in "iu" and kind(dtype) in "iu":
        limits, own = np.iinfo(dtype), np.iinfo(value.dtype)
        fits = ops.bit_and(
            ops.le(max(limits.min, own.min), value), ops.le(value, min(limits.max, own.max))
        )
        require(fits, OverflowError, f"Python integer {{}} out of bounds for {dtype}", value)
    return ops.cast(value, dtype=dtype)


def require(holds: Value, error: type[Exception], message: str, *details: Value | Size) -> Size:
    """Raise `error` at run time unless `holds`. `message` is a format string for the details.

    The check always runs. See `ops.check` for the zero that it returns.
    """
    shown = [x if isinstance(x, Value) else ops.size_value(x) for x in details]
    return ops.check(ops.reduce(holds, "bit_and"), ops.Failure(error, message), *shown)


def result_type(*operands: Any) -> DType:
    """NumPy's promotion, in which Python numbers are weak. Takes dtypes too."""

    def stand_in(x: Any) -> Any:
        if isinstance(x, np.dtype | type | str):
            return x
        x = lift(x)
        return PYTHON_TYPES[kind(x.dtype)]() if x.weak else x.dtype

    return supported(np.result_type(*map(stand_in, operands)))


def size_of(x: Any) -> Size:
    """An integer from user code as a size, which stays symbolic if it is traced."""
    x = x.__traced__() if hasattr(type(x), "__traced__") else x
    if not isinstance(x, Tracer):
        try:
            return operator.index(x)
        except TypeError as error:
            raise WrongType(located(str(error))) from None
    if x.ndim or kind(x.dtype) not in ("biu" if x.weak else "iu"):
        raise WrongType(located(f"{x!r} cannot be interpreted as an integer"))
    if x.dtype == UINT64 and not x.weak:  # Too large a number must not count from the end.
        x = wrap(ops.minimum(x.value, 2**63 - 1))
    return current().with_fixed(ops.as_size(value_of(x, INT64)))


def length_of(x: Any) -> Size:
    """An integer from user code as the length of an axis: it must not be negative."""
    size = size_of(x)
    if sizes.at_least(size, 0):
        return size
    message = "negative dimensions are not allowed, but one is {}"
    if isinstance(size, int):
        raise ShapeError(located(message.format(size)))
    require(ops.le(0, ops.size_value(size)), ShapeError, message, size)
    return sizes.positive(size)


def shape_of(shape: Any) -> Shape:
    """A `shape` argument: one length or a sequence of them."""
    many = np.ndim(shape) > 0 if not isinstance(shape, list | tuple) else True
    return tuple(map(length_of, shape if many else [shape]))


def truth(x: Any) -> Value:
    """`bool(x)` as a graph scalar."""
    value = value_of(x, BOOL if ints.is_int(x) else None)
    if value.shape:
        message = "the truth value of an array with more than one element is ambiguous"
        value = only_element(value, message + "; use .any() or .all()")
    return ops.cast(value, dtype=BOOL)


def only_element(value: Value, message: str) -> Value:
    """The one element of an array, with a `ShapeError` if it does not have exactly one."""
    flat = ops.reshape(value, (sizes.product(value.shape),))
    if current().example(flat.shape[0]) not in (None, 1):
        raise ShapeError(located(message))
    return ops.pick(conform(flat, (1,), message), 0, 0)


def describe(shape: Shape) -> str:
    """A shape for a message: the sizes of the call being traced, with ? for those from data."""
    examples = [current().example(n) for n in shape]
    text = ", ".join("?" if n is None else str(n) for n in examples)
    return f"({text},)" if len(shape) == 1 else f"({text})"


def equate(have: Shape, want: Shape, what: str, note: str = "") -> Shape:
    """Make sure of two shapes being equal: by proof, by a guard or by a check at run time.

    Returns, for each axis, a zero that depends on its check.
    """
    trace = current()
    gaps = [trace.resolve(a - b) for a, b in zip(have, want)]
    if len(have) != len(want) or any(trace.example(gap) not in (None, 0) for gap in gaps):
        raise ShapeError(located(f"{what}: shapes {describe(have)} and {describe(want)} differ"))
    zeros: list[Size] = []
    for a, b, gap in zip(have, want, gaps):
        if trace.example(gap) is None:
            message = what.replace("{", "{{").replace("}", "}}") + ": sizes {} and {} differ"
            same = ops.eq(ops.size_value(a), ops.size_value(b))
            zeros.append(
                require(same, ShapeError, Limit(message + note) if note else message, a, b)
            )
        else:
            trace.is_zero(gap)
            zeros.append(0)
    return tuple(zeros)


def conforming(have: Shape, want: Shape, what: str) -> Window:
    """The window that shows an array of shape `have` as having the equal shape `want`."""
    return Window(want, equate(have, want, what), Window.whole(want).steps)


def conform(value: Value, shape: Shape, what: str) -> Value:
    """`value` with exactly this shape; a `ShapeError` that begins with `what` if it differs."""
    return value if value.shape == shape else ops.view(value, conforming(value.shape, shape, what))


def _stretches(size: Size, other: Size) -> bool:
    """Whether `size` is a 1 that broadcasts against `other`. A size from data never is."""
    trace = current()
    if size == other or trace.example(size - other) == 0:
        return size == 1
    return trace.example(size) is not None and trace.is_zero(size - 1)


def _is_meant_to_stretch(size: Size, depth: int = 8) -> bool:
    """Whether a size from data is at most 1, as that of `x[:1]` is, or 1 in an arm of a branch."""
    if current().example(size) is None and sizes.at_least(1, size):
        return True
    symbols = list(values_in([size]))
    node = symbols[0].made_by(ops.COND) if symbols and size == symbols[0].expr else None
    if node is None or not depth:
        return False
    options = [ops.as_size(arm.results[node.outputs.index(symbols[0])]) for arm in node.blocks]
    return any(current().example(n) == 1 or _is_meant_to_stretch(n, depth - 1) for n in options)


def _plainer(a: Size, b: Size) -> Size:
    """Of two sizes that must be equal, the one that more is known about."""

    def vagueness(n: Size) -> tuple[bool, ...]:
        return not isinstance(n, int), current().example(n) is None, _is_meant_to_stretch(n)

    return min(a, b, key=vagueness)


def broadcast_shapes(*shapes: Shape) -> Shape:
    trace = current()
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in zip(range(-len(shape), 0), shape):
            other = result[axis]
            if size == other or size == 1 or (other != 1 and _stretches(size, other)):
                continue
            if other == 1 or _stretches(other, size):
                result[axis] = size
            elif trace.example(size - other) in (None, 0):
                result[axis] = _plainer(other, size)
            else:
                listed = " ".join(map(describe, shapes))
                message = f"operands could not be broadcast together with shapes {listed}"
                raise ShapeError(located(message))
    return tuple(result)


def broadcasting(have: Shape, shape: Shape, what: str = "cannot broadcast") -> Window:
    """The window that stretches an array of shape `have` to `shape`, by NumPy's rules."""
    extra = len(shape) - len(have)
    kept = [k for k, n in enumerate(have) if extra >= 0 and not _stretches(n, shape[extra + k])]
    trace = current()
    if extra < 0 or any(trace.example(have[k] - shape[extra + k]) not in (None, 0) for k in kept):
        raise ShapeError(located(f"{what} shape {describe(have)} to shape {describe(shape)}"))
    wanted = tuple(shape[extra + k] if k in kept else n for k, n in enumerate(have))
    walked = [k - extra if k - extra in kept else None for k in range(len(shape))]
    steps = Window.arrange(len(have), walked, shape).steps
    note = ". A size that only the run knows does not broadcast, even if it is 1: index with [0]."
    return Window(shape, equate(have, wanted, what, note), steps)


def broadcast_to(value: Value, shape: Shape, what: str = "cannot broadcast") -> Value:
    if value.shape == shape or not value.shape:
        return ops.broadcast(value, shape)
    for axis, target in zip(reversed(range(value.rank)), reversed(shape)):
        if value.shape[axis] != target and _is_meant_to_stretch(value.shape[axis]):
            value = _stretched_if_one(value, axis, target, what)
    return ops.view(value, broadcasting(value.shape, shape, what))


def _stretched_if_one(value: Value, axis: int, length: Size, what: str) -> Value:
    """This takes a branch, since a window's step may not be 0 only at run time."""
    shape = (*value.shape[:axis], length, *value.shape[axis + 1 :])
    arms = [
        lambda: [conform(value, shape, what)],
        lambda: [ops.broadcast(ops.narrow(value, axis, 0, 1), shape)],
    ]
    return ops.cond(ops.eq(ops.size_value(value.shape[axis]), 1), arms)[0]


def broadcast_all(values: Sequence[Value]) -> list[Value]:
    shape = broadcast_shapes(*(value.shape for value in values))
    return [broadcast_to(value, shape) for value in values]


def axis_of(axis: Any, rank: int) -> int:
    index = operator.index(axis)
    if not -rank <= index < rank:
        error = np.exceptions.AxisError(index, rank)
        error.add_note(located("").strip("\n"))
        raise error
    return index % rank


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    """An `axis` argument (None, an int or several) as distinct non-negative axes."""
    if axis is None:
        return tuple(range(rank))
    axes = tuple(axis_of(a, rank) for a in (axis if isinstance(axis, tuple | list) else [axis]))
    if len(set(axes)) < len(axes):
        raise ShapeError(located(f"an axis is repeated in {axis}"))
    return axes
