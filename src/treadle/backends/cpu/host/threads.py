"""How many threads a call uses, and starting them."""

from __future__ import annotations

import ctypes
import math
import operator
import os

from treadle.backends.cpu.host import pool
from treadle.backends.cpu.host.linker import c_library
from treadle.backends.llvm.target import system_text
from treadle.errors import located

chosen: int | None = None


def _quota() -> float:
    """The processors' worth of time that a container allows."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            text = " ".join(system_text("/sys/fs/cgroup", name) for name in names)
            quota, period = map(int, text.split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return math.inf


def get_num_threads() -> int:
    """The number of threads that a compiled call may use."""
    global chosen
    if chosen is None:
        if text := os.environ.get("TREADLE_NUM_THREADS"):
            if not text.isdigit() or not int(text):
                raise ValueError(f"TREADLE_NUM_THREADS must be a positive integer, not {text!r}")
            count = int(text)
        else:
            affinity = getattr(os, "sched_getaffinity", None)
            count = int(min(len(affinity(0)) if affinity else os.cpu_count() or 1, _quota()))
        chosen = min(count, pool.MAX_THREADS)
    return chosen


def set_num_threads(n: int) -> None:
    """Set the number of threads for later calls. Nothing is compiled again."""
    global chosen
    if operator.index(n) < 1:
        raise ValueError(located(f"the number of threads must be at least 1, not {n}"))
    chosen = min(operator.index(n), pool.MAX_THREADS)


class Pool:
    """The pool's memory and workers. Neither is ever freed, since a worker may still be running."""

    def __init__(self, worker: int) -> None:
        allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        self.address: int = allocate(("aligned_alloc", c_library()))(128, 8 * pool.WORD_COUNT)
        ctypes.memset(self.address, 0, 8 * pool.WORD_COUNT)
        self._worker, self._started = worker, 1
        c_library().pthread_mutex_init(self._at(pool.MUTEX), None)
        c_library().pthread_cond_init(self._at(pool.WAKE), None)

    def _at(self, word: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.address + 8 * word)

    def start(self, threads: int) -> None:
        """Have workers for this many parts. If one cannot start, the caller runs its part."""
        while self._started < threads:
            box = pool.MAILBOXES + self._started * pool.MAILBOX
            self._started += 1
            ctypes.c_int64.from_address(self.address + 8 * (box + pool.HOME)).value = self.address
            handle, entry = ctypes.c_void_p(), ctypes.c_void_p(self._worker)
            c_library().pthread_create(ctypes.byref(handle), None, entry, self._at(box))
