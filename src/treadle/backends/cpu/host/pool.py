"""The thread pool, in generated code.

Each worker has a mailbox. The caller posts one part to each, runs part 0, and then takes back any
part that its worker has not claimed, so a sleeping or starved worker costs nothing. Which thread
runs a part never affects the result. A caller that finds the pool in use runs every part itself.

A long part comes in pieces, so that a thread on a faster or freer core can finish another's.
"""

from __future__ import annotations

from treadle.backends.llvm import state
from treadle.graph.dtypes import BOOL, INT32, INT64
from treadle.loops import code, system_calls
from treadle.loops.code import Operand, Reg
from treadle.loops.ir import Function, Type

WORD, WORDS, C_INT = Type(INT64), Type(INT64, 1, True), Type(INT32)
MAX_THREADS = 256

# The pool's words. Mailbox k, for part k, starts at MAILBOXES + k * MAILBOX.
IN_USE, STARTED, SLEEPERS, MUTEX, WAKE, MAILBOXES, MAILBOX = 0, 2, 16, 32, 48, 64, 16
WORD_COUNT = MAILBOXES + MAX_THREADS * MAILBOX
_PHASE, _TASK, _CLOSURE, _STATE, _PARTS, _STATUS, _HOME = range(7)
_IDLE, _POSTED, _CLAIMED, _DONE = range(4)
_SPINS = 20_000  # Under a millisecond, which bridges the gaps between kernels and between calls.


def _read(word: Reg) -> Reg:
    value: Reg = code.instruction("atomic_load", WORD, word)
    return value


def _write(word: Reg, value: Operand) -> None:
    code.instruction("atomic_store", None, word, code.integer(value))


def _change(word: Reg, old: Operand, new: Operand) -> Reg:
    """Whether the word held `old`, in which case it now holds `new`."""
    changed: Reg = code.instruction("exchange_if", Type(BOOL), word, *map(code.integer, (old, new)))
    return changed


def _relax(spins: Reg) -> None:
    code.instruction("pause", None)
    with code.when((spins & 255).eq(255)):
        system_calls.give_way()


def _pass_on(status: Reg) -> None:
    with code.when(status.ne(0)):
        code.leave(status)


def _worker() -> Function:
    with code.function("treadle_worker", WORDS) as (function, (box,)), code.forever():
        pool, spins = code.pointer_to(box[_HOME], INT64), code.Variable(code.const(0))
        with code.forever():
            code.break_if(spins.get() >= _SPINS)
            spins.set(spins.get() + 1)
            with code.when(_read(box + _PHASE).eq(_POSTED)):
                with code.when(_change(box + _PHASE, _POSTED, _CLAIMED)):
                    task, closure, own = (
                        code.pointer_to(box[k], INT64) for k in (_TASK, _CLOSURE, _STATE)
                    )
                    box[_STATUS] = code.call(task, WORD, own, closure, own[state.PART], box[_PARTS])
                    _write(box + _PHASE, _DONE)
                    spins.set(code.const(0))
            _relax(spins.get())
        system_calls.lock(pool + MUTEX)
        _write(pool + SLEEPERS, pool[SLEEPERS] + 1)
        with code.when(_read(box + _PHASE).ne(_POSTED)):
            system_calls.sleep(pool + WAKE, pool + MUTEX)
        _write(pool + SLEEPERS, pool[SLEEPERS] - 1)
        system_calls.unlock(pool + MUTEX)
    return function


def _start() -> Function:
    """Have workers for this many parts. If one cannot start, the caller runs its part."""
    with code.function("treadle_start", WORDS, WORDS, WORD) as (function, (pool, worker, parts)):
        with code.when(pool[STARTED].eq(0)):
            system_calls.prepare(pool + MUTEX, pool + WAKE)
            pool[STARTED] = 1
        with code.loop(pool[STARTED], parts) as part:
            box = pool + MAILBOXES + part * MAILBOX
            box[_HOME] = code.address(pool)
            system_calls.start_thread(worker, box)
            pool[STARTED] = part + 1
    return function


def _launch_pieces() -> Function:
    types = (WORDS, WORDS, WORDS, WORD, WORD)
    with code.function("treadle_launch_pieces", *types) as (function, parameters):
        root, task, closure, parts, pieces = parameters
        with code.when(parts.eq(1) | (pieces <= 1)):
            code.leave(code.call("treadle_launch", WORD, root, task, closure, parts))
        with code.loop(0, parts) as part:
            (root + part * root[state.STRIDE])[state.NEXT_PIECE] = 0
        with code.task(parts) as (part, _):
            own = root + part * root[state.STRIDE]
            with code.loop(part, part + parts) as turn:  # Its own pieces first.
                owner = code.select(turn < parts, turn, turn - parts)
                counter = root + owner * root[state.STRIDE] + state.NEXT_PIECE
                with code.forever():
                    piece = _read(counter)
                    code.break_if(piece >= pieces)
                    with code.when(_change(counter, piece, piece + 1)):
                        which = (owner * pieces + piece, parts * pieces)
                        _pass_on(code.call(task, WORD, own, closure, *which))
                        _pass_on(code.call("treadle_poll", WORD, own))
    return function


def _launch() -> Function:
    with code.function("treadle_launch", WORDS, WORDS, WORDS, WORD) as (function, parameters):
        root, task, closure, parts = parameters
        pool, status = code.pointer_to(root[state.POOL], INT64), code.Variable(code.const(0))

        def block(part: Reg) -> Reg:
            return root + part * root[state.STRIDE]

        def run(part: Reg) -> None:
            with code.when(status.get().eq(0)):
                status.set(code.call(task, WORD, block(part), closure, part, parts))

        def finish() -> None:
            root[state.THREADS] = threads
            code.leave(status.get())

        with code.when(parts.eq(1)):  # Any thread may do this, and the task may launch others.
            code.leave(code.call(task, WORD, root, closure, 0, 1))
        threads = root[state.THREADS]
        root[state.THREADS] = 1
        with code.when(~_change(pool + IN_USE, 0, 1)):
            with code.loop(0, parts) as part:
                run(part)
            finish()

        with code.loop(1, parts) as part:
            box = pool + MAILBOXES + part * MAILBOX
            for field, pointer in ((_TASK, task), (_CLOSURE, closure), (_STATE, block(part))):
                box[field] = code.address(pointer)
            box[_PARTS] = parts
            _write(box + _PHASE, _POSTED)
        with code.when(_read(pool + SLEEPERS) > 0):
            system_calls.lock(pool + MUTEX)
            system_calls.unlock(pool + MUTEX)
            system_calls.wake_all(pool + WAKE)
        run(code.const(0))
        # Parts are collected in order, so only those after the earliest failure are stopped.
        with code.loop(1, parts) as part:
            box = pool + MAILBOXES + part * MAILBOX
            with code.when(_change(box + _PHASE, _POSTED, _IDLE)):
                run(part)
            with code.otherwise():
                _wait(root, box, status)
        _write(pool + IN_USE, 0)
        finish()
    return function


def _wait(root: Reg, box: Reg, status: code.Variable) -> None:
    with code.loop(0, 2**62) as spins:
        code.break_if(_read(box + _PHASE).eq(_DONE))
        _relax(spins)
        with code.when(status.get().ne(0)):
            _write(root + state.STOP, 1)
        with code.otherwise(), code.when((spins & 4095).eq(4095)):
            status.set(code.call("treadle_poll", WORD, root))
    status.set(code.select(status.get().eq(0), box[_STATUS], status.get()))


def functions() -> list[Function]:
    return [_worker(), _start(), _launch(), _launch_pieces()]
