"""The back end for this process's own processor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.backends.artifact import Artifact, Job
from treadle.backends.cpu import pipeline
from treadle.backends.cpu.host import guard_pages, native, threads
from treadle.backends.llvm import codegen
from treadle.backends.llvm.module import Module
from treadle.backends.llvm.target import host, llvm


class Cpu:
    def identity(self) -> object:
        return "cpu", host(), llvm().llvm_version_info, guard_pages.is_on()

    def compile(self, job: Job) -> Artifact:
        plan = pipeline.schedule(job, host().machine, guard_pages.is_on())
        module = Module(plan.functions, host())
        return plan.artifact(module, codegen.objects(module, threads.get_num_threads()))

    def load(self, artifact: Artifact) -> Callable[..., list[Any]]:
        return native.load(artifact)

    def assembly(self, artifact: Artifact) -> str:
        return codegen.assembly(artifact.listing("llvm"), host())
