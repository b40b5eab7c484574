"""First and second derivatives at and beside special points, against mpmath.

By default the interpreter runs them, at a sample of the points. `make test-derivatives` compiles
them, and runs them at every point in float64 and float32.
"""

import itertools
import math
import os
import random

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import treadle as td
from treadle import nn

EVERYTHING = os.environ.get("TREADLE_TEST_ALL") == "1"
OPTIONS = {} if EVERYTHING else {"backend": "reference", "optimize": False}


def beside(*centres, steps=(0, 1e-12, 1e-6)):
    return [c + sign * step for c in centres for step in steps for sign in (1, -1)]


# Where a function has a zero, a pole or a removable singularity, or changes its method.
SIZES = [0, 1e-200, 1e-30, 2e-16, 1e-8, 0.99e-5, 1.01e-5, 1e-3, 0.03, 0.1, 0.3, 0.7, 1.5, 2.5]
SIZES += [*beside(0.25, 0.5, 1, 2, 3), 4.5, 8, 8.1, 10, 15, 19.9, 20, 24.9, 25.1, 26.4, 38, 80]
SIZES += [150.5, 700, 1e5 + 0.25, 1e15, 1e30, 1e100, 1e200]
LINE = sorted({sign * x for x in SIZES for sign in (1, -1)})
FEW = [0, 1e-20, 2e-16, 1e-8, 1e-3, 0.5, 1, 1 + 1e-9, 2, 3, 7.5, 10, 12, 40, 300]
PLANE = list(itertools.product(sorted({sign * x for x in FEW for sign in (1, -1)}), repeat=2))
FAR = [(x, 2 * x) for x in (1e-200, 1e-100, 1e-30, 1e30, 1e100, 1e200)]


def expit(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def erfc(x):
    return mp.erfc(x) if abs(x) < 1e50 else mp.exp(-x * x) / (x * mp.sqrt(mp.pi)) + 2 * (x < 0)


def ndtr(x):
    return erfc(-x / mp.sqrt(2)) / 2


def erfcinv(q):
    if not 0 < q < 2:
        return mp.nan
    t = mp.mpf(special.erfcinv(float(q)))
    for _ in range(6):
        t += (mp.erfc(t) - q) * mp.exp(t * t) * mp.sqrt(mp.pi) / 2
    return t


def boxcox(log, power):
    return mp.expm1(power * log) / power if power else log


def rel_entr(x, y):
    return x * (mp.log(x) - mp.log(y)) if x > 0 < y else mp.nan


def gammainc(a, x):
    if not (0 < a < 100 and 0 < x < 100):
        return mp.nan
    return x**a * mp.exp(-x) * mp.rgamma(a + 1) * mp.hyp1f1(1, a + 1, x)


def tanh_gelu(x):
    return x * expit(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


NAMESAKES = "sqrt exp expm1 log log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh"
UNARY = {name: (getattr(np, name), getattr(mp, name)) for name in NAMESAKES.split()} | {
    "atanh": (np.atanh, mp.atanh),
    "cbrt": (np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x))),
    "exp2": (np.exp2, lambda x: 2**x),
    "log2": (np.log2, lambda x: mp.log(x, 2)),
    "reciprocal": (np.reciprocal, lambda x: 1 / x),
    "sinc": (np.sinc, lambda x: mp.sincpi(x) if abs(x) < 30 else mp.nan),
    "i0": (np.i0, lambda x: mp.besseli(0, x) if abs(x) < 1e3 else mp.nan),
    "cube": (lambda x: x**3, lambda x: x**3),
    "fifth": (lambda x: x**5, lambda x: x**5),
    "zeroth": (lambda x: x**0, lambda x: mp.mpf(1)),
    "nextafter": (lambda x: np.nextafter(x, np.inf), lambda x: x),
    "ldexp": (lambda x: np.ldexp(x, 3), lambda x: 8 * x),
    "frexp": (lambda x: np.ldexp(*np.frexp(x)), lambda x: x),
    "modf": (lambda x: sum(np.modf(x)), lambda x: x),
    "copysign": (lambda x: np.copysign(x, x), lambda x: x),
    "written sigmoid": (lambda x: 1 / (1 + np.exp(-x)), expit),
    "rsqrt": (td.rsqrt, lambda x: 1 / mp.sqrt(x)),
    "sigmoid": (nn.sigmoid, expit),
    "softplus": (nn.softplus, softplus),
    "silu": (nn.silu, lambda x: x * expit(x)),
    "gelu": (nn.gelu, tanh_gelu),
    "exact gelu": (lambda x: nn.gelu(x, False), lambda x: x * ndtr(x)),
    "digamma": (special.digamma, mp.digamma),
    "entr": (special.entr, lambda x: -x * mp.log(x)),
    "erf": (special.erf, mp.erf),
    "erfc": (special.erfc, erfc),
    "erfcinv": (special.erfcinv, erfcinv),
    "erfcx": (special.erfcx, lambda x: mp.exp(x * x) * erfc(x)),
    "erfinv": (special.erfinv, lambda x: erfcinv(1 - x)),
    "exp10": (special.exp10, lambda x: 10**x),
    "exprel": (special.exprel, lambda x: boxcox(mp.mpf(1), x)),
    "factorial": (special.factorial, lambda x: mp.factorial(x) if x >= 0 else mp.nan),
    "gamma": (special.gamma, mp.gamma),
    "gammaln": (special.gammaln, lambda x: mp.loggamma(x).real),
    "log_expit": (special.log_expit, lambda x: -softplus(-x)),
    "log_ndtr": (special.log_ndtr, lambda x: mp.log(ndtr(x)) if x < 0 else mp.log1p(-ndtr(-x))),
    "logit": (special.logit, lambda x: mp.log(x / (1 - x))),
    "ndtr": (special.ndtr, ndtr),
    "ndtri": (special.ndtri, lambda x: -mp.sqrt(2) * erfcinv(2 * x)),
    "rgamma": (special.rgamma, mp.rgamma),
}
BINARY = {
    "divide": (np.divide, lambda x, y: x / y),
    "power": (np.power, lambda x, y: x**y),
    "hypot": (np.hypot, mp.hypot),
    "atan2": (np.atan2, mp.atan2),
    "logaddexp": (np.logaddexp, lambda x, y: mp.log(mp.exp(x) + mp.exp(y))),
    "logaddexp2": (np.logaddexp2, lambda x, y: mp.log(2**x + 2**y, 2)),
    "beta": (special.beta, lambda a, b: mp.gamma(a) * mp.gamma(b) * mp.rgamma(a + b)),
    "betaln": (special.betaln, lambda a, b: mp.log(abs(mp.beta(a, b)))),
    "binom": (
        special.binom,
        lambda n, k: mp.gamma(n + 1) * mp.rgamma(k + 1) * mp.rgamma(n - k + 1),
    ),
    "boxcox": (special.boxcox, lambda x, power: boxcox(mp.log(x), power)),
    "boxcox1p": (special.boxcox1p, lambda x, power: boxcox(mp.log1p(x), power)),
    "gammainc": (special.gammainc, gammainc),
    "gammaincc": (special.gammaincc, lambda a, x: 1 - gammainc(a, x)),
    "kl_div": (special.kl_div, lambda x, y: rel_entr(x, y) - x + y),
    "rel_entr": (special.rel_entr, rel_entr),
    "xlog1py": (special.xlog1py, lambda x, y: x * mp.log1p(y)),
    "xlogy": (special.xlogy, lambda x, y: x * mp.log(y)),
    "squared hypot": (lambda x, y: np.hypot(x, y) ** 2, lambda x, y: x * x + y * y),
    "squared modulus": (lambda x, y: abs(x + 1j * y) ** 2, lambda x, y: x * x + y * y),
    "squared std": (lambda x, y: np.stack([x, y]).std(0) ** 2, lambda x, y: (x - y) ** 2 / 4),
    "nested hypot": (lambda x, y: np.hypot(np.hypot(x, y), 2), lambda x, y: mp.norm([x, y, 2])),
    "hypot.reduce": (
        lambda x, y: np.hypot.reduce(np.stack([x, y]), initial=0),
        lambda x, y: mp.hypot(x, y),
    ),
    "power of a length": (
        lambda x, y: np.float_power(np.sqrt(x * x + y * y), 2),
        lambda x, y: x * x + y * y,
    ),
    "prod": (lambda x, y: np.stack([x, y, x]).prod(0), lambda x, y: x * y * x),
    "cumprod": (lambda x, y: np.stack([x, y, x]).cumprod(0)[2], lambda x, y: x * y * x),
    "softmax": (lambda x, y: nn.softmax(np.stack([x, y]), 0)[0], lambda x, y: expit(x - y)),
    "log_softmax": (
        lambda x, y: special.log_softmax(np.stack([x, y]), 0)[0],
        lambda x, y: -softplus(y - x),
    ),
    "logsumexp": (
        lambda x, y: special.logsumexp(np.stack([x, y]), 0),
        lambda x, y: x + softplus(y - x),
    ),
    "logaddexp.reduce": (
        lambda x, y: np.logaddexp.reduce(np.stack([x, y])),
        lambda x, y: x + softplus(y - x),
    ),
}
# These subtract from 1, in SciPy and PyTorch too, so that their tails are flat as computed.
FLAT_TAILS = {"tanh", "exact gelu", "softmax", "log_softmax", "gammaincc"}
# These add 1 to an argument, or one to the other, which rounds a small one.
SHIFTED = {"beta", "betaln", "binom"}
SLOW = {"beta", "betaln", "boxcox1p", "gammaincc"}  # The sample has a close relative of each.


def truth(function, point):
    """The value, gradient and Hessian by central differences, or None if there are none."""
    digits = max(abs(math.log10(abs(x))) if x else 0 for x in point)
    with mp.workdps(110 + 2 * int(digits)):
        steps = [mp.mpf(2) ** (min(math.frexp(x)[1], 0) - 100) for x in point]
        axes = np.eye(len(point), dtype=int)

        def at(moves):
            y = function(*(x + int(k) * h for x, k, h in zip(point, moves, steps)))
            if not (isinstance(y, mp.mpf) and mp.isfinite(y)):
                raise ValueError
            return y

        try:
            value = at(0 * axes[0])
            near, far = ([(at(k * e), at(-k * e)) for e in axes] for k in (1, 2))
            gradient = [(a - b) / (2 * h) for (a, b), h in zip(near, steps)]
            bends = [(a + b - 2 * value) / h**2 for (a, b), h in zip(near, steps)]
            for (a, b), (c, d), h, slope, bend in zip(far, near, steps, gradient, bends):
                rough = abs(a - b - 2 * (c - d)) + abs(a + b - 4 * (c + d) + 6 * value)
                if rough > 1e-20 * (abs(slope) * h + abs(bend) * h * h) + 1e-80 * h**0.1:
                    return None  # A kink, a jump or an infinite slope.
            hessian = np.diag(bends)
            if len(point) == 2:
                corners = at([1, 1]) + at([-1, -1]) - at([1, -1]) - at([-1, 1])
                hessian[0, 1] = hessian[1, 0] = corners / (4 * steps[0] * steps[1])
        except (ValueError, TypeError, ZeroDivisionError, OverflowError):
            return None
    return float(value), np.array(gradient, float), hessian.astype(float)


def derivatives(function, points):
    """An elementwise function's gradients in both modes, and Hessians in one or all four."""
    count = points.shape[1]

    def forward(f, k):
        def slope(*xs):
            return td.jvp(lambda x: f(*xs[:k], x, *xs[k + 1 :]), [xs[k]], [np.ones_like(xs[k])])[1]

        return slope

    def reverse(f, k):
        return td.grad(lambda *xs: f(*xs).sum(), k)

    def both(*xs):
        modes, axes = (forward, reverse), range(count)
        first = {mode: [mode(lambda *ys: function(*ys), k) for k in axes] for mode in modes}
        pairs = itertools.product(modes, modes) if EVERYTHING else [(forward, reverse)]
        second = [[[a(f, j)(*xs) for j in axes] for f in first[b]] for a, b in pairs]
        return [[f(*xs) for f in row] for row in first.values()], second

    return [np.moveaxis(np.array(x), -1, 0) for x in td.jit(both, **OPTIONS)(*points.T)]


def faults(name, function, exact, points, dtype):
    info = np.finfo(dtype)
    relative, slight = (1e-9, 1e-13) if dtype == np.float64 else (1e-4, 2e-6)
    with np.errstate(over="ignore"):
        points = np.unique(np.array(points, dtype).reshape(len(points), -1), axis=0)
    points = points[np.isfinite(points).all(1)]
    if dtype == np.float32 and points.shape[1] == 2:  # `1 / x**2` overflows before it is scaled.
        points = points[((points == 0) | (abs(points) > 1e-19)).all(1)]
    known = [(x, truth(exact, x.tolist())) for x in points]
    known = [(x, y) for x, y in known if y and max(abs(y[0]), *abs(y[1])) < info.max / 1e4]
    assert len(known) >= 2
    results = derivatives(function, np.array([x for x, _ in known]))
    for (point, found), *got in zip(known, *results):
        value, gradient, hessian = found
        # An error is slight if the rounding of the derivative below, or of the point, hides it.
        reach = np.maximum(abs(point.astype(float)), 1)
        with np.errstate(all="ignore"):
            first = (abs(value) + (name in FLAT_TAILS) * reach) / reach
            second = (first + abs(gradient))[:, None] / reach
            second = second + abs(hessian).max()
            moved = reach if name in SHIFTED else abs(point)
            second = second * (1 + (name in SHIFTED) * (abs(hessian).max() ** 0.5))
            first = first + (name in SHIFTED) * abs(gradient).max()
            first = first + np.nan_to_num(abs(hessian) @ moved, posinf=0)
        for ours, want, room in zip(got, found[1:], (first, np.maximum(second, second.T))):
            if abs(want).max() < info.max / 1e4:
                allowed = (
                    relative * abs(want)
                    + slight * room
                    + max(info.tiny * 1e4, 1e-50 * (0 in point))
                )
                if not (abs(ours - want) <= allowed).all():
                    yield f"at {point} in {info.dtype}: {ours.tolist()} for {want.tolist()}"


def check(name, function, exact, points):
    for dtype in [np.float64, np.float32][: 1 + EVERYTHING]:
        found = list(faults(name, function, exact, points, dtype))
        assert not found, f"{len(found)} faults:\n" + "\n".join(found[:10])


def sample(name, points, count):
    return points if EVERYTHING else random.Random(name).sample(points, count)


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_number(name):
    check(name, *UNARY[name], [0, 1e-8, 0.5, 0.7, 1, 2, -1, -800, *sample(name, LINE, 12)])


@pytest.mark.parametrize("name", [x for x in BINARY if EVERYTHING or x not in SLOW])
def test_functions_of_two_numbers(name):
    points = [(0, 0), (0, 3), (1, 1), (1, 2), (2, 3), (3, 0), (3, -2e-16), *sample(name, PLANE, 12)]
    check(name, *BINARY[name], points + FAR * (name in ("hypot", "atan2", "divide", "rel_entr")))


@pytest.mark.parametrize(
    ("function", "point", "slope"),
    [
        (lambda x: (x**0.5) ** 2, 0.0, 1),
        (lambda x: special.gammainc(1, x), 0.0, 1),
        (lambda power: special.boxcox(0, power), 2.0, 0.25),
        (special.entr, 0.0, np.inf),
        (lambda x: special.kl_div(x, 2), 0.0, -np.inf),
        (lambda y: special.kl_div(0, y), 0.0, 1),
        (lambda y: special.xlogy(0, y), 0.0, 0),
        (lambda x: np.atan2(1, x), np.inf, 0),
        (lambda x: x / (np.stack([x, 0]).std() + 2), 0.0, 0.5),
    ],
)
def test_slopes_at_the_edge_of_a_domain(function, point, slope):
    compiled = td.jit(lambda x: function(x), **OPTIONS)
    assert [td.grad(compiled)(point), td.jacfwd(compiled)(point)] == pytest.approx([slope] * 2)


def test_a_derivative_does_not_vanish_in_a_floats_bits():
    def magnitude(x):
        return (x.view(np.int64) & (2**63 - 1)).view(np.float64)

    x = np.array([-2.0, 3])
    with pytest.raises(td.UnsupportedError, match=r"(?s)view of floats.*test_special_points\.py"):
        td.grad(lambda x: magnitude(x).sum())(x)
    assert td.grad(lambda x: x @ magnitude(td.stop_gradient(x)))(x).tolist() == [2, 3]
    assert td.grad(lambda x: (x * (x.view(np.int64) < 0)).sum())(x).tolist() == [1, 0]
