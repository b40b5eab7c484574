"""What NumPy does with a number that an array cannot hold, and with the dtype of `out=`."""

import itertools
import warnings

import numpy as np
import pytest
from library.numpy_operands import outcome
from library.test_numpy_table import Traced
from support import assert_same

import treadle as td

QUICKLY = {"backend": "reference", "optimize": False}
STORES = """
    a.__setitem__(0, v) | a.__setitem__(..., v) | a.__setitem__([0], v) | a.__setitem__(a == 0, v)
    a.__setitem__(slice(2), [v, 1]) | a.fill(v) | a.flat.__setitem__(slice(None), v) | a.put(0, v)
    np.put_along_axis(a, np.zeros(1, int), v, 0) | np.fill_diagonal(a[None], v) | np.full_like(a, v)
    np.copyto(a, v, casting="unsafe") | np.array(v, a.dtype) | np.array([[v], [1]], a.dtype)
    np.fromiter([v], a.dtype) | np.insert(a, 0, v) | a.max(initial=v)
"""


def entries(table):
    return [entry.strip() for line in table.strip().splitlines() for entry in line.split("|")]


@pytest.mark.parametrize("text", entries(STORES))
def test_a_number_that_does_not_fit_raises_where_it_does_in_numpy(text):
    plain = eval(f"lambda a, v: ({text}, a)", {"np": np})
    compiled = td.jit(eval(f"lambda a, v: ({text}, a)", {"np": Traced()}), **QUICKLY)
    numbers = [np.nan, -np.inf, 127.9, 128.0, -128.9, -0.5, 2.0**63, -(2.0**63), 300, -1]
    forms = [lambda v: v, lambda v: np.array(v)[()], np.array]
    for dtype, number, form in itertools.product(["i1", "u1", "i8"], numbers, forms):
        want, got = (outcome(f, (np.zeros(2, dtype), form(number))) for f in (plain, compiled))
        if isinstance(want, Exception) or isinstance(got, Exception):
            assert type(got) is type(want), (dtype, form(number), got, want)
        elif 0 <= number < 128:  # Any other cast is unspecified.
            assert_same(got, want)


def test_a_loop_that_stores_what_does_not_fit_names_its_line():
    @td.jit
    def whole(x):
        out, kept = np.zeros(len(x), np.int32), []
        for i in range(len(x)):
            out[i] = x[i]
            if x[i] > 0:
                kept.append(x[i])
        return out, np.array(kept, np.int8)

    assert_same(whole(np.array([1.5, -2.5])), (np.int32([1, -2]), np.int8([1])))
    for bad, error in [(np.nan, ValueError), (-1e10, OverflowError), (200, OverflowError)]:
        with pytest.raises(error, match=r"test_numpy_stores\.py"):
            whole(np.array([1.5, bad]))


def test_a_python_complex_is_not_stored_as_a_real_number():
    with pytest.raises(TypeError, match="complex"):
        td.jit(lambda a, z: a.fill(z))(np.zeros(2), 1j)


REDUCTIONS = """sum prod mean var std max min median nansum nanprod nanmean nanvar nanstd nanmax
nanmedian ptp add.reduce hypot.reduce subtract.reduce logaddexp.reduce"""
WITH_OUT = [
    *(f"np.{name}(x, axis=0, out=out[0])" for name in REDUCTIONS.split()),
    *entries("""
        np.cumsum(x, 0, out=out) | np.cumprod(x, 0, out=out) | np.nancumsum(x, 0, out=out)
        np.cumulative_sum(x, axis=0, out=out) | np.multiply.accumulate(x, out=out)
        np.add.reduceat(x, [0], out=out[:1]) | np.trace(np.stack([x, x], 1), out=out[0])
        np.einsum("ij,ij->j", x, x, out=out[0]) | np.einsum("ij->j", x, out=out[0])
        np.multiply(x, x, out=out) | np.matmul(x.T, x, out=out) | np.vecdot(x, x, out=out[0])
        np.round(x, 1, out=out) | np.clip(x, 1, 101, out=out) | np.quantile(x, 0.3, 0, out=out[0])
        np.outer(x[0], x[1], out=out) | np.mean(x, 0, np.float32, out[0])
    """),
]
OPERANDS = [
    np.float32([[3e38, 1.75], [2e38, 2.75]]),
    np.float32([[0.75, 1.75], [1.75, 7.75]]),
    np.float16([[300, 1.75], [301, 2.75]]),
    np.int8([[100, 3], [120, 8]]),
]


@pytest.mark.parametrize("text", WITH_OUT)
def test_the_dtype_of_out_takes_part_as_in_numpy(text):
    plain = eval(f"lambda x, out: ({text}, out)[1]", {"np": np})
    compiled = td.jit(eval(f"lambda x, out: ({text}, out)[1]", {"np": Traced()}), **QUICKLY)
    for x, dtype in itertools.product(OPERANDS, ["f8", "f4", "i8"]):
        if dtype == "i8" and x.max() > 1e3:
            continue
        with warnings.catch_warnings(action="ignore"):
            want, got = (outcome(f, (x, np.zeros((2, 2), dtype))) for f in (plain, compiled))
        assert isinstance(got, Exception) == isinstance(want, Exception), (x, dtype, got, want)
        if not isinstance(want, Exception):
            rounding = 2e-3 if x.dtype.itemsize < 4 else 1e-6
            np.testing.assert_allclose(got, want, rounding, err_msg=f"{x!r} into {dtype}")
