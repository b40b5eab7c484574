"""Special functions, composed from the elementwise primitives. The edges follow SciPy."""

from __future__ import annotations

import math
from collections.abc import Callable

from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.dtypes import FLOAT32
from treadle.graph.formula import Term, is_nan, where
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.transforms.custom import stop_gradient

INF, NAN, ROOT_PI = math.inf, math.nan, math.sqrt(math.pi)


def logit(p: Term) -> Term:
    return where(abs(p - 0.5) < 0.2, f.log1p((2 * p - 1) / (1 - p)), f.log(p / (1 - p)))


def times_log(x: Term, y: Term, log: Callable[[Term], Term], root: float) -> Term:
    """`x * log(y)`, but 0 where `x` is. `log(root)` is 0."""
    return x * log(where(x.eq(0) & ~is_nan(y) & ~f.is_finite(log(y)), root, y))


def rel_entr(x: Term, y: Term) -> Term:
    ratio = x / y
    far = where((ratio > 1e-300) & (ratio < INF), f.log(ratio), f.log(x) - f.log(y))
    inside = x * where((ratio > 0.5) & (ratio < 2), f.log1p((x - y) / y), far)
    edge = where(x.eq(0) & (y >= 0), 0, x.like(INF))
    return where(is_nan(x) | is_nan(y) | ((x > 0) & (y > 0)), inside, edge)


def kl_div(x: Term, y: Term) -> Term:
    return where((x < 0) | (y < 0), rel_entr(x, y), rel_entr(x, y) - x + y)


def huber(delta: Term, r: Term) -> Term:
    return where(
        delta < 0, INF, where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta))
    )


def exprel(x: Term) -> Term:
    small = abs(x) < 1e-5
    return where(small, 1 + x * (0.5 + x / 6), where(x > 717, INF, f.expm1(x) / where(small, 1, x)))


def boxcox(log: Term, power: Term) -> Term:
    flat = abs(power) < 1e-19
    limit = where(f.is_finite(log), log + 0.5 * power * log * log, log)
    return where(flat, limit, f.expm1(power * log) / where(flat, 1, power))


def erfcx(x: Term) -> Term:
    head = x.cast(FLOAT32).cast(x.dtype)  # Its square is exact, which `exp` needs far out.
    near = f.exp(head * head) * f.exp((x - head) * (x + head)) * f.erfc(x)
    series = [float((-1) ** k * math.prod(range(1, 2 * k, 2))) for k in reversed(range(9))]
    far = f.polynomial(0.5 / (x * x), series) / (ROOT_PI * x)
    return where(x > 25, far, where(x < -27, INF, near))


def log_ndtr(x: Term) -> Term:
    t = x * math.sqrt(0.5)
    return where(x < -1, f.log(0.5 * erfcx(-t)) - t * t, f.log1p(-0.5 * f.erfc(t)))


def _erf_root(y: Term, q: Term) -> Term:
    """The `t >= 0` with `erf(t) == y` and `erfc(t) == q`. The smaller of the two is trusted.

    Two of Halley's steps, from Abramowitz and Stegun's 26.2.23 (good to 5e-4).
    """
    r = f.sqrt(2 * (math.log(2) - f.log(q)))
    top, bottom = [0.010328, 0.802853, 2.515517], [0.001308, 0.189269, 1.432788, 1]
    guess = (r - f.polynomial(r, top) / f.polynomial(r, bottom)) * math.sqrt(0.5)
    t = where(y < 0.1, y * (ROOT_PI / 2), guess)
    for _ in range(2):
        growth = f.exp(0.5 * t * t)  # Applied twice, as its square may overflow.
        step = where(y < 0.5, f.erf(t) - y, q - f.erfc(t)) * growth * growth * (ROOT_PI / 2)
        t = t - step / (1 + t * step)
    return where(q.eq(0), INF, t)


def erfinv(y: Term) -> Term:
    size = where(y < 0, -y, y)
    return where(y < 0, -1, y.like(1)) * _erf_root(size, 1 - size)


def erfcinv(q: Term) -> Term:
    tail = where(q > 1, 2 - q, q)
    return where(q > 1, -1, q.like(1)) * _erf_root(1 - tail, tail)


def is_pole(x: Term) -> Term:
    return (x <= 0) & f.floor(x).eq(x)


def gammasgn(x: Term) -> Term:
    sign = where((x < 0) & (f.floor(x) % 2).eq(1), -1, x.like(1))
    return where(x.eq(0), f.copysign(1, x), where(is_pole(x) | is_nan(x), NAN, sign))


def _stirling(x: Term) -> Term:
    """What Stirling's formula leaves out of `log(gamma(x))`, for `x >= 10`."""
    series = [1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12]
    return f.polynomial(1 / (x * x), series) / x


def _whole_where(is_whole: Term, value: Term) -> Term:
    """`value`, rounded where it is known to be a whole number. It keeps its derivative."""
    error = where(is_whole & f.is_finite(value), value - f.rint(value), 0)
    return value - Term(stop_gradient(error.value))


def gamma(x: Term) -> Term:
    """Stirling's series ten steps to the right, and reflection. `exp(lgamma)` would lose digits."""
    reflected = x < -0.5
    y = where(reflected, -x, x)
    far, steps = where(y < 10, y + 11, f.minimum(y, 200)), y
    for k in range(1, 11):
        steps = steps * (y + k)
    root = f.power(far, 0.5 * far - 0.25)
    value = root * f.exp(-far) * root * (math.sqrt(2 * math.pi) * f.exp(_stirling(far)))
    value = where(y < 10, value / steps, value)
    sine = f.sin(math.pi * abs(x - f.rint(x)))
    value = where(reflected, gammasgn(x) * math.pi / (y * sine * value), value)
    # Factorials are whole numbers, and are exact for as long as a float64 can say so.
    return _whole_where((x > 0) & (x < 18) & f.floor(x).eq(x), value)


def rgamma(x: Term) -> Term:
    """At a pole of `gamma`, the tangent of the reflection formula: zero, with the right slope."""
    pole = is_pole(x)
    value = gamma(where(pole, 1 - x, x))
    slope = where((f.floor(x) % 2).eq(1), -value, value)
    return where(pole, where(x > -171, (x - f.floor(x)) * slope + 0, 0), 1 / value)


def _off_poles(a: Term, b: Term) -> tuple[Term, Term, Term]:
    """Arguments that give `beta` its limit where two poles cancel, and the sign that it takes."""
    small, large = where(a < b, a, b), where(a < b, b, a)
    cancels = is_pole(small) & is_pole(a + b) & (large > 0)
    sign = where(cancels & (large % 2).eq(1), -1, a.like(1))
    return where(cancels, 1 - (a + b), small), large, sign


def betaln(a: Term, b: Term) -> Term:
    return _log_beta(*_off_poles(a, b)[:2])


def _log_beta(a: Term, b: Term) -> Term:
    small, large = where(a < b, a, b), where(a < b, b, a)
    total = a + b
    # Two large logarithms nearly cancel, so their difference is taken from Stirling's formula.
    gap = small * (1 - f.log(total)) - (large - 0.5) * f.log1p(small / large)
    gap = gap + (_stirling(large) - _stirling(total))
    asymptotic = (large >= 10) & (total >= 10) & (large < INF)
    return f.lgamma(small) + where(asymptotic, gap, f.lgamma(large) - f.lgamma(total))


def beta(a: Term, b: Term) -> Term:
    a, b, sign = _off_poles(a, b)
    sign = sign * gammasgn(a) * gammasgn(b) * gammasgn(a + b)
    return where(is_nan(sign), 1, sign) * f.exp(_log_beta(a, b))


def binom(n: Term, k: Term) -> Term:
    whole = f.floor(n).eq(n) & f.floor(k).eq(k)
    value = 1 / ((n + 1) * beta(n - k + 1, k + 1))
    return where((n < 0) & f.floor(n).eq(n), NAN, _whole_where(whole, value))


def incomplete_gamma(a: Term, x: Term) -> tuple[Term, Term]:
    """The regularised lower and upper functions: a series on the left of `a + 1`, and Legendre's
    continued fraction, by Lentz's method, on the right. Both run until every element settles."""
    valid = (a > 0) & (x > 0) & (a < INF) & (x < INF)
    left = x < a + 1
    p, low = where(valid & left, a, 1), where(valid & left, x, 0)
    q, high = where(valid & ~left, a, 1), where(valid & ~left, x, 3)

    def step(index: Size, carries: list[Value]) -> list[Value]:
        _, term, total, c, d, fraction = map(Term, carries)
        n = f.size_term(index + 1).cast(x.dtype)
        term = term * low / (p + n)
        top, bottom = n * (q - n), high + 1 - q + 2 * n
        c, d = bottom + top / c, 1 / (bottom + top * d)
        moving = (term > total * 1e-17) | (abs(c * d - 1) > 1e-15)
        state = (term, total + term, c, d, fraction * c * d)
        return [ops.reduce(moving.value, "bit_or"), *(y.value for y in state)]

    first = 1 / (high + 1 - q)
    start = [ops.constant(True), *(y.value for y in (1 / p, 1 / p, x.like(1e100), first, first))]
    _, _, total, _, _, fraction, _ = map(Term, ops.loop(ops.FOREVER, start, step, exits=True))
    gap = (x - a) / a
    large = a * (f.log1p(gap) - gap) + 0.5 * f.log(a / (2 * math.pi)) - _stirling(a)
    scale = f.exp(where((a >= 10) & (abs(gap) < 0.5), large, a * f.log(x) - x - f.lgamma(a)))
    edge = where((a >= 0) & (x >= 0) & a.ne(x), (x > a).cast(x.dtype), NAN)
    lower = where(valid, where(left, scale * total, 1 - scale * fraction), edge)
    return lower, where(valid & ~left, scale * fraction, 1 - lower)
