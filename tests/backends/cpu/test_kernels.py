"""Fused kernels against NumPy, at sizes that reach every kind of loop, tail and thread split."""

import numpy as np
import pytest
from support import agrees, assert_same, normal

import treadle as td

SHAPES = [(1, 1), (3, 5), (2, 67), (33, 8), (130, 3), (701, 257), (300, 1030)]


def mixed(x, y):
    rows, columns = x.sum(axis=1), (x * y).max(axis=0)
    return (
        np.tanh(x) * rows[:, None] - columns,
        x.T + y.T[::-1],
        x[::2, ::-1] * y[::2],
        (x * x).sum(),
        (x > y).sum(axis=0),
        np.argmin(x * y, axis=1),
        np.concatenate([x[:, 1:], y[:, :1]], axis=1) - np.concatenate([y[:1], x[:-1]]),
        np.concatenate([y[:, :1], x, y[:, :1]], axis=1).min(axis=1),
        (100 * x).astype(np.int8) // 3,
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_fixed_sizes(shape):
    agrees(mixed, normal(*shape), normal(*shape, seed=1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_program_for_every_size(dtype):
    compiled = td.jit(mixed, dynamic=True)
    for shape in [(4, 4), *SHAPES, *((2, n) for n in range(1, 70))]:
        x, y = normal(*shape, dtype=dtype), normal(*shape, seed=1, dtype=dtype)
        assert_same(compiled(x, y), mixed(x, y))
    assert compiled.compile_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_gathers_and_scatters(dynamic):
    def indexed(table, rows, columns):
        total = np.zeros_like(table)
        np.add.at(total, rows, table[rows] ** 2)
        last = table.copy()
        last[rows, columns] = np.arange(len(rows))
        return table[rows], table[:, columns], table[rows, columns], total, last

    rng = np.random.default_rng(0)
    rows, columns = rng.integers(-9, 9, 43), rng.integers(-21, 21, 43)
    agrees(indexed, normal(9, 21), rows, columns, dynamic=dynamic)


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
def test_reductions_over_any_axes(axes):
    def reduce(x):
        turned = x.transpose(2, 0, 1)
        return x.sum(axes), turned.max(axes), (x > 2).any(axes), (turned * 3).astype(int).sum(axes)

    agrees(reduce, normal(37, 50, 70))


def test_elementwise_chains_and_their_reductions_share_a_kernel():
    def chain(x, y):
        z = np.exp(x) * y + 1
        return z, (z * z).sum(), x - y

    program, _ = td.jit(chain)._program_for(normal(100), normal(100))
    assert len(program.executable.artifact.kernels) == 1


def test_a_large_result_is_recycled_only_when_every_view_is_gone():
    fill = td.jit(lambda n, value: np.full(n, value))
    first = fill(5_000_000, 1.0)
    address, tail = first.ctypes.data, first[-3:]
    del first
    second = fill(5_000_000, 2.0)
    assert second.ctypes.data != address and tail.tolist() == [1, 1, 1]
    del tail
    assert fill(5_000_000, 3.0).ctypes.data == address
    assert second.min() == second.max() == 2


def test_small_arrays_filled_out_of_order():
    """LLVM's `sroa` pass mishandles this, and the process must not pay for it."""

    def rolled(x, u):
        parts = [np.roll(x, 1), np.roll(x, -1, 1), np.roll(x, (2, -7), (0, 1)), np.roll(u, 3)]
        return sum(np.cos(part.ravel() + 1).sum() for part in [*parts, np.roll(x, 3, (0, 1))])

    agrees(
        lambda xs, us: np.array([rolled(x, u) for x, u in zip(xs, us)]),
        normal(2, 3, 5),
        normal(2, 5),
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(3, 64, 64), (2, 67, 131), (1, 9, 301), (2, 600, 260)])
def test_reading_across_rows(shape, dynamic):
    def turned(x, y, counts):
        square = x[0, :9, :9].copy()
        square += square.T
        mixed = x.mT * counts.mT + y.mT[:, :, ::-1]
        return mixed, x.T + 1, np.moveaxis(counts, 0, 2) * 2, square

    x, y = normal(*shape), normal(*shape, seed=1, dtype=np.float64)
    agrees(turned, x, y, (y * 9).astype(np.int32), dynamic=dynamic)


@pytest.mark.parametrize("channels", [5, 12, 20, 27, 56, 63])
def test_a_carry_of_any_width(channels):
    def smooth(xs):
        level, total = np.zeros_like(xs[0]), np.zeros(xs.shape[1])
        for x in xs:
            level = 0.9 * level + x
            total += level
        return level, total, xs.sum(0), xs.argmax(0), xs.max(1)

    agrees(smooth, normal(700, channels))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_indexed_writes_of_whole_rows(backend, dtype):
    def write(x, rows, new):
        assigned, added, lessened, partly = x.copy(), x.copy(), x.copy(), x.copy()
        assigned[rows] = new
        np.add.at(added, rows, new)
        np.subtract.at(lessened, rows, new)
        partly[rows, :, 1:] = new[..., 1:]
        return assigned, added, lessened, partly

    x, new = normal(5, 3, 4).astype(dtype), normal(2, 3, 3, 4, seed=1).astype(dtype)
    if x.dtype.kind == "c":
        new += 2j * new[::-1]
    rows = np.array([[0, 4, 0], [-1, 2, 0]])
    for got, want in zip(td.jit(write, backend=backend)(x, rows, new), write(x, rows, new)):
        np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize("dynamic", [False, True])
def test_short_rows_are_folded_together(dynamic):
    def totals(x, n):
        return (x * x).sum(1), x[:, :5].max(1), n.reshape(len(n), 2, 16).min(2).T * 2

    x = normal(203, 32, dtype=np.float32)
    agrees(
        totals, x, (x * 99).astype(np.int64), shapes={"x": "n 32", "n": "n 32"} if dynamic else None
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_pieces_of_a_stack_are_written_by_one_kernel(dynamic):
    def pieces(z, t):
        return z * z + 1, np.stack([t * 2, t[::-1] + 1, t - 1], -1)

    z, t = normal(77) + 1j * normal(77, seed=1), normal(90, dtype=np.float32)
    assert len(agrees(pieces, z, t, dynamic=dynamic).explain(z, t).kernels) == 2


def test_pieces_that_overwrite_what_the_next_one_reads():
    def fill(x):
        out = np.empty((3, 50))
        out[2] = x
        old = out[2, ::-1].copy()
        out[0] = x + 1
        out[1] = old * 3
        out[2] = old * 2
        return out

    agrees(fill, normal(50))


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_dense_copies_and_zeros_of_any_length(dtype):
    def padded(x):
        out = np.full(2 * len(x) + 3, -0.0, x.dtype)
        out[1 : 1 + len(x)] = x
        out[2 + len(x) : -1] = 0
        return out, x[::-1].copy()

    compiled = td.jit(padded, dynamic=True)
    for length in (0, 1, 65, 100_003, 2_500_001):
        x = (np.arange(length) % 251 + 1).astype(dtype)
        assert [y.tobytes() for y in compiled(x)] == [y.tobytes() for y in padded(x)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("length", [513, 1024, 1500, 300_007])
def test_a_long_float32_sum_is_as_accurate_as_numpys(length, dynamic):
    x = np.full((3, length), 0.1, np.float32) + np.float32([[0], [1e-3], [7]])
    got = td.jit(lambda x: (x.sum(1), (x * x).sum(1), x.max(1)), dynamic=dynamic)(x)
    wide = x.astype(float)
    np.testing.assert_allclose(got, (wide.sum(1), (wide * wide).sum(1), x.max(1)), rtol=4e-7)
