"""The processor to generate code for."""

from __future__ import annotations

import functools
import threading
from typing import Any, NamedTuple

from treadle import system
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
_LOADED_ON_WINDOWS = "-elf"  # LLVM loads these objects more reliably than Windows' own kind.


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    machine: Machine

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def stops_at_avx2(self) -> bool:
        return "+avx2" in self.features and "+avx512f" not in self.features

    @property
    def is_scattered(self) -> bool:
        """Whether the loader may put a module's sections at any distance from each other."""
        return self.triple.endswith(_LOADED_ON_WINDOWS)


@functools.cache
def llvm() -> Any:
    """LLVM's bindings, ready to generate code for this processor."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    for lock in (binding.ffi.lib._lock._lock, GENERATING):  # They are taken in the opposite order.
        system.hold_while_forking(lock)
    return binding


def describe(triple: str, cpu: str, features: str) -> Target:
    present = set(features.split(","))
    width, registers = (16, 16) if triple.startswith("x86") else (16, 32)
    if "+avx2" in present:
        width, registers = (64, 32) if {"+avx512f", "+avx512vl"} <= present else (32, 16)
    caches = system.cache_bytes(1, 32 << 10), system.cache_bytes(2, 512 << 10)
    pair_dots = width == 64 and "+avx512bf16" in present and cpu.startswith("znver")
    byte_dots = width == 64 and "+avx512vnni" in present
    has_fma = "+fma" in present or not triple.startswith("x86")
    machine = Machine(width, registers, *caches, system.cores(), pair_dots, byte_dots, has_fma)
    return Target(triple, cpu, features, machine)


@functools.cache
def host() -> Target:
    try:
        features = llvm().get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    triple = llvm().get_process_triple() + _LOADED_ON_WINDOWS * system.WINDOWS
    return describe(triple, llvm().get_host_cpu_name(), features)


def named_target(cpu: str | None) -> Target:
    """By default, a processor that this machine and most others of its kind can stand in for."""
    if cpu is None:
        has_avx2 = "+avx2" in host().features.split(",")
        cpu = ("x86-64-v3" if has_avx2 else "x86-64") if host().is_x86 else "aarch64"
    if cpu == "native":
        return host()._replace(triple=llvm().get_process_triple())
    if cpu not in _PROCESSORS:
        raise ValueError(located(f"cpu must be one of {(*_PROCESSORS, 'native')}, not {cpu!r}"))
    architecture, features = _PROCESSORS[cpu]
    llvm().initialize_all_targets()
    llvm().initialize_all_asmprinters()
    triple = architecture + "-" + llvm().get_process_triple().partition("-")[2]
    return describe(triple, "generic" if cpu == "aarch64" else cpu, features)
