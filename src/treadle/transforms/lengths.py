"""Derivatives of a 2-norm at zero, where it has a kink but a function of it may be smooth.

The gradient of `F(norm(w))` is `w * F'(n) / n`. At zero that is zero whatever the quotient is, but
its own derivative is the quotient. So before a second derivative is taken, the quotient is given
its limit, `F''(0)`. Forward mode has no such quotient, and raises an error there instead.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from treadle.errors import UnsupportedError
from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.formula import Term
from treadle.graph.ir import Block, Node, Primitive, Value
from treadle.graph.rewrite import Rewriter, prune
from treadle.transforms.custom import WITH_PULLBACK, alike
from treadle.transforms.flow import active_values, all_nodes
from treadle.transforms.forward import Pusher
from treadle.transforms.partials import LENGTH, PARTIALS, UNLESS_ZERO
from treadle.transforms.rules import REWRITES, Tangents, jvp_rule, vjp_rule
from treadle.transforms.undefined import MARKERS, Mark, refuse


def _over(g: Term, n: Term) -> Term:
    """`g / n`, but zero where either is."""
    quotient = f.where(n.eq(0), 0, g / f.where(n.eq(0), 1, n))
    return Term(ops.emit(UNLESS_ZERO, g.value, quotient.value)[0])


# The same, for a length `n` and its cotangent `g`.
OVER_LENGTH = Primitive(
    "over_length",
    lambda g, n: alike(g),
    expand=lambda g, n: _over(Term(g), Term(n)).value,
    elementwise=True,
)
PARTIALS[OVER_LENGTH] = [lambda t, out, g, n: _over(t, n), lambda t, out, g, n: -_over(t * out, n)]

# The tangent of a length `n`, which has no derivative of its own where `n` is zero.
LENGTH_TANGENT = Primitive(
    "length_tangent", lambda t, n: alike(t), expand=lambda t, n: t, elementwise=True
)
PARTIALS[LENGTH_TANGENT] = [lambda t, *_: t, None]
_KINK = ops.Failure(
    UnsupportedError,
    "a forward derivative of a norm cannot be differentiated again where the norm is zero. Take "
    "the first derivative in reverse mode, as td.hessian does",
)
_MIXED = ops.Failure(
    UnsupportedError,
    "a second derivative cannot be taken where two norms that are zero are multiplied together. "
    "Write the product with their squares",
)
MARKERS[LENGTH_TANGENT] = lambda inputs, outputs: [Mark(ops.eq(inputs[1], 0), _KINK)]


@jvp_rule(LENGTH)
def _forward(inputs: Any, outputs: Sequence[Value], tangents: Sequence[Value]) -> Tangents:
    tangent = _over(Term(tangents[0]) * 0.5, Term(outputs[0]))
    return ops.emit(LENGTH_TANGENT, tangent.value, outputs[0])


@vjp_rule(LENGTH)
def _backward(inputs: Any, outputs: Sequence[Value], cotangents: Sequence[Value]) -> Tangents:
    return ops.emit(OVER_LENGTH, ops.mul(cotangents[0], 0.5), outputs[0])


# A quotient, its `g` and `n`, and the limit that it has when the lengths grow at different rates.
_NOTED = Primitive("noted_limit", lambda x, *_: alike(x), expand=lambda x, *_: x, elementwise=True)
PARTIALS[_NOTED] = [lambda t, *_: t, None, None, None]


class _Limiter(Pusher):
    """Lets every length of zero grow, and sees how fast its cotangent does: l'Hôpital's rule.

    A `trial` gives each length a rate of its own, and only notes the limits. The next pass lets
    them grow alike. If the two differ, the limit depends on the direction, and so there is none.
    """

    def __init__(self, active: set[Value], trial: bool) -> None:
        super().__init__(active)
        self.trial, self.count, self.quotients = trial, 0, set[Value]()

    def rate(self, n: Term) -> Term:
        self.count += 1
        places = (f.iota(n.shape, k).cast(n.dtype) * 0.37 ** (k + 1) for k in range(n.rank))
        return sum(places, n.like(self.count)) if self.trial else n.like(1)

    def node(self, node: Node) -> Sequence[Value]:
        outputs = super().node(node)
        if node.op is WITH_PULLBACK:  # The derivative still to be taken needs its rule.
            return ops.emit(
                node.op, *map(self, node.inputs), **Rewriter(self.replaced).params(node)
            )
        if node.op is LENGTH and node.output in self.active:
            n = Term(outputs[0])
            self.tangents[node.output] = f.where(n.eq(0), self.rate(n), 0).value
        elif node.op is OVER_LENGTH and (limit := self.tangent(node.inputs[0])):
            g, n = (Term(self(x)) for x in node.inputs)
            if not self.trial:
                return [f.where(n.eq(0) & f.is_finite(g), Term(limit), Term(outputs[0])).value]
            if growth := self.tangent(node.inputs[1]):
                self.quotients.add(outputs[0])
                return ops.emit(_NOTED, outputs[0], g.value, n.value, ops.div(limit, growth))
        elif node.op is _NOTED:
            found, g, n, other = (Term(self(x)) for x in node.inputs)
            slack = 1e-6 if n.dtype.itemsize == 8 else 1e-2
            differs = abs(found - other) > slack * (abs(found) + abs(other))
            refuse(Mark((n.eq(0) & g.eq(0) & differs).value, _MIXED))
            return [found.value]
        return outputs


def _moving(block: Block, active: Container[Value]) -> set[Value]:
    """What lies between the lengths and their cotangents."""
    nodes = [node for node in all_nodes(block) if any(x in active for x in node.outputs)]
    lengths = [node.output for node in nodes if node.op is LENGTH]
    ends = [x for node in nodes if node.op is OVER_LENGTH for x in node.inputs]
    return {x for x in active_values(block, lengths, ends) if x in active}


def _with_limits(block: Block, active: Container[Value]) -> Block:
    trial = _Limiter(_moving(block, active), trial=True)
    copy = trial.block(block)
    copies = {new for old, new in trial.replaced.items() if old in active}
    return prune(_Limiter(_moving(copy, copies | trial.quotients), trial=False).block(copy))


REWRITES[OVER_LENGTH] = _with_limits
