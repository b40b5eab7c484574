"""Recurrences in log space are taken as products, and keep their accuracy at every scale."""

import numpy as np
import pytest
import torch
from support import normal, schedule_of

import treadle as td
from treadle.graph import ops


def forward(table, emissions):
    alpha = emissions[0]
    for row in emissions[1:]:
        scores = alpha[:, None] + table
        top = scores.max(0)
        top = np.where(np.isfinite(top), top, 0)
        alpha = np.log(np.exp(scores - top).sum(0)) + top + row
    return alpha


def backward(table, emissions):
    beta = np.zeros_like(emissions[0])
    for row in emissions[::-1]:
        scores = table + (row + beta)
        top = np.max(scores, axis=1, keepdims=True)
        beta = (top + np.log(np.sum(np.exp(scores - top), axis=1, keepdims=True)))[:, 0]
    return beta


def batched(table, emissions):
    score = np.stack([emissions[0], emissions[1], emissions[2]])
    for row in emissions:
        every = score[:, :, None] + table + np.stack([row, row / 2, -row])[:, None, :]
        top = every.max(1)
        score = top + np.log(np.exp(every - top[:, None]).sum(1))
    return score


def sinkhorn(table, emissions, heat=0.7):
    u = v = np.zeros_like(emissions[0])
    for _ in emissions:
        scores = (u[:, None] + v + table) / heat
        top = scores.max(1)
        u = u - heat * (np.log(np.exp(scores - top[:, None]).sum(1)) + top)
        scores = (u[:, None] + v + table) / heat
        top = scores.max(0)
        v = v - heat * (np.log(np.exp(scores - top).sum(0)) + top)
    return u + v


def tables(n):
    plain, band = normal(n, n, seed=1), abs(np.subtract.outer(range(n), range(n))) < 2
    yield from (plain - 3, plain * 8, plain * 300, plain + 1000, plain - 1000)
    yield np.where(band, plain, -np.inf)
    for special in (-np.inf, np.inf, np.nan):
        yield np.where(np.arange(n) == 5, special, plain)


def is_factored(compiled, *args):
    graph = schedule_of(compiled, *args).graph
    return any(node.op is ops.ceil for node in graph.walk())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [forward, backward, batched, sinkhorn])
def test_the_error_is_about_that_of_what_was_written(function, dtype):
    compiled = td.jit(function)
    for table in tables(27):
        for scale in (1, 40):
            args = table.astype(dtype), normal(12, 27, dtype=dtype) * scale
            with np.errstate(all="ignore"):
                true, written = function(*(x.astype(np.longdouble) for x in args)), function(*args)
            got, is_finite = compiled(*args), np.isfinite(written)
            np.testing.assert_array_equal(got[~is_finite], written[~is_finite])
            ours, theirs = (abs(x[is_finite] - true[is_finite]) for x in (got, written))
            last_bit = np.finfo(dtype).eps * abs(true[is_finite]).max(initial=1)
            assert ours.max(initial=0) <= 2 * theirs.max(initial=0) + 8 * last_bit
    assert is_factored(compiled, *args)
    assert not is_factored(td.jit(function, exact=True), *args)


@pytest.mark.parametrize("function", [forward, backward, batched, sinkhorn])
def test_a_gradients_error_is_about_that_of_what_was_written(function):
    """The reference back end runs it as it was written, and in float64 gives the truth."""
    gradient = td.grad(lambda *args: function(*args)[..., 3].sum(), argnums=(0, 1))
    compiled, plain = td.jit(gradient), td.jit(gradient, backend="reference")
    for table in tables(27):
        for scale in (1, 40):
            args = table.astype(np.float32), normal(12, 27) * scale
            with np.errstate(all="ignore"):
                results = compiled(*args), plain(*args), plain(*(x.astype(float) for x in args))
            for got, written, true in zip(*results):
                is_finite = np.isfinite(written) & np.isfinite(true)
                np.testing.assert_array_equal(np.isfinite(got), np.isfinite(written))
                ours, theirs = (abs(x - true)[is_finite].max(initial=0) for x in (got, written))
                assert ours <= 3 * theirs + 3e-6 * abs(true[is_finite]).max(initial=1)
    loops = [x for x in schedule_of(compiled, *args).graph.walk() if x.op is ops.LOOP]
    assert sum(any(y.op is ops.ceil for y in x.blocks[0].nodes) for x in loops) == 2


def test_an_unlikely_state_keeps_the_digits_of_its_posterior():
    table, emissions = normal(27, 27, seed=1), normal(12, 27)
    emissions[5] = -3.0 * np.arange(27)
    gradient = td.grad(lambda e: forward(table, e)[0])
    true = td.jit(gradient, backend="reference")(emissions.astype(float))
    assert true[5, -1] < 1e-30
    np.testing.assert_allclose(gradient(emissions)[5], true[5], rtol=1e-4)


def test_a_crf_in_pytorch():
    def likelihood(table, emissions):
        score = emissions[0]
        for row in emissions[1:]:
            score = torch.logsumexp(score.unsqueeze(2) + table + row.unsqueeze(1), dim=1)
        return score

    args = torch.from_numpy(normal(20, 20)), torch.from_numpy(normal(30, 4, 20))
    torch.testing.assert_close((compiled := td.jit(likelihood))(*args), likelihood(*args))
    assert is_factored(compiled, *args)


def test_a_sum_that_normalises_its_terms_is_left_alone():
    def mix(table, emissions):
        alpha = emissions[0]
        for row in emissions:
            scores = alpha[:, None] + table
            alpha = row + 1 / np.exp(scores - scores.max(0)).sum(0)
        return alpha

    assert not is_factored(td.jit(mix), normal(30, 30), normal(12, 30))
