"""What the optimiser chooses, what it leaves alone, and that it stays small."""

import numpy as np
import pytest
from optimize import networks
from optimize.graphs import nodes, optimised, product_shapes, traced
from optimize.rule_cases import CASES, DOWN, UP, W2, W3, W, batch_norm, correlate, softmax
from support import agrees, normal

import treadle as td
from treadle.graph import ops
from treadle.graph.interpret import interpret
from treadle.graph.printer import format_graph
from treadle.graph.rounding import Rounding
from treadle.optimize.patterns import rule
from treadle.optimize.rules import BUILT_IN
from treadle.optimize.saturate import Limits
from treadle.optimize.search import find_best

A, B, C = (normal(60, 60, seed=seed) for seed in range(3))
V = normal(60)


@pytest.mark.parametrize(("name", "function", "shapes"), CASES, ids=[case[0] for case in CASES])
def test_the_extracted_graph_gives_the_same_results(name, function, shapes):
    sizes = [[int(n) if n.isdigit() else 20 for n in shape.split()] for shape in shapes]
    args = [normal(*shape, seed=k) for k, shape in enumerate(sizes)]
    optimised(function, *args)
    optimised(function, *args, dynamic=True)
    optimised(function, *args, rounding=Rounding.FAST)


def test_a_chain_is_regrouped_towards_its_vector():
    best, _ = optimised(lambda a, b, c, v: a @ b @ c @ v, A, B, C, V)
    assert product_shapes(best) == [(60, 60, 1)] * 3


def test_a_chain_longer_than_one_step_takes_is_regrouped_whole():
    def power(a, b, v):
        m = a
        for k in range(40):
            m = m @ (a, b)[k % 2]
        return m @ v

    best, _ = optimised(power, A / 8, B / 8, V)
    assert product_shapes(best) == [(60, 60, 1)] * 41


def test_shared_work_is_counted_once():
    best, _ = optimised(lambda a, b, v: (a @ b, a @ b @ v), A, B, V)
    assert product_shapes(best) == [(60, 60, 60), (60, 60, 1)]
    best, _ = optimised(lambda a, b, u, v: (a @ b @ u, a @ b @ v), A, B, V, -V)
    assert all(n < 60 for _, _, n in product_shapes(best))


def test_the_original_wins_a_tie():
    graph, _ = traced(lambda a, b, c: np.tanh(a @ b @ c), A, B, C)
    assert find_best(graph, BUILT_IN)[0] is graph


def test_symbolic_sizes_are_regrouped_only_if_that_is_always_good():
    down, up = normal(16, 500), normal(500, 16)
    shapes = ["n 16", "16 500", "500 16"]
    best, _ = optimised(lambda x, a, b: x @ a @ b, normal(400, 16), down, up, shapes=shapes)
    assert product_shapes(best)[0][1:] == (16, 500)
    best, _ = optimised(lambda a, b, v: a @ b @ v, A, B, V, dynamic=True)
    assert [n for _, _, n in product_shapes(best)] == [1, 1]


def test_constant_factors_and_low_rank_updates_are_multiplied_once():
    x = normal(100, 24)
    assert product_shapes(optimised(lambda x: x @ W @ W2.T, x)[0]) == [(100, 24, 24)]
    assert product_shapes(optimised(lambda x: x @ W + x @ DOWN @ UP, x)[0]) == [(100, 24, 40)]


def test_projections_of_one_row_merge_but_a_gate_stays_fused():
    best, _ = optimised(lambda x: (x @ W, x @ W2, x @ W3), normal(1, 24))
    assert product_shapes(best) == [(1, 24, 120)]
    best, _ = optimised(lambda x: np.tanh(x @ W) * (x @ W2), normal(64, 24))
    assert len(product_shapes(best)) == 2


def test_a_product_is_not_merged_with_one_that_needs_it():
    square = W[:, :24].copy()
    best, _ = optimised(lambda x: np.tanh(x @ square) @ square, normal(2, 24))
    assert len(product_shapes(best)) == 2


def test_batch_norm_folds_into_the_weights():
    best, _ = optimised(lambda x: batch_norm(x @ W), normal(50, 24), rounding=Rounding.FAST)
    assert [node.op.name for node in best.nodes if node.op is not ops.VIEW] == ["matmul", "add"]


def test_sliding_windows_become_a_product():
    best, _ = optimised(correlate, normal(2, 12, 12, 4), normal(4, 3, 3, 16))
    assert product_shapes(best) == [(200, 36, 16)]
    assert not nodes(best, "reduce")


def test_a_long_float32_sum_stays_a_reduction():
    a = normal(8, 5000, dtype=np.float32)
    best, _ = optimised(lambda a: (a[:, None] * a[None]).sum(axis=-1), a)
    assert not product_shapes(best)


@pytest.mark.parametrize("shapes", [None, ["tokens 64"]])
def test_only_the_last_token_goes_through_the_last_layer(shapes):
    x = normal(40, 64, dtype=np.float32)
    best, report = optimised(networks.decoder(2), x, tolerance=1e-4, shapes=shapes)
    assert report.stop_reason == "saturated"
    assert report.found == {"softmax": 2}
    # Queries, scores, values, the projection, both halves of the MLP, and the logits.
    assert [m for m, _, _ in product_shapes(best)].count(1) == 7


def test_fast_math_finds_norms_and_attention():
    x = normal(40, 64, dtype=np.float32)
    _, report = optimised(networks.decoder(2), x, tolerance=1e-4, rounding=Rounding.FAST)
    assert report.found == {"layer_norm": 5, "softmax": 2, "attention": 2}


def test_slices_that_cover_a_product_leave_it_whole():
    def gates(x):
        y = x @ W
        return np.tanh(y[:, :20]) * y[:, 20:]

    assert optimised(gates, normal(30, 24))[1].applied == {}


def test_two_slices_leave_a_product_together():
    best, _ = optimised(lambda a, b: (a @ b)[0] + (a @ b)[-1], A, B)
    assert all(m <= 2 for m, _, _ in product_shapes(best))


def test_exact_keeps_only_what_changes_no_rounding():
    def function(a, b, v):
        return softmax(a @ b @ v), np.exp(a)[:2]

    best, report = optimised(function, A, B, V, rounding=Rounding.EXACT, tolerance=0)
    assert set(report.applied) == {"slice-into-elementwise"}
    assert product_shapes(best) == [(60, 60, 60), (60, 60, 1)]
    whole = [(x * 1000).astype(np.int64) for x in (A, B, V)]
    best, _ = optimised(lambda a, b, v: a @ b @ v, *whole, rounding=Rounding.EXACT)
    assert product_shapes(best) == [(60, 60, 1)] * 2


@pytest.mark.parametrize(
    ("function", "x", "want"),
    [
        (lambda x: 1 / (x + 0.0), [-0.0], [np.inf]),
        (lambda x: 1 / -x, [0.0], [-np.inf]),
        (lambda x: np.log(np.exp(x)), [100], [np.inf]),
        (lambda x: np.sqrt(x**2), [1e30], [np.inf]),
        (lambda x: x * 0, [np.inf, np.nan], [np.nan, np.nan]),
        (lambda x: x - x, [np.inf], [np.nan]),
        (lambda x: np.floor(x / 49), [49], [1]),
        (lambda x: x / x.sum(keepdims=True), [1e-45, 1e-45], [0.5, 0.5]),
        (softmax, [-np.inf, -np.inf], [np.nan, np.nan]),
        (softmax, [-np.inf, -np.inf, 0, 0], [0, 0, 0.5, 0.5]),
        (lambda x: softmax(0.3 * x), [1e14, 3e14], [0, 1]),
        (lambda x: 1 / ((x[None] @ np.ones((2, 1), np.float32)) * -2)[0], [0, 0], [-np.inf]),
    ],
)
def test_special_values_are_as_in_numpy(function, x, want):
    got = td.jit(lambda x: function(x), backend="reference")(np.array(x, np.float32))
    np.testing.assert_array_equal(got, want)


def test_bodies_and_branches_are_optimised():
    def step(h, m):
        return td.cond(h[0] > 0, lambda: m @ m @ h, lambda: (m @ m.T)[0]) / 60, m @ m @ h

    best, report = optimised(lambda h, ms: td.scan(step, h, ms), V, normal(3, 60, 60))
    assert report.regions == 4
    assert all(1 in (m, n) for m, _, n in product_shapes(best))


def test_work_does_not_move_into_a_loop():
    def outside(a, b, v):
        m = a @ b
        return td.fori_loop(0, 500, lambda i, v: np.tanh(m @ v), v)

    def inside(a, b, v):
        return td.fori_loop(0, 500, lambda i, v: np.tanh(a @ b @ v), v)

    for function in (outside, inside):  # In the second, the scheduler hoists `a @ b`.
        best, _ = optimised(function, A / 60, B / 60, V)
        assert product_shapes(best) == [(60, 60, 60), (60, 60, 1)]


def test_a_loop_that_may_be_short_gets_no_large_product_to_hoist():
    def power(a, b, v, count):
        return td.fori_loop(0, count, lambda i, v: a @ (b @ v), v)

    a, v = A / 60, V
    best, _ = optimised(power, a, a, v, 2)
    assert product_shapes(best) == [(60, 60, 1)] * 2
    best, _ = optimised(lambda a, b, v: power(a, b, v, 500), a, a, v)
    assert product_shapes(best) == [(60, 60, 60), (60, 60, 1)]


def test_a_product_without_the_carry_is_not_merged_with_one_that_has_it():
    def run(h, xs):
        return td.scan(lambda h, x: (np.tanh(x @ A + (h @ A) / 9), None), h, xs)[0]

    assert len(product_shapes(optimised(run, V, normal(5, 60))[0])) == 2


def test_a_read_stays_before_the_write_that_follows_it():
    def function(x, b):
        before = np.exp(x) @ b
        x[0] = 0
        return before[3]

    best, _ = optimised(function, A, B)
    names = [node.op.name for node in best.nodes]
    assert names.index("exp") < names.index("update")
    assert product_shapes(best) == [(1, 60, 60)]


def test_effects_keep_their_order_and_a_moved_slice_its_bounds_check():
    def function(x, index):
        td.hook("seen", x[0, 0])
        y = np.exp(np.broadcast_to(x[0], (60, 60)))
        td.check(x[0, 0] < 100, "too large")
        td.hook("seen", x[1, 1])
        return y[index[0]], np.exp(x)[index[1]]

    graph, bind = traced(function, A, np.array([3, 4]))
    best, report = find_best(graph, BUILT_IN)
    assert report.chosen

    def effects(block):
        return [(node.op, node.source) for node in block.nodes if node.effect]

    assert effects(best) == effects(graph)
    for index in ([60, 0], [0, 60]):
        with pytest.raises(IndexError):
            interpret(best, bind([A, np.array(index)]))


def test_new_nodes_keep_the_line_of_what_they_replace():
    graph, _ = traced(lambda a, b, v: a @ b @ v, A, B, V)
    best, _ = find_best(graph, BUILT_IN)
    assert {node.source for node in best.nodes} == {node.source for node in graph.nodes}


def test_a_chain_of_reshapes_collapses():
    best, report = optimised(networks.reshapes, normal(8, 15))
    assert (report.stop_reason, [node.op.name for node in best.nodes]) == ("saturated", ["copy"])
    assert report.nodes < 10


def test_a_convolutional_network_saturates():
    x = normal(2, 10, 10, 16, dtype=np.float32)
    best, report = optimised(networks.convolutions(), x, tolerance=1e-4, rounding=Rounding.FAST)
    assert report.stop_reason == "saturated" and max(report.growth).nodes < 5000
    assert len(product_shapes(best)) == 20
    assert not nodes(best, "reduce") and not nodes(best, "mul")


def test_depth_needs_no_recursion_and_the_result_repeats():
    def deep(x):
        for _ in [None] * 700:
            x = np.tanh(x / 2)
        return x

    graph, _ = traced(deep, V)
    (first, report), (second, _) = (find_best(graph, BUILT_IN) for _ in range(2))
    assert report.stop_reason == "saturated" and not nodes(first, "div")
    assert format_graph(first) == format_graph(second)


@rule("commute", "(add a b)")
def commute(g, root, a, b):
    return ops.add(b, a)


@rule("associate", "(add (add a b) c)")
def associate(g, root, a, b, c):
    return ops.add(a, ops.add(b, c))


@pytest.mark.parametrize(
    ("limits", "reason"), [(Limits(nodes=300), "node_limit"), (Limits(rounds=2), "iteration_limit")]
)
def test_rules_that_explode_are_stopped(limits, reason):
    x = np.arange(36).reshape(12, 3)
    graph, bind = traced(lambda x: sum([x[k] for k in (*range(12),)]), x)
    best, report = find_best(graph, [commute, associate], limits=limits)
    assert report.stop_reason == reason and max(report.growth).nodes < 400
    np.testing.assert_array_equal(interpret(best, bind([x]))[0], x.sum(axis=0))


def test_a_rule_that_matches_too_often_waits_and_loses_no_match():
    x = np.arange(36).reshape(12, 3)
    graph, _ = traced(lambda x: sum([x[k] for k in (*range(12),)]), x)
    _, free = find_best(graph, [commute])
    _, held = find_best(graph, [commute], limits=Limits(applications=2))
    assert held.iterations > free.iterations
    assert (held.stop_reason, held.applied) == ("saturated", free.applied)


def test_equal_operands_make_equal_results():
    def function(x):
        joined = np.concatenate([x[:2], x[2:]])
        return np.tanh(np.exp(joined)) + np.tanh(np.exp(x))

    best, _ = optimised(function, V)
    assert [node.op.name for node in best.nodes] == ["exp", "tanh", "add"]


def test_it_is_on_by_default():
    assert agrees(lambda a, b, v: a @ b @ v, A, B, V).explain(A, B, V).egraph.chosen


def test_the_sum_of_no_rows_of_a_product_is_zero_beside_infinite_weights():
    total = td.jit(lambda x, w: (x @ w).sum(axis=0), shapes={"x": "n 64", "w": "64 64"})
    w = np.full((64, 64), np.inf)
    assert "sum-before-product" in total.explain(np.ones((5, 64)), w).egraph.chosen
    assert total(np.ones((5, 64)), w).tolist() == [np.inf] * 64
    assert total(np.ones((0, 64)), w).tolist() == [0] * 64
