"""Random numbers from explicit keys, with JAX's signatures and JAX's bits."""

from treadle.library.random.continuous import (
    exponential,
    gumbel,
    laplace,
    multivariate_normal,
    normal,
    truncated_normal,
    uniform,
)
from treadle.library.random.discrete import bernoulli, categorical, choice, permutation, randint
from treadle.library.random.keys import bits, fold_in, key, split

__all__ = [
    "bernoulli", "bits", "categorical", "choice", "exponential", "fold_in", "gumbel", "key",
    "laplace", "multivariate_normal", "normal", "permutation", "randint", "split",
    "truncated_normal", "uniform",
]  # fmt: skip
