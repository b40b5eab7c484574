"""Branches, loops and jumps mean what they mean in Python."""

import collections
import itertools
import operator
from dataclasses import dataclass

import numpy as np
import pytest
from support import assert_slopes, normal

import treadle as td
from treadle.graph import ops
from treadle.graph.build import building
from treadle.graph.ir import Value

X = np.array([0.5, -1.0, 2.0, -0.25, 3.0, 0.0, -4.0])
SIGNS = (X, -X, np.abs(X) + 1, -np.abs(X) - 1, X[:1])


def loops_in(function, *args):
    graph = td.jit(function, backend="reference")._program_for(*args)[0].traced.graph
    return sum(node.op is ops.LOOP for node in graph.walk()), len(list(graph.walk()))


def test_conditions_short_circuit(same):
    def f(x, i):
        inside = 0 <= i < len(x) and x[i] > 0
        either = i >= len(x) or i < 0 or x[i] < 0
        value = x[i] if 0 <= i < len(x) else np.float64(-1)
        return inside, either, value, not inside, (i and x[0]) or x[1]

    assert same(f, *[(X, i) for i in (0, 1, 99, -99)]).compile_count == 1


def test_break_continue_and_else(same):
    def f(x):
        total, skipped = 0.0, 0
        for value in x:
            if value < 0:
                skipped += 1
                if value < -3:
                    break
                continue
            total += value
        else:
            total = -total
        return total, skipped

    assert same(f, *SIGNS, X[:0]).compile_count == 1


def test_return_from_nested_loops(same):
    def f(x, wanted):
        for i in range(len(x)):
            j = i + 1
            while j < len(x):
                if x[i] + x[j] == wanted:
                    return i, j
                if x[j] > 2.5:
                    break
                j += 1
            else:
                continue
            if i > 2:
                return -2, -2
        return -1, -1

    same(f, (X, 1.0), (X, 100.0), (X[:3], 100.0), (X[:0], 0.0), (X, -4.0))


def test_a_result_may_be_none_or_text(same):
    def f(x):
        for i, value in enumerate(x):
            if value > 2:
                return i, "large" if value > 2.5 else f"just {value:.1f}"

    same(f, X, -X, X[:2], X + 0.2)


def test_branches_may_give_different_ranks_and_lengths(same):
    def f(x):
        if x[0] > 1:
            return 0.0
        return x[1:] if x[0] > 0 else np.concatenate([x, x])

    same(f, *SIGNS[:4])


def test_a_name_first_bound_in_a_loop(same):
    def f(x):
        for i, value in enumerate(x):  # noqa: B007
            if value > 0:
                last = x * value
        return i, last

    same(f, *SIGNS, X[:0])


def test_a_name_that_starts_as_none(same):
    def f(x):
        previous, out = None, np.zeros(len(x))
        for t, row in enumerate(x):
            if t > 0:
                out[t] = (row - previous).sum()
            previous = row * 2
        return out, previous

    same(f, normal(5, 3), normal(1, 3), normal(0, 3))


def test_using_none_is_a_type_error_at_run_time(same):
    def f(x):
        best = None
        for value in x:
            if value > 0:
                best = value
        return best + 1

    same(f, *SIGNS)


def test_state_takes_the_fixed_point_of_promotion(same):
    def f(x):
        a, b, c = 0, 0, 0.0
        for row in x:
            a, b, c = b, c, c + row
        return a, b, c

    same(f, normal(4, 3, dtype=np.float32))


@dataclass
class Tank:
    level: float
    flows: tuple = (0.0, 0.0)

    @property
    def is_full(self):
        return True if self.level > 2 else False  # noqa: SIM210


class Counter:
    __slots__ = ("__count",)

    def __init__(self, start):
        self.__count = start if start > 0 else 0

    def __call__(self, step):
        if step > 0:
            self.__count += 1
        return self.__count


Point = collections.namedtuple("Point", "x y")


def test_state_in_containers_objects_and_closures(same):
    def f(x, start):
        store = {"sum": 0.0, "inner": {"low": [0.0, 0.0]}}
        tank, point, counter, calls = Tank(0.0), Point(0.0, 1.0), Counter(start), 0

        def visit(value):
            nonlocal calls
            if value > 0:
                calls += 1
                store.update(sum=store["sum"] + value)

        for value in x:
            visit(value)
            store["inner"]["low"][1] = min(store["inner"]["low"][1], value)
            if not tank.is_full:
                tank.level += value
            tank = Tank(tank.level, (value, tank.flows[0]))
            point = point._replace(x=point.y, y=point.x + counter(value))
        return store, tank, point, calls

    same(f, (X, 3), (-X, -3))


def test_ranges(same):
    def f(start, stop, step):
        total = 0
        for i in range(start, stop, step):
            total = total * 3 + i
        for i in reversed(range(start, stop, step)):
            total = total * 2 - i
        return total, len(range(start, stop, step)), 4 in range(start, stop, step)

    same(f, (0, 10, 3), (10, 0, -3), (3, 3, 1), (5, 0, 2), (-4, 7, 2), (0, 5, 0))


def test_iterables(same):
    def f(a, b):
        total = 0.0
        for k, (x, (p, q)) in enumerate(zip(reversed(a), b), 1):
            total += k * x * p - q
        for i, j in itertools.product(range(len(a)), range(len(b))):
            total += a[i] * b[j, 0] * (i - j)
        for index in np.ndindex(b.shape):
            total += b[index] * index[1]
        for n in itertools.count(1):
            if n * n > total**2:
                break
        return total, n, list(map(lambda x: x * 2 if x > 0 else x, a))  # noqa: C417

    assert same(f, (X, normal(4, 2)), (X[:2], normal(5, 2))).compile_count == 1


def test_comprehensions(same):
    def f(x):
        kept = [value * 2 for value in x if value > -2 if value != 0]
        pairs = [a - b for i, a in enumerate(x) for b in x[:i]]
        table = np.array([[a * b for b in x] for a in x])
        first = next((i for i in range(len(x)) if x[i] < 0), -1)
        return kept, pairs, table, first, any(x[i + 1] > 1 for i in range(len(x)))

    same(f, X, -X, X[:3] / 100)


def test_a_long_loop_stays_a_loop():
    def counted(n):
        def f(x):
            for _ in range(n):
                x = np.sin(x)
            i = 0
            while i < n:
                x, i = np.cos(x), i + 1
            return x

        return loops_in(f, X)

    assert counted(10) == counted(1_000_000)
    assert counted(10)[0] == 2


def test_loops_over_python_objects_unroll(same):
    layers = [normal(3 + k, 4 + k, seed=k) for k in range(7)]
    named = {f"layer{k}": layer for k, layer in enumerate(layers)}

    def f(x, depth):
        a = b = c = x
        for k in range(len(layers)):
            a = np.tanh(a @ layers[k])
        for k in range(depth):
            b = b @ named[f"layer{k}"]
        k = 0
        while k < len(layers):
            c, k = c @ layers[k], k + 1
        gain = 0.0
        for layer in layers:
            gain += layer.sum() * x[0]
            if gain > 1:
                break
        return a, b, c, gain

    same(f, (X[:3], 6), (-X[:3], 2), backend="reference")


def test_a_loop_of_plain_python_gives_plain_python(same):
    def f(x):
        names, size = [], 1
        for k in range(30):
            names.append("x" * k)
        while size < 100:
            size *= 2
        return x * len("".join(names)), np.zeros((1,) * (size // 64))

    same(f, X)


def test_a_test_on_sizes_is_guarded_if_an_arm_cannot_be_traced(same):
    def f(a, b):
        return a @ b if a.shape[1] == b.shape[0] else a.T @ b

    same(f, (normal(2, 3), normal(3, 4)), (normal(3, 2), normal(3, 4)), backend="reference")


def test_recursion_on_arguments_and_on_python_objects(same):
    tree = (0, (1, "a", (2, "b", "c")), (3, "d", "e"))

    def classify(x, node=None):
        node = tree if node is None else node
        if isinstance(node, str):
            return node
        return classify(x, node[1]) if x[node[0]] > 0 else classify(x, node[2])

    def power(x, n):
        return 1.0 if n == 0 else x * power(x, n - 1)

    assert same(classify, *SIGNS[:4]).compile_count == 1
    same(power, (1.5, 0), (1.5, 3), backend="reference")


def test_functions_picked_at_run_time(same):
    steps = [np.sin, lambda x: x * 2, np.negative]
    costs = {0: 1.5, 2: -1.0}

    def f(x, codes):
        for code in codes:
            squash = np.tanh if x > 1 else np.exp
            x = squash(steps[code](x)) + costs[code & 2]
        return x

    same(f, (0.5, np.array([0, 1, 2, 1])), (0.5, np.array([3])))


def test_with_and_finally_and_try_around_plain_python(same):
    def f(x):
        try:
            scale = {"a": 2.0}["b"]
        except KeyError:
            scale = 3.0
        total = 0.0
        with np.errstate(all="ignore"):
            for value in x:
                try:
                    if value < 0:
                        continue
                    total += value
                finally:
                    total *= scale
        return total

    same(f, X)


def test_generator_functions_yield_traced_values(same):
    def halves(x):
        yield x[: len(x) // 2]
        yield np.array([x[0], x[-1]])

    same(lambda x: [part.sum() for part in halves(x)], X)


@pytest.mark.parametrize("transform", ["grad", "vmap"])
def test_transformations_pass_through_statements(transform):
    def f(x):
        level, out = 0.0, []
        for value in x:
            level = level * 0.5 + value if value > 0 else level * value
            out.append(level)
            if level > 3:
                break
        return np.sum(np.array(out) ** 2)

    x = X + 0.1
    if transform == "grad":
        want = [(f(x + 1e-6 * e) - f(x - 1e-6 * e)) / 2e-6 for e in np.eye(len(x))]
        np.testing.assert_allclose(td.grad(f)(x), want, atol=1e-6)
    else:
        np.testing.assert_allclose(td.vmap(f)(np.stack([x, -x])), [f(x), f(-x)])


def test_a_first_trip_that_is_unlike_the_others(same):
    def f(x):
        top, history = np.full(1, -np.inf), collections.defaultdict(list)
        for row in x:
            top = np.maximum(top, row)
            history["sum"].append(row.sum())
        return top, dict(history)

    assert same(f, normal(4, 3), normal(7, 3)).compile_count == 1


def test_a_state_machine(same):
    def f(x):
        state, mode, total = 0, "up", 0.0
        for value in x:
            match state:
                case 0 if mode == "up":
                    state = 1 if value > 0 else 0
                case 1 | 2:
                    state, mode = 3, "down" if mode in ("up", "level") else "up"
                    continue
                case _:
                    state = 0
            total += value * state
        return state, mode, total

    same(f, *SIGNS)


def test_a_generator_is_a_loop_wherever_it_is_used(same):
    def f(x):
        doubled = (value * 2 for value in x if value > 0)
        total = sum(doubled)
        for y in (value + 1 for value in x if value < 0):
            total *= y
        names = (str(k) for k in range(9))
        return total, next(names) + next(names), ",".join(names)

    same(f, X, -X)


def test_tracing_stacked_slices_stays_small():
    def f(x, layers):
        for _ in layers:
            x = np.concatenate([x[:1], x[1:-1], x[-1:]])
            x = np.concatenate([x[:, :2], x[:, 2:3], x[:, 3:]], axis=1).ravel().reshape(x.shape)
        return x

    x = normal(5, 6)
    np.testing.assert_array_equal(td.jit(f, backend="reference")(x, [None] * 12), x)


def test_no_array_that_a_loop_walks_causes_a_compile(same):
    def f(a, b, c, d):
        total, i = 0.0, 0
        for t in range(len(a)):
            total += a[t] * b[t] + c[t : t + 2].sum()
        while i < len(d) and d[i] < 9:
            i += 1
        return total, i

    assert same(f, (X, X, X, X), (X[:3], X[:4], X[:5], X[:6])).compile_count == 1


def test_an_arm_that_the_branches_around_rule_out_is_not_traced(same):
    def mean(x):
        return checked_mean(x) if x.size == 0 else x.sum() / x.size

    def checked_mean(x):
        return np.float64("nan") if len(x) < 1 else mean(x)

    def f(x, policy="keep"):
        high = x.max() > 1
        if high and policy == "drop":
            return np.linalg.no_such_function(x)
        if high and x[0] > 0:
            return checked_mean(x[x < 0]) if high else np.linalg.no_such_function(x)
        return checked_mean(x[x > 0])

    same(f, *SIGNS, dynamic=True)


@pytest.mark.parametrize("outer", ["<", "<=", "==", "!=", ">", ">="])
def test_comparisons_inside_comparisons_keep_their_meaning(outer, same):
    names = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
    tests, first = [getattr(operator, x) for x in names.values()], getattr(operator, names[outer])
    pairs = list(itertools.product(tests, (1, 2, 3)))

    def inside(n):
        return sum([2**k if test(n, edge) else 0 for k, (test, edge) in enumerate(pairs)])

    def f(x):
        n = len(x[x > 0])
        return inside(n) if first(n, 2) else -inside(n)

    same(f, *[np.arange(6.0) - k for k in range(6)], backend="reference")


def test_a_subclass_hands_traced_values_to_a_generated_init(same):
    @dataclass
    class Point:
        x: float

    class Doubled(Point):
        def __init__(self, x):
            super().__init__(2 * x)

    same(lambda x: Doubled(x).x, X)


class Pair(tuple):
    __slots__ = ()


class Fit(collections.namedtuple("Fit", "slope intercept")):
    def __new__(cls, slope, intercept, error):
        made = super().__new__(cls, slope, intercept)
        made.error = error
        return made


@pytest.mark.parametrize("in_a_branch", [False, True])
def test_subclasses_of_tuple_keep_their_items_and_attributes(in_a_branch):
    def f(x):
        if in_a_branch and x[0] > 0:
            return Pair([x, -x]), Fit(x[0], x[1], x.std())
        return Pair([2 * x, x]), Fit(x[2], x[3], x.max())

    compiled = td.jit(f, backend="reference")
    for x in (X, -X):
        (pair, fit), (own_pair, own_fit) = compiled(x), f(x)
        assert (type(pair), type(fit), type(fit.error)) == (Pair, Fit, np.float64)
        np.testing.assert_allclose([*pair], [*own_pair])
        np.testing.assert_allclose([*fit, fit.error], [*own_fit, own_fit.error])


def test_the_states_of_a_recurrence_broadcast_one_after_another(same):
    def clenshaw(x, c):
        older, old, new = c[:1], c[1:2], c[2:3]
        for each in c[3:]:
            older, old, new = old, new, each + 2 * x * new - older
        return older, old, new

    compiled = same(clenshaw, *[(X, np.arange(n) / 9) for n in (9, 12, 7)])
    assert compiled.compile_count == 1
    same(clenshaw, *[(X, np.arange(n) / 9) for n in (3, 4, 5, 6)], backend="reference")
    same(np.polynomial.chebyshev.chebval, (X, np.arange(9.0)), backend="reference")


def centred(x):
    middle = x.mean(0, keepdims=True) if x[0, 0] > 0 else x.mean(1, keepdims=True)
    return np.sin(x - middle) * (x[:1] if x[1, 1] > 0 else x[:2].repeat(2, 0))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_size_that_one_arm_keeps_as_1_broadcasts(dynamic, same):
    x = np.abs(normal(4, 3))
    y = x * [1, -1, 1]
    same(centred, x, -x, y, -y, x[:3], -x[:3], dynamic=dynamic)
    for each in (x, -x, y):
        assert_slopes(lambda x: centred(x).sum(), each, dynamic=dynamic)


def test_the_first_of_some_elements_broadcasts(same):
    def f(x):
        kept = x[x > 0]
        return kept - kept[:1], kept[:1] * kept

    same(f, *SIGNS)


def test_a_size_that_the_arms_agree_on_is_that_size():
    with building([flag := Value(np.dtype(bool))], alone=True):
        (size,) = ops.cond(flag, [lambda: [ops.size_value(2)]] * 2)
    assert ops.as_size(size) == 2


def test_a_dataclass_argument_whose_field_is_a_property():
    @dataclass(init=False)
    class Gain:
        value: float

        def __init__(self, value):
            self._value = value

        @property
        def value(self):
            return self._value

    compiled = td.jit(lambda gain, x: gain.value * x, backend="reference")
    for value in (2.0, 3.0):
        np.testing.assert_array_equal(compiled(Gain(value), X), value * X)


def test_a_named_tuple_from_outside_brings_its_attributes():
    fit = Fit(X, 2.0, 3.0)

    def reset(given):
        given.error = 0.0

    for f in (lambda given: given.slope * given.error, lambda _: fit.slope * fit.error):
        compiled = td.jit(f, backend="reference")
        for fit.error in (3.0, 5.0):
            np.testing.assert_array_equal(compiled(fit), X * fit.error)
        assert compiled.compile_count == 1
    with pytest.raises(td.TraceError, match="attribute of a tuple from outside"):
        td.jit(reset)(fit)
