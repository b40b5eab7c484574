"""Deciding `u < exp(d)` without waiting for `exp`, where `d` depends on the trip before.

That is how samplers and annealers accept a step. The bits of `u` are nearly its logarithm, which
settles all but near ties. Those are compared as they were written, so the answer is the same.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.graph import ops
from treadle.graph.analysis import blocks_of, readers_in
from treadle.graph.dtypes import FLOAT64, INT64
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rewrite import Rewriter

_NEAR = 0.031  # More than the error of `_rough_log`,
_NORMAL = 700  # while that is smaller than this, as it is only for positive normal numbers.


def _rough_log(x: Value) -> Value:
    """The line through the powers of two is at most 0.06 too low, so this is within 0.03."""
    bits = ops.cast(ops.bitcast(x, dtype=INT64), dtype=FLOAT64)
    return ops.add(ops.mul(bits, math.log(2) / 2**52), 0.03 - 1023 * math.log(2))


def _tests(body: Block) -> dict[Node, int]:
    """Each comparison of an exponential that the carries reach with a number that they do not."""
    carried, found = set(body.inputs[1:]), {}
    for node in body.walk():
        if node.op is not ops.DRAW and not carried.isdisjoint(node.reads()):
            carried.update(node.outputs)
    for block in blocks_of(body):
        powers = [n.output for n in block.nodes if n.op is ops.exp and n.output in carried]
        readers = readers_in(block) if powers else {}
        for power in powers:
            test, *others = readers[power] or [None]
            if test is None or others or test.op not in (ops.lt, ops.le):
                continue
            side = test.inputs.index(power)
            if (power.dtype, power.shape) == (FLOAT64, ()) and test.inputs[1 - side] not in carried:
                found[test] = side
    return found


class _Odds(Rewriter):
    def __init__(self, tests: dict[Node, int]) -> None:
        super().__init__()
        self.tests, self.powers = tests, {test.inputs[k].node for test, k in tests.items()}

    def node(self, node: Node) -> Sequence[Value]:
        if node in self.powers:
            return [self(node.inputs[0])]  # Its one reader takes the exponent.
        if node not in self.tests:
            return super().node(node)
        side, operands = self.tests[node], [self(x) for x in node.inputs]
        exponent, other = operands[side], operands[1 - side]
        level = _rough_log(other)

        def compared(a: Value, b: Value) -> list[Value]:
            return ops.emit(node.op, *((b, a) if side else (a, b)))

        is_apart = ops.lt(_NEAR, ops.absolute(ops.sub(exponent, level)))
        is_clear = ops.bit_and(is_apart, ops.lt(ops.absolute(level), _NORMAL))
        arms = [lambda: compared(ops.exp(exponent), other), lambda: compared(exponent, level)]
        return ops.cond(is_clear, arms)


def compare_logarithms(graph: Block) -> Block:
    loops = (node for node in graph.walk() if node.op is ops.LOOP)
    bodies = (x.blocks[0] for x in loops if any(n.op is ops.exp for n in x.blocks[0].walk()))
    tests = {test: side for body in bodies for test, side in _tests(body).items()}
    return _Odds(tests).graph(graph) if tests else graph
