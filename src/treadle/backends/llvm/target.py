"""The processor to generate code for."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any, NamedTuple

from treadle.errors import located
from treadle.loops.ir import Machine

GENERATING = threading.RLock()  # Held while threads are inside LLVM without llvmlite's own lock.

# The processors that code can be exported for: their architecture, and the vectors that they have.
_PROCESSORS = {
    "x86-64": ("x86_64", ""),
    "x86-64-v2": ("x86_64", ""),
    "x86-64-v3": ("x86_64", "+avx2,+fma"),
    "x86-64-v4": ("x86_64", "+avx2,+fma,+avx512f,+avx512vl"),
    "aarch64": ("aarch64", "+neon"),
}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    machine: Machine

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")


@functools.cache
def llvm() -> Any:
    """LLVM's bindings, loaded on first use to keep `import treadle` quick."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # A child forked while another thread was inside LLVM would wait for this lock for ever.
    lock = binding.ffi.lib._lock._lock
    for each in (lock, GENERATING):  # They are taken in the opposite order.
        os.register_at_fork(
            before=each.acquire, after_in_parent=each.release, after_in_child=each.release
        )
    return binding


def system_text(*path: str) -> str:
    with open(os.path.join(*path)) as file:
        return file.read().strip()


def _cache_bytes(level: int, default: int) -> int:
    try:
        for k in range(8):
            folder = f"/sys/devices/system/cpu/cpu0/cache/index{k}"
            fields = [system_text(folder, name) for name in ("level", "type", "size")]
            if fields[0] == str(level) and fields[1] != "Instruction":
                return int(fields[2].removesuffix("K")) * 1024
    except (OSError, ValueError):
        pass
    return default


def describe(triple: str, cpu: str, features: str) -> Target:
    present = set(features.split(","))
    width, registers = (16, 16) if triple.startswith("x86") else (16, 32)
    if "+avx2" in present:
        width, registers = (64, 32) if {"+avx512f", "+avx512vl"} <= present else (32, 16)
    caches = _cache_bytes(1, 32 << 10), _cache_bytes(2, 512 << 10)
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return Target(triple, cpu, features, Machine(width, registers, *caches, cores))


@functools.cache
def host() -> Target:
    try:
        features = llvm().get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return describe(llvm().get_process_triple(), llvm().get_host_cpu_name(), features)


def named_target(cpu: str | None) -> Target:
    """By default, a processor that this machine and most others of its kind can stand in for."""
    if cpu is None:
        has_avx2 = "+avx2" in host().features.split(",")
        cpu = ("x86-64-v3" if has_avx2 else "x86-64") if host().is_x86 else "aarch64"
    if cpu == "native":
        return host()
    if cpu not in _PROCESSORS:
        raise ValueError(located(f"cpu must be one of {(*_PROCESSORS, 'native')}, not {cpu!r}"))
    architecture, features = _PROCESSORS[cpu]
    llvm().initialize_all_targets()
    llvm().initialize_all_asmprinters()
    triple = architecture + "-" + host().triple.partition("-")[2]
    return describe(triple, "generic" if cpu == "aarch64" else cpu, features)
