"""Finding out beforehand whether a node would fail, when its checks are inside it.

They are so in `np.linalg`'s composites and in the loops and branches of `td.scan` and its kin. The
*probe* is a copy of the node that stops at a failing check and says which it was. It computes only
what the checks need. The node itself follows, so it keeps its derivative and its schedule.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import TraceError, located
from treadle.graph import ops
from treadle.graph.build import at_source, building, emit
from treadle.graph.dtypes import INT64, kind
from treadle.graph.ir import Block, Effect, Node, Primitive, Value, values_in
from treadle.graph.rewrite import Expander, Rewriter
from treadle.tracing.boxes import NO
from treadle.transforms.custom import stop_gradient


def probe(
    op: Primitive, inputs: Sequence[Value], params: Any, wanted: Callable[[ops.Failure], bool]
) -> list[tuple[Value, Node, list[Value]]]:
    """For each `wanted` check in a node: whether that would pass, the check, and its details."""
    with building() as whole:
        emit(op, *inputs, **params)
    if not any(node.effect >= Effect.CHECKS for node in whole.nodes):
        return []
    with building() as parts:
        inexact = [x for x in whole.captures() if kind(x.dtype) in "fc"]
        Expander({x: stop_gradient(x) for x in inexact}).run(whole.nodes)
    checks = [x for x in parts.walk() if x.op is ops.CHECK and wanted(x.params["failure"])]
    if not checks:
        return []
    calls = any(node.effect is Effect.CALLS for node in parts.nodes)
    if calls or any(x.shape for check in checks for x in check.inputs):
        problem = "a `try` cannot catch this error, from inside td.scan or one of its kin"
        raise TraceError(located(f"{problem}. Use Python's own `for`, `while` or `if`."))
    number, *details = _Probe(checks).block_until_failure(parts, list)
    left = iter(details)
    return [
        (ops.ne(number, k), check, [next(left) for _ in check.inputs[1:]])
        for k, check in enumerate(checks, 1)
    ]


class _Probe(Rewriter):
    """Its copies give a *record* too: the number of the check that failed, and all details."""

    def __init__(self, checks: list[Node]) -> None:
        super().__init__()
        self.checks, self.size_of_record = checks, len(self.record_types(checks))

    @staticmethod
    def record_types(checks: list[Node]) -> list[Any]:
        return [INT64, *(x.dtype for check in checks for x in check.inputs[1:])]

    def record(self, failed: Node | None = None) -> list[Value]:
        number = 0 if failed is None else self.checks.index(failed) + 1
        details = (
            self(x) if check is failed else ops.constant(0, x.dtype)
            for check in self.checks
            for x in check.inputs[1:]
        )
        return [ops.size_value(number), *details]

    def block_until_failure(
        self, block: Block, instead: Callable[[], list[Value]], start: int = 0
    ) -> list[Value]:
        """The record, and the block's results or what stands `instead` of them."""
        for k, node in enumerate(block.nodes[start:], start):
            if not any(x in self.checks for x in Block([], [node]).walk()):
                self.run([node])
                continue
            with at_source(node.source):
                return self._until_failure(block, instead, k)
        return [*self.record(), *map(self, block.results)]

    def _until_failure(
        self, block: Block, instead: Callable[[], list[Value]], k: int
    ) -> list[Value]:
        node = block.nodes[k]
        if node.op is ops.CHECK:
            holds, record = self(node.inputs[0]), self.record(node)
        else:
            given = self._loop(node) if node.op is ops.LOOP else self._cond(node)
            record = given[: self.size_of_record]
            self.replaced.update(zip(node.outputs, given[self.size_of_record :], strict=True))
            holds = ops.eq(record[0], 0)

        def rest() -> list[Value]:
            if node.op is ops.CHECK:
                self.replaced[node.output] = emit(
                    ops.REQUIRE, *map(self, node.inputs), **node.params
                )[0]
            return self.block_until_failure(block, instead, k + 1)

        return ops.cond(holds, [lambda: [*record, *instead()], rest])

    def _blanks(self, block: Block, like: Sequence[Value]) -> list[Value]:
        local = {x for node in block.nodes for x in node.outputs}

        def blank(x: Value) -> Value:
            shape = [self.size(n) if local.isdisjoint(values_in([n])) else 0 for n in x.shape]
            return ops.empty(shape, x.dtype) if shape else ops.constant(0, x.dtype)

        return list(map(blank, like))

    def _cond(self, node: Node) -> list[Value]:
        def arm(block: Block) -> list[Value]:
            return self.block_until_failure(block, lambda: self._blanks(block, block.results))

        return ops.cond(self(node.inputs[0]), [functools.partial(arm, x) for x in node.blocks])

    def _loop(self, node: Node) -> list[Value]:
        """The record is carried last, and the trips after a failure do nothing."""
        old, count, size = node.blocks[0], len(node.inputs), self.size_of_record
        inputs, record = self.fresh(old.inputs), ops.carry_inputs(self.record())

        def stopped() -> list[Value]:
            carries = [NO, *inputs[2:]] if node.params["exits"] else inputs[1:]
            return [*carries, *self._blanks(old, old.results[count:])]

        with building([*inputs, *record]) as body:
            arms = [lambda: [*record, *stopped()], lambda: self.block_until_failure(old, stopped)]
            given = ops.cond(ops.eq(record[0], 0), arms)
            body.results = [*given[size : size + count], *given[:size], *given[size + count :]]
        params = node.params | {"count": self.size(node.params["count"]), "body": body}
        given = emit(ops.LOOP, *map(self, node.inputs), *self.record(), **params)
        return [*given[count : count + size], *given[:count], *given[count + size :]]
