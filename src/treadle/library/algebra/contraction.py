"""`einsum`: reading its subscripts, and choosing the order of its pairwise products."""

from __future__ import annotations

import collections
import functools
import graphlib
import itertools
import math
import operator
import string
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle.errors import TraceError
from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.dtypes import is_inexact
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.library.algebra.products import contract, factors
from treadle.library.arguments import as_array, common_type, refuse
from treadle.library.registry import implements
from treadle.library.ufuncs import deliver, laid_out
from treadle.tracing.operands import broadcast_shapes, broadcast_to, conforming
from treadle.tracing.orders import UNSURE
from treadle.tracing.trace import current
from treadle.transforms.partials import with_slopes_of

# An operand's number, or a pair of plans whose results are multiplied.
Plan: TypeAlias = "int | tuple[Plan, Plan]"

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_SEARCHED = 7  # Up to this many operands the best order is searched for; beyond, it is greedy.
_GUESSED_SIZE = 64  # For an axis whose size comes from data.


def _as_subscripts(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the operands of a call, which may give lists of numbers for letters."""
    if isinstance(arguments[0], str):
        return arguments[0].replace(" ", ""), arguments[1:]

    def spelled(numbers: Any) -> str:
        if not all(k is ... or 0 <= operator.index(k) < len(_LETTERS) for k in numbers):
            refuse(f"the subscripts of einsum must be below {len(_LETTERS)}", ValueError)
        return "".join("..." if k is ... else _LETTERS[k] for k in numbers)

    paired = len(arguments) // 2 * 2
    text = ",".join(map(spelled, arguments[1::2]))
    return text + "".join(f"->{spelled(x)}" for x in arguments[paired:]), arguments[:paired:2]


def _labels(term: str, unnamed: int) -> list[str]:
    """A term's labels. The axes of an ellipsis are numbered from the last, as they broadcast."""
    before, dots, after = term.partition("...")
    if not all(letter in _LETTERS for letter in before + after):
        refuse(f"invalid subscripts {term!r} in einsum", ValueError)
    return [*before, *(str(k) for k in range(-unnamed, 0) if dots), *after]


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = subscripts.partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        refuse(f"einsum has subscripts for {len(terms)} operands, but was given {len(ranks)}")
    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    inputs = [_labels(term, count) for term, count in zip(terms, unnamed)]
    for term, labels, rank in zip(terms, inputs, ranks):
        if len(labels) != rank:
            refuse(f"the einsum subscripts {term!r} do not fit an operand of {rank} dimensions")
    if not arrow:
        right = "..." + "".join(sorted(k for k in left if k.isalpha() and left.count(k) == 1))
    if max(unnamed) and "..." not in right:
        refuse("the output of einsum needs an ellipsis for the axes that have no subscripts")
    result = _labels(right, max(unnamed))
    if len(set(result)) < len(result) or any(k.isalpha() and k not in left for k in result):
        refuse(f"the output subscripts {right!r} must be distinct, and appear in an operand")
    return inputs, result


def _with_distinct_labels(x: Any, labels: list[str]) -> tuple[Any, list[str]]:
    """A view in which the axes that share a label have become their diagonal."""
    size = dict(zip(labels, x.dims))
    same = tuple(size[k] for k in labels)
    x = x.through(conforming(x.dims, same, "axes with one subscript need one size"))
    steps = tuple(tuple(int(k == label) for k in labels) for label in size)
    return x.through(Window(tuple(size.values()), (0,) * x.ndim, steps)), list(size)


def plan(inputs: Sequence[Sequence[str]], result: Sequence[str], size: dict[str, int]) -> Plan:
    """The order of pairwise products that takes the fewest multiplications."""

    @functools.cache
    def kept(group: frozenset[int]) -> frozenset[str]:
        """The labels that a product of these operands still has."""
        inside = {k for n in group for k in inputs[n]}
        outside = {k for n, labels in enumerate(inputs) if n not in group for k in labels}
        return frozenset(inside & (outside | set(result)))

    def work(a: frozenset[int], b: frozenset[int]) -> int:
        return math.prod(size[k] for k in kept(a) | kept(b))

    @functools.cache
    def best(group: frozenset[int]) -> tuple[int, Plan]:
        if len(group) == 1:
            return 0, min(group)
        first, *rest = sorted(group)
        picks = (more for n in range(len(rest)) for more in itertools.combinations(rest, n))
        halves = [(a := frozenset((first, *more)), group - a) for more in picks]
        options = [
            (best(a)[0] + best(b)[0] + work(a, b), (best(a)[1], best(b)[1])) for a, b in halves
        ]
        return min(options, key=lambda option: option[0])

    def growth(pair: tuple[frozenset[int], frozenset[int]]) -> tuple[bool, int, int]:
        a, b = pair
        joined, left, right = (math.prod(size[k] for k in kept(x)) for x in (a | b, a, b))
        return kept(a).isdisjoint(kept(b)), joined - left - right, work(a, b)

    if len(inputs) <= _SEARCHED:
        return best(frozenset(range(len(inputs))))[1]
    made: dict[frozenset[int], Plan] = {frozenset([n]): n for n in range(len(inputs))}
    while len(made) > 1:
        a, b = min(itertools.combinations(made, 2), key=growth)
        made[a | b] = (made.pop(a), made.pop(b))
    return made.popitem()[1]


def _members(order: Plan) -> list[int]:
    return [order] if isinstance(order, int) else _members(order[0]) + _members(order[1])


def _term_by_term(
    values: list[Value], inputs: list[list[str]], result: list[str], size: dict[str, Size]
) -> Value:
    """NumPy's own order: each term is multiplied out from the left, and the terms are added."""
    labels = [*result, *(k for k in size if k not in result)]
    spread = []
    for x, own in zip(values, inputs):
        walked = [own.index(k) if k in own else None for k in labels]
        window = Window.arrange(x.rank, walked, [size[k] for k in labels])
        spread.append(ops.view(broadcast_to(x, tuple(size[k] for k in own)), window))
    return ops.reduce(functools.reduce(ops.mul, spread), "add", range(len(result), len(labels)))


def _product(
    values: list[Value], inputs: list[list[str]], result: list[str], optimize: bool
) -> Value:
    size: dict[str, Size] = {}
    for x, labels in zip(values, inputs):
        for k, n in zip(labels, x.shape):
            (size[k],) = broadcast_shapes((size.get(k, n),), (n,))

    def carry_out(order: Plan) -> tuple[Value, list[str]]:
        group = _members(order)
        needed = {
            *result,
            *(k for n, labels in enumerate(inputs) if n not in group for k in labels),
        }
        if isinstance(order, int):
            labels = inputs[order]
            x = broadcast_to(values[order], tuple(size[k] for k in labels))
            summed = [axis for axis, k in enumerate(labels) if k not in needed]
            return ops.reduce(x, "add", summed), [k for k in labels if k in needed]
        (a, first), (b, second) = map(carry_out, order)
        both = dict.fromkeys([*(k for k in first if k in second), *first, *second])
        labels = result if len(group) == len(inputs) else [k for k in both if k in needed]
        return contract(a, first, b, second, labels), labels

    # The order only affects speed, so the sizes of the call being traced choose it, with no guard.
    examples = {k: current().example(n) or _GUESSED_SIZE for k, n in size.items()}
    x, labels = carry_out(plan(inputs, result, examples))
    x = ops.transpose(x, [labels.index(k) for k in result])
    counts = collections.Counter(itertools.chain(result, *inputs))
    regroups = len(inputs) > 2 or (len(inputs) == 2 and 1 in counts.values())
    if optimize or not regroups or not is_inexact(x.dtype):
        return x
    # A partial product may overflow where no whole term does.
    finite = f.is_finite(Term(x).real) & f.is_finite(Term(x).imag)
    ways = [lambda: [_term_by_term(values, inputs, result, size)], lambda: [x]]
    (mended,) = ops.cond(ops.reduce(finite.value, "bit_and"), ways)
    return with_slopes_of(Term(mended), Term(x)).value


@implements(np.einsum)
def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str = "K",
    casting: Any = "safe",
    optimize: Any = False,
) -> Any:
    """`numpy.einsum`, as pairwise matrix products in a cheap order, whatever `optimize` says."""
    subscripts, given = _as_subscripts(operands)
    arrays = [as_array(x) for x in given]
    inputs, result = _parse(subscripts, [x.ndim for x in arrays])
    arrays, inputs = map(list, zip(*map(_with_distinct_labels, arrays, inputs)))
    if len(arrays) == 1 and len(inputs[0]) == len(result) > 0 and out is None and dtype is None:
        return arrays[0].transpose([inputs[0].index(k) for k in result])
    if dtype is None and out is not None:
        dtype = common_type(*arrays, out)
    values, dtype = factors(arrays, dtype)
    if not all(np.can_cast(x.dtype, dtype, casting) for x in arrays):
        refuse(f"an operand of einsum cannot be cast to {dtype} under {casting!r}", TraceError)
    product = _product(values, inputs, result, bool(optimize))
    made = deliver(ops.cast(product, dtype=dtype), out, casting)
    is_plain = order in ("C", "K") and not optimize and _keeps_order(inputs, result)
    return made if is_plain or out is not None else laid_out(made, UNSURE)


def _keeps_order(inputs: list[list[str]], result: list[str]) -> bool:
    """Whether the result's axes are in an order that all the operands agree with."""
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for labels in (*inputs, result):
        for outer, inner in itertools.pairwise(labels):
            sorter.add(inner, outer)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return False
    return True
