"""What generated code asks of the operating system, on POSIX and on Windows."""

from __future__ import annotations

import mmap
import time

from treadle.graph.dtypes import INT32, INT64
from treadle.loops import code
from treadle.loops.code import Operand, Reg
from treadle.loops.ir import Type
from treadle.system import WINDOWS

_WORD, _INT = Type(INT64), Type(INT32)
HUGE_PAGE = 2 << 20
FREE = "_aligned_free" if WINDOWS else "free"  # For what `allocate` gives.


def clock() -> Reg:
    """Nanoseconds since some fixed moment."""
    reading = code.local(INT64, 2)
    if WINDOWS:
        code.call("QueryPerformanceCounter", _INT, reading)
        code.call("QueryPerformanceFrequency", _INT, reading + 1)
        ticks, rate = reading[0], reading[1]
        return ticks / rate * 1_000_000_000 + ticks % rate * 1_000_000_000 / rate
    code.call("clock_gettime", _INT, code.const(time.CLOCK_MONOTONIC, INT32), reading)
    return reading[0] * 1_000_000_000 + reading[1]


# Memory


def allocate(size: Operand, alignment: Operand) -> Reg:
    """An address, or 0. The size is a multiple of the alignment."""
    if WINDOWS:
        return _word("_aligned_malloc", size, alignment)
    return _word("aligned_alloc", alignment, size)


def free(address: Reg) -> None:
    code.call(FREE, None, address)


def prefer_huge_pages(address: Reg, size: Reg) -> None:
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        code.call("madvise", _INT, address, size, code.const(advice, INT32))


# Threads


def start_thread(entry: Reg, argument: Reg) -> None:
    """Run `entry(argument)` on a new thread for ever, if there is one to be had."""
    if WINDOWS:
        zero = code.const(0, INT32)
        code.call("CreateThread", _WORD, 0, 0, entry, argument, zero, 0)
    else:
        code.call("pthread_create", _INT, code.local(INT64, 1), 0, entry, argument)


def this_thread() -> Reg:
    if WINDOWS:
        return code.cast(code.call("GetCurrentThreadId", _INT), INT64)
    return _word("pthread_self")


def give_way() -> None:
    code.call("SwitchToThread" if WINDOWS else "sched_yield", _INT)


def prepare(mutex: Reg, condition: Reg) -> None:
    """Each is 16 words of zeros, which is all that Windows needs."""
    if not WINDOWS:
        code.call("pthread_mutex_init", _INT, mutex, 0)
        code.call("pthread_cond_init", _INT, condition, 0)


def lock(mutex: Reg) -> None:
    code.call("AcquireSRWLockExclusive" if WINDOWS else "pthread_mutex_lock", None, mutex)


def unlock(mutex: Reg) -> None:
    code.call("ReleaseSRWLockExclusive" if WINDOWS else "pthread_mutex_unlock", None, mutex)


def sleep(condition: Reg, mutex: Reg) -> None:
    """Let go of the mutex until `wake_all`, or now and then for no reason."""
    if WINDOWS:
        for_ever, exclusive = code.const(-1, INT32), code.const(0, INT32)
        code.call("SleepConditionVariableSRW", _INT, condition, mutex, for_ever, exclusive)
    else:
        code.call("pthread_cond_wait", _INT, condition, mutex)


def wake_all(condition: Reg) -> None:
    code.call("WakeAllConditionVariable" if WINDOWS else "pthread_cond_broadcast", None, condition)


def _word(name: str, *operands: Operand) -> Reg:
    made: Reg = code.call(name, _WORD, *operands)
    return made
