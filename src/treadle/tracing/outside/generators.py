"""The random generators that a trace draws from, and keeping Python's uses of them in order.

The script runs before the native code. So once a generator has been drawn from, a call that the
script makes must not use it. If those draws run exactly once, the script can make them too.
"""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.errors import TraceError, located, user_source
from treadle.graph import ops
from treadle.graph.build import emit, open_blocks
from treadle.graph.common_work import CommonWork
from treadle.graph.ir import Block, Effect, Node, Value
from treadle.tracing.outside import leases
from treadle.tracing.outside.script import Ref
from treadle.tracing.trace import Again

if TYPE_CHECKING:
    from treadle.tracing.outside.world import World

_ADVICE = "Do that before the draws, outside the compiled function, or through td.callback."


class Lent(NamedTuple):
    """One generator, with the graph's inputs for its addresses."""

    generator: Ref
    lease: Ref
    bits: Value
    spare: Value


@dataclass(eq=False, repr=False)
class Generators:
    lent: dict[str, Lent] = field(default_factory=dict)
    movable: bool = False  # The script could have made one of the draws.
    uses_pytorchs: bool = False  # The code so far has had PyTorch draw.

    def drawn(self, blocks: Iterable[Block] | None = None) -> list[Lent]:
        """Those that some blocks draw from, by default all the code so far."""
        blocks = (open_blocks() if blocks is None else blocks) if self.lent else ()
        nodes = (node for block in blocks for node in block.nodes if node.effect is Effect.CALLS)
        read = {x for node in nodes for x in node.reads()}
        return [x for x in self.lent.values() if x.bits in read]

    def is_drawn(self, handed: Sequence[Ref], function: Any = None) -> bool:
        """Whether a generator that has been drawn from is among some objects, or in one of them.

        A `function` such as `np.random.seed` is handed nothing, and has a generator of its own.
        """
        if getattr(function, "__module__", None) == "numpy.random" and self.drawn():
            return True
        return any(
            x.generator.is_under(ref)
            or ref.value is x.generator.value
            or ref.value is x.lease.value.owner
            for x in self.drawn()
            for ref in handed
        )


def lend(world: World, generator: Ref, kind: type[leases.Lease]) -> Lent:
    script, lent = world.script, world.generators.lent
    assert world.declare is not None
    generator = world.ref_of(world.enter(generator)) or generator
    lease = script.read("{}({})", generator.name, script.constant(kind), generator)
    if lease.code not in lent:
        bits, spare = (world.declare(script.attribute(lease, x)).value for x in ("bits", "spare"))
        lent[lease.code] = Lent(generator, lease, bits, spare)
    return lent[lease.code]


def prefer_early(world: World) -> None:
    """Start again, with the script making every draw that it can."""
    if world.generators.movable and not world.habits.draws_early:
        world.habits.draws_early = True
        raise Again


def before_using(world: World, handed: Sequence[Ref], what: str) -> None:
    """The script is about to look at these objects."""
    if world.generators.is_drawn(handed):
        prefer_early(world)
        problem = f"{what} needs a random generator that the compiled code has drawn from"
        raise TraceError(located(f"{problem}. {_ADVICE}"))


def watching(world: World, make: Callable[..., Any], name: str) -> tuple[Any, list[Ref]]:
    """A call of the script's, made to fail if it draws out of turn, and the leases to give it."""
    drawn, uses_pytorchs = (
        [x.lease for x in world.generators.drawn()],
        world.generators.uses_pytorchs,
    )
    if not (drawn or uses_pytorchs):
        return make, []
    prefer_early(world)
    problem = f"{name} uses a random generator that the compiled code has drawn from"
    message = located(f"{problem}. {_ADVICE}", user_source())

    def watched(*given: Any) -> Any:
        count = len(given) - len(drawn)

        def states() -> list[bytes]:
            others = (
                [sys.modules["torch"].get_rng_state().numpy().tobytes()] if uses_pytorchs else []
            )
            return [pickle.dumps(lease.state()) for lease in given[count:]] + others

        before, result = states(), make(*given[:count])
        if states() != before:
            raise TraceError(message)
        return result

    return watched, drawn


class Lending(CommonWork):
    """Copies a graph that draws, giving the generators back around each call of Python."""

    def node(self, node: Node) -> Sequence[Value]:
        if node.op is not ops.CALLBACK:
            return super().node(node)
        target = functools.partial(leases.between_draws, node.params["target"])
        return emit(node.op, *map(self, node.inputs), **self.params(node) | {"target": target})
