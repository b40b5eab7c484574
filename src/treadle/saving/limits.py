"""Making sure that the sizes in a loaded graph fit in 64 bits.

The prover takes sizes to be exact, and the machine wraps them around. So a proof about a size holds
at run time only if the size, and whatever it clamps or divides, is known to fit.
"""

from __future__ import annotations

import math

from treadle.errors import FormatError
from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.build import building, open_blocks
from treadle.graph.dtypes import FLOAT64
from treadle.graph.formula import Term
from treadle.graph.ir import Block, Value, values_in
from treadle.graph.sizes import Atom, Compound, Expr, Size

_LIMIT = 2**63
_LONGEST_AXIS = 2**48  # Of an argument: no machine holds more.
_MOST_TRIPS = 2**52  # That a `while` makes in a lifetime.
_ROUNDING = 2.0**-40
_TOO_LARGE = ops.Failure(FormatError, "a size in the saved function does not fit in 64 bits")


class Limits:
    """Adds a check for each size that needs one, outside as many loops as it can."""

    def __init__(self, axes: list[Value]) -> None:
        self._axes = set(axes)
        self.counts: dict[Value, Size] = {}  # Of each loop, by its index.
        self._checked: set[tuple[Block, Size]] = set()

    def fit_parts(self, size: Size) -> None:
        """Enough for a size that is proved to be small: sums and products may wrap on the way."""
        size, _ = _without_remainders(size)
        for atom in size.atoms() if isinstance(size, Expr) else ():
            if isinstance(atom, Compound):
                self.fit(atom.operand)
                self.fit(atom.divisor or 0)

    def fit(self, size: Size) -> None:
        self.fit_parts(size)
        if self._most(size) < _LIMIT or _is_one_atom(size):
            return
        blocks = open_blocks()
        depth = max([0] + [_depth(x) for x in self._needed(size)])
        if (blocks[depth], size) not in self._checked:
            self._checked.add((blocks[depth], size))
            inner = {x for block in blocks[depth + 1 :] for x in block.inputs}
            with building(alone=True) as test:
                ops.check((self._magnitude(size, inner) < float(_LIMIT)).value, _TOO_LARGE)
            blocks[depth].nodes += test.nodes

    def _most(self, size: Size) -> int:
        """A magnitude that `size` is known not to pass, if its atoms fit."""
        if isinstance(size, int):
            return abs(size)
        rest, most = _without_remainders(size)
        if isinstance(rest, int):
            return most + abs(rest)
        return most + sum(abs(c) * math.prod(map(self._most_of, atoms)) for atoms, c in rest.terms)

    def _most_of(self, atom: Atom) -> int:
        if isinstance(atom, Compound):
            divisor = atom.divisor if isinstance(atom.divisor, int) else 1
            return -(-min(self._most(atom.operand), _LIMIT) // divisor)
        assert isinstance(atom, Value)
        if atom in self._axes:
            return _LONGEST_AXIS
        if self.counts.get(atom) == ops.FOREVER:
            return _MOST_TRIPS
        if atom.low is None or atom.high is None:
            return _LIMIT
        return min(max(self._most(atom.low), self._most(atom.high)), _LIMIT)

    def _needed(self, size: Size) -> list[Value]:
        """The symbols that a check of `size` reads, if each loop's count stands for its index."""
        found = []
        for x in values_in([size]):
            count = self.counts.get(x, ops.FOREVER)
            found += [x] if count == ops.FOREVER else self._needed(count)
        return found

    def _magnitude(self, size: Size, inner: set[Value]) -> Term:
        """At least `abs(size)`, as a float, on any trip of the loops whose indices are `inner`."""
        signed = spread = f.number(0, FLOAT64)
        for atoms, coefficient in size.terms if isinstance(size, Expr) else [((), size)]:
            term, varies = f.number(float(coefficient), FLOAT64), False
            for atom in atoms:
                alone = Expr((((atom,), 1),))
                if inner.isdisjoint(values_in([alone])):
                    term = term * f.size_term(alone).cast(FLOAT64)
                    continue
                assert isinstance(atom, Compound | Value)
                whole = atom.operand if isinstance(atom, Compound) else self.counts[atom]
                term, varies = term * self._magnitude(whole, inner), True
            signed = signed if varies else signed + term
            spread = spread + abs(term) * (varies + _ROUNDING)
        return abs(signed) + spread


def _without_remainders(size: Size) -> tuple[Size, int]:
    """`size` less its terms `k * (e % d)`, and the most that those add up to.

    Such a term is small even if `e` wraps around, as a hash may. But the prover may relate it to
    other terms with the same symbols, so if there are any, nothing is taken out.
    """
    rest, most, inside = size, 0, set()
    for atoms, _ in size.terms if isinstance(size, Expr) else ():
        if len(atoms) == 1 and isinstance(atom := atoms[0], Compound):
            factor, divisor = sizes.split(rest, atom)[0], atom.divisor
            if isinstance(factor, int) and isinstance(divisor, int) and factor % divisor == 0:
                rest += factor // divisor * (atom.operand - divisor * Expr(((atoms, 1),)))
                most += abs(factor)
                inside.update(values_in([atom.operand]))
    return (rest, most) if inside.isdisjoint(values_in([rest])) else (size, 0)


def _is_one_atom(size: Size) -> bool:
    return isinstance(size, Expr) and [(len(atoms), c) for atoms, c in size.terms] == [(1, 1)]


def _depth(value: Value) -> int:
    """Which of the open blocks defines a value."""
    inner = enumerate(open_blocks()[1:], start=1)
    return next((k for k, b in inner if value in b.inputs or value.node in b.nodes), 0)
