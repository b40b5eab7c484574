"""The math functions of the loop IR, against NumPy, SciPy and mpmath."""

import numpy as np
import pytest
from harness import mapped
from ulps import BINARY, NAMES, arguments, errors, native, plain

from treadle.loops import code
from treadle.loops.math import FUNCTIONS, evaluate

both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def corners(name, dtype):
    info = np.finfo(dtype)
    tiny = [0, info.smallest_subnormal, 3 * info.smallest_subnormal, info.tiny, 1e-30, info.eps]
    ones = [1 - info.epsneg, 1, 1 + info.eps]
    huge = [2.0**info.nmant + 1, 2.0 ** (info.nmant + 1), 1e30, info.max / 2, info.max, np.inf]
    x = np.array([*tiny, 0.5, *ones, 2, 2.5, 3, 30, 200, 800, *huge, np.nan], dtype)
    payloads = x[-1:].view(f"u{x.itemsize}") + np.array([1, 255, 1954], f"u{x.itemsize}")
    x = np.concatenate([x, payloads.view(dtype)])
    x = np.concatenate([x, -x])
    if name in BINARY:
        return [grid.ravel() for grid in np.meshgrid(x, x)]
    return [x[~(x > 0)] if name == "exp_nonpositive" else x]


def assert_identical(got, wanted):
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


@both_types
@pytest.mark.parametrize("name", NAMES)
def test_errors_are_within_four_ulp(name, dtype):
    args = arguments(name, dtype, 40_000)
    found = errors(name, *args)
    assert found.max() <= 4, [x[found.argmax()] for x in args]


@both_types
@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh", "log", "sin", "power", "erf", "cbrt"])
def test_without_fused_multiply_add_too(name, dtype):
    args = [np.concatenate(x) for x in zip(corners(name, dtype), arguments(name, dtype, 8000))]
    assert errors(name, *args, has_fma=False).max() <= 4


@both_types
@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values_are_numpys(name, dtype):
    args = corners(name, dtype)
    if name == "lgamma":  # SciPy differs from C here, and is the one that is off.
        args = [args[0][~np.isneginf(args[0]) & ~(abs(args[0]) < 1e-35)]]
    got, wanted = native(name, np.dtype(dtype))(*args), plain(name, *args).astype(dtype)
    special = ~np.isfinite(wanted) | (wanted == 0) | ~np.isfinite(got) | (got == 0)
    assert_identical(got[special], wanted[special])
    if name in NAMES:
        assert errors(name, *args).max() <= 4
    else:
        np.testing.assert_allclose(got, wanted, rtol=8 * np.finfo(dtype).eps, atol=1e-15)


@both_types
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_result_depends_on_no_other_lane(name, dtype):
    args = [np.concatenate(x) for x in zip(corners(name, dtype), arguments(name, dtype, 4000))]
    wanted = native(name, np.dtype(dtype))(*args)
    order = np.random.default_rng(0).permutation(len(wanted))
    for lanes in (1, (3, 6, 24)[len(name) % 3]):
        assert_identical(native(name, dtype, lanes)(*(x[order] for x in args)), wanted[order])


@both_types
def test_a_scalar_operand_stretches(dtype):
    x = np.arange(9, dtype=dtype)
    squared = mapped(lambda x: evaluate("power", x, code.const(2, x.dtype)), dtype)
    assert_identical(squared(x), x * x)


@both_types
def test_answers_that_are_floats_are_exact(dtype):
    def run(name, *args):
        return native(name, np.dtype(dtype))(*np.broadcast_arrays(*args))

    info = np.finfo(dtype)
    whole = np.arange(-250, 250).astype(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    tens = np.arange(int(np.log10(info.tiny)), int(np.log10(info.max)) + 1)
    assert_identical(run("exp2", twos), np.ldexp(dtype(1), twos))
    assert_identical(run("power", 2, twos), np.ldexp(dtype(1), twos))
    assert_identical(run("log2", np.ldexp(dtype(1), twos)), twos)
    assert_identical(run("log10", [dtype(f"1e{k}") for k in tens]), tens)
    assert_identical(run("cbrt", whole * whole * whole), whole)
    assert_identical(run("hypot", 3 * whole, 4 * whole), 5 * abs(whole))
    pairs = [(x, y) for x in range(-99, 4000) for y in range(35) if abs(x**y) < 2**info.nmant]
    assert_identical(run("power", *np.transpose(pairs)), np.array([x**y for x, y in pairs]))
    (x,) = arguments("exp", dtype, 40_000)
    assert_identical(run("power", x, 1), x)
    for name, x, y in [("atan", 1, np.pi / 4), ("acos", -1, np.pi), ("asin", 1, np.pi / 2)]:
        assert run(name, [x]) == dtype(y)
    for name in ("exp", "cos", "cosh", "erfc"):
        assert run(name, [0]) == 1


@both_types
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "sigmoid", "exp_nonpositive"])
def test_bounded_functions_reach_one_and_never_pass_it(name, dtype):
    x = np.linspace(-40, 0 if name == "exp_nonpositive" else 40, 400_001, dtype=dtype)
    x = np.concatenate([x, np.arange(-9, 0, dtype=dtype) * np.pi / 2])
    y = abs(native(name, np.dtype(dtype))(x))
    assert y.max() == 1
    if name in ("tanh", "erf"):
        assert (y[abs(x) > 20] == 1).all()


@both_types
def test_exp_does_not_change_when_its_argument_is_known_to_be_negative(dtype):
    (x,) = arguments("exp_nonpositive", dtype, 40_000)
    assert_identical(*(native(name, np.dtype(dtype))(x) for name in ("exp_nonpositive", "exp")))
