"""What generated code asks of its run time: threads, heap memory, Python, and polling for Ctrl-C.

Each is an instruction that a back end implements. One that fails makes its task leave.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from treadle.graph.dtypes import BOOL, INT64, DType
from treadle.loops import code
from treadle.loops.code import Operand, Reg
from treadle.loops.ir import Type

POLL_WORK = 1 << 21  # Roughly the operations between two looks at the clock.


def threads() -> Reg:
    """How many threads are free for a task: 1 inside a task that is already on several."""
    return code.pure("threads", Type(INT64))


def reserve(slot: int, dtype: DType, size: Operand, *, keep: bool = False) -> Reg:
    """The memory of a heap slot, grown to `size` bytes if need be; `keep` saves its contents.

    Each thread has slots of its own. They keep their memory between calls, so a call that is warm
    allocates nothing, and one that fails has nothing to free.
    """
    made: Reg = code.instruction(
        "reserve", Type(dtype, 1, True), code.integer(size), detail=(slot, keep)
    )
    return made


def slot_memory(slot: int, dtype: DType) -> Reg:
    made: Reg = code.instruction("slot", Type(dtype, 1, True), detail=slot)
    return made


def swap(first: int, second: int) -> None:
    """Exchange the memory of two slots."""
    code.instruction("swap", None, detail=(first, second))


def call_python(site: int, words: Sequence[Reg]) -> None:
    """Call the program's handler with a site's number and some int64 words or pointers."""
    code.instruction("python", None, _stored(words), detail=site)


def fail(site: int, first: Operand = 0, second: Operand = 0) -> None:
    """Call the handler with the addresses of two int64s, and leave. A loop has many such checks, so
    all but the call is in a function that they share."""
    code.instruction("report", None, *map(code.integer, (first, second)), detail=site)
    code.leave(1)


def call_subgraph(name: str, words: Sequence[Reg], table: Reg) -> None:
    """Call a function that takes the thread's state, the address of some words, and `table`."""
    code.instruction("subgraph", None, _stored(words), table, detail=name)


def copy_bytes(target: Reg, source: Reg | None, size: Reg, parts: Reg) -> None:
    """Copy, or with no `source` write zeros, on so many threads. All programs share this code."""
    start = code.const(0) if source is None else code.address(source)
    code.instruction(
        "subgraph", None, code.address(target), start, size, parts, detail="treadle_copy"
    )


def _stored(words: Sequence[Reg]) -> Reg:
    block = code.local(INT64, len(words))
    for k, word in enumerate(words):
        block[k] = code.address(word) if word.type.pointer else word
    return block


def spend(work: Operand) -> None:
    """Count work done, and now and then look for Ctrl-C or for another thread's failure."""
    code.instruction("spend", None, code.integer(work))


@contextmanager
def stretches(start: Reg, stop: Reg, length: int, each: int) -> Iterator[tuple[Reg, Reg]]:
    """Yields the ends of each stretch of a range, and spends `each` an index between stretches.

    This is for trips too quick to count singly. A short range costs only two comparisons more.
    """
    done = code.Variable(start)
    with code.forever():
        first = done.get()
        end = code.minimum(first + length, stop)
        yield first, end
        with code.when(end < stop, rare=True):
            done.set(end)
            spend(length * each)
        with code.otherwise():
            code.break_if(code.const(True, BOOL))
