"""Making the changes to outside objects that came before an error.

A program stores them when it ends, so one that fails has stored none. It costs nothing to allow for
that until it happens. The function is then traced again, with a note of the changes so far in front
of everything that can fail, and only those notes and checks are run.

Arrays are written in place, in whatever order is quickest. So the second run starts from the copies
that the first one took (see `Program`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from treadle.errors import Source
from treadle.graph import ops
from treadle.graph.build import building, current_source, open_blocks
from treadle.graph.ir import Block, Node, Primitive, Value
from treadle.graph.rewrite import Rewriter, prune
from treadle.runtime.program import KEPT, Options, Program
from treadle.runtime.signature import Outside, Traced
from treadle.tracing.boxes import NO
from treadle.tracing.outside import changes, leases
from treadle.tracing.outside.exports import CALL, Exporter, Run, from_leaves
from treadle.tracing.trace import current

_NOTED: ContextVar[list[Callable[[], None]]] = ContextVar("noted")


class _Note:
    def __init__(self, exporter: Exporter, commit: Callable[[Run], None]) -> None:
        self.commit, self.objects = commit, from_leaves(exporter)

    def __call__(self, *arrays: Any) -> list[Any]:
        run = Run(arrays, self.objects(CALL.get()))
        _NOTED.get()[:] = [lambda: self.commit(run)]
        return []


class Exposure:
    """Called before each node that can fail, it finds what a failure may leave half done."""

    def __init__(self, graph: Block) -> None:
        self.graph, self.arrays, self.changes = graph, dict[str, None](), dict[str, None]()
        self.is_early: dict[Source | None, bool] = {}  # By line: whether nothing was written yet.

    def __call__(self, op: Primitive, inputs: Sequence[Value]) -> None:
        if open_blocks()[0] is self.graph:
            world = current().world
            self.arrays.update((world.arrays[box].name, None) for box in world.written())
            self.is_early[current_source()] = not self.arrays
            if inputs and inputs[0] is NO:  # The changes of this branch never reach the end.
                self.changes.update((change.name, None) for change in changes.pending(world))

    def add_to(self, outside: Outside) -> None:
        outside.exposed = list(self.arrays)
        outside.early = {line for line, is_early in self.is_early.items() if is_early}
        outside.changes = list(dict.fromkeys([*outside.changes, *self.changes]))


@contextmanager
def as_before(program: Program) -> Iterator[bool]:
    """Give the arrays that a failed run has written their old contents, if it kept them.

    Its generators go back too, so that a second run meets the same draws.
    """
    kept = KEPT.get() if program.traced.written else None
    KEPT.set(None)
    now = [(array, array.copy()) for array, _ in kept or ()]
    for array, old in kept or ():
        array[...] = old
    try:
        with leases.rewound():
            yield kept is not None or not (program.traced.written and program.is_exposed)
    except Exception:
        for array, left in now:
            array[...] = left
        raise


def noting_changes(graph: Block, arrays: bool) -> Callable[[Primitive, Sequence[Value]], None]:
    """What to do, while `graph` is traced, before each node that can fail."""

    def so_far() -> list[changes.Change]:
        world = current().world
        written = world.written() if arrays else []
        return changes.pending(world) + [changes.write(world, box) for box in written]

    def note() -> list[Value]:
        exporter = Exporter()
        commit = changes.making(exporter, so_far())
        values = exporter.finish()
        return ops.callback(_Note(exporter, commit), values)

    def before(op: Primitive, inputs: Sequence[Value]) -> None:
        if open_blocks()[0] is graph and so_far():
            ops.cond(inputs[0], [note, list]) if op in (ops.CHECK, ops.REQUIRE) else note()

    return before


class _Quiet(Rewriter):
    """Leaves out the calls of Python, which have been made. Their results become undefined."""

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is ops.CALLBACK and not isinstance(node.params["target"], _Note):
            return [Value(x.dtype, self.shape(x.shape)) for x in node.outputs]
        return super().node(node)


def second_run(traced: Traced, options: Options, knows_arrays: bool) -> Program | None:
    """The notes and checks of such a trace. None if they need what the first run has used up."""
    with building(traced.graph.inputs, alone=True) as graph:
        _Quiet().run(traced.graph.nodes)
    graph = prune(graph)
    written = {graph.inputs[len(traced.axes) + k] for k in traced.written if not knows_arrays}
    reads = {x for node in graph.nodes for x in node.reads()}
    if not written.isdisjoint(reads) or any(x.data is None for x in graph.captures()):
        return None
    outside = replace(traced.outside, reaches_out=True, recheck=None, exposed=[])
    quiet = replace(traced, graph=graph, written=[], assemble=lambda *_: None, outside=outside)
    return Program(quiet, options)


def make_changes(program: Program, leaves: Sequence[Any], given: Any, error: Exception) -> bool:
    """Run a `second_run`. If it fails as the first did, make the changes that it noted last."""
    token = _NOTED.set(noted := list[Callable[[], None]]())
    try:
        program(leaves, None, given)
    except Exception as again:
        if (type(again), str(again)) == (type(error), str(error)):
            for commit in noted:
                commit()
            return True
    finally:
        _NOTED.reset(token)
    return False
