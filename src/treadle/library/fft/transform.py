"""The transform along the last axis, in O(n log n) for every length, fixed or symbolic.

Stockham's form of the Cooley-Tukey splitting, with radices large enough that a stage is one matrix
product, on the tuned template, and one elementwise pass. A length with a large prime factor goes
through Bluestein's convolution at a power of two.

This is the definition, for the GPU and for short transforms. The processor has a routine.

Signals are real arrays `[rows, 2, n]`, which hold the real and then the imaginary parts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, INT64, DType, real_of
from treadle.graph.formula import Term
from treadle.graph.ir import Primitive, Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.transforms.rules import batches_leading_axes, jvp_rule, vjp_rule

# The radices, in the order that they are tried. A stage costs its radix in multiplications an
# element; past the last of these, Bluestein's three longer transforms cost less.
_RADICES = [*range(16, 1, -1), 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61]


def _roots(steps: Term, n: Size, dtype: DType) -> tuple[Term, Term]:
    """The parts of `exp(-2 pi i * steps / n)`, exact at the quarter turns."""
    whole = f.size_term(n)
    steps = f.where(steps * 2 > whole, steps - whole, steps)
    angle = steps.cast(FLOAT64) * (-2 * math.pi / whole.cast(FLOAT64))
    real, imag = (f.where(abs(x) < 1e-15, 0, x).cast(dtype) for x in (f.cos(angle), f.sin(angle)))
    return real, imag


def _products(rows: Size, columns: Size) -> Term:
    """Each element's row times its column. As a constant, it makes the roots constants too."""
    if isinstance(rows, int) and isinstance(columns, int):
        return Term(ops.constant(np.outer(np.arange(rows), np.arange(columns))))
    return f.iota((rows, columns), 0) * f.iota((rows, columns), 1)


def _signs(x: Term) -> Term:
    """1 for the real parts of a signal and -1 for the others, so that it conjugates."""
    return f.number([1, -1], x.dtype).reshape(2, *[1] * (x.rank - 2))


def _times(x: Term, real: Term, imag: Term) -> Term:
    return x * real - x.narrow(1, 1, 2, -1) * _signs(x) * imag


def _regrouped(x: Term, *shape: Size) -> Term:
    """The last axis split into axes whose product is its length, though no proof says so."""
    *kept, along = Window.whole(x.shape).steps
    steps = [tuple(d * sizes.product(shape[k + 1 :]) for d in along) for k in range(len(shape))]
    window = Window((*x.shape[:-1], *shape), (0,) * x.rank, (*kept, *steps))
    return Term(ops.view(x.value, window))


def _stage(x: Term, radix: Size, done: Size) -> Term:
    """One more digit, after those whose product is `done`. `x` may lack its imaginary parts."""
    rows, parts, n = x.shape
    left = n // done // radix
    real, imag = _roots(_products(radix, radix) % f.size_term(radix), radix, x.dtype)
    matrix = f.concat([f.concat([real, -imag], 1), f.concat([imag, real], 1)], 0)
    columns = _regrouped(x.reshape(rows, parts * n), parts * radix, left * done)
    y = (matrix.narrow(1, 0, parts * radix) @ columns).reshape(rows, 2, radix, left, done)
    if left != 1:
        turns = _roots(_products(radix, left), radix * left, x.dtype)
        y = _times(y, *(part.new_axis(-1) for part in turns))
    return _regrouped(y.moved(2, 3).reshape(rows, 2 * left * radix * done), 2, n)


def _chirp(n: Size, dtype: DType) -> tuple[Term, Term]:
    return _roots(f.iota([n]) * f.iota([n]) % f.size_term(2 * n), 2 * n, dtype)


def _chirped(x: Term, length: Size) -> Term:
    """Bluestein's two sequences to convolve: the signals, then one more row for their kernel."""
    rows, _, n = x.shape
    real, imag = _chirp(n, x.dtype)
    kernel = f.stack([real, -imag], 0)
    result = ops.full((rows + 1, 2, length), 0, x.dtype)
    last = Window.whole(result.shape).pick(0, rows)
    result = ops.update(result, _times(x, real, imag).value, Window.whole(x.shape))
    result = ops.update(result, kernel.value, last.slice(1, 0, n))
    later = sizes.positive(n - 1)
    mirrored = last.slice(1, length - 1, later, -1)
    return Term(ops.update(result, kernel.narrow(1, 1, later).value, mirrored))


def _convolved(spectra: Term, rows: Size) -> Term:
    """Each spectrum times the kernel's, conjugated so that a forward transform inverts it."""
    # Dividing by the length now keeps the next transform from overflowing.
    kernel = spectra.pick(0, rows) / f.size_term(spectra.shape[2]).cast(spectra.dtype)
    return _times(spectra, kernel.pick(0, 0), kernel.pick(0, 1)) * _signs(spectra)


def _unchirped(y: Term, rows: Size, n: Size) -> Term:
    return _times(y.narrow(0, 0, rows).narrow(2, 0, n) * _signs(y), *_chirp(n, y.dtype))


def _fixed(x: Term, n: int) -> Term:
    radices, left = [], n
    for radix in _RADICES:
        while left % radix == 0:
            radices.append(radix)
            left //= radix
    if left > 1:
        rows, length = x.shape[0], 1 << (2 * n - 2).bit_length()
        spectra = _fixed(_chirped(_with_both_parts(x), length), length)
        return _unchirped(_fixed(_convolved(spectra, rows), length), rows, n)
    for k, radix in enumerate(radices):
        x = _stage(x, radix, math.prod(radices[:k]))
    return x


def _with_both_parts(x: Term) -> Term:
    return x if x.shape[1] == 2 else f.concat([x, x.like(0)], 1)


def _factors(n: Size) -> tuple[Term, Size, Term]:
    """The same radices, found at run time: an array, how many of it count, and what is left."""

    def step(_: Size, state: list[Value]) -> list[Value]:
        found, count, tried, left = map(Term, state[1:])
        radix = f.number(_RADICES, INT64).pick(0, ops.as_size(tried.value))
        divides = (left % radix).eq(0)
        place = Window.whole(found.shape).pick(0, ops.as_size(count.value))
        found = Term(ops.update(found.value, radix.value, place))
        count, tried = count + divides.cast(INT64), tried + (~divides).cast(INT64)
        left = f.where(divides, left // radix, left)
        return [x.value for x in (tried < len(_RADICES), found, count, tried, left)]

    first = [ops.constant(True), ops.empty([64], INT64), *map(ops.size_value, (0, 0, n))]
    _, found, count, _, left, _ = ops.loop(ops.FOREVER, first, step, exits=True)
    return Term(found), sizes.positive(ops.as_size(count)), Term(left)


def _varying(x: Term) -> Term:
    """One loop of stages serves both methods, as it is most of the time spent compiling."""
    rows, _, n = x.shape
    rough = _factors(sizes.maximum(n, 1))[2] > 1
    bits = ops.ceil(ops.log2(f.size_term(sizes.maximum(2 * n - 1, 1)).cast(FLOAT64).value))
    power = f.number(1, INT64) << Term(bits).cast(INT64)
    length = sizes.maximum(ops.as_size(f.where(rough, power, f.size_term(n)).value), n)
    extra = sizes.positive(ops.as_size(rough.cast(INT64).value))
    radices, count, _ = _factors(sizes.maximum(length, 1))

    def sized(y: Term, *shape: Size) -> list[Value]:
        """`y` with the shape that it is known to have on this branch."""
        return [ops.view(y.value, Window.whole(shape))]

    def stage(k: Size, state: list[Value]) -> list[Value]:
        radix, done = (
            sizes.maximum(ops.as_size(v), 1) for v in (radices.pick(0, k).value, state[1])
        )
        return [_stage(Term(state[0]), radix, done).value, ops.size_value(done * radix)]

    def transform(k: Size, state: list[Value]) -> list[Value]:
        choices = [lambda: state, lambda: [_convolved(Term(state[0]), rows).value]]
        (y,) = ops.cond(ops.lt(0, ops.size_value(k)), choices)
        return ops.loop(count, [y, ops.size_value(1)], stage)[:1]

    shape = (rows + extra, 2, length)
    first = ops.cond(
        rough.value, [lambda: sized(x, *shape), lambda: sized(_chirped(x, length), *shape)]
    )
    y = Term(ops.loop(1 + extra, first, transform)[0])
    endings = [lambda: sized(y, *x.shape), lambda: [_unchirped(y, rows, n).value]]
    return Term(ops.cond(rough.value, endings)[0])


def _expand(value: Value, *, inverse: bool) -> Value:
    *lead, n = value.shape
    if n in (0, 1):
        return value
    z, cast = Term(value), value.made_by(ops.cast)
    is_real = cast is not None and cast.inputs[0].dtype == z.real.dtype
    parts = [z.real] if is_real else [z.real, -z.imag if inverse else z.imag]
    x = f.stack(parts, -2).reshape(sizes.product(lead), len(parts), n)
    y = (_fixed(x, n) if isinstance(n, int) else _varying(_with_both_parts(x))).reshape(*lead, 2, n)
    return f.make_complex(y.pick(-2, 0), 0 - y.pick(-2, 1) if inverse else y.pick(-2, 1)).value


# Of complex numbers, along the last axis, with no scaling in either direction.
FFT = Primitive("fft", lambda x, *, inverse: Value(x.dtype, x.shape), expand=_expand, late=True)
batches_leading_axes(FFT)


def transformed(x: Term, inverse: bool) -> Term:
    x = x.cast(np.result_type(x.dtype, np.complex64))
    return Term(ops.emit(FFT, x.value, inverse=inverse)[0])


def resized(x: Term, n: Size) -> Term:
    """The last axis cut, or padded with zeros, to `n`."""
    if n == x.shape[-1]:
        return x
    kept = x.narrow(-1, 0, sizes.minimum(n, x.shape[-1]))
    zeros = ops.full((*x.shape[:-1], n), 0, x.dtype)
    return Term(ops.update(zeros, kept.value, Window.whole(kept.shape)))


def _half_shape(x: Value) -> sizes.Shape:
    return (*x.shape[:-1], sizes.minimum(x.shape[-1] // 2 + 1, x.shape[-1]))


def _from_half(value: Value, *, count: Size) -> Value:
    """The other half would add the conjugates of all but the ends: twice the real parts."""
    x, index = Term(value), f.iota(value.shape[-1:])
    is_end = index.eq(0) | (index * 2).eq(f.size_term(count))
    x = f.make_complex(f.where(is_end, x.real, x.real * 2), f.where(is_end, 0, x.imag * 2))
    return transformed(resized(x, count), inverse=True).real.value


# From a real signal to the first half of its spectrum, and from that to a signal of `count`.
RFFT = Primitive(
    "rfft",
    lambda x: Value(np.result_type(x.dtype, np.complex64), _half_shape(x)),
    expand=lambda x: ops.view(transformed(Term(x), False).value, Window.whole(_half_shape(x))),
    late=True,
)
IRFFT = Primitive(
    "irfft",
    lambda x, *, count: Value(real_of(x.dtype), (*x.shape[:-1], count)),
    expand=_from_half,
    late=True,
)
batches_leading_axes(RFFT, IRFFT)


@jvp_rule(FFT)
@vjp_rule(FFT)
def _itself(
    inputs: object, outputs: object, changes: Sequence[Value], *, inverse: bool
) -> list[Value]:
    """The transform is linear, and its matrix is symmetric."""
    return ops.emit(FFT, changes[0], inverse=inverse)
