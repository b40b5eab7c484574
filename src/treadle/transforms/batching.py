"""Batching a block: its loops and branches run for all rows in step, under a mask."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from treadle.errors import ShapeError, located
from treadle.graph import ops, sizes
from treadle.graph.build import at_source, building
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.ir import Block, Effect, Node, Value
from treadle.graph.sizes import Size
from treadle.transforms.editing import Copier, loop_options, mentions, resized, varying_places
from treadle.transforms.lanes import LaneBatcher, seen, stored
from treadle.transforms.rows import Plan

GROUP = 64  # The rows that go through a loop together, if each leaves it at a trip of its own.


def batch(
    block: Block, arguments: Sequence[Value], mapped: Sequence[int], size: Size
) -> list[Value]:
    """Emit the block for `size` rows. The results and the `mapped` arguments have them first."""
    plan = Plan(block, mapped)
    for x in plan.block.results:
        if plan.is_ragged(x):
            message = "vmap stacks its results, so their sizes cannot differ between the rows"
            raise ShapeError(located(message, x.node.source if x.node else None))

    def run(arguments: Sequence[Value], size: Size) -> list[Value]:
        batcher = _Batcher(plan, size)
        batcher.inline(plan.block, arguments)
        return [batcher.lanes(x) for x in plan.block.results]

    if sizes.at_least(GROUP, size) or not _gains_from_groups(plan):
        return run(arguments, size)

    # A group waits only for its own slowest row, stays in cache, and can have a thread to itself.
    def group(index: Size, _: list[Value]) -> list[Value]:
        return run([_group(x, index) if k in mapped else x for k, x in enumerate(arguments)], GROUP)

    count = sizes.ceildiv(size, GROUP)
    padded = ops.loop(count, [], group)
    return [
        ops.narrow(ops.reshape(y, (y.shape[0] * GROUP, *y.shape[2:])), 0, 0, size) for y in padded
    ]


def _gains_from_groups(plan: Plan) -> bool:
    """The last group repeats a row to be full, which a hook or a callback would notice."""
    if any(node.effect == Effect.CALLS for node in plan.block.nodes):
        return False
    if not plan.batched.issuperset(plan.block.results):  # A shared result must stay a broadcast.
        return False
    loops = [node for node in plan.block.walk() if node.op is ops.LOOP]
    return plan.by_rows.isdisjoint(loops) and any(map(plan.diverges, loops))


def _group(x: Value, index: Size) -> Value:
    rows = ops.add(ops.iota([GROUP]), ops.size_value(index * GROUP))
    rows = ops.minimum(rows, ops.size_value(x.shape[0] - 1))
    shape = (GROUP, *x.shape[1:])
    others = (ops.iota(shape, axis) for axis in range(1, x.rank))
    return ops.gather(x, [ops.broadcast(rows, shape, [0]), *others])


class _Batcher(LaneBatcher):
    def __init__(self, plan: Plan, size: Size) -> None:
        super().__init__(plan, size)
        self.readers: dict[Value, set[Node | None]] = {x: {None} for x in plan.block.results}
        for node in plan.block.walk():
            for x in node.reads():
                self.readers.setdefault(x, set()).add(node)
            for x in (x for block in node.blocks for x in block.results):
                self.readers.setdefault(x, set()).add(node)

    @contextmanager
    def under(self, mask: Value | None, in_loop: bool = False) -> Iterator[None]:
        before = self.mask, self.in_loop
        self.mask, self.in_loop = mask, self.in_loop or in_loop
        try:
            yield
        finally:
            self.mask, self.in_loop = before

    def among_running(self, flags: Value) -> Value:
        return flags if self.mask is None else ops.bit_and(self.mask, flags)

    def run(self, nodes: Iterable[Node]) -> None:
        for stretch in self.plan.stretches(nodes):
            if stretch[0] in self.plan.by_rows:
                with at_source(stretch[0].source):
                    self.row_by_row(stretch)
            else:
                super().run(stretch)

    def node(self, node: Node) -> Sequence[Value]:
        if not self.plan.touches(node):
            return super().node(node)
        if node.op is ops.LOOP:
            return self.loop_apart(node) if self.plan.diverges(node) else self.loop(node)
        if node.op is ops.COND:
            return self.cond_apart(node) if self.plan.diverges(node) else self.cond(node)
        if node.blocks:
            blocks = {name: self.batched_block(block) for name, block in node.params.items()}
            return ops.emit(node.op, *map(self.lanes, node.inputs), **blocks)
        return self.plain_node(node)

    def batched_block(self, block: Block) -> Block:
        with building([Value(x.dtype, self.expected(x)) for x in block.inputs]) as copy:
            self.inline(block, copy.inputs)
            copy.results = [self.lanes(x) for x in block.results]
        return copy

    def row_by_row(self, nodes: Sequence[Node]) -> None:
        stretch = Block([], list(nodes))
        within = set(stretch.walk())
        outputs = [x for n in nodes for x in n.outputs if not self.readers.get(x, set()) <= within]

        def compute(row: Size) -> list[Value]:
            copy = Copier()
            for x in stretch.captures():
                copy.replaced[x] = ops.pick(self(x), 0, row) if x in self.batched else self(x)
            copy.run(nodes)
            return [copy(x) for x in outputs]

        def skip() -> list[Value]:
            return [ops.empty(self.shape(x.shape), x.dtype) for x in outputs]

        def step(row: Size, _: list[Value]) -> list[Value]:
            if self.mask is None:
                return compute(row)
            return ops.cond(ops.pick(self.mask, 0, row), [skip, lambda: compute(row)])

        self.replaced.update(zip(outputs, ops.loop(self.rows, [], step)))

    def fitted(self, x: Value, target: Value) -> Value:
        """The copy of `x`, with a batch axis if the value that it becomes has one."""
        return self.lanes(x) if target in self.batched else self(x)

    def cond(self, node: Node) -> Sequence[Value]:
        def branch(block: Block) -> list[Value]:
            self.inline(block)
            return list(map(self.fitted, block.results, node.outputs))

        return ops.cond(self(node.inputs[0]), [lambda b=b: branch(b) for b in node.blocks])

    def cond_apart(self, node: Node) -> Sequence[Value]:
        """Each branch that some row takes, in turn. An array that they write is handed on."""
        index = self(node.inputs[0])
        origins = [self.plan.common_origin(node, k) for k in range(len(node.outputs))]
        handed = {x: origins.index(x) for x in origins if x is not None and x in self.batched}
        before = {x: self(x) for x in handed}

        def skip() -> list[Value]:
            pairs = zip(origins, node.outputs)
            return [self.lanes(x) if x else ops.empty(self.expected(y), y.dtype) for x, y in pairs]

        def take(block: Block, mask: Value) -> list[Value]:
            with self.under(mask):
                self.inline(block)
            pairs = zip(block.results, node.outputs)
            return [resized(self.lanes(x), self.expected(y)) for x, y in pairs]

        merged: list[Value] = []
        for number, block in enumerate(node.blocks):
            is_bool = index.dtype == BOOL
            chosen = (index if number else ops.invert(index)) if is_bool else ops.eq(index, number)
            mask = self.among_running(chosen)
            if self.is_harmless(block):
                results = take(block, mask)
            else:
                taken = ops.reduce(mask, "bit_or")
                results = ops.cond(taken, [skip, functools.partial(take, block, mask)])
            merged = [
                x if not merged or k in handed.values() else self.where(chosen, x, merged[k])
                for k, x in enumerate(results)
            ]
            self.replaced.update({x: results[k] for x, k in handed.items()})
        self.replaced.update(before)
        return merged

    def is_harmless(self, block: Block) -> bool:
        """Whether a branch is safe to run for no row, and too cheap to be worth a test."""
        for node in block.nodes:
            if node.op is ops.VIEW:
                window = node.params["window"]
                if any(window.starts) or mentions(window.sizes(), self.batched):
                    return False
            elif not (
                node.op.elementwise or node.op in (ops.SIZE, ops.EMPTY, ops.IOTA, ops.REDUCE)
            ):
                return False
        return True

    def layouts(self, values: Iterable[Value]) -> list[bool]:
        """For each of a loop's carries or stacked values, whether its batch axis goes last."""
        with self.under(self.mask, in_loop=True):
            shapes = (
                (self.rows, *self.shape(x.shape)) if x in self.batched else () for x in values
            )
            return [self.goes_last(Value(INT64, shape)) for shape in shapes]

    def unstacked(self, node: Node, stacks: Sequence[Value]) -> list[Value]:
        """The stacked outputs of a loop's copy, with the batch in front of the trips."""
        ys = node.blocks[0].results[len(node.inputs) :]
        pairs = zip(stacks, ys, self.layouts(ys), ops.loop_outputs(node)[1])
        return [
            ops.move_axis(stack, stack.rank - 1 if last else 1, 0)
            if y in self.batched
            else ops.broadcast(stack, (self.rows,) * (output in self.batched) + stack.shape)
            for stack, y, last, output in pairs
        ]

    def trip(self, node: Node, index: Size, state: Sequence[Value]) -> tuple[list[Value], ...]:
        """Copy a loop's body. Gives the next carries, and the values to stack, as stored."""
        body = node.blocks[0]
        self.inline(body, [ops.size_value(index), *state])
        ys = body.results[len(state) :]
        stacked = [stored(self(y), last) for y, last in zip(ys, self.layouts(ys))]
        return list(map(self.fitted, body.results, body.inputs[1:])), stacked

    def loop(self, node: Node) -> Sequence[Value]:
        body, n = node.blocks[0], len(node.inputs)
        carries, places = body.inputs[1:], varying_places(body)
        lasts = self.layouts(carries)
        varying = [(k, axis + (carries[k] in self.batched), j) for k, axis, j in places]

        def step(index: Size, state: list[Value]) -> list[Value]:
            with self.under(self.mask, in_loop=True):
                results, ys = self.trip(node, index, list(map(seen, state, lasts)))
            return [*map(stored, results, lasts), *ys]

        init = list(map(stored, map(self.fitted, node.inputs, carries), lasts))
        params = loop_options(node)
        outputs = ops.loop(self.size(node.params["count"]), init, step, varying=varying, **params)
        end = len(body.results)
        return [*map(seen, outputs, lasts), *self.unstacked(node, outputs[n:end]), *outputs[end:]]

    def loop_apart(self, node: Node) -> Sequence[Value]:
        """A loop that runs until its last row is done. The rows that are done keep their state."""
        body, n, exits = node.blocks[0], len(node.inputs), bool(node.params["exits"])
        skipped = 3 * exits  # The carries for an exit test: any row runs, which do, their trips.
        carries, lasts = body.inputs[1:], self.layouts(body.inputs[1:])
        counts = self.number(node.params["count"])
        count = self.size(node.params["count"]) if not counts.shape else self.longest(counts)
        # A carry that the running rows share needs a batched twin, for each row's last value.
        shared = [k for k, x in enumerate(carries) if x not in self.batched]

        def running(index: Size, going: Value | None) -> Value:
            flags = going or ops.full([self.rows], True, BOOL)
            flags = ops.broadcast(flags, [self.rows])
            return (
                ops.bit_and(flags, ops.lt(ops.size_value(index), counts)) if counts.shape else flags
            )

        def step(index: Size, state: list[Value]) -> list[Value]:
            own, twins = state[skipped:][:n], state[skipped + n :]
            old = list(map(seen, own, lasts))
            mask = state[1] if exits else self.among_running(running(index, None))
            with self.under(mask, in_loop=True):
                new, ys = self.trip(node, index, old)
                for j, k in enumerate(shared):
                    twins[j] = self.where(mask, self.lanes(body.results[k]), twins[j])
                for k in range(n):
                    if k not in shared and not self.plan.is_in_place(node, k):
                        new[k] = self.where(mask, new[k], old[k])
            head = []
            if exits:
                going = ops.bit_and(mask, running(index + 1, new[0]))
                trips = ops.add(state[2], ops.cast(mask, dtype=INT64))
                head = [ops.reduce(going, "bit_or"), going, trips]
            return [*head, *map(stored, new, lasts), *twins, *ys]

        first = list(map(self.fitted, node.inputs, carries))
        init = [*map(stored, first, lasts), *(self.lanes(node.inputs[k]) for k in shared)]
        if exits:
            going = self.among_running(running(0, first[0]))
            init = [ops.reduce(going, "bit_or"), going, ops.full([self.rows], 0, INT64), *init]
        params = loop_options(node)
        outputs = ops.loop(count, init, step, **params)
        finals = list(map(seen, outputs[skipped:], lasts))
        for k, twin in zip(shared, outputs[skipped + n :]):
            finals[k] = twin
        return finals + self.unstacked(node, outputs[len(init) :]) + outputs[2:3] * exits

    def longest(self, counts: Value) -> Size:
        running = self.where(self.mask, counts, ops.size_value(0))
        return sizes.positive(ops.as_size(ops.reduce(running, "maximum")))
