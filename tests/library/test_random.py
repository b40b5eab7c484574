"""`td.random` against JAX."""

import jax
import ml_dtypes
import numpy as np
import pytest
from support import assert_same, normal

import treadle as td
import treadle.random

F32 = np.float32
QUICKLY = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}


def draws_as_jax(draw, *args, tolerance=0, x64=False, **options):
    """`draw(random, key, *args)` gives the same under both libraries."""
    with jax.enable_x64(x64):
        theirs = jax.jit(lambda key: draw(jax.random, key, *args), compiler_options=QUICKLY)
        want = theirs(jax.random.PRNGKey(7))
        want = jax.tree.map(np.asarray, want)
    got = td.jit(lambda key, *args: draw(td.random, key, *args), **options)(td.random.key(7), *args)
    assert_same(got, want, tolerance)


@pytest.mark.parametrize("seed", [0, 42, -1, 2**32 - 1, np.int8(-3)])
def test_keys(seed):
    assert_same(td.random.key(seed), np.asarray(jax.random.PRNGKey(seed)))


def test_a_long_seed_keeps_its_high_word():
    assert td.random.key(2**40 + 5).tolist() == [256, 5]


def test_splitting_folding_and_bits():
    def draw(r, key):
        bits = [r.bits(key, (3, 11), dtype) for dtype in (np.uint8, np.uint32, np.uint64)]
        return r.split(key), r.split(key, (2, 3)), r.fold_in(key, 2**31 + 9), bits

    draws_as_jax(draw, x64=True)


def test_uniform_is_exact():
    def draw(r, key):
        halves = [r.uniform(key, (70,), t).astype(F32) for t in (np.float16, ml_dtypes.bfloat16)]
        return r.uniform(key), r.uniform(key, (0, 2)), halves

    draws_as_jax(draw)
    # Whether JAX rounds the scaling once or twice depends on its release. Ours is rounded once.
    low, high = F32(-0.3), np.array([1, 2.7, 1e3], F32)
    unit = np.asarray(jax.random.uniform(jax.random.PRNGKey(7), (99, 3)), np.float64)
    got = td.jit(lambda key: td.random.uniform(key, (99, 3), F32, low, high))(td.random.key(7))
    assert_same(got, (unit * (high - low) + low).astype(F32), 0)
    draws_as_jax(lambda r, key: r.uniform(key, (37,), np.float64), x64=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-6), (np.float64, 1e-12)])
def test_continuous_distributions(dtype, tolerance):
    def draw(r, key):
        named = [f(key, (2000,), dtype) for f in (r.normal, r.gumbel, r.exponential, r.laplace)]
        others = r.truncated_normal(key, -1, 2, (50,), dtype), r.gumbel(key, (9,), dtype, "high")
        return named, others, r.normal(key, (5,), np.result_type(dtype, np.complex64))

    if dtype == F32 and jax.__version_info__ >= (0, 11):
        tolerance *= 3  # Its normals' tails are that far from those of 0.10, which ours follow.
    draws_as_jax(draw, tolerance=tolerance, x64=dtype != F32)


def test_integers():
    def draw(r, key, high):
        return (
            r.randint(key, (40, 3), -5, high),
            r.randint(key, (40,), -(2**31), 2**31 - 1),
            r.randint(key, (40,), 0, 256, np.uint8),
            r.randint(key, (40,), -1000, 9, np.int8),
        )

    draws_as_jax(draw, np.array([-7, 10, 10**6], np.int32))

    def wide(r, key):
        return r.randint(key, (9,), -3, 10**12, np.int64), r.randint(key, (9,), 0, 2**32, np.uint32)

    draws_as_jax(wide, x64=True)


def test_bernoulli_and_categorical():
    def draw(r, key, logits):
        return (
            r.bernoulli(key, 0.3, (50,)),
            r.bernoulli(key, abs(logits), mode="high"),
            r.categorical(key, logits),
            r.categorical(key, logits, 0, (7, 6)),
            r.categorical(key, logits, shape=(2, 2, 4), replace=False),
        )

    draws_as_jax(draw, normal(4, 6, dtype=F32))


def test_permutation_and_choice():
    def draw(r, key, x, p):
        return (
            r.permutation(key, 2000),  # Long enough for two rounds of sorting.
            r.permutation(key, x, 1, independent=True),
            r.choice(key, 10),
            r.choice(key, x, (2, 2), replace=False, axis=1),
            r.choice(key, x, (30,), p=p, axis=1),
            r.choice(key, 6, (3,), replace=False, p=p),
        )

    draws_as_jax(
        draw, normal(3, 6, dtype=F32), np.array([1, 0, 3, 2, 9, 1], F32) / 16, dynamic=True
    )


@pytest.mark.parametrize("method", ["cholesky", "eigh", "svd"])
def test_multivariate_normal(method):
    def draw(r, key, mean, cov):
        one = r.multivariate_normal(key, mean, cov[0], (5, 2), method=method)
        return one, r.multivariate_normal(key, mean, cov, method=method)

    root = normal(2, 3, 3, dtype=F32)
    draws_as_jax(draw, normal(3, dtype=F32), root @ root.mT + np.eye(3, dtype=F32), tolerance=1e-5)


@pytest.mark.parametrize("method", ["eigh", "svd"])
def test_a_singular_covariance_gives_finite_samples(method):
    root = normal(5, 2)
    cov = root @ root.T
    assert np.linalg.eigvalsh(cov).min() < 0
    samples = td.random.multivariate_normal(
        td.random.key(0), np.ones(5), cov, (20000,), F32, method
    )
    assert samples.dtype == F32 and np.isfinite(samples).all()
    assert_same(np.cov(samples.T), cov, 0.03)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mean": 0.0}, "mean must have rank 1"),
        ({"cov": np.ones(2)}, "covariance must have rank 2"),
        ({"cov": np.ones((2, 3))}, r"must be square, not \(2, 3\)"),
        ({"cov": np.eye(3)}, "must match"),
        ({"cov": np.eye(2) * 1j}, "real mean and covariance, not complex128"),
        ({"dtype": np.complex64}, "real floating type, not complex64"),
        ({"method": "qr"}, "method must be"),
        ({"cov": -np.eye(2)}, "not positive definite"),
    ],
)
def test_multivariate_normal_names_each_mistake(change, message):
    arguments = {"mean": np.zeros(2), "cov": np.eye(2)} | change
    with pytest.raises(ValueError, match=f"(?s){message}.*test_random.py"):
        td.random.multivariate_normal(td.random.key(0), **arguments)


def test_other_mistakes():
    key = td.random.key(0)
    with pytest.raises(td.TraceError, match=r"td\.random\.key"):
        td.random.normal(0)
    with pytest.raises(ValueError, match="4 samples without replacement from a population of 3"):
        td.random.choice(key, 3, (4,), replace=False)
    with pytest.raises(ValueError, match="empty population"):
        td.random.choice(key, 0)


def test_keys_in_a_loop_and_under_vmap():
    def walk(library, r, key):
        def step(key, _):
            key, now = r.split(key)
            return key, r.uniform(now, (2,))

        return library.vmap(lambda key: getattr(library, "lax", library).scan(step, key, length=5))(
            r.split(key, 3)
        )

    draws_as_jax(lambda r, key: walk(td if r is td.random else jax, r, key))
