"""An error is raised even if nothing uses the result that it stands in the way of."""

import numpy as np
import pytest

import treadle as td

X = np.arange(6.0)


def read(x, i):
    x[i]
    return x.sum()


def read_many(x, i):
    x[np.arange(2) + i]
    return x.sum()


def write_to_a_copy(x, i):
    x.copy()[i] = 0
    return x.sum()


def shape_only(x, i):
    return x.sum() * len(x.reshape(6, 1)[i])


def overwritten(x, i):
    for k in range(i + 1):
        y = x[k]
        y = x[0]
    return y


def in_a_branch(x, i):
    if x[1] > 0:
        x[i]
    return x.sum()


def in_a_while(x, i):
    k = 0
    while k <= i:
        x[k]
        k += 1
    return x.sum()


def division(x, i):
    1 // (6 - i)
    return x.sum()


def cholesky(x, i):
    np.linalg.cholesky(np.eye(3) * x[1] * (6 - i))
    return x.sum()


def inverse_in_a_loop(x, i):
    for k in range(i + 1):
        np.linalg.inv(np.eye(20) * x[1] * (6 - k))
    return x.sum()


CASES = [read, read_many, write_to_a_copy, shape_only, overwritten, in_a_branch, in_a_while]
CASES += [division, cholesky, inverse_in_a_loop]
WAYS = {
    "jit": td.jit,
    "reference": lambda f: td.jit(f, backend="reference"),
    "grad": lambda f: td.jit(lambda x, i: td.value_and_grad(f)(x, i)[0]),
    "vmap": lambda f: td.jit(lambda x, i: td.vmap(lambda row: f(row, i))(np.stack([x, x]))[1]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", CASES)
def test_an_unused_result_still_raises(function, way):
    compiled = WAYS[way](function)
    assert compiled(X, 2) == function(X, 2)
    with pytest.raises((IndexError, ZeroDivisionError, np.linalg.LinAlgError)) as plain:
        function(X, 6)
    with pytest.raises(plain.type):
        compiled(X, 6)


def test_the_first_of_two_errors_wins():
    @td.jit
    def both(x, i, j):
        first = x[i]
        return x[j] + first

    with pytest.raises(IndexError, match="index 7"):
        both(X, 7, 9)


def test_an_unused_read_leaves_a_loop_vectorised():
    @td.jit
    def double(x, y):
        out = np.empty_like(x)
        for i in range(len(x)):
            y[i + 1]
            out[i] = 2 * x[i]
        return out

    x = np.ones(1000)
    assert any(k.vector_axis is not None for k in double.explain(x, np.ones(1001)).kernels)
    with pytest.raises(IndexError, match="index 1000"):
        double(x, x)
