"""What the table cannot say: views, errors, Treadle's own functions, and known faults of others."""

import itertools

import jax
import numpy as np
import opt_einsum.testing
import pytest
import torch
from support import agrees, assert_same, normal

import treadle as td
from treadle.library.algebra import contraction

VIEWS = [
    np.ravel, np.transpose, np.flip, np.fliplr, np.rot90, np.atleast_3d, np.asarray, np.real,
    np.ascontiguousarray, np.squeeze, lambda x: np.split(x, 2)[1], lambda x: np.unstack(x)[0],
    lambda x: np.einsum("ij->ji", x), lambda x: x.view(np.int64), lambda x: x.conj(),
    lambda x: np.diff(x, 0), lambda x: x.astype(x.dtype, copy=False), lambda x: np.rollaxis(x, 1),
]  # fmt: skip
COPIES = [
    np.copy, np.array, np.sort, np.round, np.positive, np.conj, np.nan_to_num, np.block, np.fix,
    lambda x: x.flatten(), lambda x: x.T.ravel(), lambda x: np.tile(x, 1), lambda x: np.pad(x, 0),
    lambda x: np.roll(x, 0), lambda x: np.concatenate([x]), lambda x: np.repeat(x, 1, 0),
    lambda x: x.clip(), lambda x: x.sum(()), lambda x: np.take(x, [0, 1], 0), lambda x: x**1,
    lambda x: np.ascontiguousarray(x.T), lambda x: np.meshgrid(x[0])[0], lambda x: x.flat[:],
]  # fmt: skip


@pytest.mark.parametrize("make", VIEWS + COPIES)
def test_a_write_reaches_the_original_exactly_when_it_does_in_numpy(make):
    def both_ways(x):
        made = make(x)
        x[0] += 1
        seen = made.copy()
        made[...] = 7
        return seen, x

    agrees(both_ways, normal(2, 3), backend="reference")


def test_the_parts_of_a_complex_array_are_views_in_a_loop_too():
    def rotate(z, n):
        re = z.real
        for k in range(n):
            z *= 1j
            re[k] += 1
            z.imag *= 2
        return re

    agrees(rotate, normal(4) + 1j, 3)


def test_out():
    def fill(x, a, b):
        np.cumsum(x, axis=0, out=a)
        np.dot(x[0], x.T, out=b)
        np.max(a, axis=0, out=a[0])
        np.divmod(x[0], 2, out=(x[1], None))
        return np.clip(x, 0, 1, out=x)

    agrees(fill, normal(2, 3), np.zeros((2, 3)), np.zeros(2))


def test_joining_a_list_that_grows_at_run_time():
    def collect(xs):
        rows = []
        for x in xs:
            if x[0] > 0:
                rows.append(x * 2)
        return np.stack(rows, 1), np.concatenate(rows), np.vstack(rows), np.mean(rows, axis=0)

    agrees(collect, normal(9, 2))


def test_sizes_from_data():
    def describe(x):
        kept = x[x > 0]
        both = np.outer(kept, kept)
        steps = np.diff(np.sort(kept))
        return np.median(kept), np.trace(both), np.convolve(steps, [1, 2]), np.roll(kept, 2)

    compiled = agrees(describe, normal(20))
    assert_same(compiled(normal(20, seed=1)), describe(normal(20, seed=1)))
    assert compiled.compile_count == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: np.concatenate([x, x.T]), td.ShapeError, "must agree"),
        (lambda x: np.dot(x, x), td.ShapeError, r"\(2, 3\) and \(2, 3\)"),
        (lambda x: np.einsum("ij,ij", x, x.T), td.ShapeError, "broadcast"),
        (lambda x: np.einsum("ij->ik", x), ValueError, "appear in an operand"),
        (lambda x: np.einsum("ii", x), td.ShapeError, "one size"),
        (lambda x: np.max(x[:0]), ValueError, "zero-size"),
        (lambda x: np.take(x, [9]), IndexError, "index 9 is out of bounds"),
        (lambda x: np.pad(x, -1), ValueError, "td.pad"),
        (lambda x: np.pad(x, 1, "edge", constant_values=1), ValueError, "does not take"),
        (lambda x: td.pad(x, (-2, -2)), ValueError, "crop more"),
        (lambda x: td.pad(x, (0, 0, -1)), ValueError, "interior"),
        (lambda x: td.pad(x, [1, 1, 1, 1]), ValueError, "pad needs"),
        (lambda x: td.pad(x, 1, value=x), ValueError, "must be a scalar"),
        (lambda x: td.indexed_put(x, [[0, 3]], 1), IndexError, "axis 1 with size 3"),
        (lambda x: td.indexed_put(x, [[0, 0, 0]], 1), ValueError, "rows of 3 indices"),
        (lambda x: td.indexed_add(x, [[0.0, 1.0]], 1), TypeError, "must be integers"),
        (lambda x: np.quantile(x, x[0, 0] + 2), ValueError, "between 0 and 1"),
        (lambda x: np.bincount(-x[0].astype(int)), ValueError, "negative"),
        (lambda x: np.repeat(x[0], -x[0].astype(int)), ValueError, "negative"),
        (lambda x: np.histogram(x * np.nan), ValueError, "finite"),
        (lambda x: np.searchsorted(x[0], 1, "up"), ValueError, "side must be one of"),
        (lambda x: np.clip(x.astype(np.int8), 300, None), OverflowError, "300"),
        (lambda x: np.array([x[0, 0], len(x) * 150], np.uint8), OverflowError, "300"),
        (lambda x: np.place(x * 2, x > 0, []), ValueError, "no values"),
        (lambda x: np.add(x, 1, out=x.astype(int)), TypeError, "cannot cast"),
    ],
)
def test_errors_name_the_cause_and_the_line(call, error, message):
    with pytest.raises(error, match=rf"(?s){message}.*edges\.py:\d+"):
        td.jit(call)(np.ones((2, 3)))


def overwritten(x, made):
    made[...] = 7
    return x


# Each takes floats `x[3, 4]` and bytes `u`, which are 200, 0 and 3.
CORNERS = {
    "an unsigned diagonal": lambda x, u: (np.triu(x, u[1]), np.triu_indices(3, u[1])),
    "an unsigned window length": lambda x, u: np.hanning(u[2]),
    "an unsigned spacing": lambda x, u: np.gradient(x, u[0], axis=1, edge_order=2),
    "a wider output": lambda x, u: (
        np.prod(u.astype(int) * 10**9 + 1, out=np.zeros(())),
        np.cumprod(u.astype(int) * 10**9 + 1, out=np.zeros(3)),
    ),
    "a narrower output": lambda x, u: np.add.reduce(x * 3, out=np.zeros(4, int)),
    "a variance in another type": lambda x, u: (
        np.var(x * 5, dtype=int),
        np.var(x[0] + 1j * x[1], dtype=float),
    ),
    "bools for weights": lambda x, u: np.histogram(u, 3, weights=u > 0),
    "Python numbers in a flat join": lambda x, u: (np.concatenate([u, 2], None), np.append(u, 2)),
    "items that promotion would round": lambda x, u: np.array([x[0, 0], 2**60 + 1], np.int64),
    "axes in a range or an array": lambda x, u: (
        np.moveaxis(x, range(2), np.array([1, 0])),
        np.flip(x, range(2)),
        np.tensordot(x, x, np.array([[0], [0]])),
    ),
    "comparing with None": lambda x, u: (x == None, x != None),  # noqa: E711
    "flat as an array": lambda x, u: (x.flat > 0, np.sum(x.T.flat), np.exp(x.flat)),
    "item of a tuple": lambda x, u: x.item((1, 2)),
    "leading ones in copyto": lambda x, u: np.copyto(x[0], x[1:2]),
    "no values": lambda x, u: (np.putmask(x, x > 0, []), np.place(x, x > 9, x[x > 9])),
    "a copy for C order": lambda x, u: overwritten(x, x.T.astype(float, "C", copy=False)),
    "a copy for Fortran order": lambda x, u: overwritten(x, np.asfortranarray(x[::2].T)),
    "no copy for Fortran order": lambda x, u: overwritten(x, np.asfortranarray(x.T)),
    "no copy for a first power": lambda x, u: overwritten(x, np.linalg.matrix_power(x[:, :3], 1)),
    "the type of vectorize": lambda x, u: np.vectorize(lambda a: (a * 2, a > 0))(x.astype("f4")),
}


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("name", CORNERS)
def test_corners(name):
    agrees(CORNERS[name], normal(3, 4), np.array([200, 0, 3], np.uint8), backend="reference")


def test_gradients_through_the_parts_of_numbers():
    assert td.grad(lambda v: np.modf(v)[0].sum())(np.array([-2, 0, 1.5, 3])).tolist() == [1] * 4
    assert td.grad(lambda v: np.ldexp(v, 3).sum())(np.array([-0.0, 0, 1])).tolist() == [8] * 3
    assert td.grad(lambda v: abs(v.view(complex)).sum())(np.array([3.0, 4])).tolist() == [0.6, 0.8]
    assert td.grad(lambda v: (v * (1 + 2j)).view(float).sum())(np.ones(2)).tolist() == [3, 3]


def test_clip_with_nan_and_infinite_bounds():
    x = np.array([-2, 0.5, np.nan, np.inf])
    for low, high in [(-np.inf, np.inf), (0, 1), (np.nan, 1), (0, np.nan), (np.inf, np.inf)]:
        agrees(lambda x, a, b: np.clip(x, a, b), x, float(low), float(high))


def test_a_power_of_a_half_is_a_root_only_where_numpy_takes_one():
    def powers(x):
        found = x**0.5, x ** np.full_like(x, 0.5), x[0] ** 0.5, x[1] ** 0.5
        return found, [np.signbit(y) & (y == 0) for y in found]

    with np.errstate(invalid="ignore"):
        agrees(powers, np.array([-np.inf, -0.0, 4]))


def test_pad_with_negative_and_interior_widths_agrees_with_jax():
    x = normal(3, 4, dtype=np.float32)
    compiled = td.jit(lambda x, widths: td.pad(x, widths, value=-1))
    for widths in itertools.product([(1, 2, 0), (-1, 1, 2), (-4, 3, 0)], [(0, -2, 1), (2, -5, 0)]):
        assert_same(compiled(x, widths), np.asarray(jax.lax.pad(x, np.float32(-1), widths)))
    assert compiled.compile_count == 1
    assert td.pad(np.ones((0, 1)), (1, 1, 3)).shape == (2, 3)


def test_pad_crops_what_another_mode_has_extended():
    assert td.pad(np.arange(4), (-1, 2), "reflect").tolist() == [1, 2, 3, 2, 1]


@pytest.mark.parametrize("value", [torch.tensor(5.0), jax.numpy.asarray(5), np.array(5, np.int8)])
def test_pad_with_a_value_from_another_library(value):
    assert np.asarray(td.pad(np.ones(1), 1, value=value)).tolist() == [5, 1, 5]
    assert td.jit(lambda x: np.pad(x, 1, constant_values=value))(np.ones(1)).tolist() == [5, 1, 5]


def test_the_last_duplicate_wins_and_gets_the_gradient():
    x, indices = np.zeros((2, 2)), np.array([[0, 1], [1, -2], [0, 1]])
    values = np.array([1.0, 2, 3])
    assert td.indexed_put(x, indices, values).tolist() == [[0, 3], [2, 0]]
    assert td.indexed_add(x, indices, values).tolist() == [[0, 4], [2, 0]]
    assert not x.any()
    gradients = td.grad(lambda x, v: td.indexed_put(x, indices, v).sum(), (0, 1))(x, values)
    assert [g.tolist() for g in gradients] == [[[1, 0], [0, 1]], [0, 1, 1]]
    many = np.zeros((200_000, 1), int)
    assert td.indexed_put(np.zeros(1), many, np.arange(200_000.0)) == 199_999


def test_short_rows_of_indices_address_slices():
    x = np.zeros((2, 3))
    assert td.indexed_put(x, [[1]], [[1, 2, 3]]).tolist() == [[0, 0, 0], [1, 2, 3]]
    assert td.indexed_add(x, [[2], [2]], [1, 2], axes=[1]).tolist() == [[0, 0, 2], [0, 0, 4]]


def test_gradients_at_awkward_points():
    nested = td.grad(lambda v: np.logaddexp(np.logaddexp(v[0], v[1]), v[2]))
    assert nested(np.array([-np.inf, -np.inf, 1])).tolist() == [0, 0, 1]
    assert td.grad(lambda v: np.logaddexp(*v))(np.ones(2)).tolist() == [0.5, 0.5]
    assert td.grad(lambda v: np.logaddexp.reduce(v))(np.ones(4)).tolist() == [0.25] * 4
    assert td.grad(lambda v: np.cumprod(v).sum())(np.array([2.0, 0, 3])).tolist() == [1, 8, 0]
    assert td.grad(lambda v: np.nanmean(v))(np.array([1, np.nan, 2])).tolist() == [0.5, 0, 0.5]
    assert td.grad(lambda v: np.sinc(v))(0.0) == 0
    at_knots = td.grad(lambda x: np.interp(x, [0, 1, 2], [0, 3, 4]).sum())
    assert at_knots(np.array([-1, 0.5, 1, 3])).tolist() == [0, 3, 1, 0]


def test_round_gives_the_nearest_float_to_the_decimal():
    x = np.random.default_rng(0).uniform(-100, 100, 1000)
    np.testing.assert_array_equal(td.jit(lambda x: np.round(x, 2))(x), np.round(x, 2))


def test_small_arrays_joined_out_of_order_in_a_loop():
    def total(row):
        x, u = row
        rolls = [np.roll(x, 1), np.roll(x, -1, 1), np.roll(x, (2, -7), (0, 1)), np.roll(u, 3)]
        return sum(np.nansum(np.cos(y.ravel() + 1)) for y in [*rolls, np.roll(x, 3, (0, 1))])

    rows = [normal(2, 3, 5), normal(2, 5)]
    assert_same(td.map(total, rows), np.array([total(row) for row in zip(*rows)]))


def test_a_long_chain_of_convolutions():
    def smooth(x, taps):
        for mode in ["valid"] * 8 + ["full", "same"] * 4:
            x = np.convolve(x, taps, mode)
        return x

    agrees(smooth, normal(60), normal(3), dynamic=True, backend="reference")


def test_a_float32_variance_does_not_cancel():
    assert td.jit(np.var)(np.array([10000, 10001, 10002], np.float32)) == np.float32(2 / 3)


def multiplications(order, inputs, result, size):
    """The cost of a plan, and the operands in it."""
    if isinstance(order, int):
        return 0, {order}
    (p, left), (q, right) = (multiplications(part, inputs, result, size) for part in order)

    def kept(group):
        others = "".join(term for k, term in enumerate(inputs) if k not in group) + result
        return {label for k in group for label in inputs[k] if label in others}

    return p + q + np.prod([size[k] for k in kept(left) | kept(right)]), left | right


@pytest.mark.parametrize("seed", range(10))
def test_einsum_finds_an_order_as_cheap_as_opt_einsum(seed):
    equation, shapes, size = opt_einsum.testing.rand_equation(
        5, 3, 1, seed=seed, return_size_dict=True
    )
    left, result = equation.split("->")
    inputs, theirs = left.split(","), list(range(5))
    for pair in opt_einsum.contract_path(equation, *shapes, shapes=True, optimize="optimal")[0]:
        theirs.append(tuple(theirs.pop(k) for k in sorted(pair, reverse=True)))
    ours = contraction.plan(inputs, result, size)
    costs = [multiplications(order, inputs, result, size)[0] for order in (ours, theirs[0])]
    assert costs[0] <= costs[1]
    agrees(lambda *xs: np.einsum(equation, *xs, optimize=True), *(normal(*s) for s in shapes))


def test_einsum_of_a_long_chain_ends_with_no_large_product():
    def chain(m, v):
        return np.einsum("ab,bc,cd,de,ef,fg,gh,hi,i->a", *[m] * 8, v, optimize=True)

    m, v = normal(50, 50), normal(50)
    assert agrees(chain, m, v, optimize=False).explain(m, v).flops < 2 * 9 * 50**2


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32, np.complex64])
def test_the_operator_squares_in_numpys_dtype(dtype):
    agrees(lambda x: (x**2, x[0] ** 2, np.power(x, 2), x[0, ...] ** 2), np.arange(4).astype(dtype))


def test_fromiter_stops_at_its_count():
    agrees(lambda x: np.fromiter((2 * item for item in x), np.float32, count=3), np.arange(5.0))


@pytest.mark.parametrize("mode", ["raise", "wrap", "clip"])
@pytest.mark.parametrize("index", [5, [5, -7]])
def test_take_looks_at_no_index_if_there_are_no_rows(mode, index):
    def take(x, index):
        return np.take(x, index, 1, mode=mode)

    compiled, index = td.jit(take, dynamic=True), np.array(index)
    for x in (np.arange(16.0).reshape(2, 8), np.ones((0, 3)), np.ones((0, 0))):
        np.testing.assert_array_equal(compiled(x, index), take(x, index), strict=True)
    with pytest.raises(IndexError):
        compiled(np.ones((2, 0)), index)
