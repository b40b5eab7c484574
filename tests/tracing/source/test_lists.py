"""Lists that grow at run time."""

import numpy as np
import pytest
from support import normal

import treadle as td
from treadle.graph import ops

X = np.array([0.5, -1.0, 2.0, -0.25, 3.0, 0.0, -4.0])
WEIGHTS = [0.5, 1, 2.5, 4]


def positives(x):
    out = []
    for value in x:
        if value > 0:
            out.append(value)
    return out


def test_a_list_outgrows_its_buffer(same):
    assert same(positives, X, normal(1000), X[:0], -np.abs(X)).compile_count == 1


def test_reading_a_list(same):
    def f(x, i):
        out = positives(x)
        total = 0.0
        for k, value in enumerate(reversed(out)):
            total += k * value
        found = len(out), out[i], out[-1], out[1:], out[::-2], bool(out), x[2] in out
        return found, total, sum(out), max(out), sorted(out, reverse=True), out.index(out[-1])

    same(f, (X, 0), (X, -3), (-X, 2), (X, 3), (-np.abs(X), 0))


def test_changing_a_list(same):
    def f(x):
        out = [1, *positives(x)] + [2.0]  # noqa: RUF005
        out.extend(positives(-x))
        out.extend(value + 1 for value in x[:2])
        out += [7.0]
        out[2] *= 10
        out.reverse()
        taken = out.pop(), out.pop(1)
        out.insert(2, 5.0)
        del out[0]
        out.remove(5.0)
        copy = out.copy()
        out.sort()
        return out, copy, taken[1]

    same(f, X, normal(20))


def test_joining_a_list(same):
    def f(x):
        rows = [x[0] * 0]
        for row in x:
            if row[0] > 0:
                rows.append(row + rows[-1])
        joined = np.concatenate(rows), np.concatenate(rows, axis=0), np.hstack(rows)
        stacked = np.array(rows), np.stack(rows, axis=1), np.vstack(rows), np.column_stack(rows)
        return joined, stacked, td.stack(rows), np.mean(rows, axis=0), x[0] + rows

    same(f, normal(9, 3))


def test_joining_no_arrays_is_an_error(same):
    same(lambda x: np.stack([row for row in x if row[0] > 9]), normal(3, 2))


def test_lists_of_tuples_and_records(same):
    def f(x):
        events, records = [], []
        for t, value in enumerate(x):
            if value > 0:
                events.append((t, value, np.array([value, -value])))
            records.append({"t": t, "kind": "up" if value > 0 else "down"})
        times, values, vectors = zip(*events)
        return events, records, np.array(times), sum(values), np.stack(vectors), x[list(times)]

    same(f, X, -X)


def test_a_list_passed_to_a_helper_is_the_same_list(same):
    def note(log, value):
        if value > 0:
            log.append(value)

    def f(x):
        logs = {"a": [], "b": []}
        alias = logs["a"]
        for value in x:
            note(logs["a"], value)
            note(logs["b"], -value)
        return alias, logs

    same(f, X)


def test_tables_take_traced_indices(same):
    def f(codes):
        counts, cells = [0] * 4, [0.0] * len(codes)
        for t, code in enumerate(codes):
            counts[code] += 1
            cells[t] = WEIGHTS[code] * ((1, 2), (3, 4))[code % 2][t % 2] + cells[t - 1]
        return counts, cells

    compiled = same(f, np.array([0, 3, 3, -2]), np.array([1] * 9), np.array([4]))
    assert compiled.compile_count == 1


def test_unpacking_checks_the_length(same):
    def f(x):
        a, b, c = positives(x)
        p, q = x[x > 1]
        return a + b * c + p - q

    same(f, X, X[:3], np.abs(X))


def test_appending_once_a_trip_carries_no_buffer():
    def f(x):
        level, out = 0.0, [0.0]
        for value in x:
            level += value
            out.append(level)
        return np.array(out)

    graph = td.jit(f, backend="reference")._program_for(X)[0].traced.graph
    (loop,) = (node for node in graph.walk() if node.op is ops.LOOP)
    assert all(not carry.shape for carry in loop.inputs)


def test_a_list_of_known_length_is_a_pytree_to_scan():
    def f(x):
        def step(carry, _):
            out = []
            for k in range(20):
                out.append(carry[k] * x[0])
            return out, None

        return td.scan(step, [1.0] * 20, x)[0]

    assert td.jit(f, backend="reference")(X[:2]) == [0.25] * 20


def test_arrays_of_unlike_lengths(same):
    def f(x):
        batches = [x[i : i + 4] * 2 for i in range(0, len(x), 4)]
        parts = [np.zeros(2), *[row[:1] for row in x]]
        for row in x:
            if row[0] > -1:
                parts.append(row[row > 0])
        last, total = parts.pop(), sum(part.sum() * len(part) for part in parts[1:])
        return (
            np.concatenate(batches),
            np.vstack(batches[::-1]),
            np.hstack(parts),
            parts,
            last,
            total,
        )

    assert same(f, normal(6, 3), normal(21, 3)).compile_count == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.array([x[:t] for t in range(len(x))]),
        lambda x: np.hstack([x[:t] for t in range(len(x))]),
        lambda x: [x[:, :t] for t in range(len(x))],
    ],
)
def test_other_unlike_shapes_are_refused(f):
    with pytest.raises(td.TraceError, match=r"(?s)shape.*first axis.*:t\]"):
        td.jit(f)(normal(4, 4))


def test_a_dict_with_integer_keys_takes_traced_keys(same):
    def f(codes):
        counts, total = {1: 0, 2: 0, 5: 0}, 0.0
        for code in codes:
            counts[int(code)] += 1
            total += {1: 0.5}.get(int(code), 2.0)
        return counts, total

    same(f, np.array([5, 1, 5, 2]), np.array([3]))


def test_a_short_list_of_arrays_can_be_written_to(same):
    def f(x):
        states = []
        for _ in range(6):
            states.append(np.zeros(2))
        states[2][0] = x[0]
        return states

    same(f, X)


@pytest.mark.parametrize("item", [lambda v: v * 1j, int, np.float32])
def test_an_empty_list_among_other_pieces_is_float64(item, same):
    def f(x):
        found = [item(v) for v in x if v > 5]
        return np.hstack((x, found)), np.concatenate([found, x]), np.array([found, found])

    same(f, np.arange(3, dtype=np.int8), np.arange(9, dtype=np.int8), backend="reference")
