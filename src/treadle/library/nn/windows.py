"""Convolution and pooling, over arrays `[batch, channels, *space]`, as sliding windows."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import ShapeError, located
from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import DType, kind
from treadle.graph.formula import Term
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.library.nn.arguments import finished, float_type, working
from treadle.library.registry import compiled
from treadle.tracing.operands import conform, describe, lift, require, result_type, value_of
from treadle.tracing.trace import current
from treadle.tracing.tracer import python_int, wrap


@dataclass(frozen=True)
class _Sweep:
    """How a window moves along one axis."""

    length: Size
    kernel: int
    stride: int
    dilation: int
    low: Size = 0
    high: Size = 0

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded(self) -> Size:
        return self.low + self.length + self.high

    @property
    def count(self) -> Size:
        return sizes.positive((self.padded - self.reach) // self.stride + 1)

    def rounded_up(self) -> _Sweep:
        """With room for a last window that hangs over the end, unless it starts in the padding."""
        count = sizes.ceildiv(self.padded - self.reach, self.stride) + 1
        count = sizes.minimum(count, sizes.ceildiv(self.low + self.length, self.stride))
        needed = (count - 1) * self.stride + self.reach
        return replace(self, high=self.high + sizes.positive(needed - self.padded))


def _each(given: Any, rank: int, name: str) -> list[Any]:
    items = list(given) if isinstance(given, tuple | list) else [given]
    if len(items) not in (1, rank):
        raise ShapeError(located(f"{name} has {len(items)} entries, for {rank} spatial axes"))
    return items * (rank // len(items))


def _integers(given: Any, rank: int, name: str, least: int = 1) -> list[int]:
    numbers = [operator.index(n) for n in _each(given, rank, name)]
    if min(numbers) < least:
        raise ValueError(located(f"{name} must be at least {least}, but is {numbers}"))
    return numbers


def _sweeps(space: Shape, kernel: Any, stride: Any, dilation: Any, padding: Any) -> list[_Sweep]:
    rank = len(space)
    named = {"the kernel's size": kernel, "stride": stride, "dilation": dilation}
    steps = (_integers(given, rank, name) for name, given in named.items())
    sweeps = []
    for *numbers, width in zip(space, *steps, _each(padding, rank, "padding")):
        sweep = _Sweep(*numbers)
        if not isinstance(width, str):
            low, high = _integers(width, 2, "padding", least=0)
            sweep = replace(sweep, low=low, high=high)
        elif width.lower() == "same":
            last = (sizes.ceildiv(sweep.length, sweep.stride) - 1) * sweep.stride
            extra = sizes.positive(last + sweep.reach - sweep.length)
            sweep = replace(sweep, low=extra // 2, high=extra - extra // 2)
        elif width.lower() != "valid":
            raise ValueError(located(f'padding must be "same", "valid" or widths, not {width!r}'))
        sweeps.append(sweep)
    return sweeps


def _require_room(sweeps: Sequence[_Sweep]) -> None:
    message = "the window covers {} elements, but the padded input has only {}"
    for sweep in sweeps:
        if (length := current().example(sweep.padded)) is not None and length < sweep.reach:
            raise ShapeError(located(message.format(sweep.reach, length)))
        fits = ops.le(sweep.reach, ops.size_value(sweep.padded))
        require(fits, ShapeError, message, sweep.reach, sweep.padded)


def _sliding(shape: Shape, sweeps: Sequence[_Sweep]) -> Window:
    """The view `[..., *kernel, *positions]` of a padded array."""
    whole, lead = Window.whole(shape), len(shape) - len(sweeps)
    along = list(zip(sweeps, whole.steps[lead:]))
    taps = [tuple(d * sweep.dilation for d in step) for sweep, step in along]
    moves = [tuple(d * sweep.stride for d in step) for sweep, step in along]
    lengths = (*shape[:lead], *(s.kernel for s in sweeps), *(s.count for s in sweeps))
    return Window(lengths, whole.starts, (*whole.steps[:lead], *taps, *moves))


def _interior(lead: Shape, sweeps: Sequence[_Sweep]) -> tuple[Shape, Window]:
    """The shape of the padded array, and where the input lies in it."""
    shape = (*lead, *(sweep.padded for sweep in sweeps))
    window = Window.whole(shape)
    for axis, sweep in enumerate(sweeps, len(lead)):
        window = window.slice(axis, sweep.low, sweep.length)
    return shape, window


def _patches(x: Term, sweeps: Sequence[_Sweep], fill: Any) -> Term:
    shape, inside = _interior(x.shape[: -len(sweeps)], sweeps)
    padded = ops.update(ops.full(shape, fill, x.dtype), x.value, inside)
    return Term(ops.view(padded, _sliding(shape, sweeps)))


def _operands(x: Any, weight: Any, bias: Any, groups: Any) -> tuple[Term, Term, int, DType]:
    """The input with a batch axis, the weight with its first axis split into groups, and more."""
    dtype = result_type(*(a for a in (x, weight, bias) if a is not None))
    signal, w = (
        working(a, dtype) if kind(dtype) == "f" else Term(value_of(a, dtype)) for a in (x, weight)
    )
    if w.rank < 3 or signal.rank not in (w.rank, w.rank - 1):
        expected = "an input [batch, channels, *space] and a weight [channels, channels, *kernel]"
        shapes = f"{describe(signal.shape)} and {describe(w.shape)}"
        raise ShapeError(located(f"a convolution needs {expected}, not shapes {shapes}"))
    (count,) = _integers(groups, 1, "groups")
    shape = [operator.index(python_int(n)) for n in w.shape]
    if shape[0] % count:
        raise ShapeError(located(f"{shape[0]} channels cannot be divided into {count} groups"))
    w = Term(conform(w.value, tuple(shape), "the weight"))
    w = w.reshape(count, shape[0] // count, *shape[1:])
    return signal if signal.rank == len(shape) else signal.new_axis(0), w, count, dtype


def _with_channels(x: Term, channels: Size) -> Term:
    what = "the input must have the channels that the weight and groups call for"
    return Term(conform(x.value, (x.shape[0], channels, *x.shape[2:]), what))


def _bias(bias: Any, channels: Size, dtype: DType) -> Term:
    return Term(conform(value_of(bias, dtype), (channels,), "the bias needs one value a channel"))


@compiled
def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """Cross-correlate `x[batch, channels, *space]` with `weight[out, channels / groups, *kernel]`.

    There may be any number of spatial axes, and no batch axis. `padding` is "same", "valid", a
    width, or for each axis a width or a pair `(low, high)`.
    """
    signal, w, groups, dtype = _operands(x, weight, bias, groups)
    _, outs, ins, *kernel = w.shape
    signal = _with_channels(signal, groups * ins)
    batch, _, *space = signal.shape
    sweeps = _sweeps(tuple(space), kernel, stride, dilation, padding)
    _require_room(sweeps)
    positions = [sweep.count for sweep in sweeps]
    pointwise = all((s.kernel, s.stride, s.low, s.high) == (1, 1, 0, 0) for s in sweeps)
    patches = signal if pointwise else _patches(signal, sweeps, 0)
    if ins == outs == 1:  # Depthwise: a product of matrices with one row would waste its tile.
        taps = w.reshape(groups, *kernel, *[1] * len(space))
        products = patches.reshape(batch, groups, *kernel, *positions) * taps
        result = products.reduce("add", *range(2, 2 + len(space))).new_axis(2)
    else:
        depth = ins * sizes.product(kernel)
        columns = patches.reshape(batch, groups, depth, sizes.product(positions))
        result = w.reshape(groups, outs, depth) @ columns
    if bias is not None:
        shift = _bias(bias, groups * outs, result.dtype)
        result = result + shift.reshape(groups, outs, *[1] * (result.rank - 3))
    lead = [batch] * (lift(x).ndim == signal.rank)
    return finished(result.reshape(*lead, groups * outs, *positions), dtype)


@compiled
def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    """The transpose of `conv` in its input, with `weight[channels, out / groups, *kernel]`."""
    signal, w, groups, dtype = _operands(x, weight, bias, groups)
    _, ins, outs, *kernel = w.shape
    signal = _with_channels(signal, groups * ins)
    batch, _, *space = signal.shape
    extras = _integers(output_padding, len(space), "output_padding", least=0)
    sweeps = []
    for sweep, extra in zip(_sweeps(tuple(space), kernel, stride, dilation, padding), extras):
        length = (sweep.length - 1) * sweep.stride + sweep.reach + extra - sweep.low - sweep.high
        message = "the padding leaves an output of size {}"
        require(ops.lt(0, ops.size_value(length)), ShapeError, message, length)
        sweeps.append(replace(sweep, length=sizes.positive(length)))
    rows = w.reshape(groups, ins, outs * sizes.product(kernel)).mT
    spread = rows @ signal.reshape(batch, groups, ins, sizes.product(space))
    spread = spread.reshape(batch, groups * outs, *kernel, *space)
    shape, inside = _interior((batch, groups * outs), sweeps)
    places = replace(_sliding(shape, sweeps), shape=spread.shape)
    summed = ops.update(ops.full(shape, 0, spread.dtype), spread.value, places, "add")
    result = Term(ops.view(summed, inside))
    if bias is not None:
        result = result + _bias(bias, groups * outs, result.dtype).reshape(
            groups * outs, *[1] * len(space)
        )
    return finished(result if lift(x).ndim == signal.rank else result.pick(0, 0), dtype)


def _pool_sweeps(x: Term, kernel: Any, stride: Any, dilation: Any, padding: Any) -> list[_Sweep]:
    rank = len(kernel) if isinstance(kernel, tuple | list) else x.rank - 2
    if not 1 <= rank <= x.rank:
        shape = describe(x.shape)
        raise ShapeError(located(f"pooling needs an array [batch, channels, *space], not {shape}"))
    return _sweeps(x.shape[-rank:], kernel, kernel if stride is None else stride, dilation, padding)


def _pooled(x: Term, sweeps: Sequence[_Sweep], how: str) -> Term:
    _require_room(sweeps)
    patches = _patches(x, sweeps, ops.identity(how, x.dtype))
    return patches.reduce(how, *range(x.rank - len(sweeps), x.rank))


@compiled
def max_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    """The largest element of each window. `stride` is the kernel's size by default.

    A tuple `kernel_size` pools that many last axes; an int pools all but the first two.
    """
    term = Term(value_of(x))
    sweeps = _pool_sweeps(term, kernel_size, stride, dilation, padding)
    sweeps = [sweep.rounded_up() if ceil_mode else sweep for sweep in sweeps]
    return wrap(_pooled(term, sweeps, "bit_or" if kind(term.dtype) == "b" else "maximum").value)


@compiled
def avg_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    """The mean of each window. The axes and `stride` are as for `max_pool`."""
    dtype = float_type(x)
    term = working(x, dtype)
    given = _pool_sweeps(term, kernel_size, stride, 1, padding)
    sweeps = [sweep.rounded_up() if ceil_mode else sweep for sweep in given]
    total = _pooled(term, sweeps, "add")
    if divisor_override is not None:
        return finished(total / working(divisor_override, dtype), dtype)
    if count_include_pad and not ceil_mode:
        return finished(total / math.prod(sweep.kernel for sweep in sweeps), dtype)
    counts = f.size_term(1)
    for axis, sweep in enumerate(given, -len(given)):
        first, end = (
            (0, sweep.padded) if count_include_pad else (sweep.low, sweep.low + sweep.length)
        )
        starts = f.iota([total.shape[axis], *[1] * (-axis - 1)]) * sweep.stride
        ends = f.minimum(starts + sweep.kernel, f.size_term(end))
        counts = counts * (ends - f.maximum(starts, f.size_term(first)))
    return finished(total / counts.cast(total.dtype), dtype)
