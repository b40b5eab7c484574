"""What a GPU's kernels share: the team that is running, and where its temporaries go."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.backends.cuda import extents, tuning
from treadle.backends.cuda import instructions as gpu
from treadle.backends.cuda.instructions import Kernel, Scope, Team
from treadle.graph import ops, sizes
from treadle.graph.dtypes import FLOAT64, Array, DType
from treadle.graph.ir import Node, Value
from treadle.graph.sizes import Shape, Size
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.loops.ir import Instruction, Type
from treadle.lower.context import Context
from treadle.lower.frame import Frame
from treadle.lower.memory import Memory, Ref, byte_count

_OF_SIZES = (ops.SIZE, ops.CHECK, ops.REQUIRE)


class _Workspace(NamedTuple):
    """Device memory for one temporary of every team in a launch."""

    pointer: Reg
    team: Team
    shape: Shape


@dataclass(eq=False, repr=False)
class _Launch:
    """A kernel that is being written, and what the host must do before it."""

    kernel: Kernel
    known: set[Any]  # The symbols that have their values before it starts.
    declarations: list[Instruction] = field(default_factory=list)
    workspaces: list[_Workspace] = field(default_factory=list)
    constants: dict[Any, tuple[Reg, Array | str]] = field(default_factory=dict)
    tiles: Reg | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class GpuContext(Context):
    has_products: bool  # Then some shared memory is kept for their tiles.
    numbers: set[Value]  # The inputs that the host is given by value.
    team: Team | None = None  # None while the host is in control.
    trip: Reg | None = None  # Among trips that run at once and may fail: how early this one is.
    _launch: _Launch | None = None

    swaps_carries = False

    @contextmanager
    def launch(self, scope: Scope, wanted: Size = 1, threads: int = tuning.BLOCK) -> Iterator[Team]:
        """The enclosed code is a kernel for one team. A grid has up to `wanted` threads."""
        team = Team(scope, (1, tuning.WARP, threads, threads)[scope])
        launch, first = _Launch(Kernel(team, []), set(self.scalars)), len(self.kernels)
        body: list[Instruction] = []
        self.team, self._launch = team, launch
        with code.inside(body):
            yield team
        self.team = self._launch = None
        # A loop has the reports of the nests inside it, and a nest is inside its own.
        launch.kernel.reports = self.kernels[first:]
        for key, (pointer, entry) in launch.constants.items():
            gpu.define(pointer, super().table_entry(key, entry, pointer.dtype))
        blocks = self._blocks(launch, wanted) if scope is Scope.GRID else code.const(1)
        rooms = []
        for pointer, user, shape in launch.workspaces:
            teams = 1 if user.scope is Scope.GRID else self.symbol(blocks, 1) * user.per_block
            rooms.append(self.allocate(pointer.dtype, (teams, *shape)))
            gpu.define(pointer, self.address(rooms[-1]))
        whole = launch.declarations + body
        gpu.append(Instruction("kernel", (blocks,), None, launch.kernel, (), (whole,)))
        for room in rooms:
            self.release(room.memory)

    def _blocks(self, launch: _Launch, wanted: Size) -> Reg:
        needed = self.size(sizes.ceildiv(wanted, launch.kernel.team.block_threads))
        blocks = code.minimum(needed, tuning.MOST_BLOCKS)
        each = sizes.total(
            byte_count(pointer.dtype, shape) * team.per_block
            for pointer, team, shape in launch.workspaces
            if team.scope is not Scope.GRID
        )
        if each != 0:
            blocks = code.minimum(blocks, tuning.WORKSPACE_BYTES / code.maximum(self.size(each), 1))
        return code.maximum(blocks, 1)

    @contextmanager
    def together(self, wanted: Size, *, is_heavy: bool = False) -> Iterator[Team]:
        """A region for the running team, or else for a launch with up to so many threads.

        Unless each one's work `is_heavy`, one block stands in for a few.
        """
        if self.team is not None:
            with gpu.region():
                yield self.team
            return
        is_small = sizes.at_least(tuning.BLOCK if is_heavy else tuning.ONE_BLOCK, wanted)
        with self.launch(Scope.BLOCK if is_small else Scope.GRID, wanted) as team, gpu.region():
            yield team
        code.here()[-1][0][-1].detail.reports = self.kernels[-1:]

    def host_knows(self, x: Value) -> bool:
        """Whether a scalar follows from the call's sizes and Python's numbers alone."""
        seen, waiting = {x}, [x]
        while waiting:
            if (x := waiting.pop()) in self.numbers or (x.data is not None and not x.shape):
                continue
            if x.shape or x.node is None or not (x.node.op.elementwise or x.node.op in _OF_SIZES):
                return False
            waiting += [earlier for earlier in x.node.reads() if earlier not in seen]
            seen.update(x.node.reads())
        return True

    def table_entry(self, key: Any, entry: Array | str, dtype: DType) -> Reg:
        if self._launch is None:
            return super().table_entry(key, entry, dtype)
        return self._launch.constants.setdefault(key, (Reg(Type(dtype, 1, True)), entry))[0]

    def allocate(self, dtype: DType, shape: Shape, *, heap: bool = False) -> Ref:
        team, launch = self.team, self._launch
        if team is None or launch is None:
            return self.regrown(Memory(self.new_slot()), dtype, shape)
        bounds = tuple(n for n in (extents.most(n, launch.known) for n in shape) if n is not None)
        assert len(bounds) == len(shape) and not heap, "this needed the host"
        count = sizes.product(bounds)
        if isinstance(count, int) and team.scope is not Scope.GRID:
            size = count * dtype.itemsize
            if team.scope is Scope.THREAD and size <= tuning.PRIVATE_BYTES:
                return Ref.dense(code.local(dtype, count), shape)
            kept = tuning.TILE_BYTES if self.has_products and launch.tiles is None else 0
            room = tuning.SHARED_BYTES - kept - launch.kernel.shared_bytes
            if team.scope is not Scope.THREAD and size * team.per_block + 8 <= room:
                pointer = self._shared(dtype, count * team.per_block)
                position = team.among(Scope.BLOCK)[0] if team.per_block > 1 else 0
                return Ref.dense(pointer + position * count, shape)
        launch.workspaces.append(_Workspace(pointer := Reg(Type(dtype, 1, True)), team, bounds))
        if team.scope is not Scope.GRID:
            pointer = pointer + team.among(Scope.GRID)[0] * self.size(count)
        return Ref.dense(pointer, shape)

    def _shared(self, dtype: DType, count: int) -> Reg:
        assert self._launch is not None
        size = max(count, 1) * dtype.itemsize
        self._launch.kernel.shared_bytes += -(-size // 8) * 8
        with code.inside(self._launch.declarations):
            made: Reg = code.instruction("shared", Type(dtype, 1, True), detail=size)
        return made

    def tiles(self, dtype: DType) -> Reg:
        """The shared memory that all of a kernel's products use, one after another."""
        assert self._launch is not None
        if self._launch.tiles is None:
            self._launch.tiles = self._shared(FLOAT64, tuning.TILE_BYTES // 8)
        return code.pointer_to(self._launch.tiles, dtype)

    def fail(self, check: Node, frame: Frame) -> None:
        if not extents.has_plain_details(check):
            super().fail(check, frame)
            return
        trip = code.const(0) if self.trip is None else self.trip
        details = (gpu.as_word(self.scalar(x)) for x in check.inputs[1:])
        code.instruction("fail", None, trip, *details, detail=self.site(check))
