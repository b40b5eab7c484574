"""Derivatives of `v @ diag(g(w)) @ v.T` and `u @ diag(g(s)) @ vt`, which exist at ties.

The vectors of equal values have no derivative, but such a product has one: the divided difference
of `g` becomes its slope (Daleckii and Krein). The chain rule cannot find that limit. So the product
is recognised before it is differentiated, and given a rule of its own.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.build import building
from treadle.graph.dtypes import BOOL, DType, is_inexact, kind
from treadle.graph.formula import Term
from treadle.graph.ir import Block, Node, Primitive, Value
from treadle.graph.rewrite import Rewriter, prune
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.library.linalg import primitives as p
from treadle.library.linalg.matrices import diagonal_window, hermitian, identity, with_diagonal
from treadle.library.linalg.ties import TIED, resolution, tied_pairs
from treadle.transforms.custom import alike, stop_gradient
from treadle.transforms.forward import jvp
from treadle.transforms.partials import with_slopes_of
from treadle.transforms.rules import REWRITES, Tangents, batches_leading_axes, jvp_rule
from treadle.transforms.undefined import Mark, refuse

# The first operand, which is the product. The others are the matrix, and `g` and its slope at each
# of its values. `source` names the factorisation, and `options` are its parameters.
SPECTRAL = Primitive("spectral", lambda x, *_, **__: alike(x), expand=lambda x, *_, **__: x)
batches_leading_axes(SPECTRAL)


def _within(x: Term, a: Term, b: Term) -> Term:
    if x.is_complex:
        return f.make_complex(_within(x.real, a.real, b.real), _within(x.imag, a.imag, b.imag))
    return f.minimum(f.maximum(x, f.minimum(a, b)), f.maximum(a, b))


def _ratio(top: Term, bottom: Term, limit: Term) -> Term:
    """`top / bottom`, or `limit` where that would divide by zero."""
    return f.where(bottom.eq(0), limit, top / f.where(bottom.eq(0), 1, bottom).cast(top.dtype))


def _divided_differences(a: Term, values: Term, g: Term, slope: Term) -> Term:
    """Zero on the diagonal. Across a tie the quotient is noise, but lies between the slopes."""
    rise, run = (x.new_axis(-1) - x.new_axis(-2) for x in (g, values))
    found = _ratio(rise, run, rise.like(0))
    bounded = _within(found, slope.new_axis(-1), slope.new_axis(-2))
    return f.where(tied_pairs(a, values), bounded, found)


@jvp_rule(SPECTRAL)
def _spectral(
    inputs: Sequence[Value], outputs: Any, tangents: Tangents, *, source: str, options: Any
) -> Tangents:
    product, a, g, slope = map(Term, inputs)
    values, *vectors = (p.eigh if source == "eigh" else p.svd)(a, **dict(options))
    da, dg = (x.like(0) if t is None else Term(t) for x, t in zip((a, g), tangents[1:]))
    work = np.result_type(a.dtype, product.dtype)
    g, slope, dg = (x.cast(np.result_type(x.dtype, values.dtype)) for x in (g, slope, dg))
    differences, dg = _divided_differences(a, values, g, slope).cast(work), dg.cast(work)
    if source == "eigh":
        v, da = vectors[0].cast(work), hermitian(da if dict(options)["lower"] else da.mH)
        inner = with_diagonal((v.mH @ da.cast(work) @ v) * differences, dg.new_axis(-1))
        return [(v @ inner @ v.mH).cast(product.dtype).value]
    (m, n), short, da = a.shape[-2:], values.shape[-1], da.cast(work)
    u, vh = vectors[0].narrow(-1, 0, short).cast(work), vectors[1].narrow(-2, 0, short).cast(work)
    inner = u.mH @ da @ vh.mH
    top, bottom = (x.new_axis(-1) + x.new_axis(-2) for x in (g, values))
    sums = _ratio(top, bottom, slope.new_axis(-1))
    sums = sums if a.is_complex else with_diagonal(sums, 0)
    middle = ((inner + inner.mH) * differences + (inner - inner.mH) * sums.cast(work)) * 0.5
    change = u @ with_diagonal(middle, middle + dg.new_axis(-1)) @ vh
    if m != n:  # The vectors of the longer side also turn out of their own span.
        scale, lead = _ratio(g, values, slope).cast(work), f.size_term(m - n)
        tall = ((da @ vh.mH - u @ inner) * f.where(lead > 0, scale, 0).new_axis(-2)) @ vh
        wide = u @ (f.where(lead < 0, scale, 0).new_axis(-1) * (u.mH @ da - inner @ vh))
        change = change + tall + wide
    return [change.cast(product.dtype).value]


# `mul` or `div`, and the other operand as a window on a value.
_Scale: TypeAlias = tuple[ops.Elementwise, Value, Window]


@dataclass(frozen=True)
class _Vectors:
    """A run of the vectors of a factorisation, each perhaps times a number."""

    basis: Value  # An output of the factorisation.
    window: Window  # Onto it, with a vector in each column.
    conjugated: bool = False
    scales: tuple[_Scale, ...] = ()

    @property
    def node(self) -> Node:
        assert self.basis.node is not None
        return self.basis.node

    @property
    def is_right(self) -> bool:
        """Whether these are the rows of `vh`."""
        return self.node.op is p.svd and self.basis is self.node.outputs[2]

    def run(self) -> tuple[Size, Size, Size] | None:
        """The first vector, their number and the step, if the window shows only whole vectors."""
        whole, rank = Window.whole(self.basis.shape), self.basis.rank
        whole, axis = (_flipped(whole), -2) if self.is_right else (whole, -1)
        if len(self.window.shape) != rank:
            return None
        run = self.window.starts[axis], self.window.shape[-1], self.window.steps[-1][axis]
        return run if whole.slice(rank - 1, *run) == self.window else None


def _flipped(window: Window) -> Window:
    *shape, rows, columns = window.shape
    *steps, down, across = window.steps
    return Window((*shape, columns, rows), window.starts, (*steps, across, down))


def _seen(x: Value, window: Window) -> tuple[Value, Window]:
    base, inner = ops.unview(x)
    return base, inner.then(window)


def _conjugate_of(x: Value) -> Value | None:
    if (node := x.made_by(ops.make_complex)) and (minus := node.inputs[1].made_by(ops.neg)):
        real, imag = node.inputs[0].made_by(ops.real), minus.inputs[0].made_by(ops.imag)
        if real and imag and real.inputs == imag.inputs:
            return real.inputs[0]
    return None


def _diagonal_of(x: Value) -> Value | None:
    """The vector that `np.diag` made `x` from."""
    if node := x.made_by(ops.cast):
        inner = _diagonal_of(node.inputs[0])
        return inner and ops.cast(inner, dtype=x.dtype)
    if (data := ops.known(x)) is not None:
        found = np.diagonal(data, 0, -2, -1)
        is_square = data.shape[-1] == data.shape[-2]
        is_diagonal = is_square and np.count_nonzero(data) == np.count_nonzero(found)
        return ops.constant(found) if is_diagonal else None
    node = x.made_by(ops.UPDATE)
    if node is None or ops.uniform(node.inputs[0]) != 0 or x.shape[-1] != x.shape[-2]:
        return None
    return node.inputs[1] if node.params["window"] == diagonal_window(x.shape) else None


def _vectors(x: Value, window: Window, depth: int = 8) -> _Vectors | None:
    """What a window on `x` shows, if its columns are such vectors."""
    x, window = _seen(x, window)
    if (node := x.node) is None or not depth or not is_inexact(x.dtype):
        return None
    if node.op in (p.eigh, p.svd, p.qr):
        is_basis = x is node.outputs[0] if node.op is p.qr else x is not node.outputs[0]
        return _Vectors(x, window) if is_basis else None
    if node.op is ops.cast and (kind(x.dtype) == "c" or kind(node.inputs[0].dtype) == "f"):
        return _vectors(node.inputs[0], window, depth - 1)
    if plain := _conjugate_of(x):
        found = _vectors(plain, window, depth - 1)
        if found is None or found.scales:
            return None
        return replace(found, conjugated=not found.conjugated)
    options: list[tuple[ops.Elementwise, Value, Value]] = []
    if node.op in (ops.mul, ops.div):
        a, b = node.inputs
        options = [(ops.mul, a, b), (ops.mul, b, a)] if node.op is ops.mul else [(ops.div, a, b)]
    elif node.op is ops.MATMUL:
        a, b = node.inputs
        for axis, other, matrix in ((-2, a, b), (-1, b, a)):
            if vector := _diagonal_of(matrix):
                options.append(
                    (ops.mul, other, Term(vector).new_axis(axis).broadcast(*x.shape).value)
                )
    for op, other, scale in options:
        if found := _vectors(other, window, depth - 1):
            return replace(found, scales=(*found.scales, (op, scale, window)))
    return None


class _NotSpectralError(Exception):
    """A scale is not an elementwise function of its own vector's value."""


class _Scales:
    """Builds the scales again as a function of the values, which can then be differentiated."""

    def __init__(self, values: Value, window: Window, active: Container[Value]) -> None:
        self.values, self.window, self.active = values, window, active
        self.labels: list[tuple[Value, Window]] = []  # What else they vary with.
        self.own = Value(values.dtype, window.shape)
        self.made: dict[tuple[Value, Window], Value] = {}

    def rebuilt(self, x: Value, window: Window) -> Value:
        """One row of what the window shows."""
        if (key := _seen(x, window)) not in self.made:
            self.made[key] = self._rebuilt(*key)
        return self.made[key]

    def _rebuilt(self, x: Value, window: Window) -> Value:
        row = window.pick(len(window.shape) - 2, 0)
        is_even = not any(window.steps[-2])
        if x is self.values and is_even and row == self.window:
            return self.own
        if x is self.values and any(window.steps[-1]):
            raise _NotSpectralError
        if x.node is not None and x.node.op.elementwise and any(window.steps[-1]):
            parts = (self.rebuilt(y, window) for y in x.node.inputs)
            return ops.emit(x.node.op, *parts, **x.node.params)[0]
        if not is_even or (any(row.steps[-1]) and x in self.active):
            raise _NotSpectralError
        if any(row.steps[-1]):
            self.labels.append((x, row))
        return ops.view(x, row)

    def with_slopes(self, scales: Sequence[_Scale], dtype: DType) -> list[Term]:
        """The product of the scales, and its slope in each value."""
        with building([self.own]) as function:
            g = ops.full(self.own.shape, 1, dtype)
            for op, x, window in scales:
                g = op(g, ops.cast(self.rebuilt(x, window), dtype=dtype))
            function.results = [g]
        own = ops.view(self.values, self.window)
        (g,), (slope,) = jvp(function, [own], [Term(own).like(1).value], 1)
        return [Term(g), Term(stop_gradient(slope))]


def _spectral_form(
    product: Value, left: _Vectors, right: _Vectors, active: Container[Value]
) -> Value | None:
    """The product with its own rule. `right` holds the columns of the right operand's transpose."""
    node, run = left.node, left.run()
    assert run is not None
    a, values = Term(node.inputs[0]), Term(node.outputs[0])
    if node.op is p.svd and left.basis is right.basis:
        return None
    flipped = left.is_right  # Then this is the adjoint of such a product.
    conjugates = (flipped, flipped or node.op is p.eigh)
    if a.is_complex and (left.conjugated, right.conjugated) != conjugates:
        return None
    place = Window.whole(values.shape).slice(values.rank - 1, *run)
    scales = _Scales(values.value, place, active)
    try:
        g, slope = scales.with_slopes((*left.scales, *right.scales), product.dtype)
    except _NotSpectralError:
        return None
    # A complete basis has more vectors than values. Those that meet a value are not among them.
    if node.params.get("mode") == "complete" and scales.own not in scales.made.values():
        start, count, step = run
        if step not in (0, 1) or not sizes.at_least(values.shape[-1], start + count):
            return None

    def among_all(x: Term) -> Term:
        return Term(ops.update(ops.full(values.shape, 0, x.dtype), x.value, place))

    g, slope = (among_all(x.conj() if flipped else x) for x in (g, slope))
    # Tied values must be alike in all else: both chosen or neither, and with the same factors.
    chosen = Term(ops.full(place.shape, True, BOOL))
    labels = map(among_all, [chosen, *(Term(ops.view(*label)) for label in scales.labels)])
    differ = functools.reduce(operator.or_, (x.new_axis(-1).ne(x.new_axis(-2)) for x in labels))
    tied = tied_pairs(a, values)
    undefined = (tied & differ).reduce("bit_or", -1)
    if node.op is p.svd:  # Where a singular value vanishes, so must `g`.
        near, oblong = resolution(a, values), f.size_term(a.shape[-2] - a.shape[-1]).ne(0)
        lasts = (values <= near) & (abs(g) > (2 * near).cast(g.real.dtype) * abs(slope))
        free = tied.reduce("bit_or", -1) | oblong | f.number(a.is_complex, BOOL)
        undefined = undefined | (lasts & free)
    refuse(Mark(undefined.value, TIED))
    known = Term(stop_gradient(product))
    operands = ((known.mH if flipped else known).value, a.value, g.value, slope.value)
    options = {"source": node.op.name, "options": tuple(node.params.items())}
    found = Term(ops.emit(SPECTRAL, *operands, **options)[0])
    return (found.mH if flipped else found).value


def _by_complement(product: Value, left: _Vectors, right: _Vectors) -> Value | None:
    """A projector onto the last vectors of a basis is one less the projector onto the others.

    Those others have derivatives even where the last are a null space's, which have none.
    """
    start, count, step = left.run() or (0, 0, 0)
    basis = Term(left.basis).mT if left.is_right else Term(left.basis)
    if left.scales or right.scales or left.basis is not right.basis or left.node.op is p.eigh:
        return None
    if basis.is_complex and left.conjugated == right.conjugated:
        return None
    if step not in (0, 1) or not start + count == basis.shape[-1] == basis.shape[-2]:
        return None
    others = (basis.conj() if left.conjugated else basis).narrow(-1, 0, start).cast(product.dtype)
    return with_slopes_of(Term(product), identity(Term(product)) - others @ others.mH).value


class _Recogniser(Rewriter):
    def __init__(self, active: Container[Value]) -> None:
        super().__init__()
        self.active, self.active_copies = active, set[Value]()

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            read = (self(x) for x in node.inputs if x in self.active)
            self.active_copies.update(ops.unview(x)[0] for x in read)
            super().run([node])

    def node(self, node: Node) -> Sequence[Value]:
        made = super().node(node)
        if node.op is not ops.MATMUL or node.output not in self.active:
            return made
        a, b = map(self, node.inputs)
        left = _vectors(a, Window.whole(a.shape))
        right = _vectors(b, _flipped(Window.whole(b.shape)))
        if not left or not right or left.node is not right.node:
            return made
        if left.run() is None or left.run() != right.run():
            return made
        found = _by_complement(made[0], left, right)
        if found is None and left.node.op is not p.qr:
            found = _spectral_form(made[0], left, right, self.active_copies)
        return [found or made[0]]


def _recognised(block: Block, active: Container[Value]) -> Block:
    return prune(_Recogniser(active).block(block))


REWRITES.update(dict.fromkeys([p.eigh, p.svd, p.qr], _recognised))
