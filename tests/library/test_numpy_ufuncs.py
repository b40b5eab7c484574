"""Every elementwise ufunc against NumPy, on every pair of a list of awkward numbers."""

import os

import ml_dtypes
import numpy as np
import pytest
from library.numpy_operands import BFLOAT16, DTYPES, outcome, scattered

import treadle as td
from treadle.graph.dtypes import kind
from treadle.tracing.dispatch import FUNCTIONS

EVERYTHING = os.environ.get("TREADLE_TEST_ALL") == "1"
NATIVE = DTYPES if EVERYTHING else [np.dtype(code) for code in ("i1", "u8", "f4", "f8")]
UFUNCS = sorted(
    {f for f in vars(np).values() if isinstance(f, np.ufunc) and f.signature is None} - {np.isnat},
    key=lambda f: f.__name__,
)
EITHER_ZERO = {np.maximum, np.minimum, np.fmax, np.fmin, np.logaddexp2}
# Complex numbers get infinities and NaN only where no library of C decides the answer.
EXACT_ON_COMPLEX = {
    *(np.add, np.subtract, np.negative, np.positive, np.conjugate, np.absolute, np.sign, np.rint),
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.maximum, np.minimum, np.fmax, np.fmin, np.isnan, np.isinf, np.isfinite),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
}


def awkward(ufunc, dtype):
    if kind(dtype) == "b":
        return np.array([False, True])
    if kind(dtype) in "iu":
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 12, 18, 64, info.max, -1, -2, -7, -18, info.min]
        values = [x for x in values if x >= info.min and (x or ufunc is not np.reciprocal)]
        return np.array(values, dtype)
    if kind(dtype) == "c":
        parts = [-0.75, 0.5, 2] + [0.0, np.inf, -np.inf, np.nan] * (ufunc in EXACT_ON_COMPLEX)
        return np.array([complex(a, b) for a in parts for b in parts], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [
        0.0,
        info.smallest_subnormal,
        info.tiny,
        0.3,
        0.5,
        1,
        1.5,
        2,
        2.5,
        17,
        info.max,
        np.inf,
    ]
    return np.array([*sizes, *(-x for x in sizes), np.nan], dtype)


def operands(ufunc, dtype):
    """Arrays that hold every combination of awkward numbers between them."""
    columns = [awkward(ufunc, dtype)] * ufunc.nin
    if ufunc is np.ldexp:
        columns[1] = np.array([0, 1, -1, 20, -20, 140, -140, 1074, -1074, 2097, -(2**31)], np.int32)
    elif ufunc is np.power and kind(dtype) == "i":
        columns[1] = columns[1][columns[1] >= 0]
    return [grid.ravel() for grid in np.meshgrid(*columns)]


def assert_close(ufunc, got, want, arguments):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    same = got == want
    if kind(want.dtype) in "fc":
        info = ml_dtypes.finfo(want.dtype)
        a, b = got.astype(complex), want.astype(complex)
        size = np.nan_to_num(abs(b), posinf=0)
        if ufunc in (np.logaddexp, np.logaddexp2):  # The sum may cancel.
            size = np.maximum(size, np.minimum(abs(arguments[0].astype(float)), 1))
        slack = 8 * float(info.eps) * size + 2 * float(info.smallest_subnormal)
        same = np.ones(len(b), bool)
        for p, q in ((a.real, b.real), (a.imag, b.imag)):
            same &= (p == q) | (np.isnan(p) & np.isnan(q)) | (abs(p - q) <= slack)
        if kind(want.dtype) == "f" and ufunc not in EITHER_ZERO:
            same &= (b != 0) | (a != 0) | (np.signbit(a.real) == np.signbit(b.real))
    wrong = [[x[k] for x in (*arguments, got, want)] for k in np.flatnonzero(~same)[:5]]
    assert not wrong, f"operands, result and NumPy's, in {arguments[0].dtype}"


def check(ufunc, dtypes, **options):
    calls = [operands(ufunc, dtype) for dtype in dtypes]
    wanted = [outcome(ufunc, arguments) for arguments in calls]
    valid = [(call, want) for call, want in zip(calls, wanted) if not isinstance(want, Exception)]
    compiled = td.jit(lambda calls: [ufunc(*arguments) for arguments in calls], **options)
    results = compiled([[scattered(x) for x in call[:1]] + call[1:] for call, _ in valid])
    for (call, want), got in zip(valid, results):
        for a, b in zip(got, want) if ufunc.nout > 1 else [(got, want)]:
            with np.errstate(all="ignore"):
                assert_close(ufunc, a, b, call)
    for call, want in zip(calls, wanted):
        if isinstance(want, Exception):
            with pytest.raises(td.TraceError):
                compiled([call])


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda f: f.__name__)
def test_ufunc(ufunc):
    assert getattr(td, ufunc.__name__) is FUNCTIONS[ufunc]
    check(ufunc, NATIVE)
    check(ufunc, [d for d in DTYPES if d not in NATIVE], backend="reference", optimize=False)


@pytest.mark.parametrize("ufunc", [np.add, np.divide, np.less, np.power], ids=lambda f: f.__name__)
def test_promotion(ufunc):
    arrays = [np.ones(1, dtype) for dtype in DTYPES]
    compiled = td.jit(
        lambda a: [ufunc(a, b) for b in (*arrays, True, 2, 2.0, 2j)],
        backend="reference",
        optimize=False,
    )
    for a in arrays:
        want = [ufunc(a, b) for b in (*arrays, True, 2, 2.0, 2j)]
        assert [(x.dtype, x[0]) for x in compiled(a)] == [(x.dtype, x[0]) for x in want]


def test_integers_compare_exactly_across_types():
    def compare(a, b, n):
        return a < b, a == b, b >= a, a > n, b < n, a.astype(np.int8) < 1000, b > -1

    a, b = np.array([-1, 2**63 - 1, 5]), np.array([2**64 - 1, 2**63, 5], np.uint64)
    np.testing.assert_array_equal(td.jit(compare)(a, b, -3), compare(a, b, -3))


def test_bfloat16_is_a_name():
    assert td.bfloat16 == BFLOAT16
