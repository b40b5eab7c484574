"""What all parts of lowering share while they write one program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from treadle.errors import Source
from treadle.graph import sizes
from treadle.graph.dtypes import FLOAT64, INT64, Array, DType
from treadle.graph.ir import Node, Value
from treadle.graph.rounding import Rounding
from treadle.graph.sizes import Compound, Expr, Shape, Size, Symbol
from treadle.loops import code, scalar, services, system_calls
from treadle.loops.code import Reg
from treadle.lower.memory import Memory, Ref, byte_count
from treadle.lower.nest import Nest, Product

if TYPE_CHECKING:  # Frames and loops call the target, which calls them back.
    from treadle.lower.control import LoopWriter
    from treadle.lower.frame import Frame

RESERVE_SITE = -1


class Note(NamedTuple):
    """Something for `explain` to say about a line, which goes in place of `{}`."""

    text: str
    source: Source | None

    def __str__(self) -> str:
        return self.text.replace("{}", str(self.source))


@dataclass
class KernelReport:
    """One kernel, for `explain`."""

    name: str
    kind: str
    shape: str
    sources: list[Source]
    operations: list[str]
    vector_axis: int | None = None
    threaded: bool = False
    boundary: str = ""  # Why it was not fused with the kernel that reads its results.


@dataclass(eq=False, repr=False)
class Context(ABC):
    """A target subclasses this, and lowering reaches the target through it alone."""

    rounding: Rounding
    table: Reg  # The addresses of `constants`.
    timers: Reg | None = None  # When profiling: the nanoseconds spent in each kernel.
    guarded: bool = False  # Whether Python maps every temporary, between guard pages.
    constants: list[Array | str] = field(default_factory=list)  # Arrays, and routines by name.
    sites: list[Node | int] = field(default_factory=list)  # Checks, callbacks and late results.
    kernels: list[KernelReport] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    scalars: dict[Any, Reg] = field(default_factory=dict)  # By value or symbol.
    refs: dict[Value, Ref] = field(default_factory=dict)
    directions: dict[Value, int] = field(default_factory=dict)  # Each loop index's step: 1 or -1.
    proved: dict[Node, bool] = field(default_factory=dict)  # See `passes/proofs.py`.
    slot_count: int = 0
    _free_slots: list[int] = field(default_factory=list)
    _positions: dict[Any, int] = field(default_factory=dict)

    @property
    def fuses_sums(self) -> bool:
        """Whether a sum of products may use fused multiply-add."""
        return self.rounding > Rounding.EXACT

    @property
    def fuses_all(self) -> bool:
        """Whether an elementwise `a * b + c` may."""
        return self.rounding is Rounding.FAST

    def scalar(self, value: Value) -> Reg:
        if value.data is not None:
            return code.const(value.data[()], value.dtype)
        return self.scalars[value]

    def size(self, size: Size) -> Reg:
        if isinstance(size, int):
            return code.const(size)
        if (found := _remainder(size)) is not None:
            dividend, divisor, rest = found
            if (inner := _remainder(dividend)) is not None:  # Then LLVM sees that it is positive.
                dividend -= inner[2] // divisor * divisor
            return scalar.remainder(self.size(dividend), code.const(divisor)) + rest
        return code.integer(
            sizes.fold(
                size,
                self.scalars.__getitem__,
                lambda x: code.maximum(x, 0),
                lambda a, b: scalar.floor_divide(code.integer(a), code.integer(b)),
            )
        )

    def symbol(self, register: Reg, low: Size | None = None, high: Size | None = None) -> Size:
        """An int64 register as a size."""
        if type(register.constant) is int:
            return register.constant
        symbol = Symbol()
        symbol.low, symbol.high = low, high
        self.scalars[symbol] = register
        return symbol.expr

    def knows(self, size: Size) -> bool:
        return all(symbol in self.scalars for symbol in sizes.symbols_of([size]))

    def address(self, ref: Ref) -> Reg:
        assert ref.pointer is not None
        return ref.pointer + self.size(ref.offset)

    def words(self, ref: Ref) -> list[Reg]:
        """How Python is shown a dense array: its address, then its shape."""
        return [self.address(ref), *map(self.size, ref.shape)]

    def table_entry(self, key: Any, entry: Array | str, dtype: DType) -> Reg:
        if key not in self._positions:
            self._positions[key] = len(self.constants)
            self.constants.append(entry)
        return code.pointer_to(self.table[self._positions[key]], dtype)

    def site(self, site: Node | int) -> int:
        self.sites.append(site)
        return len(self.sites) - 1

    def regrown(self, memory: Memory, dtype: DType, shape: Shape, *, keep: bool = False) -> Ref:
        """A slot's memory, with room for an array."""
        assert memory.slot is not None
        size = self.size(byte_count(dtype, shape))
        if sum(not isinstance(n, int) for n in shape) > 0:  # The product must not wrap around.
            exact = code.const(dtype.itemsize, FLOAT64)
            for n in shape:
                exact = exact * code.cast(self.size(n), FLOAT64)
            size = code.select(exact < 2.0**60, size, code.const(2**60, INT64))
        if self.guarded:
            services.call_python(RESERVE_SITE, [code.const(memory.slot), size, code.const(keep)])
            return Ref.dense(services.slot_memory(memory.slot, dtype), shape, memory)
        return Ref.dense(services.reserve(memory.slot, dtype, size, keep=keep), shape, memory)

    def new_slot(self) -> int:
        if not self._free_slots:
            self._free_slots.append(self.slot_count)
            self.slot_count += 1
        return self._free_slots.pop()

    def release(self, memory: Memory | None) -> None:
        if memory is not None and memory.slot is not None:
            self._free_slots.append(memory.slot)
            memory.slot = None

    @contextmanager
    def own_slots(self) -> Iterator[None]:
        """The enclosed code shares no slot with the rest, so it can run at any point of that."""
        outer, self._free_slots = self._free_slots, []
        yield
        self._free_slots = outer

    @contextmanager
    def kernel(
        self, kind: str, shape: Shape, nodes: list[Node], boundary: str
    ) -> Iterator[KernelReport]:
        """Report the enclosed code as a kernel and, when profiling, time it."""
        number = len(self.kernels)
        sources = list({node.source: None for node in nodes if node.source is not None})
        operations = ["copy"] if kind == "copy" else [node.op.name for node in nodes]
        text = f"[{', '.join(map(repr, shape))}]"
        self.kernels.append(
            KernelReport(f"kernel{number}", kind, text, sources, operations, boundary=boundary)
        )
        start = None if self.timers is None else system_calls.clock()
        yield self.kernels[number]
        if self.timers is not None and start is not None:
            self.timers[number] = self.timers[number] + (system_calls.clock() - start)

    # What a target may do in its own way.

    swaps_carries: ClassVar[bool] = True  # Whether a loop may move a carry by swapping slots.

    def fail(self, check: Node, frame: Frame) -> None:
        """Report a check that does not hold, and leave."""
        services.call_python(self.site(check), frame.describe(check.inputs[1:]))
        code.leave(1)

    def branching(self, cond: Node) -> AbstractContextManager[None]:
        """Encloses the choice between branches, and the branches."""
        return nullcontext()

    def call_subgraph(self, node: Node, frame: Frame) -> list[Ref]:
        """Write a call, and return where its results are. For a target that makes subgraphs."""
        raise NotImplementedError

    # What each target does in its own way.

    @abstractmethod
    def allocate(self, dtype: DType, shape: Shape, *, heap: bool = False) -> Ref:
        """Memory for a temporary. On the `heap` it is a whole slot, which can be regrown."""

    @abstractmethod
    def run_nest(self, nest: Nest, frame: Frame) -> tuple[int | None, bool]:
        """Write a kernel of the frame's step. Returns its vector axis, and if it is threaded."""

    @abstractmethod
    def run_products(self, nest: Nest, products: list[Product], trip: Reg | None) -> bool:
        """Write a kernel that starts from products. `trip` is the index of a loop around it."""

    @abstractmethod
    def run_trips(self, loop: LoopWriter, independent: bool) -> None:
        """Write a loop's trips: in order, unless they are `independent`."""


def _remainder(size: Size) -> tuple[Size, int, int] | None:
    """`(a, d, b)` if `size` is `a % d + b`, which sizes spell with a division."""
    for atoms, factor in size.terms if isinstance(size, Expr) else ():
        atom = atoms[0] if len(atoms) == 1 else None
        if isinstance(atom, Compound) and atom.divisor == -factor:
            rest = size - atom.operand % -factor
            if isinstance(rest, int):
                return atom.operand, -factor, rest
    return None
