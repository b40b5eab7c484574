"""Symbolic sizes: integer polynomials over symbols, in a normal form, with a prover for bounds.

A size is a plain `int` when it is known and an `Expr` otherwise. Two sizes are the same when they
compare equal. `min`, `max` and `%` are written with two atoms, `max(e, 0)` and `e // d`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

_ids = itertools.count(1)
_order = operator.attrgetter("key")


class Atom:
    """A factor of a monomial. `key` orders atoms: the latest symbol in one comes first in it."""

    __slots__ = ("key",)
    key: tuple[Any, ...]


class Symbol(Atom):
    """An integer known only at run time. Its bounds are inclusive, and may use earlier symbols."""

    __slots__ = ("_expr", "high", "low")

    def __init__(self) -> None:
        self.key = (next(_ids), 0)
        self.low: Size | None = None
        self.high: Size | None = None
        self._expr: Expr | None = None

    @property
    def expr(self) -> Expr:
        if self._expr is None:
            self._expr = _of(self)
        return self._expr


class Compound(Atom):
    """`max(operand, 0)` if there is no divisor, else `operand // divisor` (0 if that is 0)."""

    __slots__ = ("_hash", "divisor", "operand")

    def __init__(self, operand: Size, divisor: Size | None = None) -> None:
        self.operand, self.divisor = operand, divisor
        parts = [part for part in (operand, divisor) if part is not None]
        latest = max(symbol.key[0] for symbol in symbols_of(parts))
        depth = 1 + max(a.key[1] for p in parts if isinstance(p, Expr) for a in p.atoms())
        self.key = (latest, depth, tuple(_key(part) for part in parts))
        self._hash = hash((operand, divisor))

    def __eq__(self, other: object) -> bool:
        return type(other) is Compound and self._hash == other._hash and self.key == other.key

    def __hash__(self) -> int:
        return self._hash


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A sum of monomials with integer coefficients. It is never a constant."""

    __slots__ = ("_hash", "_key", "_symbols", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        # Most expressions are only steps on the way to another, so these wait until asked for.
        self._hash: int | None = None
        self._key: tuple[Any, ...] | None = None
        self._symbols: tuple[Symbol, ...] | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        if self._key is None:
            self._key = tuple([(tuple([a.key for a in atoms]), c) for atoms, c in self.terms])
        return self._key

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        if self._symbols is None:
            found: dict[Symbol, None] = {}
            for atom in self.atoms():
                if isinstance(atom, Symbol):
                    found[atom] = None
                elif isinstance(atom, Compound):
                    found.update(dict.fromkeys(symbols_of((atom.operand, atom.divisor or 0))))
            self._symbols = tuple(found)
        return self._symbols

    def atoms(self) -> list[Atom]:
        return [atom for atoms, _ in self.terms for atom in atoms]

    def __eq__(self, other: object) -> bool:
        return type(other) is Expr and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self.terms)
        return self._hash

    def __add__(self, other: Size) -> Size:
        if isinstance(other, Expr):
            return _collect(self.terms + other.terms)
        if not other:
            return self
        atoms, last = self.terms[-1]  # A constant term comes last.
        terms, constant = (self.terms, other) if atoms else (self.terms[:-1], last + other)
        return Expr((*terms, ((), constant)) if constant else terms)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Expr):
            if other in (0, 1):
                return self if other else 0
            return Expr(tuple([(atoms, c * other) for atoms, c in self.terms]))
        return _collect(
            (tuple(sorted(a + b, key=_order, reverse=True)), c * d)
            for a, c in self.terms
            for b, d in other.terms
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)

    def __repr__(self) -> str:
        return show(self, lambda symbol: getattr(symbol, "name", None) or f"s{symbol.key[0]}")


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Expr) else (((), size),)


def _key(size: Size) -> tuple[Any, ...]:
    return size.key if isinstance(size, Expr) else (((), size),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        total[atoms] = total.get(atoms, 0) + coefficient
    kept = [term for term in total.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: [atom.key for atom in term[0]], reverse=True)
    return _in_order(kept)


def _in_order(terms: list[tuple[Monomial, int]]) -> Size:
    if terms and terms[0][0]:
        return Expr(tuple(terms))
    return terms[0][1] if terms else 0


def _of(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def symbols_of(sizes: Iterable[Size]) -> list[Symbol]:
    return [symbol for size in sizes if isinstance(size, Expr) for symbol in size.symbols]


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    result: Size = 0
    for size in sizes:
        result = result + size
    return result


def static(sizes: Iterable[Size]) -> tuple[int, ...] | None:
    """The sizes as plain integers, if all of them are."""
    sizes = tuple(sizes)
    known = tuple(size for size in sizes if isinstance(size, int))
    return known if len(known) == len(sizes) else None


def split(size: Size, atom: Atom) -> tuple[Size, Size]:
    """`(a, b)` such that `size == a * atom + b`, where `atom` is no factor of a term of `b`."""
    factor, rest = [], []
    for atoms, coefficient in _terms(size):
        if atom in atoms:
            at = atoms.index(atom)
            factor.append((atoms[:at] + atoms[at + 1 :], coefficient))
        else:
            rest.append((atoms, coefficient))
    if not factor:
        return 0, size
    return _in_order(factor) if len(factor) == 1 else _collect(factor), _in_order(rest)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """The polynomial that gives `size` when multiplied by `divisor`, if there is one."""
    if divisor == 0:
        return None
    lead_atoms, lead = _terms(divisor)[0]
    quotient: Size = 0
    while size != 0:
        atoms, coefficient = _terms(size)[0]
        left = list(atoms)
        for atom in lead_atoms:
            if atom not in left:
                return None
            left.remove(atom)
        if coefficient % lead:
            return None
        term = _collect([(tuple(left), coefficient // lead)])
        quotient, size = quotient + term, size - term * divisor
    return quotient


def _floordiv(size: Size, divisor: Size) -> Size:
    if size == 0 or divisor == 0:
        return 0
    if isinstance(divisor, Expr):
        exact = exact_quotient(size, divisor) if at_least(divisor, 1) else None
        return _of(Compound(size, divisor)) if exact is None else exact
    if divisor < 0:
        return -size // -divisor
    whole = _collect((a, c // divisor) for a, c in _terms(size) if not a or c % divisor == 0)
    rest = size - whole * divisor
    if isinstance(rest, int) or (at_least(rest, 0) and at_least(divisor - 1, rest)):
        return whole
    return whole + _of(Compound(rest, divisor))


def ceildiv(size: Size, divisor: Size) -> Size:
    """`size / divisor` rounded up, for a positive divisor."""
    return (size + divisor - 1) // divisor


def positive(size: Size) -> Size:
    """`max(size, 0)`."""
    if isinstance(size, int):
        return max(size, 0)
    if at_least(size, 0):
        return size
    if at_least(0, size):
        return 0
    if size.terms[0][1] < 0:
        return positive(-size) + size
    for atom in size.atoms():
        if isinstance(atom, Compound) and atom.divisor is None:
            factor, rest = split(size, atom)
            if factor == 1 and at_least(0, rest):
                return positive(atom.operand + rest)
    return _of(Compound(size))


def unclamped(size: Size) -> Size:
    """`e` if `size` is `max(e, 0)`: the same number wherever it is known to be positive."""
    if isinstance(size, Expr):
        for atom in size.atoms():
            if isinstance(atom, Compound) and atom.divisor is None:
                for candidate in (atom.operand, -atom.operand):
                    if positive(candidate) == size:
                        return candidate
    return size


def maximum(a: Size, b: Size) -> Size:
    return b + positive(a - b)


def minimum(a: Size, b: Size) -> Size:
    return a - positive(a - b)


def at_least(a: Size, b: Size) -> bool:
    """Whether `a >= b` can be proved. False means only that it could not."""
    gap = a - b
    return not _can_be_negative(gap) and _never_negative(gap, [200])


def _can_be_negative(size: Size) -> bool:
    """Whether it is so with each symbol at its least. A proof through quotients fails slowly."""
    if isinstance(size, int) or not isinstance(size.terms[0][0][0], Compound):
        return False
    are_free = all(isinstance(x.low, int) and x.high is None for x in size.symbols)
    return are_free and bool(fold(size, lambda symbol: symbol.low) < 0)


def _never_negative(size: Size, budget: list[int]) -> bool:
    """Replace the latest atom by the bound that makes `size` smallest, until none is left."""
    if isinstance(size, int):
        return size >= 0
    budget[0] -= 1
    if budget[0] < 0:
        return False

    # Most often the latest atom is a symbol that stands alone, and then there is no choice to make.
    (first, *others), coefficient = size.terms[0]
    if not others and isinstance(first, Symbol):
        bound = first.low if coefficient > 0 else first.high
        if bound is None:
            return False
        return _never_negative(bound * coefficient + _in_order(list(size.terms[1:])), budget)

    def holds(e: Size) -> bool:
        return _never_negative(e, budget)

    # A subtracted `max` splits the proof into two cases, which is best done before any guess.
    factors = [(atom, coefficient) for atoms, coefficient in size.terms for atom in atoms]
    atom, _ = max(factors, key=lambda pair: (pair[0].key[:2], pair[1] < 0))
    factor, rest = split(size, atom)
    rising = holds(factor)
    if not rising and not holds(-factor):
        return False
    if isinstance(atom, Symbol):
        bound = atom.low if rising else atom.high
        return bound is not None and holds(factor * bound + rest)
    assert isinstance(atom, Compound)
    operand, divisor = atom.operand, atom.divisor
    if divisor is None:
        cases = (holds(e) for e in (rest, factor * operand + rest))
        return any(cases) if rising else all(cases)
    if isinstance(divisor, int):
        scaled = operand - (divisor - 1) if rising else operand
        if holds(factor * scaled + divisor * rest + divisor - 1):
            return True
    return holds(operand) and holds(divisor) and holds(rest if rising else factor * operand + rest)


def fold(
    size: Size,
    symbol: Callable[[Any], Any],
    clamp: Callable[[Any], Any] = positive,
    divide: Callable[[Any, Any], Any] = lambda a, b: 0 if b == 0 else a // b,
) -> Any:
    """Compute `size` in any kind of number that has `+` and `*`, given each symbol's value.

    With the defaults, that substitutes integers or other sizes for the symbols.
    """
    if isinstance(size, int):
        return size
    result: Any = None
    for atoms, coefficient in size.terms:
        term: Any = None
        for atom in atoms:
            if isinstance(atom, Compound):
                operand = fold(atom.operand, symbol, clamp, divide)
                if atom.divisor is None:
                    factor = clamp(operand)
                else:
                    factor = divide(operand, fold(atom.divisor, symbol, clamp, divide))
            else:
                factor = symbol(atom)
            term = factor if term is None else term * factor
        if term is None or coefficient != 1:
            term = coefficient if term is None else term * coefficient
        result = term if result is None else result + term
    return result


def substitute(size: Size, values: dict[Any, Size]) -> Size:
    if isinstance(size, int) or not any(symbol in values for symbol in size.symbols):
        return size
    result: Size = fold(size, lambda symbol: values.get(symbol, symbol.expr))
    return result


def upper_bound(size: Size) -> int | None:
    """A constant that `size` never passes, if a small one can be proved."""
    if isinstance(size, int):
        return size
    low, high = 0, 1 << 20
    if not at_least(high, size):
        return None
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if at_least(middle, size) else (middle + 1, high)
    return high


def show(size: Size, name: Callable[[Any], str]) -> str:
    """`size` as a Python expression."""

    def factor(atom: Atom) -> str:
        if not isinstance(atom, Compound):
            return name(atom)
        operand = show(atom.operand, name)
        if atom.divisor is None:
            return f"max({operand}, 0)"
        divisor = show(atom.divisor, name)
        return "({} // {})".format(*(f"({x})" if " " in x else x for x in (operand, divisor)))

    text = ""
    for atoms, coefficient in _terms(size):
        parts = [str(abs(coefficient))] * (abs(coefficient) != 1 or not atoms)
        sign = ("-" if coefficient < 0 else "") if not text else " - " if coefficient < 0 else " + "
        text += sign + " * ".join(parts + [factor(atom) for atom in atoms])
    return text
