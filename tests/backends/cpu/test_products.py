import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import agrees, assert_same, normal, schedule_of

import treadle as td
from treadle.backends.cpu import backend
from treadle.backends.llvm import target
from treadle.backends.llvm.target import named_target
from treadle.graph.independence import why_not_parallel


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 70, 130), (2, 3, 4), (40, 33, 1), (131, 67, 301)])
def test_every_layout(m, k, n, dtype):
    weights = normal(k, n, seed=2, dtype=dtype)

    def products(a, b, at, bt):
        return a @ b, at.T @ b, a @ bt.T, np.tanh(at.T @ weights + 1) * (a @ weights)

    a, b = normal(m, k, dtype=dtype), normal(k, n, seed=1, dtype=dtype)
    agrees(products, a, b, a.T.copy(), b.T.copy(), tolerance=1e3 * np.finfo(dtype).eps)


def test_symbolic_sizes_leave_every_remainder():
    compiled = td.jit(lambda a, b, bias: np.maximum(a @ b + bias, 0), dynamic=True)
    sizes = [(m, 9, 17 * m) for m in range(2, 15)] + [
        (0, 3, 4),
        (3, 0, 4),
        (3, 4, 0),
        (1, 900, 700),
    ]
    for m, k, n in sizes:
        a, b, bias = normal(2, m, k), normal(2, k, n, seed=1), normal(n, seed=2)
        assert_same(compiled(a, b, bias), np.maximum(a @ b + bias, 0))
    assert compiled.compile_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_batches_that_broadcast(dynamic):
    def products(a, b, w):
        return a @ b, a @ w, w.T @ a.mT, a[:, :, :1] @ w

    agrees(products, normal(3, 5, 20, 40), normal(5, 40, 33), normal(40, 50), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_inner_axis(dynamic):
    agrees(lambda a, b: a.T @ b, normal(5000, 20), normal(5000, 40, seed=1), dynamic=dynamic)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_in_stretches_for_any_number_of_rows(dtype):
    """Small integers make every sum exact. The columns end in dot products."""

    def gated(x, gate, up, residual):
        return (x @ gate) * (x @ up) + residual

    compiled, rng = (
        td.jit(gated, shapes={"x": "n 603", "residual": "n 1026"}),
        np.random.default_rng(0),
    )
    gate, up = rng.integers(-2, 3, (2, 603, 1026)).astype(dtype)
    for rows in (0, 17, 33, 38, 49, 255, 256, 257, 300):
        x, residual = (rng.integers(-2, 3, (rows, n)).astype(dtype) for n in (603, 1026))
        np.testing.assert_array_equal(compiled(x, gate, up, residual), gated(x, gate, up, residual))
    assert compiled.compile_count == 1


@pytest.mark.parametrize(("m", "k", "n"), [(37, 1001, 777), (64, 2050, 196), (250, 515, 1601)])
@pytest.mark.parametrize("stored", [np.float32, np.int8])
def test_sums_in_stretches_of_fixed_sizes(m, k, n, stored):
    rng = np.random.default_rng(0)
    x, w = (
        rng.integers(-3, 4, (m, k)).astype(np.float32),
        rng.integers(-3, 4, (k, n)).astype(stored),
    )
    got = td.jit(lambda x, xt, w: (x @ w, xt.T @ w[:, 1:]))(x, x.T.copy(), w)
    np.testing.assert_array_equal(got[0], x @ w)
    np.testing.assert_array_equal(got[1], x @ w[:, 1:])


def test_few_rows_stay_transposed_through_their_epilogue():
    def layer(x, gate, up, down, bias, each):
        hidden = np.maximum(x @ gate.T + bias, 0) * (x @ up.T) * each
        return hidden @ down.T + x, hidden[1:] * 2, hidden.T + 1

    wide = [normal(640, 384, seed=k, dtype=np.float32) / 20 for k in range(3)]
    rest = [normal(*shape, dtype=np.float32) for shape in ((16, 384), (640,), (16, 1))]
    agrees(layer, rest[0], *wide[:2], wide[2].T.copy(), *rest[1:], tolerance=1e-4)


def test_integers_wrap():
    a = np.random.default_rng(0).integers(-128, 127, (30, 50)).astype(np.int8)
    agrees(lambda a: a @ a.T, a)


def test_a_nan_in_one_column_stays_there():
    a, b = normal(20, 30), normal(30, 41)
    b[3, 40], a[19, 0] = np.nan, np.inf
    agrees(lambda a, b: a @ b, a, b)


def test_the_epilogue_is_in_the_products_kernel():
    w, v = normal(64, 96), normal(64, 96, seed=1)
    program, _ = td.jit(lambda x: np.tanh(x @ w) * (x @ v))._program_for(normal(100, 64))
    assert [kernel.kind for kernel in program.executable.artifact.kernels] == ["matmul"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("turned", [False, True])
def test_few_rows_and_columns_past_the_last_panel(dtype, turned):
    compiled = td.jit(lambda a, b: np.maximum(a @ (b.T if turned else b), -9), dynamic=True)
    rng = np.random.default_rng(0)
    for m, k, n in itertools.product([1, 2, 5, 6, 13], [0, 3, 64, 203], [1, 4, 16, 17, 67, 270]):
        a, b = (rng.standard_normal(shape).astype(dtype) for shape in [(m, k), (k, n)])
        got = compiled(a, b.T.copy() if turned else b)
        np.testing.assert_allclose(got, np.maximum(a @ b, -9), atol=1e-4)


@pytest.mark.parametrize("rows", [None, 1, 3, 6, 11])
def test_few_rows_by_matrices_that_are_not_packed(rows):
    """Past a block of columns, with a part of a band and of a panel left, and two to a kernel."""

    def gated(x, w, v):
        return np.maximum(x @ w, -9) * (x[:, ::-1] @ v)

    shapes = {"x": f"{rows or 'rows'} 43", "w": "43 8300", "v": "43 8300"}
    compiled = td.jit(gated, shapes=shapes)
    w, v = normal(43, 8300, seed=1), normal(43, 8300, seed=2)
    w[42, 8299] = np.inf
    for count in [rows] if rows else [0, 1, 2, 7, 16, 17]:
        x = normal(count, 43)
        np.testing.assert_allclose(compiled(x, w, v), gated(x, w, v), atol=1e-10)
    assert "stream_float64" in compiled.explain(x, w, v).loops


def test_a_loop_makes_no_copy_of_a_huge_matrix_for_one_row():
    def run(x, w):
        return td.fori_loop(0, 3, lambda i, x: np.tanh(x @ w), x)

    x, w = normal(3000), normal(3000, 3000, seed=1) / 60
    assert "stream_float64" in agrees(run, x, w).explain(x, w).loops


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_a_few_columns_are_dot_products(columns):
    x, w = normal(301, columns), normal(50, 301, seed=1)
    plan = schedule_of(agrees(lambda x, w: w @ x, x, w), x, w, target=named_target("x86-64-v3"))
    assert any(function.name.startswith("dots_float64") for function in plan.functions)


@pytest.mark.parametrize("shape", [(1, 700, 900), (1, 2000, 40), (9, 150, 150)])
def test_a_product_cut_into_pieces_is_the_same_on_any_number_of_threads(shape):
    batch, m, n = shape
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((batch, m, 300)), rng.standard_normal((batch, 300, n))
    compiled, before = td.jit(lambda a, b: a @ b), td.get_num_threads()
    try:
        for count in (1, 2, 3, 7):
            td.set_num_threads(count)
            np.testing.assert_allclose(compiled(a, b), a @ b, atol=1e-11)
    finally:
        td.set_num_threads(before)


@pytest.mark.parametrize("rows", [1, 2, 3, 5])
@pytest.mark.parametrize("columns", [16, 70, 256, 777])
def test_a_few_rows_take_the_panels_both_ways_in_a_loop(rows, columns):
    def run(xs, w):
        return td.scan(lambda h, x: ((y := np.tanh((h + x) @ w))[:, :16], y), xs[0], xs)[1]

    xs, w = normal(4, rows, 16), normal(16, columns, seed=1) / 4
    h, wanted = xs[0], []
    for x in xs:
        wanted.append(np.tanh((h + x) @ w))
        h = wanted[-1][:, :16]
    np.testing.assert_allclose(td.jit(run)(xs, w), wanted, atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(150, 301), (4200, 100), (2, 110, 130)])
def test_a_symmetric_product_is_one_triangle(shape, dynamic):
    x = normal(*shape)
    compiled = agrees(lambda x: x.mT @ x + 1, x, dynamic=dynamic)
    assert any("select" in kernel.operations for kernel in compiled.explain(x).kernels)
    for n in (0, 1, 5, 37) if dynamic else ():
        assert_same(compiled(x[..., :n]), x[..., :n].mT @ x[..., :n] + 1)


def _residual(a, v, y):
    r = np.tanh(a @ v) - y
    return (r * r).sum(), r @ a, r


def _normalised(a, v, y):
    r = a @ v
    return a.T @ (r / abs(r).max())


TWO_PRODUCTS = {
    _residual: True,
    lambda a, v, y: (a.T @ y, a @ v): True,
    lambda a, v, y: a[1:].T @ (a[1:] @ np.stack([v, -v], 1) * y[1:, None]): True,
    _normalised: False,
    lambda a, v, y: a @ (a.T @ y): False,
}


@pytest.mark.parametrize("f", TWO_PRODUCTS)
def test_two_products_with_a_large_matrix_take_its_rows_together(f, monkeypatch):
    small = target.host()._replace(
        machine=target.host().machine._replace(l2_bytes=1 << 14, cores=2)
    )
    monkeypatch.setattr(backend, "host", lambda: small)
    a, v, y = normal(403, 70), normal(70, seed=1), normal(403, seed=2)
    compiled = agrees(f, a, v, y, shapes={"a": "n 70", "y": "n"})
    assert_same(compiled(a[:2], v, y[:2]), f(a[:2], v, y[:2]))
    graph = schedule_of(compiled, a, v, y, target=small).graph
    loops = [node for node in graph.nodes if node.op.name == "loop"]
    assert [why_not_parallel(loop) for loop in loops].count("") == TWO_PRODUCTS[f]


@pytest.mark.parametrize(
    ("space", "kernel", "stride", "groups", "dtype"),
    [
        ((7, 7), (3, 3), 1, 1, np.float32),
        ((45, 28), (3, 2), 2, 2, np.float32),
        ((9, 61), (1, 1), 4, 1, np.float64),
        ((300,), (5,), 1, 1, np.float64),
    ],
)
def test_a_convolution_is_packed_from_its_input(space, kernel, stride, groups, dtype):
    x, w = (
        normal(2, 60, *space, dtype=dtype),
        normal(26, 60 // groups, *kernel, seed=1, dtype=dtype),
    )
    x[1, -1].flat[-1] = np.inf
    compiled = td.jit(lambda x, w: td.nn.conv(x, w, stride=stride, padding=1, groups=groups))
    axes = tuple(range(2, x.ndim))
    windows = sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * len(space)), kernel, axes)
    windows = windows[:, :, *[slice(None, None, stride)] * len(space)]
    summed = [1, *range(-len(space), 0)]
    parts = zip(np.split(w, groups), np.split(windows, groups, 1))
    wanted = np.concatenate([np.tensordot(*pair, [summed, summed]) for pair in parts])
    np.testing.assert_allclose(compiled(x, w), wanted.swapaxes(0, 1), atol=1e-3)
    assert "pack_patches" in compiled.explain(x, w).loops


@pytest.mark.parametrize("columns", [16, 41, 49, 84])
@pytest.mark.parametrize("freeze", [False, True])
def test_half_a_panel(columns, freeze):
    a, b = normal(29, 1000, dtype=np.float32), normal(1000, columns, seed=1, dtype=np.float32)
    agrees(lambda a: a @ b + 1, a, freeze=freeze, tolerance=1e-3)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("stored", [np.float32, np.float64, td.bfloat16, np.int8])
def test_some_dozens_of_rows_are_packed_in_place_of_the_weights(stored, vector_bytes, monkeypatch):
    machine = target.host().machine._replace(vector_bytes=vector_bytes, l2_bytes=1 << 19)
    other = target.host()._replace(machine=machine)
    monkeypatch.setattr(backend, "host", lambda: other)
    dtype = np.float64 if stored is np.float64 else np.float32
    u, w = ((normal(421, 549, seed=k) * 9).astype(stored) for k in (1, 2))

    def f(x):
        return x @ u.T - np.maximum(x @ w.T, 0)

    compiled = td.jit(f, shapes={"x": "n 549"})
    for n in (0, 1, 12, 13, 16, 17, 28, 29, 33, 47, 64, 79, 80, 130):
        x = normal(n, 549, dtype=dtype)
        np.testing.assert_allclose(compiled(x), f(x.astype(float)), atol=2e4 * np.finfo(dtype).eps)
    assert "flipped_" in compiled.explain(x).loops


@pytest.mark.parametrize(
    ("stored", "columns"),
    [(np.float32, 1201), (np.float64, 768), (td.bfloat16, 851), (np.int8, 397)],
)
def test_weights_with_dense_rows_are_read_in_tiles(stored, columns, monkeypatch):
    """Small integers make every sum exact."""
    machine = target.host().machine._replace(vector_bytes=64, l2_bytes=1 << 19)
    other = target.host()._replace(machine=machine)
    monkeypatch.setattr(backend, "host", lambda: other)
    dtype, rng = np.float64 if stored is np.float64 else np.float32, np.random.default_rng(0)
    u, w = (rng.integers(-3, 4, (2, 549, columns + 5)).astype(stored))[:, :, 2:-3]

    def f(x, u, w):
        return x @ u - np.maximum(x[:, 9:] @ w[9:], 0)

    compiled = td.jit(f, shapes={"x": "n 549"})
    for n in (0, 1, 12, 13, 15, 16, 17, 28, 29, 31, 32, 33, 48, 61, 64, 96, 128, 130):
        x = rng.integers(-3, 4, (n, 549)).astype(dtype)
        np.testing.assert_array_equal(compiled(x, u, w), f(x, u.astype(dtype), w.astype(dtype)))
    assert "flipped_rows" in compiled.explain(x, u, w).loops
    x = x[:64].reshape(2, 32, 549)
    np.testing.assert_array_equal(td.jit(np.matmul)(x, u), x @ u.astype(dtype))
