"""The two back ends that run a GPU's kernels."""

from __future__ import annotations

from treadle.backends.artifact import Artifact, Job, listings, operands, results_of, site_of
from treadle.backends.cuda import pipeline, ptx, record
from treadle.backends.cuda.emit import KernelModule
from treadle.backends.cuda.host import calls, driver, simulator
from treadle.backends.cuda.host.device import DeviceArtifact, Entry
from treadle.backends.cuda.instructions import Scope
from treadle.backends.llvm import codegen
from treadle.backends.llvm.module import Body, Module
from treadle.backends.llvm.target import host, llvm
from treadle.errors import UnsupportedError, located
from treadle.loops.ir import Function, format_function, walk


class _HostBody(Body):
    """Its memory and its sites are served by `calls.py`."""

    def call(self, name: str, result: str, *args: tuple[str, str]) -> str:
        service = {"treadle_grow": "device_grow", "treadle_python": "device_serve"}.get(name)
        made = super().call(service or name, result, *args)
        return self.put(f"xor i64 {made}, {calls.SERVED}") if service else made


class _HostModule(Module):
    def _body(self) -> Body:
        return _HostBody(self)


def _entry(kernel: Function, block_threads: int, name: str, shared: list[int]) -> Entry:
    found = {(x.op, x.detail) for x in walk(kernel.body) if x.op in ("barrier", "call")}
    if (count := len(kernel.parameters)) > ptx.MOST_ARGUMENTS:
        message = f"a loop needs {count} arrays and numbers, more than a CUDA kernel can be given"
        raise UnsupportedError(located(message))
    adds = any(x.op == "atomic_add" and x.args[1].dtype.kind == "f" for x in walk(kernel.body))
    waits, fails = ("barrier", Scope.GRID) in found, ("call", "device_fail") in found
    return Entry(name, block_threads, count, shared, waits, fails, adds)


class Cuda:
    def __init__(self, simulated: bool) -> None:
        self.simulated = simulated

    def identity(self) -> object:
        return "cuda", self.simulated, host(), llvm().llvm_version_info

    def compile(self, job: Job, hopeful: bool = True) -> DeviceArtifact:
        plan = pipeline.schedule(job, hopeful)
        context, partition = plan.context, plan.partition
        kernels = {
            kernel: partition.launches[k].team.block_threads
            for k, kernel in partition.kernels.items()
        }
        module = for_device = KernelModule(kernels, plan.helpers, ptx.TARGET, ptx.PtxBody)
        if self.simulated:
            module = KernelModule(kernels, plan.helpers, host(), simulator.SimulatedBody)
        entries = [_entry(*pair, *made) for pair, made in zip(kernels.items(), module.entries)]
        main = _HostModule([plan.main], host(), level=0)
        functions = plan.main, *kernels, *plan.helpers
        return DeviceArtifact(
            codegen.objects(main, 1),
            main.externals(),
            operands(job.graph.inputs),
            results_of(job),
            list(context.constants),
            [site_of(site, job) for site in context.sites],
            context.slot_count,
            job.timed,
            plan.reports(),
            context.notes,
            listings(loops="\n\n".join(map(format_function, functions)), llvm=for_device.text),
            simulator.compile_kernels(module.text)
            if self.simulated
            else ptx.assemble(module.text).encode(),
            dict(zip(partition.kernels, entries)),
            record.CELLS + len(partition.cells),
            self.compile(job._replace(timed=False), hopeful=False) if plan.may_give_up else None,
        )

    def load(self, artifact: Artifact) -> calls.Caller:
        assert isinstance(artifact, DeviceArtifact)
        loaded = simulator.Simulation(artifact) if self.simulated else driver.OnGpus(artifact)
        thorough = self.load(artifact.thorough) if artifact.thorough else None
        return calls.Caller(artifact, loaded, thorough)

    def assembly(self, artifact: Artifact) -> str:
        """PTX."""
        assert isinstance(artifact, DeviceArtifact)
        if self.simulated:
            return ptx.assemble(artifact.listing("llvm"))
        return artifact.device_code.decode()
