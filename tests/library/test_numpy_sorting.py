"""The sorting and searching algorithms, on lengths and distributions that reach all their paths."""

import numpy as np
import pytest
from library.numpy_operands import BFLOAT16
from support import agrees

import treadle as td
from treadle.backends.cpu import backend
from treadle.backends.llvm.target import host

LENGTHS = [0, 1, 2, 7, 64, 65, 300, 8191, 8192, 70_000]


def distributions(rng, n):
    uniform = rng.random(n)
    yield rng.standard_normal(n)
    yield np.full(n, 3.5)
    yield np.arange(n)[::-1] * 1.0
    yield np.round(rng.standard_normal(n), 1)
    # Clusters that only the last bits part: a few in each, and then too many to insert.
    yield rng.integers(-n // 2 - 1, n // 2 + 1, n) * (1 + 1e-15 * rng.integers(0, 9, n))
    yield np.where(uniform < 0.01, -1e300, 1 + uniform * 1e-9)
    odd = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 5e-324], n)
    yield np.where(uniform < 0.5, odd, rng.standard_normal(n))


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "u8", "i1", "?"])
def test_argsort_is_stable_at_every_length(dtype):
    rng = np.random.default_rng(0)
    compiled = td.jit(lambda x: np.argsort(x), dynamic=True)
    for n in LENGTHS:
        for x in distributions(rng, n):
            with np.errstate(all="ignore"):
                x = x.view(dtype) if dtype in ("i8", "u8") else x.astype(dtype)
            np.testing.assert_array_equal(compiled(x), np.argsort(x, stable=True))
    assert compiled.compile_count == 1


def test_the_extremes_of_int64():
    x = np.random.default_rng(0).choice([-(2**63), 2**63 - 1, 0, -1, 2**63 - 2], 200)
    agrees(lambda x: (np.argsort(x, stable=True), np.argsort(x[:50], stable=True)), x)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, BFLOAT16])
def test_nan_sorts_last_whatever_its_sign(dtype):
    x = np.array([2, -np.nan, -np.inf, np.nan, 1], dtype)
    values, order = td.jit(lambda x: (np.sort(x), np.argsort(x)))(x)
    np.testing.assert_array_equal(values.astype(float), [-np.inf, 1, 2, np.nan, np.nan])
    assert order.tolist() == [2, 4, 0, 1, 3]


def test_descending_is_stable_too():
    x = np.array([1.0, 3, 1, np.nan, 3])
    assert td.argsort(x, descending=True).tolist() == [1, 4, 0, 2, 3]
    np.testing.assert_array_equal(td.sort(x, descending=True), [3, 3, 1, 1, np.nan])
    assert (
        td.partition(x, 2, descending=True)[2] == x[td.argpartition(x, 2, descending=True)[2]] == 1
    )


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.5.0", reason="NumPy lacks the keyword")
def test_descending_is_numpys():
    def orders(*arrays):
        return [np.argsort(x, descending=True, stable=True) for x in arrays]

    x = np.array([1, np.nan, -np.inf, -0.0, 0.0, np.inf, 1])
    z = np.empty((7, 7), complex)
    z.real, z.imag = x[:, None], x
    given = x, z.ravel(), x > 0, np.array([-128, 0, 127, 0], np.int8), np.uint64([0, 2**63, 5])
    for got, want in zip(td.jit(orders)(*given), orders(*given)):
        np.testing.assert_array_equal(got, want)


def test_many_rows_on_many_threads():
    x = np.random.default_rng(0).standard_normal((500, 3, 100))
    agrees(lambda x: (np.sort(x), np.sort(x, 1), np.median(x, 0)), x)


def test_searchsorted_at_every_length():
    def both(table, x):
        return np.searchsorted(table, x), np.searchsorted(table, x, "right")

    compiled, x = td.jit(both, dynamic=True), np.arange(-1, 19, 0.5)
    for n in range(35):
        table = np.arange(n) // 2 * 1.0
        np.testing.assert_array_equal(compiled(table, x), both(table, x))


@pytest.mark.parametrize(
    ("dtype", "width"), [("f8", 64), ("f4", 32), ("i8", 32), ("u4", 64), ("i2", 16), ("f8", 16)]
)
def test_sort_and_partition_at_every_length_and_width(dtype, width, monkeypatch):
    if width == 32 and host().machine.vector_bytes < 32:
        pytest.skip("needs AVX2")
    borrowed = host()._replace(machine=host().machine._replace(vector_bytes=width))
    monkeypatch.setattr(backend, "host", lambda: borrowed)
    rng = np.random.default_rng(0)
    compiled = td.jit(lambda x, k: (np.sort(x), np.partition(x, k)), dynamic=True)
    for n in [*LENGTHS[1:], 17, 33, 128, 129, 257]:
        for x in distributions(rng, n):
            with np.errstate(all="ignore"):
                x = x.view(dtype) if dtype == "i8" else (x * 100).astype(dtype)
            ranks, want = rng.integers(n, size=2), np.sort(x, stable=True)
            whole, parted = compiled(x, ranks)
            np.testing.assert_array_equal(whole, want)
            np.testing.assert_array_equal(np.signbit(whole[want == 0]), np.signbit(want[want == 0]))
            assert_parted(parted, want, ranks)
    assert compiled.compile_count == 1


def assert_parted(parted, whole, ranks):
    runs = np.split(parted, np.sort([*ranks, *np.add(ranks, 1)]), axis=-1)
    np.testing.assert_array_equal(np.concatenate([np.sort(x) for x in runs], axis=-1), whole)


@pytest.mark.parametrize("where", ["cpu", "reference"])
def test_argpartition_of_rows_with_ties_and_nan(where):
    compiled = td.jit(lambda x: np.argpartition(x, [3, -2]), dynamic=True, backend=where)
    assert compiled(np.zeros((2, 0))).shape == (2, 0)
    for n in (5, 3000 if where == "cpu" else 70):
        x = np.stack(list(distributions(np.random.default_rng(0), n)))
        order = compiled(x)
        assert (np.sort(order) == np.arange(n)).all()
        assert_parted(np.take_along_axis(x, order, 1), np.sort(x), [3, n - 2])


def test_quantiles_of_long_rows():
    x = np.random.default_rng(0).standard_normal((3, 5000))
    x[0, :999] = np.nan

    def several(x):
        many = np.quantile(x[1], np.linspace(0, 1, 50))
        return np.nanmedian(x, 1), np.nanquantile(x, [0.01, 0.7], 1), np.median(x, 1), many

    agrees(several, x)
