"""Products and gathers that read bfloat16, float16 and int8 as they are stored."""

import re
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import agrees, schedule_of

import treadle as td
from treadle.backends.llvm.target import host

DTYPES = [bfloat16, np.float16, np.int8]


def weights(shape, dtype):
    return (np.random.default_rng(0).normal(size=shape) * 30).clip(-128, 127).astype(dtype)


def rows(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def assert_product(got, a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    assert got.dtype == np.float32
    np.testing.assert_array_less(abs(got - a @ b), 2e-6 * (abs(a) @ abs(b)) + 1e-30)


def stored_as(f, *args):
    """The small types that a program's products read, by the names of its functions."""
    names = re.findall(r"^\w+_(b?float16|int8)\(", f.explain(*args).loops, re.MULTILINE)
    return [dtype for dtype in DTYPES if np.dtype(dtype).name in names]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("by_column", [False, True])
def test_any_number_of_rows(dtype, freeze, by_column):
    stored = weights((291, 139) if by_column else (139, 291), dtype)
    f = td.jit(
        lambda x: x @ (stored.T if by_column else stored), freeze=freeze, shapes={"x": "m 139"}
    )
    for m in (1, 2, 3, 4, 5, 6, 8, 17, 19, 25, 100, 0):
        assert_product(f(rows(m, 139)), rows(m, 139), stored.T if by_column else stored)
    assert f.compile_count == 1 and stored_as(f, rows(1, 139)) == [dtype]


@pytest.mark.parametrize("freeze", [False, True])
def test_on_the_left_in_a_batch_and_in_a_loop(freeze):
    w = weights((160, 160), bfloat16)

    def recur(xs):
        h = np.zeros(160, np.float32)
        for x in xs:
            h = np.tanh(w @ h / 1000 + x)
        return h

    f, g = td.jit(lambda x: w @ x, freeze=freeze), td.jit(recur, freeze=freeze)
    for x in (rows(160), rows(160, 7), rows(3, 160, 40)):
        assert_product(f(x), w, x)
        assert stored_as(f, x) == [bfloat16]
    np.testing.assert_allclose(g(rows(9, 160)), recur(rows(9, 160)), atol=1e-5)
    assert stored_as(g, rows(9, 160)) == [bfloat16]


@pytest.mark.parametrize("m", [2, 30])
def test_a_long_sum_and_a_strided_matrix(m):
    w, x = weights((5000, 40), np.int8), rows(m, 5000)
    assert_product(td.jit(lambda x, w: x @ w[:, ::2])(x, w), x, w[:, ::2])


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_every_half_is_widened_exactly(dtype):
    w = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(1, -1).repeat(2, 0)
    w[1] = 0
    got = td.jit(lambda x, w: x @ w)(np.ones((1, 2), np.float32), w)
    np.testing.assert_array_equal(got[0], w[0].astype(np.float32))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_product_of_halves_is_rounded_once(freeze):
    w, x = weights((200, 128), np.float16), rows(3, 128).astype(np.float16)
    f = td.jit(lambda x: x @ w.T, freeze=freeze)
    wanted = x.astype(np.float64) @ w.T.astype(np.float64)
    np.testing.assert_allclose(f(x), wanted, rtol=5e-4, atol=1e-3)
    assert stored_as(f, x) == [np.float16]


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_bytes_that_meet_halves_are_still_read_as_bytes(dtype):
    w, x = weights((200, 128), np.int8), rows(3, 128).astype(dtype)
    f = td.jit(lambda x, w: x @ w.astype(dtype)[1:].T, shapes={"x": "m 128"})
    wanted = x.astype(np.float64) @ w[1:].T
    np.testing.assert_allclose(f(x, w).astype(np.float64), wanted, rtol=4e-3, atol=1e-3)
    assert stored_as(f, x, w) == [np.int8]


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("tiny", ["neither", "row", "weight"])
def test_a_product_of_bfloat16s_keeps_its_subnormals(freeze, tiny):
    """Some processors multiply these in pairs, with an instruction that flushes them."""
    w = weights((290, 134), bfloat16)
    if tiny == "weight":
        w[289], w[289, 133] = 0, 2.0**-130

    def product(x):
        return td.astype(x, np.float32)[:, 2:] @ td.astype(w, np.float32).T

    f = td.jit(product, freeze=freeze, shapes={"x": "m 136"})
    for m in (40, 1, 7, 17):
        x = rows(m, 136).astype(bfloat16)
        if tiny == "row":
            x[-1], x[-1, 135] = 0, 2.0**-130
        got, wanted = f(x), x[:, 2:].astype(np.float64) @ w.T.astype(np.float64)
        assert_product(got, x[:, 2:], w.T)
        np.testing.assert_allclose(got[abs(wanted) < 1e-30], wanted[abs(wanted) < 1e-30], 0, 1e-45)
    assert host().machine.pair_dots == ("_pairs" in f.explain(x).loops) or tiny == "weight"


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_frozen_table_is_never_widened(dtype):
    table, ids = weights((8192, 512), dtype), np.array([5, 8191, 0])

    def tied(ids):
        return td.astype(table, np.float32)[ids] @ table.T

    td.jit(lambda x: x @ x)(rows(40, 40))  # So that imports are not counted.
    tracemalloc.start()
    try:
        got = td.jit(tied, freeze=True)(ids)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_product(got, table[ids], table.T)
    assert peak < 3.5 * table.nbytes  # The frozen copy, and its panels.


def test_a_constant_that_is_used_otherwise_is_still_folded():
    codes, scales = weights((200, 128), np.int8), rows(200, 1)
    f = td.jit(lambda x: x @ (td.astype(codes, np.float32) * scales).T, freeze=True)
    assert_product(f(rows(2, 128)), rows(2, 128), (codes * scales).T)
    assert len(f.explain(rows(2, 128)).kernels) == 1


def test_a_product_of_constants_is_still_folded():
    w, v = weights((200, 128), bfloat16), rows(128, 3)
    f = td.jit(lambda x: x + td.matmul(w, v), freeze=True)
    assert_product(f(np.float32(0)), w, v)
    assert "matmul" not in [kernel.kind for kernel in f.explain(np.float32(0)).kernels]


def test_a_matrix_that_is_overwritten_after_it_is_widened():
    def f(x, w):
        wide = w.astype(np.float32)
        for k in range(len(x)):
            w[k] = 0
            x[k] = (wide @ x[k])[:128] + wide[np.argmax(x[k])]
        return x @ wide.T

    agrees(f, rows(3, 128), weights((200, 128), np.int8))


def test_a_gradient_flows_to_the_other_operand():
    w, x = weights((200, 128), bfloat16), rows(3, 128)
    got = td.jit(td.grad(lambda x: (x @ w.T).sum()), freeze=True)(x)
    assert_product(got, np.ones((3, 200)), w)


def by_groups(codes, zeros, scales):
    groups = codes.reshape(len(codes), -1, 64).astype(np.float32)
    return ((groups - zeros) * scales).reshape(codes.shape).T


def by_groups_of_rows(codes, zeros, scales):
    groups = codes.T.reshape(-1, 64, len(codes)).astype(np.float32)
    return ((groups - zeros.transpose(1, 2, 0)) * scales.transpose(1, 2, 0)).reshape(-1, len(codes))


def by_rows(codes, zeros, scales):
    return (codes * scales[:, 0]).T


@pytest.mark.parametrize("decode", [by_groups, by_groups_of_rows, by_rows])
@pytest.mark.parametrize("lead", [(), (5,), (2, 20)])
def test_weights_that_the_program_decodes_are_never_wide_as_a_whole(decode, lead):
    stored = weights((1103, 1024), np.int8), weights((1103, 16, 1), np.int8), rows(1103, 16, 1)
    compiled, x = td.jit(lambda x, *stored: x @ decode(*stored)), rows(*lead, 1024)
    assert_product(compiled(x, *stored), x, decode(*stored))
    nodes = schedule_of(compiled, x, *stored).graph.walk()
    made = [y for node in nodes if node.op.elementwise for y in node.outputs]
    assert max(np.prod(y.shape) for y in made if y.dtype == np.float32) < 1103 * 1024 // 4


def test_decoded_weights_serve_any_number_of_rows_and_other_readers():
    stored = weights((1103, 1024), np.int8), weights((1103, 16, 1), np.int8), rows(1103, 16, 1)

    def f(x, *stored):
        shared = by_rows(*stored)
        return x @ by_groups(*stored), x @ shared, shared[3]

    compiled = td.jit(f, shapes={"x": "n 1024"})
    for x in (rows(0, 1024), rows(1, 1024), rows(31, 1024)):
        grouped, plain, row = compiled(x, *stored)
        assert_product(grouped, x, by_groups(*stored))
        assert_product(plain, x, by_rows(*stored))
        np.testing.assert_array_equal(row, by_rows(*stored)[3])


@pytest.mark.parametrize("half", [bfloat16, np.float16])
@pytest.mark.parametrize("zeros_type", [np.int8, np.uint8])
def test_weights_that_are_decoded_in_halves_are_rounded_as_written(half, zeros_type):
    def decode(codes, zeros, scales):
        groups = codes.reshape(len(codes), -1, 64).astype(half) - zeros.astype(half)
        matrix = (groups.astype(np.float32) * scales).reshape(codes.shape).astype(half)
        return matrix.T.astype(np.float32)

    zeros = (weights((1103, 16, 1), np.int8) * 3).astype(zeros_type)  # Some differences pass 256.
    stored, x = (weights((1103, 1024), np.int8), zeros, rows(1103, 16, 1)), rows(5, 1024)
    compiled = td.jit(lambda x, *stored: x @ decode(*stored))
    assert_product(compiled(x, *stored), x, decode(*stored))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_matrix_is_still_read_as_it_is_stored(dtype):
    w, x = weights((1103, 1024), dtype), rows(1, 1024)
    compiled = td.jit(lambda x: x @ w.T)
    assert_product(compiled(x), x, w.T)
    assert stored_as(compiled, x) == [dtype]
