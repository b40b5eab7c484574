"""What a function changes outside itself is changed in every call."""

import collections
import dataclasses
import types

import numpy as np
import pytest
from tracing.outside.twins import X, attempt, twins

import treadle as td

CALLS, LAST = 0, None


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


@twins(compiles=1)
def test_an_optimiser(jit):
    class Adam:
        t = 0

        def __init__(self):
            self.w, self.m, self.v = np.ones(3), np.zeros(3), np.zeros(3)

        @jit
        def step(self, g):
            self.t += 1
            self.m = 0.9 * self.m + 0.1 * g
            self.v *= 0.99
            self.v += 0.01 * g * g
            self.w -= self.m / (1 - 0.9**self.t) / np.sqrt(self.v / (1 - 0.99**self.t))

    adam = Adam()
    w, first_m = adam.w, adam.m
    for k in range(1, 4):
        adam.step(X * k)
    return vars(adam), adam.w is w, first_m, Adam.t


@twins(compiles=1)
def test_global_and_nonlocal_variables(jit):
    global CALLS, LAST
    CALLS, LAST, total = 0, X, np.float64(0)

    @jit
    def f(xs):
        global CALLS, LAST
        nonlocal total
        for x in xs:
            if x > 1:
                CALLS += 1
                total += x
        LAST = xs * total

    f(X), f(np.arange(9.0)[:3])
    return CALLS, LAST, total


@twins
def test_changes_in_loops_branches_and_helpers(jit):
    s = Box(best=None, steps=0, level=np.zeros(2), stats={"high": 0})

    def note(x):
        s.stats["high"] += 1
        s.found = x

    @jit
    def f(xs):
        for x in xs:
            s.steps += 1
            s.level = 0.5 * s.level + x
            if x > 2:
                note(x)
                if s.best is None or x > s.best:
                    s.best = x

    seen = []
    for xs in (X[:0], X[:2], X, X * 3):
        f(xs)
        seen.append(repr(vars(s)))
    return seen


@twins(compiles=1)
def test_histories_grow_with_no_compile(jit):
    losses, s = [], Box(history={"loss": [], "name": []}, recent=collections.deque(maxlen=2))

    @jit
    def f(xs):
        losses.append((len(xs), xs.sum()))
        s.history["name"].append("step")
        for x in xs:
            if x > 1:
                s.history["loss"].append(x * 2)
        s.recent.append(xs * 2)

    for k in range(4):
        f(X * k)
    return losses, s.history, list(s.recent)


@twins(compiles=2)
def test_a_history_that_is_read_too(jit):
    losses = []

    @jit
    def f(x):
        losses.append(x.sum())
        return np.mean(losses[-3:]), len(losses)

    return [f(X * k) for k in range(8)], losses


@twins(compiles=1)
def test_containers_among_the_arguments(jit):
    @dataclasses.dataclass
    class State:
        level: np.ndarray
        count: int

    @jit
    def f(x, state, table, history):
        state.level, state.count = state.level + x, state.count + 1
        table["total"] += float(x.sum())
        history.append(x[0])
        return state

    state, table, history = State(np.zeros(3), 0), {"total": 0.0}, []
    same = [f(X * k, state, table, history) is state for k in range(4)]
    return same, vars(state), table, history


@twins
def test_lists_dicts_and_sets_changed_whole(jit):
    s = Box(queue=[1.0, 2.0, 3.0], table={"a": 1, "b": 2}, seen=set(), gone=1)

    @jit
    def f(x, key):
        s.queue.insert(0, s.queue.pop() + x[0])
        s.table[key] = s.table.pop("a", 0) + 1
        s.seen.add(key)
        if hasattr(s, "gone"):
            del s.gone

    for key in "cda":
        f(X, key)
    return s.queue, s.table, sorted(s.seen), sorted(vars(s))


@twins(compiles=1)
def test_a_cache_that_is_written_in_place(jit):
    s = Box(keys=np.zeros((8, 3)), at=0)

    @jit
    def push(x):
        s.keys[s.at] = x
        s.at += 1
        return s.keys[s.at - 1] @ s.keys.T

    return [push(X * k) for k in range(5)], vars(s)


@twins
def test_two_paths_to_one_array(jit):
    s = Box(a=np.zeros(3), b=np.zeros(3))

    @jit
    def f(x, y):
        s.a += 1
        x += 1
        return s.b + y

    x = np.zeros(3)
    seen = [f(x, X), f(x, x), f(s.a, X), f(x, s.a)]
    s.b = s.a
    return seen, f(x, X), x, s.a


@twins
def test_two_paths_to_one_object(jit):
    @jit
    def f(a, b):
        a.n += 1
        return b.n

    a, b = Box(n=0), Box(n=10)
    return f(a, b), f(a, a), f(b, a), a.n, b.n


def test_overlapping_views_are_refused():
    whole = np.zeros(4)
    part = whole[1:]

    @td.jit
    def f(x):
        whole[1] = x[0]
        return part.sum()

    with pytest.raises(td.TraceError, match="whole, which overlaps part"):
        f(X)


@twins
def test_what_is_stored_or_returned_keeps_its_identity(jit):
    s = Box(w=np.ones(3), kept=np.ones(3))

    @jit
    def f(x):
        s.new = made = x * 2
        s.given, s.tail = x, made[1:]
        if x[0] > 5:
            s.kept = x * 3
        return made, s.w, s, x[::-1], x if x[0] > 0 else s.w

    seen = []
    for x in (X.copy(), -X):
        kept = s.kept
        made, w, owner, backwards, either = f(x)
        seen += [made is s.new, s.given is x, w is s.w, owner is s, s.kept is kept]
        seen += [either is x, either is s.w]
        made[2], backwards[0] = 7, 9
        seen += [s.tail, x]
    return seen


@twins
def test_views_of_arguments_are_returned_as_views(jit):
    f = jit(lambda m, z, k: (m.T, m[k], m.reshape(-1)[1::2], z.imag, m + 0))
    m, z = np.zeros((2, 3)), np.zeros(2, complex)
    for k, view in enumerate(f(m, z, 1)):
        view += k + 1
    return m, z


@twins
def test_python_numbers_come_back_as_such(jit):
    f = jit(lambda x, n: (len(x) + n, float(x[0]), n > 2, x[0], 1, 2.5, True, {"k": n * 1j}))
    return f(X, 3)


@twins(compiles=1)
def test_new_objects_and_closures_can_leave(jit):
    @jit
    def f(x):
        y = x * 2
        return Box(y=y, parts=[y.sum()], note="new"), lambda k: y * k, []

    (a, scaled, empty), (b, _, other) = f(X), f(-X)
    return vars(a), vars(b), scaled(3), empty is other


@twins
def test_setters_and_slots(jit):
    class Clamped:
        __slots__ = ("_level", "sets")

        @property
        def level(self):
            return self._level

        @level.setter
        def level(self, new):
            self._level = min(new, 4.0)

        def __setattr__(self, name, value):
            if name == "_level":
                super().__setattr__("sets", getattr(self, "sets", 0) + 1)
            super().__setattr__(name, value)

    c = Clamped()
    c.level = 0.0

    @jit
    def f(step):
        c.level += step

    f(3.0), f(3.0)
    return c.level, c.sets


@twins
def test_class_and_function_attributes(jit):
    class Node:
        made = 0

        def __init__(self):
            Node.made += 1

    def helper():
        helper.calls += 1

    helper.calls = 0
    f = jit(lambda x: (helper(), x * Node().made)[1])
    return f(X), f(X), Node.made, helper.calls


@twins
def test_what_was_done_before_an_error_stays_done(jit):
    s = Box(calls=0, done=0, seen=[], total=np.float64(0))

    @jit
    def f(xs, ids):
        s.calls += 1
        if xs[0] < 0:
            raise ValueError("negative")
        for i in ids:
            s.seen.append(i)
            s.total = s.total + xs[i]
        s.done += 1

    calls = [(X, [0, 1]), (-X, [0]), (X, [2, 7, 1]), (X, [1])]
    return [(attempt(f, xs, np.array(ids)), repr(vars(s))) for xs, ids in calls]


@twins
def test_what_was_written_before_an_error_stays_written(jit):
    s = Box(u=np.arange(4.0), mode="on")

    @jit
    def f(v, ids):
        v *= 2
        if v[0] < 0:
            s.mode = "off"
            s.u[0] = 7
            raise ValueError("negative")
        for i in ids:
            s.u[1:] = s.u[:-1] + 1
            v[i] += s.u[-1]
        v[:] = 0

    calls = [(X.copy(), [0, 1]), (-X, [0]), (X.copy(), [2, 1, 7, 1])]
    return [(attempt(f, v, np.array(ids)), v, s.u.copy(), s.mode) for v, ids in calls]


@twins
def test_what_is_written_after_an_error_is_not(jit):
    @jit
    def f(v):
        new = v + 1
        assert new.max() < 5
        v[:] = new

    v = X.copy()
    return [(attempt(f, v), v.copy()) for _ in range(3)]


@twins
def test_an_array_in_an_argument_may_change_its_length(jit):
    total = jit(lambda s: s.w.sum())
    return [total(Box(w=np.ones(n))) for n in (3, 4, 2)]


@twins
def test_a_list_that_is_replaced_on_some_paths_is_itself_on_the_rest(jit):
    s = Box(batch=[], sums=[])

    @jit
    def f(xs):
        for x in xs:
            if x < 0:
                s.sums.append(sum(s.batch))
                s.batch = []
            s.batch.append(x)

    seen = []
    for xs in (X, X * [1, -1, 1], X[:0], -X):
        old = s.batch
        f(xs)
        seen += [s.batch is old, list(old), list(s.batch), list(s.sums)]
    return seen


@twins
def test_a_dict_that_every_trip_replaces(jit):
    s = Box(params={"w": np.ones(3), "b": 0.5})

    @jit
    def f(xs):
        for x in xs:
            s.params = {name: value * x for name, value in s.params.items()}

    return [(old := s.params, f(xs), s.params is old, s.params) for xs in (X, X[:0], X[:2])]


@twins
def test_two_names_that_a_loop_gives_one_array_keep_it(jit):
    s = Box(now=np.ones(3), best=np.zeros(3))

    @jit
    def f(xs):
        for x in xs:
            s.now = s.now + x
            if x > 0:
                s.best = s.now

    return [(f(xs), s.best is s.now, s.best, s.now) for xs in (X, X * [1, 1, -1])]


@twins
def test_a_wrong_type_in_a_loop_comes_after_the_changes(jit):
    s = Box(calls=0, trips=0, counts=np.zeros(3, int))

    @jit
    def f(xs):
        s.calls += 1
        for x in xs:
            s.trips += 1
            s.counts *= x

    with pytest.raises(TypeError):
        f(X)
    return s.calls, s.trips


@twins
def test_a_write_in_a_branch_that_always_raises(jit):
    rng = np.random.default_rng(0)

    @jit
    def f(v):
        if rng.random() < 0.5:
            v[0] += rng.random()
            raise ValueError("unlucky")

    v = X.copy()
    return [(attempt(f, v), v.copy()) for _ in range(6)]


@twins(backend="reference")
def test_a_list_that_only_an_untaken_branch_builds_is_not_read_past_its_end(jit):
    s = Box(log=[])

    @jit
    def f(xs):
        if xs[0] < 0:
            s.log = [0.5]
            for x in xs:
                s.log.append(x)

    return [(f(xs), list(s.log)) for xs in (X, -X)]


def test_an_error_says_when_a_large_array_was_not_copied():
    @td.jit
    def f(table, ids):
        for i in ids:
            table[i] += 1

    table = np.zeros(100_000)
    with pytest.raises(IndexError, match="assignments to table may not"):
        f(table, np.array([1, 2, 10**6]))
    table = np.zeros(10_000)
    with pytest.raises(IndexError) as caught:
        f(table, np.append(np.arange(200_000) % 10_000, [10**6, 0]))
    assert (table == 20).all() and not hasattr(caught.value, "__notes__")


def test_a_cache_is_copied_only_if_a_check_will_fail_after_it_is_written():
    def step(cache, w, ids, at, width):
        rows = w[ids] @ w
        cache[at : at + 1] = rows[0]
        return cache[: at + 1].sum(0) + rows[:, :width] @ w[:200]

    f, w, ids = td.jit(step), np.ones((200, 200)), np.arange(200)
    cache, wanted = np.zeros((1000, 200)), np.zeros((1000, 200))
    for at in (5, 6):
        np.testing.assert_array_equal(f(cache, w, ids, at, 200), step(wanted, w, ids, at, 200))
    program, leaves = f._program_for(cache, w, ids, 7, 200)
    assert program.is_exposed and program._copies([cache], program.bind(leaves)) is None
    for args, error in [((ids + 1, 8, 200), IndexError), ((ids, 9, 199), ValueError)]:
        for call, target in [(f, cache), (step, wanted)]:
            with pytest.raises(error):
                call(target, w, *args)
        np.testing.assert_array_equal(cache, wanted)


@twins
def test_an_error_that_is_sure_comes_after_the_changes(jit):
    s = Box(calls=0)

    @jit
    def f(x):
        s.calls += 1
        raise KeyError("always")

    return attempt(f, X), attempt(f, X), s.calls


def test_changes_under_a_gradient_happen_once():
    s = Box(calls=0, losses=[])

    def loss(w):
        s.calls += 1
        s.hidden = np.tanh(w)
        s.losses.append(total := (s.hidden**2).sum())
        return total

    slope = td.grad(loss)
    for w in (X, X / 2):
        np.testing.assert_allclose(slope(w), 2 * np.tanh(w) / np.cosh(w) ** 2)
        np.testing.assert_allclose(s.hidden, np.tanh(w))
    assert s.calls == 2 and slope.compile_count == 1
    np.testing.assert_allclose(s.losses, [(np.tanh(w) ** 2).sum() for w in (X, X / 2)])


def test_the_control_flow_functions_may_change_things():
    s = Box(calls=0, seen=[])

    def note(x):
        s.calls += 1
        s.seen.append(x.sum())
        return x + 1

    def f(xs):
        carry, ys = td.scan(lambda c, x: (note(c), {"y": c * x}), xs, xs, reverse=True)
        carry = td.while_loop(lambda c: c[0] < 6, note, carry)
        carry = td.fori_loop(0, 2, lambda _, c: note(c), carry)
        carry = td.cond(xs[0] > 0, note, np.sin, td.switch(5, [np.sin, note], carry))
        return carry, ys["y"], td.map(note, xs)

    compiled = td.jit(f)
    for _ in range(2):
        s.calls, s.seen = 0, []
        carry, ys, mapped = compiled(X)
        assert (s.calls, s.seen) == (12, [6, 9, 12, 15, 18, 21, 24, 27, 30, 1, 2, 3])
        assert carry.tolist() == [10, 11, 12] and mapped.tolist() == [2, 3, 4]
        assert ys.tolist() == [[3, 4, 5], [4, 6, 8], [3, 6, 9]]
    assert td.map(note, X).tolist() == [2, 3, 4] and s.calls == 15


def test_changes_under_vmap_are_refused():
    s = Box(calls=0)

    def row(x):
        s.calls += 1
        return x

    with pytest.raises(td.TraceError, match=r"s\.calls"):
        td.vmap(row)(X)
    assert s.calls == 0


def test_a_failed_trace_leaves_no_tracer():
    s = Box(level=1.0, seen=[])

    @td.jit
    def f(x):
        s.level = x.sum()
        s.seen.append(x)
        return x @ np.ones(4)

    with pytest.raises(td.ShapeError):
        f(X)
    assert vars(s) == {"level": 6.0, "seen": [X]} and type(s.level) is np.float64


def test_a_state_of_64_bits_does_not_compile_for_each_value():
    class Generator:
        state = 1

        def step(self):
            self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
            return self.state >> 40

    plain, ours = Generator(), Generator()
    step = td.jit(ours.step)
    assert [step() for _ in range(30)] == [plain.step() for _ in range(30)]
    assert ours.state == plain.state
    assert step.compile_count <= 3
    double = td.jit(lambda s: s * 2 % 2**64)
    numbers = [2**63, 2**64 - 1, 5, 2**63 + 9, -3, 2**64]
    assert [double(s) for s in numbers] == [s * 2 % 2**64 for s in numbers]
    assert double.compile_count == 3


def test_a_view_that_a_branch_chose_comes_back_as_a_view():
    def choose(x, y, k):
        if x[0] > 0:
            return x[int(x[1]) :: 2]
        part = y.reshape(2, 3).T[k] if x[1] > 0 else (y[:2] if x[2] > 0 else y[:2] * 1)
        return part[::-1]

    compiled = td.jit(choose)
    for first in ([1.0, 2, 0], [-1.0, 1, 0], [-1.0, -1, 1], [-1.0, -1, -1]):
        after = []
        for function in (choose, compiled):
            x, y = np.array([*first, 4, 5, 6]), np.arange(6.0)
            function(x, y, 1)[0] += 100
            after.append([*x, *y])
        assert after[0] == after[1]
    assert compiled.compile_count == 1


def skip_leading(x, box):
    while len(x) > 1 and x[0] < 3:
        x = x[1:]
    return x


def thin_out(x, box):
    rows = x.reshape(-1, 2)
    for _ in range(int(x[1])):
        rows = rows[::-2]
    return rows[:, 1], rows


def best_row(x, box):
    rows = x.reshape(-1, 2)
    box.best = rows[0]
    for row in rows:
        if row[1] % 7 > box.best[1] % 7:
            box.best = row
    return box.best[::-1]


def new_buffer(x, box):
    head = x[:2]
    if x[1] > 0:
        box.best = x * 2
        head = box.best[1:3]
    return head, box.best


def local_and_rest(x, box):
    rest = whole = x + 1
    while rest[0] < 3:
        rest = rest[2:]
    return whole, rest


@pytest.mark.parametrize("function", [skip_leading, thin_out, best_row, new_buffer, local_and_rest])
def test_a_view_that_a_loop_or_branch_made_shares_its_memory(function):
    def seen(f, x):
        box = types.SimpleNamespace(best=np.zeros(len(x)))
        result = f(x, box)
        arrays = [x, box.best, *(result if isinstance(result, tuple) else [result])]
        states = [[a.tolist() for a in arrays]]
        for array in arrays:
            array += 100
            states.append([a.tolist() for a in arrays])
        return states

    compiled = td.jit(function)
    for start, n in [(0, 12), (1, 16), (5, 12), (-1, 8)]:
        x = np.arange(n, dtype=float) + start
        assert seen(compiled, x.copy()) == seen(function, x)
