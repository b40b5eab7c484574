"""Carries in place, tiles, threads and batched steps: each changes the schedule and no result."""

import re

import numpy as np
import pytest
from support import agrees, assert_same, normal, schedule_of

import treadle as td
from treadle.graph import ops
from treadle.graph.independence import why_not_parallel
from treadle.graph.printer import format_graph


def scheduled(function, *args):
    return format_graph(schedule_of(function, *args).graph)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("size", [3, 700])
@pytest.mark.parametrize("trips", [0, 1, 4])
def test_carries_move_all_at_once(size, trips):
    def step(_, state):
        a, b, c, d, _ = state
        return b, a[::-1], c[::-1] + d, c, a

    def plain(state):
        for k in range(trips):
            state = step(k, state)
        return state

    state = tuple(normal(size, seed=k) for k in range(5))
    assert_same(td.fori_loop(0, trips, step, state), plain(state))


@pytest.mark.parametrize("size", [5, 900])
def test_old_contents_are_read_before_they_are_overwritten(size):
    def shuffle(x, flags):
        kept = x * 1
        for t in range(len(flags)):
            old, doubled = x[t].copy(), x[t] * 2
            x[t] = x[t - 1][::-1]
            if flags[t]:
                x[t - 1, 1:] += x[t - 1, :-1]
            else:
                kept[t] = x[t] + old
            x[0] -= old + doubled[::-1]
        return kept

    agrees(shuffle, normal(6, size), np.array([1, 0, 0, 1, 1, 0], bool))


def test_a_row_is_written_without_copying_its_array():
    def fill(x, flags):
        out = np.zeros((len(flags), 4000))
        for t in range(1, len(flags)):
            if flags[t]:
                out[t] = out[t - 1] + x
        return out

    compiled = agrees(fill, normal(4000), np.arange(9) % 3 > 0)
    loops = compiled.explain(normal(4000), np.arange(9) % 3 > 0).loops
    assert "reserve" not in loops  # The result's own memory is all that it uses.


@pytest.mark.parametrize("dynamic", [False, True])
def test_rows_are_tiled(dynamic):
    def norms(x, gain):
        centred = x - x.mean(axis=-1, keepdims=True)
        scale = np.sqrt((centred**2).mean(axis=-1, keepdims=True))
        return softmax(centred / scale * gain), scale[..., 0]

    args = normal(3, 101, 333), normal(333)
    assert "loop" in scheduled(agrees(norms, *args, dynamic=dynamic), *args)


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_never_holds_all_its_scores(dynamic):
    def attention(q, k, v):
        visible = np.arange(q.shape[-2])[:, None] >= np.arange(k.shape[-2])
        return softmax(np.where(visible, q @ k.mT * 0.25, -np.inf)) @ v

    args = [normal(2, 2, 307, 16, seed=seed) for seed in range(3)]
    text = scheduled(agrees(attention, *args, dynamic=dynamic), *args)
    assert text.count("loop(") >= 2
    assert not re.search(r"(307|q\.2), (307|k\.2)\] = (product|exp)", text)


@pytest.mark.parametrize("reverse", [False, True])
def test_independent_channels_are_split(reverse):
    decay = -np.exp(normal(501, 16))

    def step(h, row):
        h = np.exp(np.abs(row[0])[:, None] * decay) * h + row[0][:, None] * row[1]
        return h, (h * row[1]).sum(axis=-1)

    def run(u, b):
        return td.scan(step, np.zeros_like(decay), (u, b), reverse=reverse)

    args = normal(40, 501), normal(40, 16, seed=1)
    compiled = td.jit(run)
    assert_same(compiled(*args), td.jit(run, backend="reference")(*args))
    assert scheduled(compiled, *args).count("loop(") == 2


@pytest.mark.parametrize("reverse", [False, True])
def test_projections_are_batched_over_steps(reverse):
    w, u = normal(40, 40) / 8, normal(40, 40, seed=1) / 8

    def run(xs):
        def step(h, x):
            h = np.tanh(np.sin(x) @ w + u @ x[::-1] + h @ u)
            return h, h

        return td.scan(step, np.zeros(40), xs, reverse=reverse)

    compiled, reference = td.jit(run), td.jit(run, backend="reference")
    for length in (5, 0, 96, 250):
        assert_same(compiled(normal(length, 40)), reference(normal(length, 40)))
    assert scheduled(compiled, normal(5, 40)).count("loop(") == 2


def independent(out, x):
    for i in range(len(x)):
        out[i] = x[i] * 2
        out[i, 0] += out[i, 1]


def banded(out, x):
    for i in range(len(x) // 2):
        for j in range(2):
            out[2 * i + j] += x[i]


def reads_a_neighbour(out, x):
    for i in range(1, len(x)):
        out[i] = out[i - 1] / 2 + x[i]


def overlaps(out, x):
    for i in range(len(x) - 1):
        out[i : i + 2] += x[i]


def reads_everything(out, x):
    for i in range(len(x)):
        out[i] = x[i] + out.max()


@pytest.mark.parametrize(
    "function", [independent, banded, reads_a_neighbour, overlaps, reads_everything]
)
def test_only_independent_trips_run_in_parallel(function):
    args = normal(150, 1500), normal(150, 1500, seed=1)
    graph = agrees(function, *args)._program_for(*args)[0].executable.graph
    loop = next(node for node in graph.nodes if node.op is ops.LOOP)
    assert (why_not_parallel(loop) == "") == (function in (independent, banded))


def test_the_earliest_failure_of_a_parallel_loop_wins():
    @td.jit
    def pick(table, indices):
        out = np.empty((len(indices), table.shape[1]))
        for i in range(len(indices)):
            out[i] = np.exp(table[indices[i]])
        return out

    indices = np.zeros(3000, int)
    indices[[1400, 2001]] = 77, 99
    for _ in range(20):
        with pytest.raises(IndexError, match="index 77 "):
            pick(normal(4, 300), indices)


def test_channels_are_split_though_an_output_combines_them():
    def relax(x, drives):
        means, tops = np.empty_like(drives), []
        for t in range(len(drives)):
            x = np.tanh(x + drives[t])
            means[t] = x.mean()
            tops.append((x * x).max())
        return x, means, np.array(tops)

    args = normal(777), normal(60, seed=1)
    assert scheduled(agrees(relax, *args), *args).count("loop(") == 2


def test_channels_that_meet_are_not_split():
    def relax(x, drives):
        means = np.empty_like(drives)
        for t in range(len(drives)):
            means[t] = mean = x.mean()
            x = np.tanh(x - mean + drives[t])
        return x, means

    args = normal(777), normal(60, seed=1)
    assert scheduled(agrees(relax, *args), *args).count("loop(") == 1
