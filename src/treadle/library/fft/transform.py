"""The transform along the last axis, in O(n log n) for every length, fixed or symbolic.

Cooley and Tukey's splitting, with radices large enough that each stage is a matrix product, which
runs on the tuned template. A length with a large prime factor goes through Bluestein's
convolution at a power of two.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, INT64, DType, real_of
from treadle.graph.formula import Term
from treadle.graph.ir import Primitive, Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.transforms.rules import batches_leading_axes, jvp_rule, vjp_rule

_RADIX = 16  # A stage costs its radix in multiplications an element, and one pass over memory.
_LARGEST_PRIME = 61  # Past this, three transforms of two to four times the length cost less.


def _roots(steps: Term, n: Size, sign: int, dtype: DType) -> Term:
    """`exp(sign * 2 pi i * steps / n)`, exact at the quarter turns."""
    whole = f.size_term(n)
    steps = f.where(steps * 2 > whole, steps - whole, steps)
    angle = steps.cast(FLOAT64) * (sign * 2 * math.pi / whole.cast(FLOAT64))
    parts = (
        f.where(abs(x) < 1e-15, 0, x).cast(real_of(dtype)) for x in (f.cos(angle), f.sin(angle))
    )
    return f.make_complex(*parts)


def _table(rows: Size, columns: Size, n: Size, sign: int, dtype: DType) -> Term:
    """The roots for the products of a row's and a column's index."""
    if isinstance(rows, int) and isinstance(columns, int):
        steps = Term(ops.constant(np.outer(np.arange(rows), np.arange(columns))))
    else:
        steps = f.iota((rows, columns), 0) * f.iota((rows, columns), 1)
    return _roots(steps % f.size_term(n) if rows == n else steps, n, sign, dtype)


def _radices(n: int) -> list[int] | None:
    """Few factors of `n`, of like size; None if a prime among them is too large."""
    primes = []
    for prime in range(2, _LARGEST_PRIME + 1):
        while n > 1 and n % prime == 0:
            primes.append(prime)
            n //= prime
    if n > 1:
        return None
    for count in range(1, len(primes) + 1):
        radices = [1] * count
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
        if all(radix <= 2 * _RADIX or radix in primes for radix in radices):
            return sorted(radices)
    return []


def _product(a: Term, b: Term) -> Term:
    """`a @ b`, at half the cost if the signal in it was real."""

    def real(x: Term) -> Term | None:
        base, window = ops.unview(x.value)
        source = base.node.inputs[0] if base.node and base.node.op is ops.cast else base
        return Term(ops.view(source, window)) if source.dtype == real_of(x.dtype) else None

    if (signal := real(a)) is not None:
        return f.make_complex(signal @ b.real, signal @ b.imag)
    if (signal := real(b)) is not None:
        return f.make_complex(a.real @ signal, a.imag @ signal)
    return a @ b


def _fixed(x: Term, radices: Sequence[int], sign: int) -> Term:
    """Each stage splits one more digit off the last axis. At the end the digits are reversed."""
    *lead, n = x.shape
    left = n
    for radix in radices[:-1]:
        left //= radix
        x = _product(
            _table(radix, radix, radix, sign, x.dtype), x.reshape(*x.shape[:-1], radix, left)
        )
        x = x * _table(radix, left, radix * left, sign, x.dtype)
    rows = x.reshape(sizes.product(x.shape[:-1]), left)
    x = _product(rows, _table(left, left, left, sign, x.dtype)).reshape(*x.shape)
    digits = range(len(lead), x.rank)
    return Term(ops.transpose(x.value, [*range(len(lead)), *digits[::-1]])).reshape(*lead, n)


def _radix(left: Term) -> Term:
    """The factor to take next at run time: the largest modest one, or else the smallest prime."""
    options = f.iota([_LARGEST_PRIME - 1]) + 2
    divides = (left % options).eq(0)
    modest = f.where(divides & (options <= _RADIX), options, 1).reduce("maximum", 0)
    prime = f.where(divides, options, _LARGEST_PRIME + 1).reduce("minimum", 0)
    return f.where((modest > 1) | (prime > _LARGEST_PRIME), modest, prime)


def _stages(n: Size) -> tuple[Size, Term]:
    """How many factors can be taken out of `n`, and whether that leaves none."""

    def step(_: Size, state: list[Value]) -> list[Value]:
        left = Term(state[1]) // _radix(Term(state[1]))
        return [(_radix(left) > 1).value, left.value]

    first = f.size_term(sizes.maximum(n, 1))
    _, left, trips = ops.loop(63, [(_radix(first) > 1).value, first.value], step, exits=True)
    return ops.as_size(trips), Term(left).eq(1)


def _regrouped(x: Term, *shape: Size) -> Term:
    """Rows split into axes whose product is their length, though no proof says so."""
    steps = [(0, sizes.product(shape[k + 1 :])) for k in range(len(shape))]
    return Term(ops.view(x.value, Window((x.shape[0], *shape), (0, 0), ((1, 0), *steps))))


def _varying(x: Term, sign: int) -> Term:
    """Stockham's ordering, in which every stage has one form, so that a loop can run them."""
    rows, n = x.shape

    def step(_: Size, state: list[Value]) -> list[Value]:
        done = sizes.maximum(ops.as_size(state[1]), 1)
        radix = sizes.maximum(ops.as_size(_radix(f.size_term(n // done)).value), 1)
        left = n // done // radix
        mixed = _table(radix, radix, radix, sign, x.dtype) @ _regrouped(
            Term(state[0]), radix, left * done
        )
        turns = _table(radix, left, radix * left, sign, x.dtype).new_axis(-1)
        turned = (mixed.reshape(rows, radix, left, done) * turns).moved(1, 2)
        flat = turned.reshape(rows, left * radix * done)
        return [_regrouped(flat, n).value, ops.size_value(done * radix)]

    return Term(ops.loop(_stages(n)[0], [x.value, ops.size_value(1)], step)[0])


def _bluestein(x: Term, length: Size, sign: int, transform: Callable[[Term, int], Term]) -> Term:
    """The transform as a convolution with a chirp, at a `length` of at least `2n - 1`."""
    rows, n = x.shape
    chirp = _roots(f.iota([n]) * f.iota([n]) % f.size_term(2 * n), 2 * n, sign, x.dtype)
    lags = f.minimum(f.iota([length]), f.size_term(length) - f.iota([length]))
    kernel = f.where(
        lags < f.size_term(n), f.take(chirp, f.minimum(lags, f.size_term(n - 1)), 0), 0
    )
    corner = Window.whole((rows, n))
    signal = Term(ops.update(ops.full((rows, length), 0, x.dtype), (x * chirp).value, corner))
    both = transform(f.concat([signal, kernel.conj().new_axis(0)], 0), -1)
    product = transform(both.narrow(0, 0, rows) * both.narrow(0, rows, 1), 1)
    return Term(ops.view(product.value, corner)) * (chirp * (1 / f.size_term(length).cast(x.dtype)))


def _expand(value: Value, *, inverse: bool) -> Value:
    *lead, n = value.shape
    sign = 1 if inverse else -1
    if n in (0, 1):
        return value
    if isinstance(n, int) and (radices := _radices(n)):
        return _fixed(Term(value), radices, sign).value
    x = Term(value).reshape(sizes.product(lead), n)
    if isinstance(n, int):
        length = 1 << (2 * n - 2).bit_length()
        result = _bluestein(x, length, sign, lambda y, s: _fixed(y, _radices(length) or [], s))
        return ops.reshape(result.value, value.shape)

    def convolved() -> list[Value]:
        powers = f.number(1, INT64) << f.iota([62])
        least = f.where(powers >= f.size_term(2 * n - 1), powers, 1 << 62).reduce("minimum", 0)
        return [_bluestein(x, sizes.maximum(ops.as_size(least.value), n), sign, _varying).value]

    (result,) = ops.cond(_stages(n)[1].value, [convolved, lambda: [_varying(x, sign).value]])
    return ops.reshape(result, value.shape)


# Of complex numbers, along the last axis, with no scaling in either direction.
FFT = Primitive("fft", lambda x, *, inverse: Value(x.dtype, x.shape), expand=_expand)
batches_leading_axes(FFT)


@jvp_rule(FFT)
@vjp_rule(FFT)
def _itself(
    inputs: object, outputs: object, changes: Sequence[Value], *, inverse: bool
) -> list[Value]:
    """The transform is linear, and its matrix is symmetric."""
    return ops.emit(FFT, changes[0], inverse=inverse)
