"""The back end for this process's own processor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from treadle.backends.artifact import Artifact, Job
from treadle.backends.cpu import pipeline
from treadle.backends.cpu.host import guard_pages, native, threads
from treadle.backends.cpu.host.workspace import runtime
from treadle.backends.cpu.trimming import with_whole_buffers
from treadle.backends.llvm import codegen
from treadle.backends.llvm.module import Module
from treadle.backends.llvm.target import host, llvm


class Cpu:
    def identity(self) -> object:
        return "cpu", host(), llvm().llvm_version_info, guard_pages.is_on()

    def compile(self, job: Job) -> Artifact:
        job, lengths = with_whole_buffers(job)
        plan = pipeline.schedule(job, host().machine, guard_pages.is_on())
        module = Module(plan.functions, host())
        described = functools.cache(lambda: plan.artifact(module))
        # The rest of a first call's work needs no code, and so need not wait for it.
        code = codegen.objects(module, threads.get_num_threads(), lambda: (described(), runtime()))
        return replace(described(), code=code, lengths=lengths)

    def load(self, artifact: Artifact) -> Callable[..., list[Any]]:
        return native.load(artifact)

    def assembly(self, artifact: Artifact) -> str:
        return codegen.assembly(artifact.listing("llvm"), host())
