"""Writes reach every name that NumPy would reach, or are refused."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import normal

import treadle as td

X = np.array([0.5, -1.0, 2.0, -0.25])
TABLE = np.arange(4.0)


def test_swapped_arguments_get_the_right_contents(same):
    def f(a, b, n):
        for i in range(n):
            b[:] = a[::-1] + i
            a, b = b, a
        a[0] = 100
        return a, b

    assert same(f, *[(X, X * 2, n) for n in range(4)]).compile_count == 1


def test_a_swap_under_a_condition(same):
    def f(a, b, flags):
        first = a
        for flag in flags:
            a += 1
            if flag:
                a, b = b, a
            b[0] = first[1]
        return a is first, a

    same(f, *[(X, X * 2, np.array(flags)) for flags in ([1, 0, 1], [0, 0, 1], [0, 0, 0])])


def test_swapped_views_of_one_buffer(same):
    def f(x, n):
        buffer = np.stack([x, x])
        old, new = buffer
        for _ in range(n):
            new[1:] = old[:-1] + old[1:]
            old, new = new, old
        return buffer, old

    same(f, (X, 3), (X, 2), (X, 0))


def test_a_view_that_moves_is_still_a_view(same):
    def f(x):
        row, rest = x[0], x[:, 0]
        for i in range(1, len(x)):
            row *= 2
            if x[i, 0] > 0:
                row = x[i]
            rest = rest[1:]
            rest += 1
        return row, rest

    same(f, normal(6, 3), normal(1, 3))


def test_a_write_to_what_may_be_either_array(same):
    def f(a, b):
        chosen = a if a[0] > 0 else b
        chosen += 1
        a[1] = 7
        return chosen * 1

    same(f, (X, X * 2), (-X, X * 2))


def test_rebinding_in_a_loop_leaves_the_argument_alone(same):
    def f(x, n):
        for _ in range(n):
            x = np.sin(x)
        x /= x.sum()
        return x

    compiled = same(f, (X, 2), (X, 0))
    frozen = X.copy()
    frozen.flags.writeable = False
    np.testing.assert_allclose(compiled(frozen, 3), f(X, 3))


def test_only_the_first_trip_writes_to_the_argument(same):
    def f(x, n):
        for _ in range(n):
            x += 1
            x = x * 2
        return x

    same(f, (X, 3), (X, 1), (X, 0))


def test_a_row_that_is_read_after_a_write_to_its_array(same):
    def f(x):
        out, total = np.zeros_like(x), 0.0
        previous, level = np.ones(x.shape[1]), out[0]
        for t in range(1, len(x)):
            out[t] = previous + level + x[t]
            total += previous.sum() + level.sum()
            previous, level = out[t], level * 0.5 + 1
        return out, total

    same(f, normal(5, 3), normal(1, 3))


def test_a_write_to_what_may_be_part_of_another_array_is_refused():
    def f(x):
        part = x[1:] if x[0] > 0 else x[1:] * 2
        part += 1
        return x.sum()

    np.testing.assert_array_equal(td.jit(f)(-X), -X.sum())
    with pytest.raises(td.TraceError, match=r"(?s)share memory.*part \+= 1"):
        td.jit(f)(X.copy())


def test_two_names_for_one_new_array(same):
    def f(x):
        a = b = x * 1
        for value in x:
            if value > 0:
                a = b = a * value
            else:
                a = a * 2
            a += 1
        return a, b

    same(f, X, -X)


def test_writes_through_helpers_and_out(same):
    def clip_rows(rows, limit):
        for row in rows:
            if row.max() > limit:
                np.minimum(row, limit, out=row)

    def f(x):
        clip_rows(x.T[1:], 0.3)
        x[0, 0], x[1, 1] = x[1, 1], x[0, 0]

    same(f, normal(4, 5))


def test_arrays_made_from_constants_can_be_written(same):
    def f(x):
        made = [TABLE.copy(), TABLE * 2, -TABLE, TABLE[[0, 1]], np.hanning(4), np.array([1.0, 2])]
        for array in made:
            for i in range(len(x) // 2):
                array[i] += x[i]
        return made

    same(f, X)
    np.testing.assert_array_equal(TABLE, np.arange(4.0))


def set_item(x):
    TABLE[0] = x[0]


def set_constant(x):
    TABLE[1:][0] = 5


def add_in_place(x):
    state = {"table": TABLE}
    state["table"] += 1


def fill(x):
    TABLE.fill(1)


def after_a_branch(x):
    y = TABLE if x[0] > 0 else x * 2
    y[0] = 1


def after_appending(x):
    out, y = [], x * 1
    for value in x:
        y += value
        out.append(y)
    return np.array(out)


def through_a_list(x):
    out = [x * value for value in x]
    out[0][0] = 1


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("function", [set_item, set_constant, add_in_place, fill, after_a_branch])
def test_a_write_to_a_global_array_reaches_it(function, freeze, monkeypatch):
    left = []
    for f in (function, td.jit(function, backend="reference", freeze=freeze)):
        monkeypatch.setitem(globals(), "TABLE", np.arange(4.0))
        f(X), f(-X)
        left.append(TABLE)
    np.testing.assert_array_equal(*left)


@pytest.mark.parametrize("function", [after_appending, through_a_list])
def test_a_write_that_cannot_keep_its_meaning_is_refused(function):
    with pytest.raises(td.TraceError, match=r"(?s)cannot write.*test_aliasing\.py"):
        td.jit(function, backend="reference")(X)


def test_a_container_with_two_names_is_not_quietly_parted(same):
    def f(x):
        best = path = [0.0]
        for value in x:
            path.append(value)
            best = path if value > 1 else [value]
        path.append(1.0)
        return best

    same(f, X, np.array([0.5, 3.0]), backend="reference")


def test_a_write_after_td_cond_is_seen_in_its_result(same):
    def f(x):
        y = td.cond(x[0] > 0, lambda: x, lambda: x + 1)
        x[1] = 9
        return y

    np.testing.assert_array_equal(td.jit(f)(X.copy())[:2], [0.5, 9])
    np.testing.assert_array_equal(td.jit(f)(-X)[:2], [0.5, 2])


def test_an_index_is_checked_even_where_every_element_is_the_same(same):
    def f(x, i):
        return np.zeros(5)[i], np.broadcast_to(x, (3, 4))[i], np.ones(3)[np.array([i, 0])]

    same(f, (X, 2), (X, 3), (X, 7))


def test_slices_with_extreme_bounds_and_steps(same):
    far = 2**63 - 1
    calls = [(X, a, b, k) for a in (1, far, -far) for b in (far, -far) for k in (2, far, -1, -far)]
    same(lambda x, start, stop, step: x[start:stop:step], *calls)


def test_a_helper_may_return_its_argument_or_a_new_container(same):
    def updated(state, value):
        if value < 0:
            return state
        return {"sum": state["sum"] + value}

    def f(x):
        state = {"sum": 0.0}
        for value in x:
            state = updated(state, value)
            state["sum"] += 1
        return state

    same(f, X)


READ_ONLY_VIEWS = {
    "diag": np.diag,
    "diagonal": lambda a: a.diagonal(1),
    "part of a diagonal": lambda a: np.linalg.diagonal(a)[::-1][None],
    "broadcast to its own shape": lambda a: np.broadcast_to(a, a.shape).reshape(-1),
    "row of a broadcast": lambda a: np.broadcast_to(a[0], a.shape)[1],
    "window": lambda a: sliding_window_view(a[0], 2)[1],
    "bits of a diagonal": lambda a: np.diag(a).view(np.int64),
}


@pytest.mark.parametrize("view", READ_ONLY_VIEWS.values(), ids=READ_ONLY_VIEWS)
def test_views_that_numpy_makes_read_only(same, view):
    def to_view(a):
        part = view(a)
        part += 1

    def to_copy_and_array(a):
        part = view(a)
        own = part.copy()
        own += 1
        a *= 2
        return part, own

    with pytest.raises(ValueError, match=r"(?s)read-only.*part \+= 1"):
        td.jit(to_view)(normal(3, 3))
    same(to_view, normal(3, 3))
    same(to_copy_and_array, normal(3, 3))


def test_views_that_numpy_lets_be_written(same):
    def f(a):
        np.einsum("ii->i", a)[:] += 1
        sliding_window_view(a[0], 2, writeable=True)[1, 1] = 5
        for own in np.diag(a).ravel(), np.diag(a)[[0, 1]], np.diag(np.diag(a)):
            own += 1
        return own

    same(f, normal(3, 3))


def test_a_view_is_read_only_after_a_branch_or_a_loop_only_if_it_was_chosen(same):
    def branch(a, n):
        part = np.broadcast_to(a[0], 3) if n == 0 else a[1] * 2
        part += 1
        return part * 1

    def replaced(a, n):
        state = np.diag(a)
        for _ in range(n):
            state = state * 2
        state[0] = 1
        return state

    def moved(a, n):
        rest = np.diag(a)
        for _ in range(n):
            rest = rest[1:]
        rest[0] = 1

    def array_itself(a, n):
        total = (np.diag(a) if n == 0 else a[0] * 2).sum()
        a[0, 0] = total

    for f in branch, replaced, moved, array_itself:
        same(f, *[(normal(3, 3), n) for n in range(3)])


@pytest.mark.parametrize("part", [np.real, np.imag, lambda z: z.view(float)[::2]])
def test_part_of_a_complex_array_is_not_copied_unseen_by_a_branch(same, part):
    def read_after(z, n):
        chosen = part(z) if n > 0 else np.zeros(len(z))
        z += 1 + 1j
        return chosen * 1

    def write_to(z, n):
        chosen = part(z) if n > 0 else np.zeros(len(z))
        chosen += 1

    for f in read_after, write_to:
        compiled = same(f, (X + 1j, 0))
        with pytest.raises(td.TraceError, match="share memory"):
            compiled(X + 1j, 1)


def test_the_zero_imaginary_part_of_a_column_major_array_is_not_taken_for_row_major():
    def f(a, n):
        zeros = td.cond(n > 0, lambda: a.imag, lambda: a.imag * 2)
        rows = np.ascontiguousarray(zeros)
        rows += 1
        return zeros.copy()

    with pytest.raises(td.TraceError, match="share memory"):
        td.jit(f)(np.asfortranarray(normal(3, 3)), 1)


def test_links_between_arrays_pass_through_cond():
    def f(a, n):
        first = a if n > 0 else a * 2
        second = td.cond(n > 1, lambda: first, lambda: first * 2)
        third = second if n > 2 else second * 2
        a += 1
        return third * 1

    compiled = td.jit(f)
    for n, want in enumerate([X * 8, X * 4, X * 2, X + 1]):
        np.testing.assert_array_equal(compiled(X.copy(), n), want)


def test_a_reshape_that_may_copy_notices_a_write_under_another_name():
    def f(a, n):
        flat = (a if n > 0 else a * 2).reshape(-1)
        a += 1
        return flat * 1

    with pytest.raises(td.TraceError, match="may or may not copy"):
        td.jit(f)(normal(4, 4)[:, ::2], 1)


def writes_then_rebinds(v, when):
    for t in range(len(when)):
        if when[t]:
            v[1] = t + 10
            v = v + 0.5
    return v * 1


def rebinds_between_writes(v, when):
    for t in range(len(when)):
        v[t % 3] += 1
        if when[t]:
            v = v * 2
        v[0] -= 3
    return v * 1


@pytest.mark.parametrize("function", [writes_then_rebinds, rebinds_between_writes])
def test_an_argument_keeps_the_writes_made_before_its_name_is_rebound(function):
    compiled = td.jit(function)
    for when in ([1, 1, 1], [0, 0, 1, 0, 1], [0, 0], [], [0, 1]):
        ours, theirs, when = np.arange(3.0), np.arange(3.0), np.array(when, bool)
        np.testing.assert_array_equal(compiled(ours, when), function(theirs, when))
        np.testing.assert_array_equal(ours, theirs)


def test_a_list_that_is_stored_and_returned_on_one_path_is_one_list():
    table = {"log": []}

    @td.jit
    def note(x):
        if x[0] > 0:
            return 0
        table["log"] = [x[1]]
        return 1, table["log"]

    assert note(np.ones(2)) == 0 and table["log"] == []
    assert note(-np.ones(2))[1] is table["log"] == [-1]
