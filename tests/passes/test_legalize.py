"""Complex numbers and halves, as the real and integer operations that native code runs."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, normal

import treadle as td
from treadle.graph import ops
from treadle.graph.build import building
from treadle.graph.interpret import interpret
from treadle.graph.ir import Value
from treadle.graph.verify import verify
from treadle.passes.legalize import legalize
from treadle.passes.legalize.common import restored, stored

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = [np.dtype(np.float16), BFLOAT16]
COMPLEXES = [np.dtype(np.complex64), np.dtype(np.complex128)]


def is_exotic(dtype):
    return dtype in HALVES + COMPLEXES


def graph_of(build, *arrays):
    with building([Value(x.dtype, x.shape) for x in arrays], alone=True) as graph:
        graph.results = list(build(*graph.inputs))
    return graph


def run_legalized(graph, *arrays):
    legal = legalize(graph)
    verify(legal)
    assert not any(is_exotic(x.dtype) for n in legal.walk() for x in (*n.inputs, *n.outputs))
    results = interpret(legal, [stored(x, x.dtype) if is_exotic(x.dtype) else x for x in arrays])
    return [
        restored(y, x.dtype) if is_exotic(x.dtype) else y for x, y in zip(graph.results, results)
    ]


def sample(*shape, dtype, seed=0):
    real = normal(*shape, seed=seed)
    return (real + 1j * normal(*shape, seed=seed + 5) if dtype.kind == "c" else real).astype(dtype)


def assert_same_bits(got, want):
    assert got.dtype == want.dtype
    differ = got.view(np.uint16) != want.view(np.uint16)
    assert not (differ & ~(np.isnan(got) & np.isnan(want))).any()


def test_a_graph_without_such_types_is_left_alone():
    graph = graph_of(lambda x: [ops.exp(x)], normal(3))
    assert legalize(graph) is graph


@pytest.mark.parametrize("dtype", HALVES)
@np.errstate(all="ignore")
def test_every_half_converts_and_rounds_as_numpy_does(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float64)
    ties = (wide + np.roll(wide, 1)) / 2
    around = np.concatenate(
        [ties, ties * (1 + 1e-12), ties * (1 - 1e-12), [65519, 65520, 1e300, 1e-300]]
    )
    whole = np.arange(-70000, 70000, 7)

    def convert(every, around, whole):
        rounded = [x.astype(dtype) for x in (around, around.astype(np.float32), whole)]
        return every.astype(np.float32), *rounded, every * every[::-1] + every, np.sqrt(every)

    got, want = td.jit(convert)(every, around, whole), convert(every, around, whole)
    np.testing.assert_array_equal(got[0], want[0], strict=True)
    for a, b in zip(got[1:], want[1:]):
        assert_same_bits(a, b)


@pytest.mark.parametrize("source", [np.int32, np.int64, np.uint64])
def test_large_ints_round_to_bfloat16_as_they_do_in_numpy(source):
    bits = np.iinfo(source).max.bit_length()
    near_ties = [
        2**k + 2 ** (k - 8) * odd + d for k in range(9, bits) for odd in (1, 3) for d in (-1, 0, 1)
    ]
    ints = np.array(near_ties, source)
    ints = np.r_[ints, -ints]
    assert_same_bits(td.jit(lambda x: x.astype(HALVES[1]))(ints), ints.astype(HALVES[1]))


@pytest.mark.parametrize("dtype", HALVES)
def test_sums_and_products_of_halves_round_once(dtype):
    ones = np.ones(5000, dtype)
    total, dot = td.jit(lambda x: (x.sum(), np.dot(x, x)))(ones)
    assert total == dot == dtype.type(5000)


EDGES = [0.0, 1e-40, 1e-20, 0.5, 1.0, 2.0, 30.0, 89.0, 1e20, 3e38, np.inf]
FUNCTIONS = """sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh
arcsin arccos arctan arcsinh arccosh arctanh absolute"""


def grid(numbers, dtype):
    parts = [sign * x for x in numbers for sign in (1, -1)] + [np.nan]
    return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)


def assert_close_with_special_values(got, want, inputs, ulps=8):
    """Close as complex numbers, and with the same NaNs, infinities and signs in each part."""
    limits = np.finfo(want.dtype)
    scale = np.max([np.where(np.isfinite(x), abs(x), 0) for x in (want.real, want.imag)], 0)
    unsigned = np.isnan(want) | np.isnan(inputs).any(0)  # C leaves these signs open.
    for a, b in [(got.real, want.real), (got.imag, want.imag)]:
        a, b = np.where(unsigned, abs(a), a), np.where(unsigned, abs(b), b)
        close = (abs(a - b) <= ulps * (limits.eps * scale + limits.smallest_subnormal)) | (a == b)
        wrong = ~(close & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b))
        assert not wrong.any(), list(zip(*(x[wrong][:5] for x in (*inputs, got, want))))


@pytest.mark.parametrize("dtype", COMPLEXES)
@pytest.mark.parametrize("name", FUNCTIONS.split())
@np.errstate(all="ignore")
def test_complex_functions(name, dtype):
    extremes = [5e-324, 1e-200, 710.0, 1e200, 1.7e308] if dtype == np.complex128 else []
    z = np.concatenate([grid(EDGES + extremes, dtype), 3 * sample(300, dtype=dtype)])
    function = getattr(np, name)
    # A fused multiply-add keeps the sign of a product that underflows, which NumPy's expm1 loses.
    compiled = td.jit(lambda z: function(z), exact=name == "expm1")
    assert_close_with_special_values(compiled(z), function(z), [z])


@pytest.mark.parametrize("dtype", COMPLEXES)
@np.errstate(all="ignore")
def test_complex_arithmetic(dtype):
    a, b = (x.ravel() for x in np.meshgrid(*[grid([0.0, 0.5, 3.0, np.inf], dtype)] * 2))
    product, quotient, power = td.jit(lambda a, b: (a * b, a / b, a**b))(a, b)
    assert_close_with_special_values(product, a * b, [a, b])
    assert_close_with_special_values(quotient, a / b, [a, b])
    finite = np.isfinite(a) & np.isfinite(b)
    np.testing.assert_allclose(power[finite], (a**b)[finite], 100 * np.finfo(dtype).eps)
    whole = np.arange(-9, 10).astype(dtype)
    np.testing.assert_array_equal(td.jit(lambda n: (1 + 1j) ** n)(whole), (1 + 1j) ** whole)


def everything(x, k):
    """Every kind of node that is not arithmetic."""
    out = td.empty_like(x)
    out[...] = x[::-1]
    out[k] = x[:3] * 2
    carry, ys = td.scan(lambda c, row: (c * 0.5 + row, c), td.zeros_like(x[0]), x, reverse=True)
    grown = td.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + s[1]), (0, x[0, 0]))[1]
    chosen = td.cond(k[0] > 0, lambda: x[x[:, 0] != x[1, 0]], lambda: -x[: k[1]])
    joined = td.concat([td.where(x == x[0], x, 1), x.T.reshape(x.shape)])
    sums = x.sum(0), x.prod(1), td.cumsum(x, 0), td.matmul(x, x.T)
    return out, carry, ys, grown, chosen, joined, sums, x.astype(bool), x.astype(np.complex64)


@pytest.mark.parametrize("dtype", HALVES + COMPLEXES)
def test_every_dtype_in_control_flow_and_indexing(dtype):
    x, k = sample(5, 4, dtype=dtype), np.array([3, 1, 4])
    want = td.jit(everything, backend="reference")(x, k)
    got = td.jit(everything, dynamic=True)(x, k)
    for a, b in zip(*(td.tracing.trees.flatten(tree)[0] for tree in (got, want))):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert_same(a.astype(complex), b.astype(complex), 4 * float(ml_dtypes.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", HALVES + COMPLEXES)
def test_accumulating_writes_touch_only_their_elements(dtype):
    def build(x, new, k):
        window = ops.unview(ops.narrow(x, 0, 2, 4))[1]
        scatters = [ops.scatter(x, new, [k], how) for how in ("add", "mul")]
        return [ops.update(x, new, window, "add"), *scatters]

    arrays = sample(50, dtype=dtype), sample(4, dtype=dtype, seed=1), np.array([7, 1, 7, 7])
    graph = graph_of(build, *arrays)
    for got, want in zip(run_legalized(graph, *arrays), interpret(graph, arrays)):
        assert_same(got.astype(complex), want.astype(complex), 1e-6)
    assert not any(n.op.elementwise and n.output.shape == (50,) for n in legalize(graph).walk())


@pytest.mark.parametrize("dtype", HALVES + COMPLEXES)
def test_python_still_sees_the_original_types(dtype):
    def build(x, scalar):
        results = ops.callback(lambda x, s: [x * s, s], [x, scalar], [(dtype, (3,)), (dtype, ())])
        ops.check(ops.ne(scalar, 3), ops.Failure(ValueError, "got {}"), scalar)
        return results

    x, two = sample(3, dtype=dtype), np.array(2, dtype)
    product, same = run_legalized(graph_of(build, x, two), x, two)
    assert (product == x * two).all() and same == two and same.shape == ()
    with pytest.raises(ValueError) as raised:
        run_legalized(graph_of(build, x, two), x, np.array(3, dtype))
    assert str(raised.value).startswith(f"got {dtype.type(3)}\n")
