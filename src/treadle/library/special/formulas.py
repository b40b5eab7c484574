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
from treadle.transforms.partials import digamma, with_partials, with_slopes_of

INF, NAN, ROOT_PI = math.inf, math.nan, math.sqrt(math.pi)


def logit(p: Term) -> Term:
    return where(abs(p - 0.5) < 0.2, f.log1p((2 * p - 1) / (1 - p)), f.log(p / (1 - p)))


def times_log(x: Term, y: Term, log: Callable[[Term], Term], root: float) -> Term:
    """`x * log(y)`, but 0 where `x` is. `log(root)` is 0."""
    return x * log(where(x.eq(0) & ~is_nan(y) & ~f.is_finite(log(y)), root, y))


@with_partials(lambda g, out, x: -g * (f.log(x) + 1))
def entr(x: Term) -> Term:
    return where(x < 0, -INF, 0 - times_log(x, x, f.log, 1))


def _log_ratio(x: Term, y: Term) -> Term:
    is_near = (x > 0.5 * y) & (0.5 * x < y)
    is_usual = (x / y > 1e-300) & (x / y < INF)
    far = where(is_usual, f.log(x / y), f.log(x) - f.log(y))
    log = where(is_near, f.log1p((x - y) / y), far)
    return with_slopes_of(log, f.log(x) - f.log(y))


def _divisor(x: Term, y: Term) -> Term:
    """`y`, but 1 where both are zero: `rel_entr` is zero all along `x == 0`."""
    return where(x.eq(0) & y.eq(0), 1, y)


@with_partials(
    lambda g, out, x, y: g * (_log_ratio(x, _divisor(x, y)) + 1),
    lambda g, out, x, y: -g * (x / _divisor(x, y)),
)
def rel_entr(x: Term, y: Term) -> Term:
    edge = where(x.eq(0) & (y >= 0), 0, x.like(INF))
    return where(is_nan(x) | is_nan(y) | ((x > 0) & (y > 0)), x * _log_ratio(x, y), edge)


def kl_div(x: Term, y: Term) -> Term:
    return where((x < 0) | (y < 0), rel_entr(x, y), rel_entr(x, y) - x + y)


def huber(delta: Term, r: Term) -> Term:
    return where(
        delta < 0, INF, where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta))
    )


def _exprel_series(x: Term) -> Term:
    """For `abs(x) < 0.5`, where the derivatives of the quotient cancel."""
    return f.polynomial(x, [1 / math.factorial(k) for k in range(18, 0, -1)])


def exprel(x: Term) -> Term:
    near = abs(x) < 0.5
    far = where(near, 1, x)
    twin = where(near, _exprel_series(where(near, x, 0)), f.expm1(far) / far)
    return with_slopes_of(where(x.eq(0), 1, where(x > 717, INF, f.expm1(x) / x)), twin)


def boxcox(base: Term, log: Term, power: Term) -> Term:
    """`(base ** power - 1) / power`, given the logarithm of `base`."""
    value = where(abs(power) < 1e-19, log, f.expm1(power * log) / power)
    near = abs(power * log) < 0.5
    series = where(near, log, 0) * _exprel_series(power * where(near, log, 0))
    far = where(near, 1, power)
    return with_slopes_of(value, where(near, series, (f.power(base, far) - 1) / far))


def erfcx(x: Term) -> Term:
    is_far = x > 8
    y, z = where(is_far, 0, x), where(is_far, x, 8)
    # Its square is exact, which `exp` needs far out.
    head = Term(stop_gradient(y.value)).cast(FLOAT32).cast(x.dtype)
    near = f.exp(head * head) * f.exp((y - head) * (y + head)) * f.erfc(y)
    series = [float((-1) ** k * math.prod(range(1, 2 * k, 2))) for k in reversed(range(18))]
    far = f.polynomial(0.5 / z / z, series) / (ROOT_PI * z)
    return where(is_far, far, where(x < -27, INF, near))


def ndtr(x: Term) -> Term:
    return 0.5 * f.erfc(x * -math.sqrt(0.5))


def ndtri(p: Term) -> Term:
    return 0 - math.sqrt(2) * erfcinv(2 * p)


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


def _inverse_slope(g: Term, out: Term, _: Term) -> Term:
    return g * (ROOT_PI / 2 * f.exp(out * out))


@with_partials(_inverse_slope)
def erfinv(y: Term) -> Term:
    size = where(y < 0, -y, y)
    return where(y < 0, -1, y.like(1)) * _erf_root(size, 1 - size)


@with_partials(lambda g, out, q: _inverse_slope(-g, out, q))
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


@with_partials(lambda g, out, x: g * (out * digamma(x)))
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
    return where((x > 0) & (x < 18) & f.floor(x).eq(x), f.rint(value), value)


def _over_gammas(log: Term, *arguments: Term) -> Term:
    """`exp(log)` over the product of their gammas, by reflection: it is smooth at their poles."""
    factor = log.like(1)
    for x in arguments:
        reflected, whole = x < 0.5, f.rint(x)
        sine = f.sin(math.pi * (x - whole)) * where((whole % 2).eq(1), -1, x.like(1))
        factor = factor * where(reflected, sine / math.pi, 1)
        log = log + where(reflected, 1, x.like(-1)) * f.lgamma(where(reflected, 1 - x, x))
    return factor * f.exp(log)


def rgamma(x: Term) -> Term:
    return with_slopes_of(where(is_pole(x), 0, 1 / gamma(x)), _over_gammas(x.like(0), x))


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
    value = where(is_nan(sign), 1, sign) * f.exp(_log_beta(a, b))
    smooth = gammasgn(a) * gammasgn(b) * _over_gammas(f.lgamma(a) + f.lgamma(b), a + b)
    return with_slopes_of(value, where(a + b < 0.5, smooth, value))


def binom(n: Term, k: Term) -> Term:
    value = 1 / ((n + 1) * beta(n - k + 1, k + 1))
    smooth = gammasgn(n + 1) * _over_gammas(f.lgamma(n + 1), k + 1, n - k + 1)
    inside = (k > -0.5) & (n - k > -0.5)
    twin = where(inside, f.exp(-_log_beta(n - k + 1, k + 1)) / (n + 1), smooth)
    value = where(f.floor(n).eq(n) & f.floor(k).eq(k), f.rint(value), value)
    return with_slopes_of(where((n < 0) & f.floor(n).eq(n), NAN, value), twin)


def incomplete_gamma(a: Term, x: Term) -> tuple[Term, Term]:
    """The regularised lower and upper functions: a series on the left of `a + 1`, and Legendre's
    continued fraction, by Lentz's method, on the right. Both run until every element settles."""
    valid = (a > 0) & (x >= 0) & (a < INF) & (x < INF)
    left = x < a + 1
    p, low = where(valid & left, a, 1), where(valid & left, x, 0)
    q, high = where(valid & ~left, a, 1), where(valid & ~left, x, 1e9)

    def step(index: Size, carries: list[Value]) -> list[Value]:
        _, term, total, c, d, fraction, change = map(Term, carries)
        n = f.size_term(index + 1).cast(x.dtype)
        term = term * low / (p + n)
        top, bottom = n * (q - n), high + 1 - q + 2 * n
        # For a whole `a` the fraction ends at a zero `top`, but its derivatives by `a` go on.
        change = change * n * f.maximum(abs(q - n), 1) * abs(d / (bottom + top * d))
        c, d = bottom + top / c, 1 / (bottom + top * d)
        moving = (term > total * 1e-17) | (change > 1e-16) | (n < 3)
        state = (term, total + term, c, d, fraction * c * d, change)
        return [ops.reduce(moving.value, "bit_or"), *(y.value for y in state)]

    first, one = 1 / (high + 1 - q), x.like(1)
    start = [ops.constant(True), *(y.value for y in (one, one, x.like(1e100), first, first, one))]
    _, _, total, _, _, fraction, *_ = map(Term, ops.loop(ops.FOREVER, start, step, exits=True))
    scale = poisson(where(valid, a, 1), where(valid, x, 1))
    edge = where((a >= 0) & (x >= 0) & a.ne(x), (x > a).cast(x.dtype), NAN)
    lower = where(valid, where(left, scale * total, 1 - scale * a * fraction), edge)
    return lower, where(valid & ~left, scale * a * fraction, 1 - lower)


def poisson(a: Term, x: Term) -> Term:
    """`x ** a * exp(-x) / gamma(a + 1)`."""
    is_large, is_small = (a >= 10) & (abs(x - a) < 0.5 * a), x < 1
    b, gap = where(is_large, a, 10), where(is_large, x - a, 0)
    large = b * (f.log1p(gap / b) - gap / b) - 0.5 * f.log(2 * math.pi * b) - _stirling(b)
    usual = a * f.log(where(is_small, 1, x)) - x - f.lgamma(a + 1)
    return f.power(where(is_small, x, 1), a) * f.exp(where(is_large, large, usual))
