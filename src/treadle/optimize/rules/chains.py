"""Rules that regroup and factor matrix products.

Associativity alone would fill the e-graph with every grouping of a chain. Instead the best
grouping is found by dynamic programming, and only that one is added.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from treadle.graph import ops
from treadle.graph.ir import Value, values_in
from treadle.graph.sizes import Size
from treadle.optimize.cost import Estimates, is_constant, product_cycles
from treadle.optimize.egraph import Stage
from treadle.optimize.guards import may_underflow
from treadle.optimize.patterns import Outcome, rule
from treadle.optimize.region import Region
from treadle.optimize.rules.common import (
    LARGEST_WEIGHT,
    is_filled,
    once,
    operands,
    param,
    remake,
    repeated_axes,
    squeeze,
)

_LONGEST = 16  # Factors regrouped at once. A longer chain takes another round.
_FOLDED = 2**31  # The most multiplications spent on two constants while compiling.
_NEGLIGIBLE = 2000  # Cycles.


def _swap(x: Value) -> Value:
    return ops.move_axis(x, x.rank - 2, x.rank - 1)


def _is_folded(m: int, k: int, n: int) -> bool:
    return m * k * n <= _FOLDED and m * n <= LARGEST_WEIGHT


def _multiply(a: Value, b: Value) -> Value:
    if a.data is not None and b.data is not None and ops.MATMUL.evaluate is not None:
        rows = a.data.size // max(a.data.shape[-1], 1)
        if _is_folded(rows, *b.data.shape[-2:]):
            return ops.constant(ops.MATMUL.evaluate(a.data, b.data))
    return ops.matmul(a, b)


class _Chain(NamedTuple):
    """Factors, and a grouping of them: the place at which each range of factors is split."""

    factors: list[Value]
    splits: dict[tuple[int, int], int]

    def build(self, start: int, stop: int) -> Value:
        if stop - start == 1:
            return self.factors[start]
        split = self.splits[start, stop]
        return once(_multiply, self.build(start, split), self.build(split, stop))


def _halves(g: Region, x: Value, shared: bool) -> tuple[Value, Value] | None:
    """Two matrices whose product is `x`. Unless `shared`, only if nothing else needs it."""
    view = g.made_by(x, ops.VIEW) if x.made_by(ops.VIEW) else None
    base = view.inputs[0] if view else x
    node = g.made_by(base, ops.MATMUL)
    if node is None or (not shared and (g.is_shared(base) or g.is_shared(x))):
        return None
    a, b = node.inputs
    if view is None:
        return a, b
    return (
        (_swap(b), _swap(a)) if ops.unview(_swap(node.output))[1] == view.params["window"] else None
    )


def _chain_of(g: Region, a: Value, b: Value, shared: bool = False) -> _Chain:
    """The factors of `a @ b`, grouped as they are now."""
    chain, budget = _Chain([], {}), _LONGEST - 2

    def visit(halves: tuple[Value, Value]) -> None:
        nonlocal budget
        places = [len(chain.factors)]
        for x in halves:
            if budget > 0 and (inner := _halves(g, x, shared)) is not None:
                budget -= 1
                visit(inner)
            else:
                chain.factors.append(x)
            places.append(len(chain.factors))
        chain.splits[places[0], places[2]] = places[1]

    visit((a, b))
    return chain


class _Prices:
    """The cost of each product that a grouping of these factors could contain."""

    def __init__(
        self, g: Region, factors: list[Value], estimates: Estimates, hoisting: bool = True
    ) -> None:
        self.itemsize = factors[0].dtype.itemsize
        self.shares = {stage: g.share(stage) if hoisting else 1 for stage in Stage}
        self.sizes = [estimates.size(n) for n in _dimensions(factors)]
        self.batch = [estimates.size(n) for n in factors[0].shape[:-2]]
        self.repeats = [repeated_axes(x) if self.batch else set() for x in factors]
        self.stages = [g.stage(x) for x in factors]

    def step(self, start: int, split: int, stop: int) -> float:
        m, k, n = self.sizes[start], self.sizes[split], self.sizes[stop]
        stage = max(self.stages[start:stop])
        if stage == Stage.CONSTANT and _is_folded(m, k, n):
            return m * k * n * 1e-6  # Paid once, while compiling.
        packed = max(self.stages[split:stop]) == Stage.CONSTANT
        cycles = product_cycles(m, k, n, self.itemsize, packed) * self.shares[stage]
        for axis, count in enumerate(self.batch):
            cycles *= 1 if all(axis in axes for axes in self.repeats[start:stop]) else count
        return cycles

    def total(self, chain: _Chain, start: int, stop: int) -> float:
        if stop - start == 1:
            return 0
        split = chain.splits[start, stop]
        parts = self.total(chain, start, split) + self.total(chain, split, stop)
        return parts + self.step(start, split, stop)


def _dimensions(factors: list[Value]) -> list[Size]:
    return [factors[0].shape[-2], *(x.shape[-1] for x in factors)]


def _best_grouping(g: Region, factors: list[Value]) -> _Chain:
    prices, chain = _Prices(g, factors, g.estimates), _Chain(factors, {})

    @functools.cache
    def cheapest(start: int, stop: int) -> float:
        if stop - start == 1:
            return 0
        cost, chain.splits[start, stop] = min(
            (cheapest(start, k) + cheapest(k, stop) + prices.step(start, k, stop), k)
            for k in range(start + 1, stop)
        )
        return cost

    cheapest(0, len(factors))
    return chain


def _is_robust_gain(g: Region, old: _Chain, new: _Chain) -> bool:
    """Clearly better at typical sizes, and not much worse at any extreme of the symbolic ones."""
    factors, count = old.factors, len(old.factors)
    shape = [*factors[0].shape[:-2], *_dimensions(factors)]
    symbols = list(dict.fromkeys(values_in(shape)))

    def costs(estimates: Estimates, hoisting: bool) -> tuple[float, float]:
        prices = _Prices(g, factors, estimates, hoisting)
        return prices.total(old, 0, count), prices.total(new, 0, count)

    before, after = costs(g.estimates, True)
    if 0 in shape or after >= 0.9 * before:
        return False
    free = [x for x in symbols if x.high != 0]
    corners = itertools.islice(itertools.product((1, 4096), repeat=len(free)), 64)
    # A loop whose trips are not known may run once, and then hoisting saves nothing.
    extremes = (costs(Estimates(dict(zip(free, sizes))), g.counted) for sizes in corners)
    return all(after < 3 * before + _NEGLIGIBLE for before, after in extremes)


@rule("regroup-products", "(matmul a b)", exact=False, guarded=True)
def regroup_products(g: Region, root: Value, a: Value, b: Value) -> Outcome:
    """Offers the best grouping that keeps shared products whole, and the best that does not."""
    reader = g.sole_reader(root)
    if reader is not None and reader.op is ops.MATMUL:
        return None  # It is regrouped as a part of that one.
    regrouped = any(member.rule == "regroup-products" for member in g.find(root).members)
    if regrouped and not any(x.made_by(ops.MATMUL) and g.is_original(x) for x in (a, b)):
        return None  # It is the best already, unless it holds the rest of a long chain.
    found, length = [], 2
    for shared in (False, True):
        old = _chain_of(g, a, b, shared)
        if len(old.factors) > length:
            length = len(old.factors)
            new = _best_grouping(g, old.factors)
            if _is_robust_gain(g, old, new) and not may_underflow(old.factors):
                found.append((root, new.build(0, length)))
    return found


def _reusable(g: Region, root: Value, a: Value, b: Value) -> Value | None:
    """The program's own `a @ b`. Only its own nodes may use it, or each result would match anew."""
    for user in g.find(a).users[:_LONGEST] if g.is_original(root) else ():
        if user.node and user.node.op is ops.MATMUL and all(map(g.same, user.inputs, (a, b))):
            return user.value if g.is_original(user.value) else None
    return None


@rule("reuse-right-product", "(matmul (matmul a b) c)", exact=False, guarded=True)
def reuse_right_product(g: Region, root: Value, a: Value, b: Value, c: Value) -> Value | None:
    right = _reusable(g, root, b, c)
    return None if right is None else ops.matmul(a, right)


@rule("reuse-left-product", "(matmul a (matmul b c))", exact=False, guarded=True)
def reuse_left_product(g: Region, root: Value, a: Value, b: Value, c: Value) -> Value | None:
    left = _reusable(g, root, a, b)
    return None if left is None else ops.matmul(left, c)


def _factor(g: Region, root: Value, left: Value, right: Value) -> Value | None:
    """The sum or difference, as `root` says, of two products, with a shared factor taken out."""
    first, second = (_chain_of(g, a, b).factors for a, b in map(operands, (left, right)))
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        if not g.same(first[end], second[end]):
            continue
        others = [first[rest], second[rest]]
        size = g.estimates.count((others[0][0].shape[-2], others[0][-1].shape[-1]))
        if size > LARGEST_WEIGHT and any(map(is_constant, others[0] + others[1])):
            return None
        if any(map(may_underflow, others)):
            return None
        terms = (_best_grouping(g, factors).build(0, len(factors)) for factors in others)
        total = once(lambda *terms: remake(root, list(terms)), *terms)
        return ops.matmul(first[0], total) if end == 0 else ops.matmul(total, first[-1])
    return None


@rule("factor-products", "(add|sub left:(matmul) right:(matmul))", exact=False, guarded=True)
def factor_products(g: Region, root: Value, left: Value, right: Value) -> Value | None:
    """`x @ W + x @ A @ B` is `x @ (W + A @ B)`, and likewise with the shared factor last."""
    return _factor(g, root, left, right) if g.same(operands(root)[0], left) else None


@rule(
    "factor-vectors",
    "(add|sub a:(view left:(matmul)) b:(view right:(matmul)))",
    exact=False,
    guarded=True,
)
def factor_vectors(
    g: Region, root: Value, a: Value, left: Value, b: Value, right: Value
) -> Value | None:
    """The same, for products with a vector, whose results are views that drop an axis."""
    alike = left.shape == right.shape and param(a, "window") == param(b, "window")
    total = _factor(g, root, left, right) if alike and g.same(operands(root)[0], a) else None
    return None if total is None else remake(a, [total])


@rule("factor-integers", "(add (mul a b) (mul a c))")
def factor_integers(g: Region, root: Value, a: Value, b: Value, c: Value) -> Value | None:
    """Not for floats: `inf * 2 + inf * -1` is NaN."""
    return ops.mul(a, ops.add(b, c)) if root.dtype.kind in "iu" and b.key <= c.key else None


@rule("sum-before-product", "(reduce (matmul a b))", exact=False, guarded=True)
def sum_before_product(g: Region, root: Value, a: Value, b: Value) -> Value | None:
    """The sum of a product's rows is the product of the sum of rows; and so for columns."""
    axes, rows, columns = param(root, "axes"), a.rank - 2, a.rank - 1
    if param(root, "how") != "add" or not {rows, columns} & set(axes) or 0 in a.shape + b.shape:
        return None

    def summed(x: Value, axis: int) -> Value:
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return ops.reshape(ops.reduce(x, "add", [axis]), shape) if axis in axes else x

    product = ops.matmul(summed(a, rows), summed(b, columns))
    done = {rows, columns} & set(axes)
    for axis, length in ((rows, a.shape[rows]), (columns, b.shape[columns])):
        # A sum of nothing is zero, even beside an infinite factor.
        if axis in done and not is_filled((length,)):
            product = ops.select(ops.lt(0, ops.size_value(length)), product, 0)
    return ops.reduce(squeeze(product, done), "add", [k for k in axes if k not in done])


RULES = [
    regroup_products,
    reuse_right_product,
    reuse_left_product,
    factor_products,
    factor_vectors,
    factor_integers,
    sum_before_product,
]
