"""The native functions that every program shares: entering, allocating, and reaching Python."""

from __future__ import annotations

from treadle.backends.cpu import tuning
from treadle.backends.cpu.host import pool
from treadle.backends.cpu.host.pool import C_INT, WORD, WORDS
from treadle.backends.llvm import state
from treadle.graph.dtypes import INT64, UINT64
from treadle.loops import code, services, system_calls
from treadle.loops.code import Reg
from treadle.loops.ir import Function
from treadle.loops.services import POLL_WORK
from treadle.loops.system_calls import HUGE_PAGE

_POLL_MILLISECONDS = 50
HEADER = object.__basicsize__ // 8  # An object's type is the last word of its header.
_FIXED_ARGUMENTS = 4
_COPIED = 1 << 20  # Bytes between two looks for Ctrl-C.
_STAGGER = 25 * 64


def words_at(address: Reg) -> Reg:
    return code.pointer_to(address, INT64)


def run(program: Reg, root: Reg, handler: Reg, words: Reg, table: Reg) -> Reg:
    """Run a program without the interpreter's lock, and give its status."""
    root[state.HANDLER], root[state.STOP] = handler, 0
    root[state.CALLER] = system_calls.this_thread()
    thread = code.call("PyEval_SaveThread", WORD)
    status: Reg = code.call(program, WORD, root, words, table)
    code.call("PyEval_RestoreThread", None, thread)
    return status + root[state.SWOLLEN]


def _call() -> Function:
    """`call(program, state, handler, constants, *arguments)`, as a function of Python's C API.

    An argument is an int, a float or an ndarray, and reaches the program as one word: the number,
    its bits, or the address of its data.
    """
    with code.function("treadle_call", WORDS, WORDS, WORD) as (function, (_, args, count)):
        int_type = words_at(args[0])[HEADER - 1]
        program, root, table = (
            words_at(code.call("PyLong_AsLongLong", WORD, args[k])) for k in (0, 1, 3)
        )
        words = words_at(root[state.ARGUMENTS])
        with code.loop(_FIXED_ARGUMENTS, count) as k:
            kind, place = words_at(args[k])[HEADER - 1], words + (k - _FIXED_ARGUMENTS)
            with code.when(kind.eq(int_type)):
                place[0] = code.call("PyLong_AsLongLong", WORD, args[k])
            with code.otherwise():
                place[0] = words_at(args[k])[HEADER]  # A float's value and an array's data alike.
        with code.when(code.call("PyErr_Occurred", WORD).ne(0)):
            code.leave(0)
        status = run(program, root, args[2], words, table)
        with code.when(code.call("PyErr_Occurred", WORD).ne(0)):
            code.leave(0)
        code.leave(code.call("PyLong_FromLongLong", WORD, status))
    return function


def grow() -> Function:
    with code.function("treadle_grow", WORDS, WORD, WORD, WORD) as (function, parameters):
        own, number, size, keep = parameters
        slot = own + state.SLOTS + 2 * number
        old, capacity = slot[0], slot[1]
        with code.when(code.bitcast(size, UINT64) > 2**46):
            code.leave(state.OUT_OF_MEMORY)
        # What is kept doubles, so that growing costs linear time. The rest gets some slack.
        size = code.maximum(size, capacity + code.select(keep.ne(0), capacity, capacity >> 2))
        # Each slot starts elsewhere in a page. A load waits for a recent store at the same place in
        # another page, which is what a kernel would keep meeting in arrays laid end to end.
        start = number * _STAGGER & state.PAGE - 1
        alignment = code.select(size >= 2 * HUGE_PAGE, HUGE_PAGE, state.PAGE)
        size = (start + size + alignment - 1) & -alignment
        new = system_calls.allocate(size, alignment)
        with code.when(new.eq(0)):
            code.leave(state.OUT_OF_MEMORY)
        with code.when(alignment.eq(HUGE_PAGE)):  # Far fewer page faults.
            system_calls.prefer_huge_pages(new, size)
        new, size = new + start, size - start
        with code.when(keep.ne(0)):
            code.call("memcpy", WORDS, words_at(new), words_at(old), capacity)
        system_calls.free(old & -state.PAGE)
        slot[0], slot[1] = new, size
        own[state.HELD] = own[state.HELD] + size - capacity
        with code.when(own[state.HELD] > state.KEPT_BYTES):
            words_at(own[state.ROOT])[state.SWOLLEN] = state.TOO_LARGE_TO_KEEP
    return function


def _poll() -> Function:
    with code.function("treadle_poll", WORDS) as (function, (own,)):
        root = words_at(own[state.ROOT])
        own[state.FUEL] = POLL_WORK
        with code.when(code.instruction("atomic_load", WORD, root + state.STOP).ne(0)):
            code.leave(state.FAILED)
        now = system_calls.clock() / 1_000_000
        is_caller = system_calls.this_thread().eq(root[state.CALLER])
        with code.when(is_caller & (now - root[state.POLLED] > _POLL_MILLISECONDS)):
            root[state.POLLED] = now
            lock = code.call("PyGILState_Ensure", C_INT)
            raised = code.call("PyErr_CheckSignals", C_INT).ne(0)
            code.call("PyGILState_Release", None, lock)
            code.leave(code.select(raised, state.FAILED, 0))
    return function


def _python() -> Function:
    """Give the handler the address of four words. If it raises, `call` finds the error later."""
    with code.function("treadle_python", WORDS, WORD, WORDS) as (function, (own, site, words)):
        lock = code.call("PyGILState_Ensure", C_INT)
        message = code.local(INT64, 4)
        for k, word in enumerate((own[state.ROOT], own[state.PART], site, code.address(words))):
            message[k] = word
        argument = code.call("PyLong_FromLongLong", WORD, code.address(message))
        handler = words_at(own[state.ROOT])[state.HANDLER]
        result = code.call("PyObject_CallOneArg", WORD, handler, argument)
        code.call("Py_DecRef", None, argument)
        code.call("Py_DecRef", None, result)
        code.call("PyGILState_Release", None, lock)
        code.leave(code.select(result.eq(0), state.FAILED, 0))
    return function


def copy() -> Function:
    with code.function("treadle_copy", WORDS, WORD, WORD, WORD, WORD) as (function, given):
        _, target, source, size, parts = given
        pieces = code.minimum(code.maximum(size / (parts * 4 * _COPIED), 1), tuning.MOST_PIECES)
        with code.task(parts, pieces) as (part, count):
            share = (size / count | 63) + 1
            stop = code.minimum(share * (part + 1), size)
            with code.loop(share * part, stop, _COPIED) as start:
                place, length = words_at(target + start), code.minimum(stop - start, _COPIED)
                with code.when(source.eq(0)):
                    code.call("memset", WORDS, place, code.const(0, C_INT.dtype), length)
                with code.otherwise():
                    code.call("memmove", WORDS, place, words_at(source + start), length)
                services.spend(length >> 1)
    return function


def report() -> Function:
    with code.function("treadle_report", WORDS, WORD, WORD, WORD) as (function, given):
        (own, site, *details), words = given, code.local(INT64, 4)
        for k, detail in enumerate(details):
            words[k], words[k + 2] = code.address(words + (k + 2)), detail
        code.call("treadle_python", WORD, own, site, words)
    return function


def functions() -> list[Function]:
    return [_call(), grow(), copy(), report(), _poll(), _python(), *pool.functions()]
