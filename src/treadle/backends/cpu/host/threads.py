"""How many threads a call uses, and starting them."""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
import os
from collections.abc import Mapping

import numpy as np

from treadle import system
from treadle.backends.cpu.host import pool
from treadle.errors import located

_CGROUPS, _MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"

chosen: int | None = None


def _own_groups() -> list[str]:
    """The folders of this process's control group and of those above it, in either version."""
    folders = [_CGROUPS, f"{_CGROUPS}/cpu"]
    with contextlib.suppress(OSError, ValueError):
        for line in system.text_of(_MEMBERSHIP).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                root, parts = f"{_CGROUPS}/cpu" if controllers else _CGROUPS, path.split("/")
                folders += ["/".join([root, *parts[:k]]) for k in range(2, len(parts) + 1)]
    return folders


def _quota(folder: str) -> float:
    """The processors' worth of time that a control group allows."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(system.text_of(folder, x) for x in names).split())
            if quota > 0:
                return math.ceil(quota / period)
    return math.inf


def _available() -> int:
    limits = [system.cores(), *map(_quota, _own_groups())]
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

    def __init__(self, symbols: Mapping[str, int]) -> None:
        words = np.zeros(pool.WORD_COUNT + 16, np.int64)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(words))
        self.address: int = words.ctypes.data + -words.ctypes.data % 128
        self._worker = symbols["treadle_worker"]
        # It keeps the GIL, so two threads never start one worker.
        self._start = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 4)(symbols["treadle_start"])

    def start(self, threads: int) -> None:
        self._start(self.address, self._worker, threads)
