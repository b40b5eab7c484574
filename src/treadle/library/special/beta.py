"""The incomplete beta function, and the distributions' functions that are made from it."""

from __future__ import annotations

import functools
import math

from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.formula import Term, where
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.library.special import formulas
from treadle.library.special.formulas import INF, NAN, poisson


def together(*terms: Term) -> list[Term]:
    """The terms, of which some may be scalars, in one shape."""
    shape = max((x.shape for x in terms), key=len)
    return [x.broadcast(*shape) for x in terms]


def binomial(a: Term, b: Term, x: Term, y: Term) -> Term:
    """`binom(a + b, a) * x ** a * y ** b`, where `y` is `1 - x`. Its large logarithms cancel."""
    total = a + b
    return poisson(a, total * x) * poisson(b, total * y) / poisson(total, total)


def incomplete_beta(a: Term, b: Term, x: Term, y: Term) -> tuple[Term, Term]:
    """The regularised function and its complement. `y` is `1 - x`, with all of its own digits.

    The side that converges quickly is a continued fraction (DiDonato and Morris, 1992).
    """
    a, b, x, y = together(a, b, x, y)
    valid = (a > 0) & (b > 0) & (a < INF) & (b < INF) & (x >= 0) & (y >= 0)
    left = a * y - b * x + 1 > 2 * x
    p, q = (where(valid, where(left, *pair), 1) for pair in ((a, b), (b, a)))
    z, rest = where(valid, where(left, x, y), 0), where(valid, where(left, y, x), 1)
    lead = p * rest - q * z + 1

    def step(index: Size, carries: list[Value]) -> list[Value]:
        _, c, d, fraction, change = map(Term, carries)
        m = f.size_term(index).cast(x.dtype)
        n, odd = m + 1, p + (2 * m + 1)
        factor = (p + m) / odd * ((p + q + m) * z / odd) * n * z
        top = factor * (q - n)
        bottom = n + n * (q - n) * z / odd + (p + n) * (lead + n * (1 + rest)) / (odd + 2)
        new = 1 / (bottom + top * d)
        # For a whole `q` the fraction ends at a zero `top`, but its derivatives by `q` go on.
        change = change * f.maximum(abs(q - n), 1) * abs(factor * d * new)
        c = bottom + top / c
        moving = ops.reduce(((change > 1e-17) | (n < 3)).value, "bit_or")
        return [moving, *(t.value for t in (c, new, fraction * (c * new), change))]

    first = (p + 1) / (p * lead)
    start = [ops.constant(True), *(t.value for t in (x.like(1e300), first, first, x.like(1)))]
    fraction = Term(ops.loop(ops.FOREVER, start, step, exits=True)[3])
    near = where(valid, binomial(p, q, z, rest) * (p * (q / (p + q))) * fraction, NAN)
    return where(left, near, 1 - near), where(left, 1 - near, near)


def betainc(a: Term, b: Term, x: Term) -> tuple[Term, Term]:
    """The same with SciPy's limits, where all of the mass is at one end."""
    lower, upper = incomplete_beta(a, b, x, 1 - x)
    at_zero, at_one = a.eq(0) | b.eq(INF), b.eq(0) | a.eq(INF)
    is_limit = (at_zero ^ at_one) & (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1)
    step = where(at_zero, x > 0, x.eq(1)).cast(x.dtype)
    return where(is_limit, step, lower), where(is_limit, 1 - step, upper)


def log_student(x: Term, df: Term) -> Term:
    """The logarithm of Student's density."""
    n = where(df.eq(INF), 1, df)
    peak = -formulas.betaln(0.5 * n, n.like(0.5)) - 0.5 * f.log(n)
    normal = -0.5 * (x * x) - 0.5 * math.log(2 * math.pi)
    return where(df.eq(INF), normal, peak - (n + 1) * 0.5 * f.log1p(x * x / n))


def stdtr(df: Term, x: Term) -> Term:
    """Student's CDF. Near zero it is a series, as the beta function has no slope there."""
    n = where(df.eq(INF), 1, df)
    is_near = x * x * (n + 1) < 0.01 * n
    near, far = where(is_near, x, 0), where(is_near, 1, x)
    ratios = (-(k + 0.5) / ((k + 1.5) * (k + 1)) * (0.5 * (n + 1) + k) for k in reversed(range(8)))
    series = functools.reduce(lambda s, r: 1 + s * r * (near * near / n), ratios, near.like(1))
    middle = 0.5 + near * series * f.exp(log_student(n.like(0), n))
    square = far * far
    tail = 0.5 * incomplete_beta(0.5 * n, n.like(0.5), n / (n + square), 1 / (1 + n / square))[0]
    found = where(is_near, middle, where(far < 0, tail, 1 - tail))
    return where(df.eq(INF), formulas.ndtr(x), where(df > 0, found, NAN))


def fisher(dfn: Term, dfd: Term, x: Term) -> tuple[Term, Term]:
    """Both tails of the F distribution."""
    ratio = dfn * x / dfd
    inside = where(ratio.eq(INF), 1, ratio / (1 + ratio))
    return incomplete_beta(0.5 * dfn, 0.5 * dfd, inside, 1 / (1 + ratio))
