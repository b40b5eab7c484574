"""Lending a random generator to native code for the length of a run.

The code draws from NumPy's generators where they are, under their locks. Python's has the same
algorithm as NumPy's `MT19937`, so its state is moved into one of those and back.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from treadle.errors import UnsupportedError, located

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_SPARE = struct.Struct("id")  # Whether there is a spare normal, and what it is.
_TWISTER = struct.Struct("625I")  # The words of a Mersenne twister, and its position in them.


class Lease:
    """A `Generator`. `bits` and `spare` are the addresses that `graph.draws` describes."""

    __slots__ = ("before", "bits", "generator", "owner", "spare")

    def __init__(self, generator: Any) -> None:
        self.generator, self.spare = generator, 0
        self.before: Any = None  # Its state when the run began, if a second run may need that.
        self.owner = self._bit_generator()
        self.bits: int = _pointer_in(self.owner.capsule, b"BitGenerator")

    def _bit_generator(self) -> Any:
        return self.generator.bit_generator

    def state(self) -> Any:
        return self.owner.state

    def restore(self, state: Any) -> None:
        self.owner.state = state

    def begin(self) -> None:
        """Native code is about to have the generator."""

    def end(self) -> None:
        """Python is about to have it again."""


class LegacyLease(Lease):
    """A `RandomState`, which has no public pointer to its spare normal."""

    __slots__ = ()

    def _bit_generator(self) -> Any:
        self.spare = id(self.generator) + _spare_offset()
        return self.generator._bit_generator

    def state(self) -> Any:
        return self.owner.state, ctypes.string_at(self.spare, _SPARE.size)

    def restore(self, state: Any) -> None:
        self.owner.state = state[0]
        ctypes.memmove(self.spare, state[1], _SPARE.size)


@functools.cache
def _spare_offset() -> int:
    """Where in a `RandomState` the spare normal is, found by giving one a known number."""
    sample, mark = np.random.RandomState(0), 0.123456789
    sample.set_state((*sample.get_state()[:3], 1, mark))  # type: ignore[index, arg-type]
    memory = ctypes.string_at(id(sample), type(sample).__basicsize__)
    for offset in range(0, len(memory) - _SPARE.size + 1, 8):
        if _SPARE.unpack_from(memory, offset) == (1, mark):
            return offset
    raise UnsupportedError(located("this NumPy's RandomState cannot be drawn from natively"))


# For each of Python's generators: an `MT19937`, the memory of its state, and a spare normal's.
_stand_ins: weakref.WeakKeyDictionary[Any, tuple[Any, Any, Any]] = weakref.WeakKeyDictionary()


def _stand_in() -> tuple[Any, Any, Any]:
    twister = np.random.MT19937(0)
    memory = (ctypes.c_char * _TWISTER.size).from_address(twister.ctypes.state_address)
    state = twister.state["state"]
    if _TWISTER.unpack(memory) != (*state["key"], state["pos"]):
        raise UnsupportedError(located("this NumPy's MT19937 cannot stand in for `random`"))
    return twister, memory, ctypes.create_string_buffer(_SPARE.size)


class PythonLease(Lease):
    """A `random.Random`."""

    __slots__ = ("_memory", "_spare")

    def _bit_generator(self) -> Any:
        found = _stand_ins.get(self.generator) or _stand_ins.setdefault(self.generator, _stand_in())
        twister, self._memory, self._spare = found
        self.spare = ctypes.addressof(self._spare)
        return twister

    def state(self) -> Any:
        return self.generator.getstate()

    def restore(self, state: Any) -> None:
        self.generator.setstate(state)

    def begin(self) -> None:
        _, words, spare = self.state()
        _TWISTER.pack_into(self._memory, 0, *words)
        _SPARE.pack_into(self._spare, 0, spare is not None, spare or 0.0)

    def end(self) -> None:
        has_spare, spare = _SPARE.unpack(self._spare)
        words = _TWISTER.unpack(self._memory)
        self.restore((self.generator.VERSION, words, spare if has_spare else None))


class Loan:
    """The leases of one run. With `keeps`, it notes their states for `rewound`."""

    def __init__(self, leases: Sequence[Lease], keeps: bool) -> None:
        self._leases, self._keeps = leases, keeps
        # Two leases may be of one generator, and two threads must take locks in one order.
        self._locks = [leases[0].owner.lock]
        if len(leases) > 1:
            self._locks = [x for _, x in sorted({x.bits: x.owner.lock for x in leases}.items())]
        self._held: list[Any] = []
        self._is_native = False

    def __enter__(self) -> None:
        for lease in self._leases if self._keeps else ():
            lease.before = lease.state()
        self._token = _LOAN.set(self)
        self.take()

    def __exit__(self, cls: Any, *_: Any) -> None:
        self.give_back()
        _LOAN.reset(self._token)
        if cls is not None and self._keeps:
            _FAILED.set(self._leases)

    def take(self) -> None:
        try:
            for lock in self._locks:
                lock.acquire()
                self._held.append(lock)
            for lease in self._leases:
                lease.begin()
        except BaseException:
            self.give_back()
            raise
        self._is_native = True

    def give_back(self) -> None:
        try:
            for lease in self._leases if self._is_native else ():
                lease.end()
        finally:
            self._is_native = False
            while self._held:
                self._held.pop().release()


_LOAN: ContextVar[Loan] = ContextVar("loan")
_FAILED: ContextVar[Sequence[Lease]] = ContextVar("failed", default=())


def between_draws(target: Callable[..., Any], *arrays: Any) -> Any:
    """Call Python from a run. It may use the generators too."""
    (loan := _LOAN.get()).give_back()
    result = target(*arrays)
    loan.take()
    return result


@contextmanager
def rewound() -> Iterator[None]:
    """Meanwhile, the generators of the run that has just failed give its draws again."""
    leases = _FAILED.get()
    _FAILED.set(())
    after = [lease.state() for lease in leases]
    try:
        for lease in leases:
            lease.restore(lease.before)
        yield
    finally:
        for lease, state in zip(leases, after):
            lease.restore(state)
