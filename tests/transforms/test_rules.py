"""The rules of single primitives, against JAX."""

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
import scipy.special
from support import assert_same, normal

import treadle as td
from treadle.graph import ops
from treadle.graph.elementwise import KINDS
from treadle.graph.ir import PRIMITIVES
from treadle.transforms import custom, partials, rows, rules


@pytest.fixture(autouse=True)
def _jax_in_double_precision():
    with jax.enable_x64(True):
        yield


NO_FLOAT_FROM_FLOAT = {
    ops.SIZE, ops.IOTA, ops.EMPTY, ops.CHECK, ops.REQUIRE, ops.eq, ops.ne, ops.lt, ops.le,
}  # fmt: skip
# These leave the graph: a derivative through one is an error, and a batch is a loop over rows.
OUTSIDE = {ops.CALLBACK, ops.LAPACK, PRIMITIVES["draw"]}
BLOCKS = {ops.LOOP, ops.COND, custom.WITH_PULLBACK}


def needs_rules(op):
    """A composite has its definition, and the scheduler's primitives come after all transforms."""
    is_late = op.infer.__module__.startswith("treadle.lower") or op is ops.ROUTINE
    return op.expand is None and op not in OUTSIDE and not is_late


@pytest.mark.parametrize("name", [name for name, op in PRIMITIVES.items() if needs_rules(op)])
def test_every_primitive_has_its_rules(name):
    op = PRIMITIVES[name]
    on_integers = name in KINDS and set(KINDS[name]).isdisjoint("fc")
    needs_none = on_integers or op in NO_FLOAT_FROM_FLOAT or op in partials.FLAT
    assert needs_none or op in BLOCKS or op in partials.PARTIALS or op in rules.JVPS
    assert op.elementwise or op in rows.BUILT_IN or op in rules.TAKE_LEADING_AXES


UNARY = [
    "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "arcsin",
    "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arctanh", "negative", "abs", "square",
    "conj", "real", "imag",
]  # fmt: skip
BINARY = ["add", "subtract", "multiply", "divide", "power"]
REAL_BINARY = [
    "maximum", "minimum", "hypot", "arctan2", "mod", "fmod", "copysign", "floor_divide", "logaddexp"
]  # fmt: skip


def everything(xp, special, x, y):
    results = [getattr(xp, name)(x) for name in UNARY] + [xp.arccosh(x + 2), x**2.5, 2.0**y]
    results += [getattr(xp, name)(x, y) for name in BINARY]
    if x.dtype.kind == "f":
        results += [getattr(xp, name)(x, y) for name in REAL_BINARY]
        results += [xp.cbrt(y), xp.floor(y) * x, xp.where(y > 0, x, y), x.astype(np.float32)]
        results += [
            special.erf(y),
            special.erfc(y),
            special.gammaln(x * 30),
            special.gammaln(y * 3),
        ]
    return xp.stack([r.astype(x.dtype) for r in results])


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_elementwise_rules_agree_with_jax(dtype):
    x, y = np.linspace(0.1, 0.9, 7).astype(dtype), normal(7).astype(dtype)
    if dtype is np.complex128:
        x, y = x + 0.3j * normal(7, seed=1), y + 1j * normal(7, seed=2)

    def derivatives(lib, xp, special, x, y):
        def f(x, y):
            return everything(xp, special, x, y)

        def each_row(x, y):  # One cotangent for each function, so that no two errors cancel.
            out, pull = lib.vjp(f, x, y)
            picks = np.eye(out.shape[0])[:, :, None] * y[::-1]
            return lib.vmap(pull)(picks)

        return lib.jvp(f, (x, y), (y, x))[1], each_row(x, y)

    ours = td.jit(lambda x, y: derivatives(td, np, scipy.special, x, y), backend="reference")(x, y)
    theirs = jax.jit(lambda x, y: derivatives(jax, jnp, jax.scipy.special, x, y))(x, y)
    for got, want in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12)


def test_ties_and_kinks_follow_jax():
    def f(xp, x):
        parts = [xp.abs(x), xp.maximum(x, 0), xp.minimum(x, x[::-1]), xp.clip(x, 0, 2), x**2.0]
        # JAX's slope of `hypot` at the origin is 0.5 in 0.10, and NaN in 0.12.
        parts += [np.hypot(x, x[0] * 0) if xp is np else jnp.where(x == 0, x / 2, abs(x))]
        parts += [x.max() * x, x.min() + x, xp.abs(x) ** (x + 3)]
        return sum((k + 1.5) * part.sum() for k, part in enumerate(parts))

    x = np.array([0.0, 2, -1, 2, -1, 2, 0])
    assert_same(
        td.grad(lambda x: f(np, x))(x), np.asarray(jax.jit(jax.grad(lambda x: f(jnp, x)))(x))
    )


def test_tied_scattered_maxima_share_the_gradient():
    def f(x, new):
        np.maximum.at(x, np.array([0, 0, 1]), new)
        return x.sum()

    got = td.grad(f, (0, 1))(np.array([2.0, 5.0]), np.array([2.0, 2.0, 1.0]))
    assert_same(got, (np.array([1 / 3, 1]), np.array([1 / 3, 1 / 3, 0])))


@pytest.mark.parametrize("seed", range(2))
def test_random_recurrences_agree_with_jax(seed):
    """First and second order, `vmap(grad)` and `grad(vmap)`, on a scan of random steps."""
    rng = np.random.default_rng(seed)
    script = [(op, *rng.integers(100, size=2)) for op in rng.permutation(range(seed, 8, 2))]

    def results(lib, lax, xp, w, xs):
        def step(w, h, x):
            made = [h, x]
            for op, i, j in script:
                a, b = made[i % len(made)], made[j % len(made)]
                choices = [
                    lambda a, b: xp.tanh(a @ w + b),
                    lambda a, b: a * xp.sin(b),
                    lambda a, b: xp.concatenate([a[1:], b[:1]]),
                    lambda a, b: a - xp.log(xp.exp(b - b.max()).sum()) - b.max(),
                    lambda a, b: lax.cond(a[0] > b[1], lambda: w @ xp.cos(a), lambda: b[::-1]),
                    lambda a, b: lax.fori_loop(0, 2, lambda k, v: xp.sin(v * b[k]), a),
                    lambda a, b: a[xp.argsort(b)] / (1 + b * b),
                    lambda a, b: xp.where(a > 0, xp.cumsum(b), a.mean()),
                ]
                made.append(choices[op](a, b))
            return xp.tanh(sum(made[2:])), made[-1]

        def loss(w, x):
            return (lax.scan(lambda h, x: step(w, h, x), x[0], x, reverse=seed == 1)[1] ** 2).sum()

        gradient = lib.grad(loss)
        each = lib.vmap(gradient, (None, 0))(w, xs)
        total = lib.grad(lambda w: lib.vmap(loss, (None, 0))(w, xs).sum())(w)
        return each, total, lib.jvp(lambda w: gradient(w, xs[0]), (w,), (w.T,))[1]

    w, xs = normal(4, 4, seed=seed) / 2, normal(3, 5, 4, seed=seed + 1)
    want = jax.jit(lambda w, xs: results(jax, jax.lax, jnp, w, xs))(w, xs)
    got = td.jit(lambda w, xs: results(td, td, np, w, xs))(w, xs)
    assert_same(got, tuple(map(np.asarray, want)), 1e-10)
