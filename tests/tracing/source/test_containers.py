"""Dicts, sets, heaps, deques and lists of lists that data decides."""

import array
import collections
import heapq
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest

import treadle as td

RNG = np.random.default_rng(0)
CALLS = [RNG.integers(0, 9, 5), RNG.integers(0, 9, 40), RNG.integers(-300, 300, 700)]


def counts(keys):
    found = {}
    for key in keys:
        found[key] = found.get(key, 0) + 1
    return found, max(found, key=found.get), sorted(found.items())[:3]


def toggles(keys):
    found = other_name = {-1: 0.5}
    for k, key in enumerate(keys):
        if key in found:
            del found[key]
        else:
            other_name[key] = k / 2
    return found.popitem(), next(iter(found), None), list(found.values()), found


def pairs(keys):
    seen = {(a % 3, b / 2): a for a, b in zip(keys, keys[::-1])}
    try:
        return seen[0, 1], seen
    except KeyError:
        return None, seen


def counter(keys):
    found = Counter(keys)
    found.update(keys[:3])
    found[1000] += 2
    return found.most_common(3), found.total(), found[-999], found


def groups(keys):
    by_rest, first = defaultdict(list), {}
    for key in keys:
        by_rest[key % 7].append(key)
        first.setdefault(key % 2, []).append(len(by_rest))
    return by_rest, first, [sum(group) for group in by_rest.values()]


def recently_used(keys):
    cache, hits = OrderedDict(), 0
    for key in keys % 11:
        if key in cache:
            cache.move_to_end(key)
            hits += 1
        else:
            cache[key] = hits
            if len(cache) > 4:
                cache.popitem(last=False)
    return cache, hits


def members(keys):
    seen, twice = set(), set()
    for key in keys:
        if key in seen:
            twice.add(key)
        seen.add(key)
    return sorted(seen - twice), twice, twice < seen, min(seen), 2.0 in seen


def windows(keys):
    recent, largest, out = deque(maxlen=3), deque(), []
    for k, key in enumerate(keys):
        recent.append(key)
        while largest and keys[largest[-1]] <= key:
            largest.pop()
        largest.append(k)
        if largest[0] <= k - 4:
            largest.popleft()
        out.append(keys[largest[0]] + sum(recent))
    recent.rotate(1)
    recent.appendleft(keys[0])
    return out, recent, np.array(recent)


def heaps(keys):
    heap, out = [(key / 2, k) for k, key in enumerate(keys[:4])], []
    heapq.heapify(heap)
    for k, key in enumerate(keys):
        heapq.heappush(heap, (key / 2, k))
        if key % 3 == 0:
            out.append(heapq.heappop(heap))
    return heapq.heappushpop(heap, (3.0, 0)), heap, out, heapq.nlargest(2, keys)


def shortest_paths(keys):
    n = len(keys)
    neighbours = [[] for _ in range(n)]
    for k, key in enumerate(keys):
        neighbours[k].append((key % n, abs(key) / 4))
        neighbours[key % n].append(((k + 1) % n, 1.0))
    distance, heap = {}, [(0, 0)]
    while heap:
        far, node = heapq.heappop(heap)
        if node not in distance:
            distance[node] = far
            for other, length in neighbours[node]:
                heapq.heappush(heap, (far + length, other))
    return distance, neighbours


def table(keys):
    n = min(len(keys), 9)
    best = [[0] * (n + 1) for _ in range(n + 1)]
    for i in range(n):
        row = best[i + 1]
        for j in range(n):
            row[j + 1] = best[i][j] + 1 if keys[i] == keys[-j] else max(row[j], best[i][j + 1])
    return best[-1][-1], np.array(best)


def one_row_many_times(keys):
    rows = [[0, 0]] * len(keys)
    for k, key in enumerate(keys):
        rows[k][key % 2] += 1
    rows[0].sort()
    return rows, rows[0] is rows[-1]


def triangle(keys):
    rows = [[1]]
    for key in keys[:7]:
        rows.append([key * x for x in rows[-1]] + [1])
    return rows


def typed(keys):
    small, rough = array.array("b"), array.array("f", [0.1])
    for key in keys:
        rough.append(key / 3)
        try:
            small.append(key)
        except OverflowError:
            rough.pop()
    return small, rough, np.array(small)


def changes_while_iterating(keys):
    found = dict.fromkeys(keys, 1)
    for key in found:
        if key > 100:
            found[key + 1000] = 2
    return found


def _shown(x):
    """With every type and order, but for that of a set."""
    if isinstance(x, set):
        return sorted(map(repr, x))
    return list(map(_shown, x)) if type(x) is tuple else repr(x)


PROGRAMS = [counts, toggles, pairs, counter, groups, recently_used, members, windows, heaps]
PROGRAMS += [shortest_paths, table, one_row_many_times, triangle, typed, changes_while_iterating]


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_container_means_what_it_does_in_python(function):
    compiled = td.jit(function, dynamic=True)
    for keys in CALLS:
        try:
            want = function(keys)
        except RuntimeError as error:
            with pytest.raises(RuntimeError, match=str(error)):
                compiled(keys)
        else:
            assert _shown(compiled(keys)) == _shown(want)
    assert compiled.compile_count < len(CALLS)


def test_an_argument_as_a_key_costs_no_compile():
    def cycle(n):
        seen = {n}
        while (n := (n * n + 1) % 1009) not in seen:
            seen.add(n)
        return len(seen)

    compiled = td.jit(cycle)
    assert [compiled(n) for n in range(2, 7)] == [cycle(n) for n in range(2, 7)]
    assert compiled.compile_count == 1


def test_a_copy_of_a_dict_from_outside(same):
    prices = {1: 0.5, 4: 2.0}

    def f(keys):
        own = dict(prices)
        for key in keys:
            own[key] = own.get(key, 0.0) + 1
        return list(own.values()), len({key % 2 for key in keys})

    same(f, CALLS[0], backend="reference")


def test_a_repeated_array_is_not_unrolled(same):
    def smooth(xs, matrix):
        matrices, noises = [matrix] * len(xs), [None] * len(xs)
        for k in range(len(xs) - 2, -1, -1):
            xs[k] += matrices[k + 1] @ xs[k + 1] if noises[k] is None else 0
        return [m.sum() for m, _ in zip(matrices, xs)]

    def written(xs, matrix):
        matrices = [matrix] * len(xs)
        matrices[0] += 1
        return matrices[-1] * 1

    calls = [(RNG.normal(size=(n, 2)), np.eye(2) / 2) for n in (3, 5, 8, 30)]
    assert same(smooth, *calls).compile_count <= 2
    same(written, *calls[:2], backend="reference")


def test_gradients_pass_through_containers():
    def f(x, keys):
        totals = defaultdict(float)
        for key, value in zip(keys, x):
            totals[key] += value
        return sum(total * total for total in totals.values())

    keys, x = CALLS[1], RNG.normal(size=40)
    np.testing.assert_allclose(td.grad(f)(x, keys), 2 * np.bincount(keys, x)[keys])


def sets_in_a_list(keys):
    rows = [set() for _ in keys]
    rows[keys[0] % 2].add(keys[1])


def sets_in_a_dict(keys):
    rows = defaultdict(set)
    for key in keys:
        rows[key].add(1)
    return rows


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda keys: list(set(keys)), r"order of a set.*sorted"),
        (lambda keys: dict.fromkeys(keys * np.nan, 1), "NaN"),
        (lambda keys: collections.deque(keys).index(3), "`index`"),
        (lambda keys, seen=set(): seen.add(keys[0]), "Work on a copy"),
        (sets_in_a_list, "tuples for keys"),
        (sets_in_a_dict, "no run-time list or dict"),
    ],
)
def test_a_refusal_names_the_line(function, reason):
    with pytest.raises((td.TraceError, td.UnsupportedError), match=reason) as caught:
        td.jit(function)(CALLS[0])
    assert "test_containers.py" in str(caught.value)


def test_a_list_of_lists_to_which_another_line_has_added_none():
    def grouped(x, keys):
        groups = [[] for _ in keys]
        for key in keys:
            groups[key].append(x[key])
            if key > 2:
                groups[0] = [x[0], x[1]]
        return groups

    compiled, x = td.jit(grouped, backend="reference"), np.arange(4.0)
    for keys in np.array([[1, 2, 2, 0], [1, 3, 0, 0]]):
        assert compiled(x, keys) == grouped(x, keys)
