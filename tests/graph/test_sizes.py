"""Symbolic sizes, against Python's integers."""

import itertools
import operator
import random

import pytest

from treadle.graph import sizes
from treadle.graph.sizes import Symbol, at_least, maximum, minimum, positive


def symbol(low=None, high=None):
    made = Symbol()
    made.low, made.high = low, high
    return made.expr


def value(size, point):
    return sizes.fold(size, point.__getitem__)


def test_equal_polynomials_are_equal_sizes():
    n, m = symbol(0), symbol(0)
    assert (n + m) * (n - m) == n * n - m * m
    assert hash(n * m + 1) == hash(1 + m * n)
    assert n - n == 0 and type(n + 3 - n) is int
    assert n != m and n != 0
    assert sizes.product([n, 2, m]) == 2 * m * n and sizes.total([n, 1, n]) == 2 * n + 1
    assert sizes.static([2, 3]) == (2, 3) and sizes.static([2, n]) is None


def test_divisions_that_come_out_even_simplify():
    n, m, lane = symbol(0), symbol(1), symbol(0, 3)
    assert (4 * n + 3) // 4 == n and (4 * n + 3) % 4 == 3
    assert (4 * n + lane) // 4 == n and (4 * n + lane) % 4 == lane
    assert (n * m + m) // m == n + 1
    assert (m * n) // n != m  # It is 0 if n is.
    assert sizes.exact_quotient(n * m + 1, m) is None


def test_the_prover_knows_what_loops_and_slices_need():
    n, k = symbol(0), symbol()
    i = symbol(0, n - 1)
    tile = symbol(0, sizes.ceildiv(n, 8) - 1)
    for large, small in [
        (n, i + 1),
        (n - 1 - i, 0),
        (n, 8 * tile + 1),
        (8, minimum(8, n - 8 * tile)),
        (n, minimum(positive(k), n)),
        (n, n // 2),
        (6, k % 7),
        (k % 7, 0),
        (maximum(n, k), k),
    ]:
        assert at_least(large, small), (large, small)
    assert not at_least(n, 1) and not at_least(k, 0) and not at_least(n - 2, i)
    assert sizes.upper_bound(minimum(n, 12)) == 12 and sizes.upper_bound(n) is None
    assert minimum(i, n) == i and sizes.unclamped(positive(k - 2)) == k - 2


def test_a_divisor_of_zero_gives_zero():
    n, m = symbol(), symbol()
    assert value(n // m, {n.symbols[0]: 5, m.symbols[0]: 0}) == 0


def _divide(a, b):
    return 0 if b == 0 else a // b


OPERATIONS = [
    *[(op, op) for op in (operator.add, operator.sub, operator.sub, operator.mul)],
    (maximum, max),
    (minimum, min),
    (_divide, _divide),
    (lambda a, b: a if b == 0 else a % b,) * 2,
]


def random_world(rng):
    """Three symbols, whose bounds use earlier ones, and every small point that is within them."""
    made, points = [], [{}]
    for _ in range(3):
        low = rng.choice([None, 0, 0, 1, -2, *made, *(-x for x in made)])
        high = rng.choice([None, None, 3, 0, *(x - 1 for x in made), *(x // 2 for x in made)])
        made.append(symbol(low, high))
        points = [
            point | {made[-1].symbols[0]: n}
            for point, n in itertools.product(points, [-9, -3, -2, -1, 0, 1, 2, 3, 4, 11])
            if (low is None or value(low, point) <= n) and (high is None or n <= value(high, point))
        ]
    return made, rng.sample(points, min(len(points), 40))


def random_size(rng, symbols, points, depth):
    """A size, and its value at each point by integer arithmetic alone."""
    if depth == 0:
        leaf = rng.choice([*symbols, *symbols, -3, -1, 1, 2, 3, 4])
        return leaf, [leaf if isinstance(leaf, int) else p[leaf.symbols[0]] for p in points]
    (a, xs), (b, ys) = (random_size(rng, symbols, points, rng.randrange(depth)) for _ in "ab")
    symbolic, plain = rng.choice(OPERATIONS)
    return symbolic(a, b), list(map(plain, xs, ys))


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_the_value_and_the_prover_proves_nothing_false(seed):
    rng, proofs = random.Random(seed), 0
    for _ in range(150):
        symbols, points = random_world(rng)
        names = {x.symbols[0]: name for x, name in zip(symbols, "abc")}
        for _ in range(4 if points else 0):
            size, wanted = random_size(rng, symbols, points, 4)
            assert [value(size, point) for point in points] == wanted, size
            assert sizes.substitute(size, points[0]) == wanted[0]
            assert not at_least(size, min(wanted) + 1), size
            assert not at_least(max(wanted) - 1, size), size
            proofs += isinstance(size, sizes.Expr) and at_least(size, min(wanted))
            if wanted[0] > 0:
                assert value(sizes.unclamped(size), points[0]) == wanted[0]
            try:
                shown = eval(sizes.show(size, names.get), {names[s]: points[0][s] for s in names})
            except ZeroDivisionError:
                continue
            assert shown == wanted[0], size
    assert proofs > 50
