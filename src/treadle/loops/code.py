"""Writing loop IR as Python: registers have operators, and `with` blocks open loops and branches.

Operations are the machine's, not NumPy's: an integer division by zero or an oversized shift is
undefined. A scalar, or a Python number, stretches to the lanes of the other operands.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numpy as np

from treadle.graph.dtypes import BOOL, INT64, DType
from treadle.loops.ir import Function, Instruction, Register, Type

# The open lists of instructions, outermost first, each with what it has computed.
Place: TypeAlias = list[tuple[list[Instruction], dict[Any, "Reg"]]]


class _State(threading.local):
    def __init__(self) -> None:
        self.scopes: Place = []
        self.constants: dict[Any, Reg] = {}


_state = _State()


def _binary(op: str, swap: bool = False) -> Callable[[Reg, Operand], Reg]:
    return (lambda a, b: apply(op, b, a)) if swap else (lambda a, b: apply(op, a, b))


class Reg(Register):
    """`/` on integers truncates, and `%` is its remainder. A pointer has `+` and `[]`."""

    __slots__ = ()

    def __add__(self, other: Operand) -> Reg:
        if not self.type.pointer:
            return apply("add", self, other)
        index = integer(other)
        return self if index.constant == 0 else pure("offset", self.type, self, index)

    __radd__ = _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __mod__ = _binary("rem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")  # Arithmetic if the type is signed.
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)  # False if either is NaN.
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    eq, ne = _binary("eq"), _binary("ne")  # `ne` is true if either is NaN.

    def __neg__(self) -> Reg:
        return apply("neg", self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Reg:
        return self ^ const(~np.zeros((), self.dtype), self.dtype)

    def __abs__(self) -> Reg:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a register has no value while code is being generated")

    def __getitem__(self, index: Operand) -> Reg:
        return load(self + index)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        store(self + index, value if isinstance(value, Reg) else const(value, self.dtype))


Operand: TypeAlias = Reg | int | float


def instruction(op: str, result: Type | None, *args: Reg, detail: Any = None) -> Any:
    """Append an instruction, and return its result."""
    made = None if result is None else Reg(result)
    _state.scopes[-1][0].append(Instruction(op, args, made, detail))
    return made


def pure(op: str, result: Type, *args: Reg, detail: Any = None) -> Reg:
    """The same for one that only computes: an equal one that is visible is used instead."""
    key: tuple[Any, ...] = (op, result, args, detail)
    for _, seen in reversed(_state.scopes):
        known: Reg | None = seen.get(key)
        if known is not None:
            return known
    made: Reg = instruction(op, result, *args, detail=detail)
    _state.scopes[-1][1][key] = made
    return made


def const(number: Any, dtype: DType = INT64, lanes: int = 1) -> Reg:
    """A constant; a tuple gives one number for each lane."""
    if type(number) is not tuple:
        number = float(number) if dtype.kind == "f" else int(number)
    key: tuple[Any, ...] = (dtype, lanes, number)
    if type(number) is not int:  # Zeros and NaNs have signs.
        key = (dtype, lanes, repr(number), number != number and np.signbit(number))
    if key not in _state.constants:
        _state.constants[key] = Reg(Type(dtype, lanes), number)
    return _state.constants[key]


def integer(x: Operand) -> Reg:
    return x if isinstance(x, Reg) else const(x)


def splat(x: Reg, lanes: int) -> Reg:
    if x.lanes == lanes:
        return x
    assert x.lanes == 1, (x.type, lanes)
    if x.constant is not None:
        return const(x.constant, x.dtype, lanes)
    return pure("splat", Type(x.dtype, lanes), x)


def _alike(operands: Sequence[Operand], lanes: int = 1) -> list[Reg]:
    dtype = None
    for x in operands:
        if isinstance(x, Reg):
            assert dtype is None or x.dtype == dtype, (dtype, x.dtype)
            dtype, lanes = x.dtype, x.lanes if x.lanes > lanes else lanes
    dtype = INT64 if dtype is None else dtype
    return [splat(x, lanes) if isinstance(x, Reg) else const(x, dtype, lanes) for x in operands]


_FOLDS: dict[str, Callable[[int, int], int]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "lt", "le", "eq", "ne")},
    "min": min,
    "max": max,
}
_TESTS = ("lt", "le", "eq", "ne")


def apply(op: str, *operands: Operand, contract: bool = False) -> Reg:
    """An operation on operands of one type. With `contract` it may fuse into a multiply-add.

    Besides the operators: `min` and `max` (of floats: the second operand if either is NaN), `fma`,
    `sqrt`, `floor`, `ceil`, `trunc`, `rint`, `copysign` and `mul_high` (the upper half of an
    unsigned product).
    """
    args = _alike(operands)
    dtype, lanes, _ = args[0].type
    if dtype == INT64 and len(args) == 2:
        a, b = args[0].constant, args[1].constant
        if type(a) is int and type(b) is int:
            if op in _FOLDS and abs(answer := _FOLDS[op](a, b)) < 2**63:
                return const(answer, BOOL if op in _TESTS else INT64, lanes)
            if op in ("div", "rem") and a >= 0 and b > 0:
                return const(a // b if op == "div" else a % b, INT64, lanes)
        if (op, b) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1)) or (op, a) == ("mul", 0):
            return args[0]
        if (op, a) in (("add", 0), ("mul", 1)) or (op, b) == ("mul", 0):
            return args[1]
    return pure(op, Type(BOOL if op in _TESTS else dtype, lanes), *args, detail=contract or None)


def minimum(a: Operand, b: Operand) -> Reg:
    """`a if a < b else b`, which is one instruction."""
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Reg:
    """`a if a > b else b`, which is one instruction."""
    return apply("max", a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Reg:
    """`a * b + c`, rounded once."""
    return apply("fma", a, b, c)


def overflows(op: str, a: Operand, b: Operand) -> Reg:
    """Whether a signed `add`, `sub` or `mul` wraps."""
    x, y = _alike((a, b))
    return pure("overflows", Type(BOOL, x.lanes), x, y, detail=op)


def select(condition: Reg, a: Operand, b: Operand) -> Reg:
    x, y = _alike((a, b), condition.lanes)
    if type(condition.constant) is int:
        return x if condition.constant else y
    return pure("select", x.type, condition, x, y)


def cast(x: Reg, dtype: DType) -> Reg:
    """Convert. A float that an integer type cannot hold gives an unspecified integer."""
    if x.dtype == dtype:
        return x
    return x.ne(0) if dtype == BOOL else pure("cast", Type(dtype, x.lanes), x)


def bitcast(x: Reg, dtype: DType) -> Reg:
    assert x.dtype.itemsize == dtype.itemsize
    return x if x.dtype == dtype else pure("bitcast", Type(dtype, x.lanes), x)


def pointer_to(x: Reg, dtype: DType) -> Reg:
    """An address (a pointer or an int64) as a pointer to elements of `dtype`."""
    kind = Type(dtype, 1, True)
    return x if x.type == kind else pure("pointer", kind, x)


def address(pointer: Reg) -> Reg:
    return pure("address", Type(INT64), pointer)


def ramp(lanes: int, dtype: DType = INT64) -> Reg:
    """0, 1, 2 and so on."""
    return const(tuple(range(lanes)), dtype, lanes) if lanes > 1 else const(0, dtype)


def extract(x: Reg, lane: int) -> Reg:
    return x if x.lanes == 1 else pure("extract", Type(x.dtype), x, detail=lane)


def vector(scalars: Sequence[Reg]) -> Reg:
    kind = Type(scalars[0].dtype, len(scalars))
    return scalars[0] if len(scalars) == 1 else pure("vector", kind, *scalars)


def shuffle(a: Reg, b: Reg, lanes: Sequence[int]) -> Reg:
    """The given lanes of `a` followed by `b`."""
    if len(lanes) == 1:
        return extract(a, lanes[0]) if lanes[0] < a.lanes else extract(b, lanes[0] - a.lanes)
    return pure("shuffle", Type(a.dtype, len(lanes)), a, b, detail=tuple(lanes))


def any_lane(mask: Reg) -> Reg:
    return mask if mask.lanes == 1 else pure("any", Type(BOOL), mask)


def count_lanes(mask: Reg) -> Reg:
    """How many are true."""
    return cast(mask, INT64) if mask.lanes == 1 else pure("count", Type(INT64), mask)


def parted(x: Reg, mask: Reg) -> Reg:
    """The lanes where `mask` is true, and then the others. Only for a whole vector of AVX."""
    return x if x.lanes == 1 else pure("parted", x.type, x, mask)


def load(pointer: Reg, lanes: int = 1, mask: Reg | None = None) -> Reg:
    """Consecutive elements. A lane outside `mask` touches no memory and reads as zero."""
    masks = () if mask is None else (mask,)
    made: Reg = instruction("load", Type(pointer.dtype, lanes), pointer, *masks)
    return made


def store(pointer: Reg, value: Reg, mask: Reg | None = None) -> None:
    assert pointer.dtype == value.dtype, (pointer.type, value.type)
    instruction("store", None, pointer, value, *(() if mask is None else (mask,)))


def gather(pointer: Reg, offsets: Reg, mask: Reg | None = None) -> Reg:
    """The element at each lane's offset."""
    masks = () if mask is None else (mask,)
    made: Reg = instruction("gather", Type(pointer.dtype, offsets.lanes), pointer, offsets, *masks)
    return made


def scatter(pointer: Reg, offsets: Reg, value: Reg, mask: Reg | None = None) -> None:
    instruction("scatter", None, pointer, offsets, value, *(() if mask is None else (mask,)))


def prefetch(pointer: Reg, to_write: bool = False) -> None:
    """A line that is `to_write` is also taken from the caches of other cores."""
    instruction("prefetch", None, pointer, detail=to_write or None)


def local(dtype: DType, count: int) -> Reg:
    """Memory on the stack, which lasts as long as the function or task."""
    made: Reg = instruction("local", Type(dtype, 1, True), detail=max(count, 1))
    return made


class Variable:
    """A register that can change. It belongs to the function or task that made it."""

    def __init__(self, first: Reg) -> None:
        self.cell: Reg = instruction("variable", first.type)
        self.set(first)

    def get(self) -> Reg:
        made: Reg = instruction("get", self.cell.type, self.cell)
        return made

    def set(self, value: Reg) -> None:
        value = splat(value, self.cell.lanes)
        assert value.type == self.cell.type, (value.type, self.cell.type)
        instruction("set", None, self.cell, value)


def call(target: str | Reg, result: Type | None, *args: Operand) -> Any:
    """Call a C function, by name or through a pointer."""
    if isinstance(target, str):
        return instruction("call", result, *map(integer, args), detail=target)
    return instruction("call", result, target, *map(integer, args))


def libm(name: str, *operands: Reg) -> Reg:
    """The C library's function of this name, lane by lane. The name is the one for doubles."""
    args = _alike(operands)
    name += "f" * (args[0].dtype.itemsize == 4)
    lanes = ([extract(x, lane) for x in args] for lane in range(args[0].lanes))
    return vector([call(name, Type(args[0].dtype), *scalars) for scalars in lanes])


def leave(status: Operand) -> None:
    """Return from the function or task."""
    instruction("return", None, integer(status))


def here() -> Place:
    return _state.scopes


@contextmanager
def at(place: Place) -> Iterator[None]:
    """Write at the end of a list that was open before."""
    outer, _state.scopes = _state.scopes, place
    try:
        yield
    finally:
        _state.scopes = outer


def inside(body: list[Instruction], *, sealed: bool = False) -> AbstractContextManager[None]:
    return at([(body, {})] if sealed else [*_state.scopes, (body, {})])


def _open(op: str, *args: Reg, detail: Any = None, binds: int = 0, bodies: int = 1) -> Instruction:
    bound = tuple(Reg(Type(INT64)) for _ in range(binds))
    made = Instruction(op, args, None, detail, bound, tuple([] for _ in range(bodies)))
    _state.scopes[-1][0].append(made)
    return made


@contextmanager
def function(name: str, *parameters: Type) -> Iterator[tuple[Function, list[Reg]]]:
    registers = [Reg(kind) for kind in parameters]
    made = Function(name, list(registers))
    outer, _state.constants = _state.constants, {}
    try:
        with inside(made.body, sealed=True):
            yield made, registers
    finally:
        _state.constants = outer


@contextmanager
def loop(start: Operand, stop: Operand, step: Operand = 1, unroll: int = 1) -> Iterator[Reg]:
    """`for index in range(start, stop, step)`, with a positive step."""
    bounds = map(integer, (start, stop, step))
    made = _open("for", *bounds, detail=unroll if unroll > 1 else None, binds=1)
    index: Any = made.binds[0]
    with inside(made.bodies[0]):
        yield index


@contextmanager
def forever() -> Iterator[None]:
    with inside(_open("forever").bodies[0]):
        yield


def break_if(condition: Reg) -> None:
    """Leave the innermost loop."""
    instruction("break_if", None, condition)


@contextmanager
def when(condition: Reg, *, rare: bool = False, hot: bool = False) -> Iterator[None]:
    """A `hot` branch is one of a loop over single elements, where each instruction counts."""
    detail = "rare" if rare else "hot" if hot else None
    with inside(_open("if", condition, detail=detail, bodies=2).bodies[0]):
        yield


@contextmanager
def otherwise() -> Iterator[None]:
    """The other side of the `when` just before."""
    last = _state.scopes[-1][0][-1]
    assert last.op == "if"
    with inside(last.bodies[1]):
        yield


@contextmanager
def task(parts: Operand | None = None, pieces: Operand = 1) -> Iterator[tuple[Reg, Reg]]:
    """A body that is compiled as a function of its own, once for all that are identical.

    Given a number of parts, at most the number of threads, it runs once for each, in parallel.
    With `pieces`, each part is cut into that many, and a thread that is done takes on others'.
    Yields the piece and the number of all. If one leaves with a status, so does the caller.
    """
    made = _open("task", *(() if parts is None else map(integer, (parts, pieces))), binds=2)
    bound: Any = made.binds
    with inside(made.bodies[0], sealed=True):
        yield bound
