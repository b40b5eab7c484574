"""Graph values with Python's operators, for code that is mostly mathematics.

Nothing promotes: operands have one dtype, which Python numbers take on. Missing leading axes, and
axes whose size is the constant 1, stretch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from treadle.graph import ops
from treadle.graph.dtypes import DType, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Shape, Size

Operand: TypeAlias = "Term | complex"


def _stretched(values: Sequence[Value], keep: int = 0) -> list[Value]:
    """The values, broadcast together on all but their last `keep` axes."""
    shape: list[Size] = [1] * (max(x.rank for x in values) - keep)
    for x in values:
        for axis, n in enumerate(x.shape[: x.rank - keep], len(shape) + keep - x.rank):
            shape[axis] = shape[axis] if n == 1 else n
    return [ops.broadcast(x, (*shape, *x.shape[x.rank - keep :])) for x in values]


def lifted(op: ops.Elementwise, swap: bool = False) -> Callable[..., Term]:
    """An elementwise primitive as a function of terms and numbers."""

    def apply(*operands: Operand) -> Term:
        dtype = [x.dtype for x in operands if isinstance(x, Term)][-1]
        values = [x.value if isinstance(x, Term) else ops.constant(x, dtype) for x in operands]
        return Term(op(*_stretched(values[::-1] if swap else values)))

    return apply


class Term:
    __slots__ = ("value",)
    __array_ufunc__ = None  # NumPy's scalars leave the arithmetic to us.

    def __init__(self, value: Value) -> None:
        self.value = value

    __add__, __radd__ = lifted(ops.add), lifted(ops.add, True)
    __sub__, __rsub__ = lifted(ops.sub), lifted(ops.sub, True)
    __mul__, __rmul__ = lifted(ops.mul), lifted(ops.mul, True)
    __truediv__, __rtruediv__ = lifted(ops.div), lifted(ops.div, True)
    __floordiv__, __mod__ = lifted(ops.floordiv), lifted(ops.mod)
    __lt__, __gt__ = lifted(ops.lt), lifted(ops.lt, True)
    __le__, __ge__ = lifted(ops.le), lifted(ops.le, True)
    __and__, __or__, __xor__ = lifted(ops.bit_and), lifted(ops.bit_or), lifted(ops.bit_xor)
    __lshift__, __rshift__ = lifted(ops.shift_left), lifted(ops.shift_right)
    __neg__, __invert__, __abs__ = lifted(ops.neg), lifted(ops.invert), lifted(ops.absolute)
    eq, ne = lifted(ops.eq), lifted(ops.ne)

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value until run time; use `where`")

    def __matmul__(self, other: Term) -> Term:
        return Term(ops.matmul(*_stretched([self.value, other.value], keep=2)))

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return self.value.rank

    @property
    def is_complex(self) -> bool:
        return kind(self.dtype) == "c"

    @property
    def real(self) -> Term:
        return Term(ops.real(self.value)) if self.is_complex else self

    @property
    def imag(self) -> Term:
        return Term(ops.imag(self.value)) if self.is_complex else self.like(0)

    def conj(self) -> Term:
        return make_complex(self.real, -self.imag) if self.is_complex else self

    @property
    def mT(self) -> Term:
        return self.moved(-1, -2)

    @property
    def mH(self) -> Term:
        return self.conj().mT

    def like(self, number: Any) -> Term:
        """A constant of this dtype and shape."""
        return Term(ops.full(self.shape, number, self.dtype))

    def cast(self, dtype: DType) -> Term:
        return Term(ops.cast(self.value, dtype=dtype))

    def bits_as(self, dtype: DType) -> Term:
        return Term(ops.bitcast(self.value, dtype=dtype))

    def moved(self, source: int, target: int) -> Term:
        return Term(ops.move_axis(self.value, source % self.rank, target % self.rank))

    def pick(self, axis: int, index: Size) -> Term:
        return Term(ops.pick(self.value, axis % self.rank, index))

    def narrow(self, axis: int, start: Size, length: Size, step: Size = 1) -> Term:
        return Term(ops.narrow(self.value, axis % self.rank, start, length, step))

    def reshape(self, *shape: Size) -> Term:
        return Term(ops.reshape(self.value, shape))

    def broadcast(self, *shape: Size) -> Term:
        return Term(ops.broadcast(self.value, shape))

    def new_axis(self, axis: int) -> Term:
        axis %= self.rank + 1
        kept = [k + (k >= axis) for k in range(self.rank)]
        return Term(ops.broadcast(self.value, (*self.shape[:axis], 1, *self.shape[axis:]), kept))

    def reduce(self, how: str, *axes: int, keep: bool = False) -> Term:
        """Combine along `axes`, which stay with size 1 if `keep`."""
        chosen = [axis % self.rank for axis in axes]
        result = ops.reduce(self.value, how, chosen)
        if not keep:
            return Term(result)
        shape = [1 if k in chosen else n for k, n in enumerate(self.shape)]
        return Term(ops.broadcast(result, shape, [k for k in range(self.rank) if k not in chosen]))


def number(x: Any, dtype: DType) -> Term:
    return Term(ops.constant(x, dtype))


def size_term(size: Size) -> Term:
    return Term(ops.size_value(size))


def iota(shape: Sequence[Size], axis: int = 0) -> Term:
    return Term(ops.iota(shape, axis % len(shape)))


def concat(pieces: Sequence[Term], axis: int) -> Term:
    return Term(ops.concat([x.value for x in pieces], axis % pieces[0].rank))


def stack(pieces: Sequence[Term], axis: int) -> Term:
    return concat([Term(x).new_axis(axis) for x in _stretched([x.value for x in pieces])], axis)


def take(x: Term, indices: Term, axis: int) -> Term:
    """`np.take_along_axis`, for int64 indices that are in range."""
    axis %= x.rank
    shape = (*x.shape[:axis], indices.shape[axis - x.rank], *x.shape[axis + 1 :])
    places = [indices.broadcast(*shape) if k == axis else iota(shape, k) for k in range(x.rank)]
    return Term(ops.gather(x.value, [place.value for place in places]))


def iterate(count: Size, state: Sequence[Term], step: Callable[..., Sequence[Term]]) -> list[Term]:
    """`state = step(index, *state)`, `count` times."""

    def body(index: Size, carries: list[Value]) -> list[Value]:
        return [x.value for x in step(index, *map(Term, carries))]

    return [Term(x) for x in ops.loop(count, [x.value for x in state], body)]


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Horner's rule; the highest power's coefficient comes first."""
    result = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result


def is_nan(x: Term) -> Term:
    return x.ne(x)


def is_inf(x: Term) -> Term:
    return abs(x).eq(float("inf"))


def is_finite(x: Term) -> Term:
    return abs(x) < float("inf")


# At least one of the two choices must be a term, to give the result its dtype.
where = lifted(ops.select)
make_complex = lifted(ops.make_complex)
maximum, minimum, copysign = lifted(ops.maximum), lifted(ops.minimum), lifted(ops.copysign)
floor, rint, power = lifted(ops.floor), lifted(ops.rint), lifted(ops.power)
sqrt, hypot = lifted(ops.sqrt), lifted(ops.hypot)
exp, expm1, log, log1p = lifted(ops.exp), lifted(ops.expm1), lifted(ops.log), lifted(ops.log1p)
sin, cos, tan, atan2 = lifted(ops.sin), lifted(ops.cos), lifted(ops.tan), lifted(ops.atan2)
sinh, cosh, tanh, asinh = lifted(ops.sinh), lifted(ops.cosh), lifted(ops.tanh), lifted(ops.asinh)
erf, erfc, lgamma = lifted(ops.erf), lifted(ops.erfc), lifted(ops.lgamma)
