"""Products with SciPy's sparse matrices."""

import numpy as np
import pytest
from helpers import raises_at
from scipy import sparse
from support import agrees, assert_same, assert_slopes, normal

import treadle as td


def dense(rows, columns, seed=0):
    x = normal(rows, columns, seed=seed)
    return np.where(abs(x) > 0.9, x, 0)


@pytest.mark.parametrize("make", [sparse.csr_array, sparse.csc_matrix, sparse.coo_matrix])
def test_products(make):
    def products(a, x, y):
        return a @ x, a.dot(x[:, 0]), a.T @ y, y @ a, x.T @ a.T, (-a * y[0] / 2) @ x

    agrees(products, make(dense(5, 7)), normal(7, 3), normal(5))


def test_a_star_is_a_product_only_for_the_older_kind():
    a = sparse.csr_matrix(dense(4, 4) != 0)
    agrees(lambda x: (a * x, x * a, a @ (x > 0), a * x.astype(np.float32)), normal(4))
    b = sparse.csr_array(dense(4, 4))
    with raises_at(td.TreadleError, "b * x"):
        td.jit(lambda x: b * x)(normal(4))


def test_a_matrix_is_live():
    def iterate(a, x, steps):
        for _ in range(steps):
            x = x - 0.1 * a @ x
        return x

    compiled = td.jit(iterate, dynamic=True)
    for n, seed in ((6, 0), (40, 1), (11, 2), (300, 3)):
        a = sparse.csr_array(dense(n, n, seed))
        assert_same(compiled(a, normal(n), 3), iterate(a, normal(n), 3))
        a.data *= 2
        assert_same(compiled(a, normal(n), 4), iterate(a, normal(n), 4))
    assert compiled.compile_count <= 2  # An outside array's size is fixed until it changes.


def test_a_matrix_that_the_function_makes():
    def laplacian(x):
        a = sparse.diags([1.0, -2, 1], [-1, 0, 1], shape=(len(x), len(x)))
        scaled = sparse.csr_array(dense(2, 2)) * x[0]
        return a @ x, x @ a.tocsc(), sparse.issparse(scaled), isinstance(scaled, sparse.sparray)

    agrees(laplacian, normal(6))
    a = sparse.csr_array(dense(3, 3))
    assert_same(td.jit(lambda x: a * x[0])(normal(2)).toarray(), a.toarray() * normal(2)[0])


def test_slopes_and_batches():
    a = sparse.csr_array(dense(5, 7))

    def loss(data, x, scale):
        own = sparse.csr_array((data, a.indices, a.indptr), shape=a.shape)
        return ((own.T @ np.tanh(scale * a @ x)) ** 2).sum() + (own @ x[:, 0]).sum()

    assert_slopes(loss, a.data.copy(), normal(7, 2), 0.7)
    assert_same(td.vmap(lambda x: a @ x)(normal(3, 7)), normal(3, 7) @ a.T)
    assert_same(td.hessian(lambda x: ((a @ x) ** 2).sum())(normal(7)), 2 * (a.T @ a).toarray())


def test_bad_sizes_and_indices():
    a = sparse.csr_array(dense(5, 7))
    product = td.jit(lambda x: a @ x)
    with raises_at(ValueError, "a @ x", "column"):
        product(normal(6))
    a.indices[0] = 7
    with raises_at(IndexError, "a @ x", "out of range"):
        product(normal(7))


def test_a_saved_file_holds_the_matrix(tmp_path):
    a = sparse.csc_array(dense(5, 7))
    td.save(tmp_path / "f", td.jit(lambda x: a.T @ (a @ x)), normal(7))
    assert_same(td.load(tmp_path / "f")(normal(7)), a.T @ (a @ normal(7)))
