"""The distributions of single numbers in `Generator` and `RandomState`, with NumPy's checks.

A location and a scale are applied here, with NumPy's own arithmetic, so gradients pass through.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import ShapeError, located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType, kind
from treadle.graph.sizes import Shape
from treadle.tracing.draws import legacy
from treadle.tracing.draws.source import Source, c_math
from treadle.tracing.integers.values import is_int
from treadle.tracing.operands import (
    broadcast_shapes,
    broadcast_to,
    conform,
    lift,
    python_number,
    require,
    shape_of,
    value_of,
)  # fmt: skip
from treadle.tracing.tracer import Form, wrap

Method = Callable[..., Any]
SHARED: dict[str, Method] = {}
# `RandomState` has the same routine for these as `Generator`.
_UNCHANGED = ("gumbel", "laplace", "logistic", "poisson", "triangular")
_LARGEST_MEAN = 2.0**63 - 10 * 2.0**31.5  # Of a Poisson count that must fit an int64.


class Limit(NamedTuple):
    holds: Callable[[Any], Any]
    complaint: str


NOT_NEGATIVE = Limit(lambda x: ~np.signbit(x) | np.isnan(x), "{0} < 0")
POSITIVE = Limit(lambda x: ~(x <= 0), "{0} <= 0")
CHANCE = Limit(lambda x: (x >= 0) & (x <= 1), "{0} < 0, {0} > 1 or {0} is NaN")
SOME_CHANCE = Limit(lambda x: (x > 0) & (x <= 1), "{0} <= 0, {0} > 1 or {0} is NaN")
COUNT = Limit(lambda x: x >= 0, "{0} < 0")


def check(holds: Any, message: str, error: type[Exception] = ValueError) -> None:
    require(value_of(holds, BOOL), error, message)


def floats(x: Any) -> Any:
    if kind((x := lift(x)).dtype) == "c":
        raise TypeError(located("a distribution's parameter cannot be complex"))
    return wrap(value_of(x, FLOAT64))


def _shape(size: Any, operands: Any) -> Shape:
    if size is None:
        return broadcast_shapes(*(x.dims for x in operands))
    shape = shape_of(size)
    for x in operands:
        broadcast_to(x.value, shape, "the size of a draw cannot take a parameter of")
    return shape


def _given(result: Any, size: Any, shape: Shape) -> Any:
    """A single draw is a Python number."""
    value = broadcast_to(result.value, shape)
    return python_number(value) if size is None and not shape else wrap(value, Form.ARRAY)


class Draw:
    """Draws of one shape, by the name of NumPy's routine."""

    def __init__(self, source: Source, shape: Shape) -> None:
        self.source, self.shape = source, shape

    def __call__(self, name: str, *operands: Any, dtype: DType = FLOAT64) -> Any:
        source, shape = self.source, self.shape
        if not source.is_legacy or name in _UNCHANGED:
            return source.routine(name, *operands, dtype=dtype, shape=shape)
        if (algorithm := getattr(legacy, name, None)) is not None:
            return source.each(algorithm, *operands, shape=shape)
        whole = [wrap(broadcast_to(value_of(x), shape)) for x in operands]
        return source.in_python(lambda rng, *x: getattr(rng, name)(*x), name, whole, dtype, shape)


def _distribution(**limits: Limit) -> Callable[[Method], Method]:
    """Make a method of `function(draw, *parameters)`. It takes a `size` after those."""

    def register(function: Method) -> Method:
        size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
        signature = inspect.Signature([*inspect.signature(function).parameters.values(), size][1:])

        def method(source: Source, /, *args: Any, **kwargs: Any) -> Any:
            (bound := signature.bind(*args, **kwargs)).apply_defaults()
            size, given = bound.arguments.pop("size"), {}
            for name, x in bound.arguments.items():
                given[name] = wrap(value_of(x, INT64)) if limits.get(name) is COUNT else floats(x)
                if name in limits:
                    check(limits[name].holds(given[name]), limits[name].complaint.format(name))
            shape = _shape(size, given.values())
            result = function(Draw(source, shape), **given)
            if result.dtype == INT64 != source.integer and (shape or size is not None):
                result = result.astype(source.integer)
            return _given(result, size, shape)

        SHARED[function.__name__] = method
        return method

    return register


@_distribution(scale=NOT_NEGATIVE)
def normal(draw: Draw, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return loc + scale * draw("standard_normal")


@_distribution(sigma=NOT_NEGATIVE)
def lognormal(draw: Draw, mean: Any = 0.0, sigma: Any = 1.0) -> Any:
    return c_math("exp", mean + sigma * draw("standard_normal"))


@_distribution()
def uniform(draw: Draw, low: Any = 0.0, high: Any = 1.0) -> Any:
    check(np.isfinite(width := high - low), "high - low range exceeds valid bounds", OverflowError)
    if not draw.source.is_legacy:
        check(NOT_NEGATIVE.holds(width), "high - low < 0")
    return low + width * draw.source.unit(_lengths(draw.shape))


@_distribution(scale=NOT_NEGATIVE)
def exponential(draw: Draw, scale: Any = 1.0) -> Any:
    return scale * draw("standard_exponential")


@_distribution(shape=NOT_NEGATIVE, scale=NOT_NEGATIVE)
def gamma(draw: Draw, shape: Any, scale: Any = 1.0) -> Any:
    return scale * draw("standard_gamma", shape)


@_distribution(scale=NOT_NEGATIVE)
def laplace(draw: Draw, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return loc + scale * draw("laplace", 0.0, 1.0)


@_distribution(scale=NOT_NEGATIVE)
def gumbel(draw: Draw, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return loc + scale * draw("gumbel", 0.0, 1.0)


@_distribution(scale=NOT_NEGATIVE)
def logistic(draw: Draw, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return loc + scale * draw("logistic", 0.0, 1.0)


@_distribution(scale=NOT_NEGATIVE)
def rayleigh(draw: Draw, scale: Any = 1.0) -> Any:
    return scale * draw("rayleigh", 1.0)


@_distribution(a=POSITIVE, b=POSITIVE)
def beta(draw: Draw, a: Any, b: Any) -> Any:
    return draw("beta", a, b)


@_distribution(df=POSITIVE)
def chisquare(draw: Draw, df: Any) -> Any:
    return draw("chisquare", df)


@_distribution(df=POSITIVE, nonc=NOT_NEGATIVE)
def noncentral_chisquare(draw: Draw, df: Any, nonc: Any) -> Any:
    return draw("noncentral_chisquare", df, nonc)


@_distribution(dfnum=POSITIVE, dfden=POSITIVE)
def f(draw: Draw, dfnum: Any, dfden: Any) -> Any:
    return draw("f", dfnum, dfden)


@_distribution(dfnum=POSITIVE, dfden=POSITIVE, nonc=NOT_NEGATIVE)
def noncentral_f(draw: Draw, dfnum: Any, dfden: Any, nonc: Any) -> Any:
    return draw("noncentral_f", dfnum, dfden, nonc)


@_distribution(df=POSITIVE)
def standard_t(draw: Draw, df: Any) -> Any:
    return draw("standard_t", df)


@_distribution()
def standard_cauchy(draw: Draw) -> Any:
    return draw("standard_cauchy")


@_distribution(a=POSITIVE)
def pareto(draw: Draw, a: Any) -> Any:
    return draw("pareto", a)


@_distribution(a=NOT_NEGATIVE)
def weibull(draw: Draw, a: Any) -> Any:
    return draw("weibull", a)


@_distribution(a=POSITIVE)
def power(draw: Draw, a: Any) -> Any:
    return draw("power", a)


@_distribution(kappa=NOT_NEGATIVE)
def vonmises(draw: Draw, mu: Any, kappa: Any) -> Any:
    return draw("vonmises", mu, kappa)


@_distribution(mean=POSITIVE, scale=POSITIVE)
def wald(draw: Draw, mean: Any, scale: Any) -> Any:
    return draw("wald", mean, scale)


@_distribution()
def triangular(draw: Draw, left: Any, mode: Any, right: Any) -> Any:
    check(~(left > mode), "left > mode")
    check(~(mode > right), "mode > right")
    check(left != right, "left == right")
    return draw("triangular", left, mode, right)


@_distribution(lam=Limit(lambda x: x >= 0, "{0} < 0 or {0} is NaN"))
def poisson(draw: Draw, lam: Any = 1.0) -> Any:
    check(lam <= _LARGEST_MEAN, "lam value too large")
    return draw("poisson", lam, dtype=INT64)


@_distribution(n=COUNT, p=CHANCE)
def binomial(draw: Draw, n: Any, p: Any) -> Any:
    return draw("binomial", p, n, dtype=INT64)


@_distribution(n=Limit(lambda x: x > 0, "{0} <= 0 or {0} is NaN"), p=CHANCE)
def negative_binomial(draw: Draw, n: Any, p: Any) -> Any:
    if not draw.source.is_legacy:
        check((1 - p) / p * (n + 10 * np.sqrt(n)) <= _LARGEST_MEAN, "n too large or p too small")
    return draw("negative_binomial", n, p, dtype=INT64)


@_distribution(p=SOME_CHANCE)
def geometric(draw: Draw, p: Any) -> Any:
    return draw("geometric", p, dtype=INT64)


@_distribution(p=Limit(lambda x: (x >= 0) & (x < 1), "{0} < 0, {0} >= 1 or {0} is NaN"))
def logseries(draw: Draw, p: Any) -> Any:
    return draw("logseries", p, dtype=INT64)


@_distribution(a=Limit(lambda x: x > 1, "{0} <= 1 or {0} is NaN"))
def zipf(draw: Draw, a: Any) -> Any:
    return draw("zipf", a, dtype=INT64)


@_distribution(ngood=COUNT, nbad=COUNT, nsample=COUNT)
def hypergeometric(draw: Draw, ngood: Any, nbad: Any, nsample: Any) -> Any:
    if not draw.source.is_legacy:
        check((ngood < 10**9) & (nbad < 10**9), "both ngood and nbad must be less than 1000000000")
    check(ngood + nbad >= nsample, "ngood + nbad < nsample")
    return draw("hypergeometric", ngood, nbad, nsample, dtype=INT64)


def _lengths(shape: Shape) -> tuple[Any, ...]:
    return wrap(ops.empty(shape, FLOAT64)).shape


def _standard(source: Source, name: str, size: Any, dtype: Any, out: Any, *operands: Any) -> Any:
    """The distributions that have a float32 version, and an `out`."""
    if (dtype := np.dtype(dtype)) not in (FLOAT32, FLOAT64):
        raise TypeError(located(f"Unsupported dtype {dtype!r} for {name}"))
    if out is not None and out.dtype != dtype:
        raise TypeError(located(f"Supplied output array has the wrong type. Expected {dtype}"))
    shape = _shape(out.shape if size is None and out is not None else size, operands)
    if dtype == FLOAT32:
        narrow = (x.astype(dtype) for x in operands)
        result = source.routine(f"{name}_f", *narrow, dtype=dtype, shape=shape)
    elif name == "standard_uniform":
        result = source.unit(_lengths(shape))
    else:
        result = Draw(source, shape)(name, *operands)
    if out is None:
        return _given(result, size, shape)
    if not (out := lift(out)).is_row_major():
        raise ShapeError(located("a compiled draw needs an `out` in row-major order"))
    out.assign(conform(result.value, out.dims, "size must match out.shape"))
    return out


def random(source: Source, size: Any = None, dtype: Any = FLOAT64, out: Any = None) -> Any:
    return _standard(source, "standard_uniform", size, dtype, out)


def standard_normal(source: Source, size: Any = None, dtype: Any = FLOAT64, out: Any = None) -> Any:
    return _standard(source, "standard_normal", size, dtype, out)


def standard_exponential(
    source: Source, size: Any = None, dtype: Any = FLOAT64, method: str = "zig", out: Any = None
) -> Any:
    if method == "zig":
        return _standard(source, "standard_exponential", size, dtype, out)
    unit = random(source, size if out is None else out.shape, dtype)
    result = _given((-c_math("log1p", -unit)).astype(dtype), size, lift(unit).dims)
    if out is not None:
        out[...] = result
    return result if out is None else out


def standard_gamma(
    source: Source, shape: Any, size: Any = None, dtype: Any = FLOAT64, out: Any = None
) -> Any:
    check(NOT_NEGATIVE.holds(shape := floats(shape)), "shape < 0")
    return _standard(source, "standard_gamma", size, dtype, out, shape)


def integers(
    source: Source,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = np.int64,
    endpoint: bool = False,
) -> Any:
    low, high = (0, low) if high is None else (low, high)
    is_python, dtype = dtype is int or dtype is bool, source.integer if dtype is int else dtype
    dtype = np.dtype(dtype)
    if kind(dtype) not in "biu":
        raise TypeError(located(f"Unsupported dtype {dtype!r} for integers"))
    wide = UINT64 if dtype == UINT64 else INT64
    low, high = (x if is_int(x) else wrap(value_of(x, wide)) for x in (low, high))
    shape = _shape(size, [lift(low), lift(high)])
    least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    is_empty = wrap(ops.eq(ops.size_value(sizes.product(shape)), 0))
    top = high if endpoint else high - 1
    check(is_empty | (low >= least), f"low is out of bounds for {dtype}")
    check(is_empty | (low <= high if endpoint else low < high), f"low >{'=' * (not endpoint)} high")
    check(is_empty | (top <= most), f"high is out of bounds for {dtype}")
    low, top = (wrap(value_of(x, wide)) for x in (low, top))
    if dtype.itemsize >= 4:
        result = (low + source.up_to(top - low, _lengths(shape)).astype(wide)).astype(dtype)
    else:  # Several of these come from one word.

        def call(rng: Any, low: Any, top: Any, *size: Any) -> Any:
            return getattr(rng, name)(low, top + 1, size, dtype)

        name = "randint" if source.is_legacy else "integers"
        result = source.in_python(call, name, [low, top, *_lengths(shape)], dtype, shape)
    return _given(result, size, shape) if is_python or size is not None or shape else result


def randint(source: Source, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
    return integers(source, low, high, size, dtype)


SHARED["random"], SHARED["standard_exponential"] = random, standard_exponential
SHARED["standard_normal"], SHARED["standard_gamma"] = standard_normal, standard_gamma
GENERATOR: dict[str, Method] = {**SHARED, "integers": integers}
RANDOM_STATE: dict[str, Method] = {
    **SHARED,
    "random_sample": random,
    "rand": lambda source, *size: random(source, size or None),
    "randn": lambda source, *size: standard_normal(source, size or None),
    "randint": randint,
}
