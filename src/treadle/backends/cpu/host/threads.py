"""How many threads a call uses, and starting them."""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
import os

from treadle.backends.cpu.host import pool
from treadle.backends.cpu.host.linker import c_library
from treadle.backends.llvm.target import system_text
from treadle.errors import located

_CGROUPS, _MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"

chosen: int | None = None


def _own_groups() -> list[str]:
    """The folders of this process's control group and of those above it, in either version."""
    folders = [_CGROUPS, f"{_CGROUPS}/cpu"]
    with contextlib.suppress(OSError, ValueError):
        for line in system_text(_MEMBERSHIP).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                root, parts = f"{_CGROUPS}/cpu" if controllers else _CGROUPS, path.split("/")
                folders += ["/".join([root, *parts[:k]]) for k in range(2, len(parts) + 1)]
    return folders


def _quota(folder: str) -> float:
    """The processors' worth of time that a control group allows."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(system_text(folder, x) for x in names).split())
            if quota > 0:
                return math.ceil(quota / period)
    return math.inf


def _available() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1, *map(_quota, _own_groups())]
    # Launchers such as Ray and Slurm's scripts give a process its share in this variable.
    share = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(min(*limits, int(share) if share.isdecimal() and int(share) else math.inf))


def get_num_threads() -> int:
    """The number of threads that a compiled call may use."""
    global chosen
    if chosen is None:
        if text := os.environ.get("TREADLE_NUM_THREADS"):
            if not text.isdigit() or not int(text):
                raise ValueError(f"TREADLE_NUM_THREADS must be a positive integer, not {text!r}")
            count = int(text)
        else:
            count = _available()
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
