"""The public derivatives: their signatures, their edge cases and their errors."""

import dataclasses
import pickle

import numpy as np
import pytest
from support import assert_same, normal

import treadle as td
from treadle.graph import ops


def floats(*numbers):
    return np.array(numbers, float)


def cubes(x, scale=2.0):
    return (scale * x**3).sum()


def graph_of(function, *args):
    return td.jit(function, backend="reference")._program_for(*args)[0].executable.graph


def loops_of(function, *args):
    return [node for node in graph_of(function, *args).nodes if node.op is ops.LOOP]


def test_trees_argnums_and_aux():
    @dataclasses.dataclass
    class Layer:
        w: np.ndarray
        b: float

    def loss(n, layer, extra, *, power):
        y = layer.w * extra["x"] + layer.b
        return n * (y**power).sum(), {"y": y, "name": "fit", "count": (y > 3).sum()}

    w, x = floats(1, 2).astype(np.float32), floats(3, 1).astype(np.float32)
    both = td.value_and_grad(loss, (1, -1), has_aux=True)
    (value, aux), (layer, extra) = both(2, Layer(w, 0.5), {"x": x, "none": None}, power=2)
    y = w * x + 0.5
    assert_same((value, aux["y"], aux["count"]), (2 * (y**2).sum(), y, np.int64(1)))
    assert_same(
        (layer.w, layer.b, extra), (4 * y * x, np.float64(24), {"x": 4 * y * w, "none": None})
    )
    assert aux["name"] == "fit"


def test_defaults_keywords_pickling_and_repeated_calls():
    gradient = td.grad(cubes)
    for n in (2, 3, 4, 5):
        assert_same(gradient(np.ones(n)), np.full(n, 6.0))
    assert_same(gradient(x=np.ones(2), scale=1.0), np.full(2, 3.0))
    assert gradient.compile_count == 2
    assert_same(pickle.loads(pickle.dumps(gradient))(floats(2)), floats(24))
    assert td.grad(td.grad(td.grad(lambda x: x**5)))(2.0) == 240
    assert td.jit(td.grad(td.jit(cubes)), shapes={"x": "n"})(floats(1)) == 6


def test_captured_values_are_never_stale():
    class Model:
        def __init__(self):
            self.scale, self.w = 1.0, {"w": floats(1, 2)}

        def loss(self, x):
            return self.scale * (self.w["w"] * x).sum()

    model = Model()
    gradient, x = td.grad(model.loss), np.ones(2)
    assert_same([gradient(x), gradient(x)], [floats(1, 2)] * 2)
    assert gradient.compile_count == 1
    model.w["w"][0] = 5
    assert_same(gradient(x), floats(5, 2))
    model.w["w"] = floats(3, 4)
    assert_same(gradient(x), floats(3, 4))
    model.scale = 2.0
    assert_same(gradient(x), floats(6, 8))


def test_writes_reach_other_arguments_but_not_the_differentiated_one():
    def f(x, log):
        x *= x
        log[:] = x
        return x.sum()

    x, log = floats(1, 3), np.zeros(2)
    assert_same((td.grad(f)(x, log), x, log), (floats(2, 6), floats(1, 3), floats(1, 9)))


def test_vjp_outside_jit_runs_the_forward_pass_once():
    def f(x, n):
        td.hook("seen", x)
        state = td.while_loop(lambda v: v.sum() < 50, lambda v: v * x, x)
        return {"big": state[state > 2], "n": n}, "aux"

    seen = []
    with td.hooks({"seen": seen.append}):
        out, pull, aux = td.vjp(f, floats(1, 2, 3), 7, has_aux=True)
        for scale in (1, 2):
            by_x, by_n = pull({"big": floats(scale, 1), "n": 0})
            assert_same((by_x, by_n), (floats(0, 32 * scale, 108), np.int64(0)))
    assert_same(out["big"], floats(16, 81))
    assert (aux, len(seen)) == ("aux", 1)


@pytest.mark.parametrize("jacobian", [td.jacobian, td.jacfwd])
def test_jacobians(jacobian):
    a, x = normal(2, 3), normal(3, seed=1)
    blocks, aux = jacobian(lambda a, x: ((a @ x, x @ x), x[0]), (0, 1), has_aux=True)(a, x)
    want = ((np.eye(2)[:, :, None] * x, a), (np.zeros((2, 3)), 2 * x))
    assert_same((blocks, aux), (want, x[0]))
    assert_same(
        jacobian(lambda x: x[x > 0] ** 2)(floats(1, -1, 3)), np.array([[2.0, 0, 0], [0, 0, 6]])
    )


def test_hessian_at_an_exact_fit():
    """Every cotangent is zero there, but their derivatives are not."""
    hessian = td.hessian(lambda x, y: ((np.exp(x) - y) ** 2).sum())(np.zeros(2), np.ones(2))
    assert_same(hessian, 2 * np.eye(2))
    assert td.grad(td.grad(lambda x: np.sin(x) ** 2))(0.0) == 2


def test_holomorphic_and_complex_arguments():
    assert td.grad(lambda z: z * z, holomorphic=True)(1 + 2j) == 2 + 4j
    assert td.grad(lambda z: z.real**2 + z.imag**2)(3 + 4j) == 6 - 8j


def test_half_precision_keeps_its_type():
    x = np.array([0.5, -1], np.float16)
    assert_same(td.grad(lambda x: np.tanh(x).sum())(x), 1 - np.tanh(x) ** 2, 1e-2)


def product_until(x):
    c = 1.0
    for value in x:
        c *= value
        if c > 5:
            break
    return c


def conditional_power(x):
    def step(c, flag):
        return td.cond(flag, lambda: c * x, lambda: c), None

    return td.scan(step, 1.0, np.array([1, 1, 0, 1, 0], bool))[0]


def tanh_recurrence(w):
    return td.scan(lambda h, x: (np.tanh(w * h + x),) * 2, 0.0, floats(1, 2))[1].sum()


def masked_rows(w):
    x = np.array([[1, 2], [np.nan, np.inf], [3, 4]]) * td.stop_gradient(w[0])
    return np.where(np.isnan(x[:, 0]), 0, np.tanh(x @ w) * 0 + x @ w).sum()


def missing_last_factor(c):
    return td.scan(lambda c, x: (c * x, c), c, floats(2, np.nan))[1].sum()


EDGE_CASES = {
    "early exit": (product_until, floats(2, 3, 4, 5), floats(3, 2, 0, 0)),
    "branch in a scan": (conditional_power, 2.0, 12.0),
    "carry that is an output": (tanh_recurrence, 0.5, 0.025611),
    "equal carries": (
        lambda x: sum(td.fori_loop(0, 3, lambda i, s: (2 * s[0], 3 * s[1]), (x[0], x[1]))),
        floats(0, 0),
        floats(8, 27),
    ),
    "empty scan": (
        lambda x: td.scan(lambda c, v: (c * v, c), x, np.zeros((0, 2)), checkpoint=True)[0].sum(),
        floats(3, 4),
        floats(1, 1),
    ),
    "no trips": (
        lambda x: td.while_loop(lambda v: v < 0, lambda v: v * x[9], x[0]),
        floats(3, 4),
        floats(1, 0),
    ),
    "empty axis": (lambda x: np.cumsum(x, 1).sum(), np.ones((2, 0)), np.ones((2, 0))),
    "stretched axis": (
        lambda a: np.minimum(a, np.array([[3, 3], [9, 0]])).sum(),
        np.array([[5.0, 1]]),
        np.ones((1, 2)),
    ),
    "product with a zero": (lambda x: np.cumprod(x).sum(), floats(2, 0, 3), floats(1, 8, 0)),
    "impossible states": (
        lambda x: np.logaddexp(np.logaddexp(x[0], x[1]), x[2]),
        floats(-np.inf, -np.inf, 1),
        floats(0, 0, 1),
    ),
    "masked root": (
        lambda x: np.where(x > 0, np.sqrt(x) + x * np.log(x), 0).sum(),
        floats(-1, 0, 1),
        floats(0, 0, 1.5),
    ),
    "masked rows": (masked_rows, floats(1, 1), floats(4, 6)),
    "unused last carry": (missing_last_factor, 1.0, 3.0),
    "saturated sigmoid": (lambda x: 1 / (1 + np.exp(-x)), -1000.0, 0.0),
    "maximum that does not cancel": (
        lambda x: np.log(np.exp(x - x.max()).sum() + 1) + x.max(),
        floats(0, -np.inf),
        floats(1, 0),
    ),
    "constant": (lambda x: 2.0, floats(1), floats(0)),
    "stopped": (lambda x: (x * td.stop_gradient({"a": x})["a"]).sum(), floats(3), floats(3)),
}


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_cases(name):
    function, at, want = EDGE_CASES[name]
    assert_same(td.grad(function)(at), np.asarray(want), 1e-4)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_hooks_and_callbacks_run_once(checkpoint):
    seen, calls = [], []

    def noise(v):
        calls.append(v)
        return np.float64(len(calls))

    def loss(w, xs, noisy):
        def step(h, x):
            x = td.callback(noise, x, x) if noisy else x
            return np.sin(td.hook("h", h) * w + x), None

        return td.scan(step, 0.0, xs, checkpoint=checkpoint)[0]

    xs, gradient = np.arange(1.0, 11), td.grad(loss)
    with td.hooks({"h": seen.append}):
        plain = gradient(0.5, xs, False)
    assert len(seen) == 10
    assert_same(gradient(0.5, xs * 0, True), plain)
    assert len(calls) == 10


def test_a_bad_index_raises_even_if_only_the_gradient_needs_it():
    def loss(x, places):
        return td.scan(lambda total, k: (total + x[k], None), 0.0, places)[0]

    with pytest.raises(IndexError, match="index 7"):
        td.grad(loss)(np.ones(3), np.array([0, 7, 9]))
    with pytest.raises(IndexError, match="index 5"):
        td.grad(lambda x, k: x[k].sum())(np.ones(3), np.array([5]))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: td.grad(lambda x: x)(np.ones(3)), td.TraceError, r"scalar.*\(3,\)"),
        (lambda: td.grad(lambda x: (x, x))(1.0), td.TraceError, "has_aux"),
        (lambda: td.grad(lambda x: x, has_aux=True)(1.0), td.TraceError, "result, aux"),
        (lambda: td.grad(lambda x: x * 1.0)(3), td.TraceError, "int64"),
        (lambda: td.grad(lambda x: x > 0)(3.0), td.TraceError, "bool"),
        (lambda: td.grad(lambda x: x * 1j)(3.0), td.TraceError, "holomorphic"),
        (lambda: td.grad(cubes, 2)(1.0), td.TraceError, "argnums"),
        (lambda: td.grad(3), TypeError, "needs a function"),
        (lambda: td.jvp(np.sin, (np.ones(2),), (np.ones(3),)), td.ShapeError, "tangent"),
        (lambda: td.jvp(cubes, (1.0,), (1.0, 2.0)), td.TraceError, "structure"),
        (lambda: td.vjp(cubes, np.ones(2))[1](np.ones(2)), td.ShapeError, "cotangent"),
        (
            lambda: td.grad(lambda x: td.callback(np.sin, x, x))(1.0),
            td.UnsupportedError,
            "custom_vjp",
        ),
    ],
)
def test_errors_name_the_cause_and_the_line(call, error, words):
    with pytest.raises(error, match=f"(?s){words}.*test_derivatives.py"):
        call()


def stacked_elements(loop, length):
    """The elements that one trip stores, with `length` for every symbolic size."""
    shapes = (y.shape[1:] for y in ops.loop_outputs(loop)[1])
    return sum(np.prod([n if isinstance(n, int) else length for n in shape]) for shape in shapes)


def test_a_tape_holds_what_was_read_and_never_the_buffer():
    def loss(xs):
        out = np.zeros_like(xs)
        for t in range(2, len(xs)):
            for j in range(td.stop_gradient(xs[t, 0] > -99) + 1):
                if xs[t, 1] > 0:
                    out[t] += np.tanh(out[t - 1 - j] * xs[t])
            if t % 500 == 0:
                out /= 1 + (out**2).sum()
        return (out**2).sum()

    for loop in loops_of(td.grad(loss), normal(1000, 3)):
        assert stacked_elements(loop, 1000) < 30


def test_products_with_weights_leave_the_reverse_loop():
    def loss(w, u, xs):
        return td.scan(lambda h, x: (np.tanh(h @ w + x @ u), None), xs[0], xs)[0].sum()

    _, backward = loops_of(td.grad(loss, (0, 1, 2)), normal(16, 16), normal(16, 16), normal(9, 16))
    assert sum(node.op is ops.MATMUL for node in backward.blocks[0].walk()) == 1
    assert len(backward.inputs) == 1


def test_a_checkpointed_scan_stacks_only_the_start_of_each_chunk():
    def loss(h, xs, checkpoint):
        return td.scan(lambda h, x: (np.sin(h * x), None), h, xs, checkpoint=checkpoint)[0].sum()

    gradient, h, xs = td.grad(loss, (0, 1)), normal(50), 2 + normal(400) / 9
    assert_same(gradient(h, xs, True), gradient(h, xs, False), 1e-9)
    forward, _ = loops_of(gradient, h, xs, True)
    assert forward.params["count"] != graph_of(gradient, h, xs, False).inputs[0].expr
    assert stacked_elements(forward, 400) == 50
    assert not any(ops.loop_outputs(n)[1] for n in forward.blocks[0].nodes if n.op is ops.LOOP)


@td.custom_vjp
def softplus(x):
    return np.log(1 + np.exp(x))


softplus.defvjp(lambda x: (softplus(x), x), lambda x, g: (2 * g / (1 + np.exp(-x)),))


def test_custom_rule_composes():
    """The rule is twice the true derivative, so that a test can tell which was used."""
    x = normal(3)
    slope = 2 / (1 + np.exp(-x))

    def in_loop(x):
        return td.map(lambda v: td.cond(v > -9, softplus, np.sin, v), x).sum()

    @td.jit
    def ways(x):
        batched = td.grad(lambda x: td.vmap(softplus)(x).sum())(x)
        pushed = td.jvp(softplus, (x,), (np.ones(3),))[1]
        return batched, td.vmap(td.grad(softplus))(x), td.grad(in_loop)(x), pushed

    assert_same(ways(x), (slope,) * 4)
    assert_same(td.jit(softplus)(x), softplus(x))
    curvature = td.hessian(lambda x: (softplus(x) ** 2).sum())(x)
    assert_same(curvature, np.diag(2 * slope**2 + softplus(x) * slope * (2 - slope)))


def test_custom_rule_with_fixed_arguments_trees_and_a_callback():
    def outside(limit, pair, n):
        return td.callback(np.sinh, pair["a"], pair["a"]) * pair["b"] * n

    def backward(limit, residuals, g):
        return {"a": np.clip(g * np.cosh(residuals), -limit, limit), "b": None}, None

    f = td.custom_vjp(outside, nondiff_argnums=(0,))
    f.defvjp(lambda limit, pair, n: (outside(limit, pair, n), pair["a"]), backward)
    got = td.grad(lambda pair: f(2.0, pair, 1).sum())({"a": floats(0, 9), "b": 1.0})
    assert_same(got, {"a": floats(1, 2), "b": np.float64(0)})


def test_custom_rule_errors():
    def closes_over(w):
        f = td.custom_vjp(lambda x: x * w)
        f.defvjp(lambda x: (x * w, None), lambda _, g: (g * w,))
        return f(w)

    with pytest.raises(td.UnsupportedError, match="closes over"):
        td.grad(closes_over)(1.0)
    f = td.custom_vjp(lambda x: x)
    with pytest.raises(td.TraceError, match="defvjp"):
        td.grad(f)(1.0)
    f.defvjp(lambda x: (x, None), lambda _, g: g)
    with pytest.raises(td.TraceError, match="tuple of 1"):
        td.grad(f)(1.0)


def test_a_saved_gradient_and_a_saved_rule_load(tmp_path):
    x = normal(3)
    td.save(
        tmp_path / "gradient", td.vmap(td.grad(lambda x: conditional_power(x) + softplus(x))), x
    )
    assert_same(td.load(tmp_path / "gradient")(x), 3 * x**2 + 2 / (1 + np.exp(-x)))
    td.save(tmp_path / "rule", td.jit(lambda x: softplus(x).sum()), x)
    assert_same(td.grad(td.load(tmp_path / "rule"))(x), 2 / (1 + np.exp(-x)))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (2,)])
def test_indexing_a_broadcast_scalar(shape):
    def masked(x):
        spread = np.broadcast_to(x[1], shape)
        return spread[spread > 0.5].sum()

    def taken(x, places):
        return np.broadcast_to(x[1], shape)[None].ravel()[places].sum()

    x = np.array([0.3, 0.7])
    np.testing.assert_array_equal(td.grad(masked)(x), [0, np.prod(shape)])
    np.testing.assert_array_equal(td.grad(taken)(x, np.zeros(3, int)), [0, 3])
