"""The seam between the compiler and its back ends: a job goes in, and plain data comes out."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from treadle.errors import Source
from treadle.graph import ops, sizes
from treadle.graph.dtypes import Array, DType
from treadle.graph.ir import Block, Node, Value
from treadle.graph.rounding import Rounding
from treadle.lower.abi import is_early, is_number
from treadle.lower.context import KernelReport, Note


class Job(NamedTuple):
    """What to compile. `in_place` gives, for some results, the input whose memory they replace."""

    graph: Block
    rounding: Rounding
    in_place: Mapping[int, int]
    timed: bool = False  # One more argument gets the nanoseconds spent in each kernel.


class Operand(NamedTuple):
    dtype: DType
    rank: int
    is_number: bool = False  # It is passed as its own bits, and not by address.


class Result(NamedTuple):
    dtype: DType
    # Python expressions in the inputs `a0`, `a1`... None if only the run can tell: see `Late`.
    shape: tuple[str, ...] | None
    replaces: int | None


# A site is a place where the code hands some arrays to whoever called it.


class Check(NamedTuple):
    """The program is about to fail."""

    failure: ops.Failure
    source: Source | None
    details: list[Operand]


class Callback(NamedTuple):
    target: Callable[..., Sequence[Array]]
    source: Source | None
    inputs: list[Operand]
    outputs: list[Operand]


class Late(NamedTuple):
    """A result whose shape comes from data, to be copied out."""

    position: int
    array: Operand


Site = Check | Callback | Late


class Packed(NamedTuple):
    """A constant that is a matrix laid out for products, in panels of some width."""

    matrix: Array
    width: int
    start: int  # The part of the packed array that is wanted, in bytes from its start.
    alive: object = None  # What keeps the compile's own packed copy, until the code is loaded.

    def __reduce__(self) -> Any:
        return Packed, self[:3]


@dataclass(frozen=True)
class Artifact:
    """A compiled program. It holds no node and no address, so it can be kept and loaded again."""

    code: list[bytes]
    externals: list[str]  # The functions that the code calls and does not define.
    inputs: list[Operand]
    results: list[Result]
    constants: list[Array | Packed | str]  # The table's entries. A string names a routine.
    sites: list[Site]
    slots: int  # How many heap buffers each thread needs.
    timed: bool
    kernels: list[KernelReport]
    notes: list[Note]
    listings: dict[str, bytes]  # The text of some stages, compressed.
    # The results that are to be cut short, each with the extra result that is its length.
    lengths: dict[int, int] = field(default_factory=dict, kw_only=True)

    def listing(self, stage: str) -> str:
        return zlib.decompress(self.listings.get(stage, _NOTHING)).decode()


_NOTHING = zlib.compress(b"")


class Backend(Protocol):
    def identity(self) -> object:
        """Whatever decides an artifact besides the job and Treadle's own code. It has a `repr`."""

    def compile(self, job: Job) -> Artifact: ...

    def load(self, artifact: Artifact) -> Callable[..., list[Any]]:
        """A function from the graph's inputs to its results."""

    def assembly(self, artifact: Artifact) -> str: ...


def listings(**texts: str) -> dict[str, bytes]:
    return {stage: zlib.compress(text.encode(), 1) for stage, text in texts.items()}


def operands(values: Sequence[Value]) -> list[Operand]:
    return [Operand(x.dtype, x.rank, is_number(x)) for x in values]


def results_of(job: Job) -> list[Result]:
    names = {x: f"a{k}" for k, x in enumerate(job.graph.inputs)}

    def shape(x: Value) -> tuple[str, ...] | None:
        early = is_early(x, job.graph)
        return tuple(sizes.show(n, names.__getitem__) for n in x.shape) if early else None

    return [Result(x.dtype, shape(x), job.in_place.get(k)) for k, x in enumerate(job.graph.results)]


def site_of(site: Node | int, job: Job) -> Site:
    if isinstance(site, int):
        return Late(site, *operands([job.graph.results[site]]))
    if site.op is ops.CALLBACK:
        given, made = operands(site.inputs), operands(site.outputs)
        return Callback(site.params["target"], site.source, given, made)
    return Check(site.params["failure"], site.source, operands(site.inputs[1:]))
