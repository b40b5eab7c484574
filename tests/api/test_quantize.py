"""`td.quantize`, against NumPy on the matrix that it stands for."""

import copy
import pickle

import numpy as np
import pytest

import treadle as td


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_product(got, a, b, steps=0):
    """`steps` is how many there are up to the largest element of `a`, if that is rounded."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    bound = 2e-6 * (abs(a) @ abs(b)) + 1e-30
    if steps:
        bound = bound + abs(a).max(-1, keepdims=True, initial=0) / (2 * steps) * abs(b).sum(0)
    assert got.dtype == np.float32
    np.testing.assert_array_less(abs(got - a @ b), bound)


def is_read_as_stored(f, *args):
    """Decoding a whole matrix is a kernel with five axes."""
    report = f.explain(*args)
    return "_q" in report.loops and all(k.shape.count(",") < 4 for k in report.kernels)


@pytest.mark.parametrize("group", [4, 32, 1000])
def test_each_element_is_within_half_a_step_at_8_bits(group):
    w = normal(37, 70) * 10.0 ** np.arange(-18, 19, dtype=np.float32)[:, None]
    w[3] = 0
    got = np.asarray(td.quantize(w, group=group))
    for k in range(0, 70, group):
        step = abs(w[:, k : k + group]).max(1, keepdims=True) / 127 * (1 + 2**-7)
        assert (abs(got - w)[:, k : k + group] <= step * 0.5001).all()


def test_4_bits_beat_the_plain_choice_of_scale():
    w = normal(64, 256)
    got, groups = np.asarray(td.quantize(w, 4)).reshape(64, 8, 32), w.reshape(64, 8, 32)
    assert max(len(set(group)) for row in got for group in row) <= 16
    step = abs(groups).max(-1, keepdims=True) / 7
    assert ((got - groups) ** 2).mean() < 0.8 * (
        (np.rint(groups / step) * step - groups) ** 2
    ).mean()
    assert (td.quantize(w, 4).nbytes, td.quantize(w).nbytes) == (w.size * 4.5 / 8, w.size * 8.5 / 8)


def test_it_stands_for_its_array_outside_a_compiled_function():
    q, x = td.quantize(normal(20, 12), 4), normal(3, 12)
    w = np.asarray(q)
    uses = [
        lambda m: x @ m.T,
        lambda m: m @ x.T,
        lambda m: 2 * m - m[3] + np.tanh(m),
        lambda m: m[[1, 1, 19], 2:].astype(np.float64),
        lambda m: np.concatenate([m, m]).sum(0) + m.mean(0),
        lambda m: np.array([len(m), *m.shape, m.size, m.ndim, *(row[0] for row in m)]),
        lambda m: td.matmul(m, x.T),
        lambda m: np.asarray(pickle.loads(pickle.dumps(copy.deepcopy(m)))),
    ]
    for use in uses:
        np.testing.assert_array_equal(use(q), use(w), strict=True)
    with pytest.raises(TypeError):
        q[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        q.T[0] = 1


@pytest.mark.parametrize("activations", [None, 8])
@pytest.mark.parametrize(("bits", "group"), [(8, 32), (4, 32), (4, 12), (4, 139)])
def test_any_number_of_rows(bits, group, activations):
    q = td.quantize(normal(291, 139), bits, group=group, activations=activations)
    f = td.jit(lambda x: x @ q.T, shapes={"x": "m 139"}, freeze=group == 32)
    for m in (1, 2, 3, 4, 5, 6, 8, 25, 100, 0):
        x = normal(m, 139, seed=m)
        assert_product(f(x), x, q.T, activations and 127)
    assert f.compile_count == 1 and is_read_as_stored(f, x)


@pytest.mark.parametrize(("bits", "group", "rows"), [(8, 32, 291), (4, 12, 4200)])
def test_a_sum_down_its_columns(bits, group, rows):
    q = td.quantize(normal(rows, 139), bits, group=group, activations=8)
    f, wide = td.jit(lambda x: x @ q[5:], shapes={"x": f"m {rows - 5}"}), q[5:]
    for m in (1, 2, 3, 8, 30, 0):
        x = normal(m, rows - 5, seed=m)
        assert_product(f(x), x, wide)
    assert f.compile_count == 1 and is_read_as_stored(f, x)


@pytest.mark.parametrize(("group", "most"), [(32, 127), (36, 1)])
def test_whole_numbers_that_need_no_rounding_give_exact_sums(group, most):
    chance = np.random.default_rng(0)
    w, x = chance.integers(-7, 8, (40, 3 * group)), chance.integers(-most, most, (7, 3 * group))
    w[:, ::group], x[:, 1::group] = -8, most
    q = td.quantize(w, 4, group=group, activations=8)
    np.testing.assert_allclose(td.jit(lambda x: x @ q.T)(np.float32(x)), x @ w.T, atol=1e-3)


@pytest.mark.parametrize(("bits", "group"), [(8, 4096), (4, 32)])
def test_integer_sums_do_not_overflow_and_keep_nan_in_its_row(bits, group):
    q = td.quantize(np.ones((20, 4096)), bits, group=group, activations=8)
    x = np.ones((5, 4096), np.float32) * np.float32([[-3], [0], [1e-30], [1], [1]])
    x[3, 7], x[4, 9] = np.nan, np.inf
    got = td.jit(lambda x: x @ q.T)(x)
    np.testing.assert_allclose(got[:3], x[:3] @ q.T, rtol=1e-5)
    assert np.isnan(got[3:]).all()


@pytest.mark.parametrize(
    ("bits", "backend"), [(8, "cpu"), (4, "cpu"), (4, "reference"), (4, "cuda-simulator")]
)
def test_it_stands_for_its_array_inside_one(bits, backend):
    q = td.quantize(normal(50, 44), bits, group=8)

    def uses(x, ids):
        total = np.zeros(44, np.float32)
        for k in ids:
            total = total + q[k] * q[k, 3]
        products = q @ x[0], q @ x.T, x[:, None] @ q[16:40].T, x @ q[3:].T, x @ q[:44]
        return total, q[ids], q.T[:, ids], q[:, 5], np.tanh(q).sum(1), q.shape, *products

    args = normal(3, 44), np.array([49, 0, -2])
    for got, wanted in zip(td.jit(uses, backend=backend)(*args), uses(*args), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def test_another_matrix_of_the_same_format_needs_no_compile():
    model, x = {"w": td.quantize(normal(32, 32))}, normal(2, 32)
    captured, passed = (
        td.jit(lambda x: x @ model["w"].T),
        td.jit(lambda x, w: x @ w.T, dynamic=True),
    )
    for seed, bits, rows, compiles in [(1, 8, 32, 1), (2, 8, 32, 1), (2, 4, 32, 2), (2, 4, 40, 3)]:
        q = model["w"] = td.quantize(normal(rows, 32, seed=seed), bits)
        assert_product(captured(x), x, q.T)
        assert_product(passed(x, q), x, q.T)
        assert captured.compile_count == passed.compile_count == compiles
    assert is_read_as_stored(passed, x, q)
    np.testing.assert_array_equal(td.jit(lambda w: w)(q), np.asarray(q))


def test_a_recurrence_reads_it_as_stored_and_has_a_gradient():
    def model(wx, wh, wg):
        def run(xs):
            h = np.zeros(48, np.float32)
            for x in xs:
                h = np.tanh(x @ wx.T + h @ wh.T) * (h @ wg.T + 1)
            return (h * h).sum()

        return run

    small = [td.quantize(normal(48, 48, seed=k) / 10) for k in range(3)]
    run, wide, xs = model(*small), model(*map(np.asarray, small)), normal(20, 48)
    f = td.jit(run)
    np.testing.assert_allclose(f(xs), wide(xs), rtol=1e-4)
    assert is_read_as_stored(f, xs)
    assert is_read_as_stored(td.jit(td.grad(run)), xs)
    np.testing.assert_allclose(td.grad(run)(xs), td.grad(wide)(xs), rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(td.vmap(run)(np.stack([xs, -xs])), [wide(xs), wide(-xs)], rtol=1e-4)


def test_a_saved_file_keeps_the_small_form(tmp_path):
    q, ids = td.quantize(normal(512, 256), 4, activations=8), np.array([3, 511])
    td.save(path := tmp_path / "small.safetensors", td.jit(lambda ids: q[ids] @ q.T), ids)
    assert path.stat().st_size < 1.2 * q.nbytes
    loaded = td.load(path)
    assert_product(loaded(ids), q[ids], q.T, steps=127)
    assert is_read_as_stored(loaded, ids)


def test_writing_to_it_is_refused():
    q = td.quantize(normal(4, 4))

    def write(x):
        q[0] = x

    with pytest.raises((td.TraceError, ValueError), match="read-only"):
        td.jit(write)(1.0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: td.quantize(np.ones(4)), td.ShapeError, "takes a matrix"),
        (lambda: td.quantize(np.ones((0, 4))), td.ShapeError, "with elements"),
        (lambda: td.quantize(np.ones((2, 2), complex)), TypeError, "real numbers"),
        (lambda: td.quantize([[1, np.nan]]), ValueError, "finite"),
        (lambda: td.quantize([[1, 1e300]]), ValueError, "finite"),
        (lambda: td.quantize(np.ones((2, 9)), 3), ValueError, "8 or 4"),
        (lambda: td.quantize(np.ones((2, 9)), group=6), ValueError, "multiple of 4"),
        (lambda: td.quantize(np.ones((2, 9)), activations=4), ValueError, "None or 8"),
        (lambda: td.quantize(np.ma.ones((2, 2))), td.UnsupportedError, "MaskedArray"),
        (lambda: td.jit(lambda w: td.quantize(w))(np.ones((2, 2))), td.UnsupportedError, "outside"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
