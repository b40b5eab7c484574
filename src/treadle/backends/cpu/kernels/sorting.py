"""Sorting and selecting values: a quicksort in vectors, whose short segments go to a network.

A segment is split out of place, back and forth between the result and a spare array, so the inner
loop has no branch. NaN is never below a pivot, and so ends up last.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from treadle.backends.cpu.kernels.context import CpuContext
from treadle.backends.cpu.kernels.networks import largest, network
from treadle.graph import sizes
from treadle.graph.dtypes import BOOL, INT32, INT64, UINT64, DType
from treadle.graph.sizes import Size
from treadle.loops import code, services
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Type
from treadle.lower.memory import Ref

WORK = 48  # For each element.
_NETWORKS = (4, 8, 16)  # Their sizes, in vectors.
_MOST_RANKS = 64  # For more than these, everything is sorted.
_MOST_SEGMENTS = 256  # That one long row is split into, for its threads.
_LEAST_SHARE = 8192  # Of such a row.
_DEEP = 48  # After so many splits the samples depend on an address, which no input can foresee.
_SOURCE, _RESULT, _SPARE = range(3)


def _splitter(name: str, dtype: DType, lanes: int) -> Function:
    """`(target, source, n, pivot, inclusive)` puts what is below the pivot first, and counts it.

    Each vector is stored at both ends of the gap that is left, of which `n` must hold two.
    """
    pointer, word = Type(dtype, 1, True), Type(INT64)
    with code.function(name, pointer, pointer, word, Type(dtype), word) as (function, parameters):
        target, source, n, pivot, inclusive = parameters
        left, right, odd = code.Variable(code.const(0)), code.Variable(n), n & lanes - 1
        if lanes > 1:  # From here on the gap is whole vectors, so its two ends never overlap.
            x, counts = code.load(source, lanes), code.ramp(lanes, INT32) < code.cast(odd, INT32)
            low = code.select(inclusive.ne(0), x <= pivot, x < pivot)
            code.store(target, code.parted(x, low & counts))
            code.store(target + (n - lanes), code.parted(x, low | ~counts))
            left.set(code.count_lanes(low & counts))
            right.set(n - odd + left.get())
        for test, wanted in (("lt", 0), ("le", 1)):
            with code.when(inclusive.eq(wanted)), code.loop(odd, n, lanes) as k:
                x = code.load(source + k, lanes)
                low = code.apply(test, x, pivot)
                x, count, end = code.parted(x, low), code.count_lanes(low), right.get() - lanes
                code.store(target + left.get(), x)
                code.store(target + end, x)
                left.set(left.get() + count)
                right.set(end + count)
        code.leave(left.get())
    return function


class _Row:
    """One row. Its segments are each in one of three arrays, at the place where they belong."""

    def __init__(self, context: CpuContext, arrays: Sequence[Reg], length: Size) -> None:
        self.context, self.arrays, self.length = context, arrays, length
        self.source, self.result, self.dtype = arrays[_SOURCE], arrays[_RESULT], arrays[0].dtype
        self.lanes = context.machine.lanes(self.dtype)
        self.short = _NETWORKS[-1] * self.lanes

    def _array(self, place: Reg) -> Reg:
        source, result, spare = self.arrays
        return code.select(place.eq(_SOURCE), source, code.select(place.eq(_RESULT), result, spare))

    @staticmethod
    def _next(place: Reg) -> Reg:
        return code.select(place.eq(_RESULT), _SPARE, _RESULT)

    def _copy(self, target: Reg, source: Reg, count: Reg) -> None:
        with code.when(code.address(target).ne(code.address(source))):
            code.call("memcpy", target.type, target, source, count * self.dtype.itemsize)

    def _by_network(self, vectors: int, target: Reg, source: Reg, count: Reg) -> None:
        build = partial(network, dtype=self.dtype, lanes=self.lanes, count=vectors)
        self.context.call(f"network_{self.dtype.name}_{vectors}", build, target, source, count)

    def _sort_short(self, target: Reg, source: Reg, count: Reg) -> None:
        for fewer, vectors in zip((0, *_NETWORKS), _NETWORKS):
            with code.when((count > fewer * self.lanes) & (count <= vectors * self.lanes)):
                self._by_network(vectors, target, source, count)

    def _split(self, target: Reg, source: Reg, count: Reg, pivot: Reg, inclusive: int) -> Reg:
        # Narrower vectors cannot be parted in one or two instructions.
        lanes = self.lanes if self.context.machine.vector_bytes >= 32 else 1
        build, name = partial(_splitter, dtype=self.dtype, lanes=lanes), f"split_{self.dtype.name}"
        return self.context.call(name, build, target, source, count, pivot, code.const(inclusive))

    def _pivot(self, source: Reg, count: Reg, seed: Reg, wanted: Sequence[Reg] = ()) -> Reg:
        """Near the median, or just inside the `wanted` ranks if they are all to one side."""
        state, pivot = code.Variable(seed + count), code.Variable(source[0])

        def drawn() -> Reg:
            state.set(state.get() * 6364136223846793005 + 1442695040888963407)
            place = code.apply("mul_high", *(code.cast(x, UINT64) for x in (state.get(), count)))
            return code.minimum(source[code.cast(place, INT64)], largest(self.dtype))

        def middle(a: Reg, b: Reg, c: Reg) -> Reg:
            return code.maximum(code.minimum(a, b), code.minimum(code.maximum(a, b), c))

        with code.when(count < 16 * self.short):
            pivot.set(middle(*(middle(drawn(), drawn(), drawn()) for _ in range(3))))
        with code.otherwise():
            sample, taken = code.local(self.dtype, self.short), code.minimum(count >> 6, self.short)
            with code.loop(0, taken) as k:
                sample[k] = drawn()
            self._sort_short(sample, sample, taken)
            rank, margin = taken >> 1, (taken >> 4) + 1
            if wanted:
                first, last = (x * taken / count for x in wanted)
                rank = code.minimum(code.maximum(rank, first - margin), last + margin)
            pivot.set(sample[rank])
        return pivot.get()

    def _wanted(self, ranks: tuple[Reg, Reg], start: Reg, count: Reg) -> list[Reg]:
        """The first and last of the ranks in a segment, from its start."""
        pointer, number = ranks
        few = number <= _MOST_RANKS
        first = code.Variable(code.select(few, count, 0))
        last = code.Variable(code.select(few, -1, count - 1))
        with code.loop(0, code.select(few, number, 0)) as k:
            rank = pointer[k] - start
            inside = (rank >= 0) & (rank < count)
            first.set(code.select(inside, code.minimum(rank, first.get()), first.get()))
            last.set(code.select(inside, code.maximum(rank, last.get()), last.get()))
        return [first.get(), last.get()]

    def _sort_segment(self, segment: Sequence[Reg], ranks: tuple[Reg, Reg] | None) -> None:
        """A segment is its start, its length and its array. The shorter part of a split is next."""
        stack, top = code.local(INT64, 4 * 66), code.Variable(code.const(0))

        def push(*words: Reg) -> None:
            for k, word in enumerate(words):
                stack[top.get() + k] = word
            top.set(top.get() + 4)

        def split(start: Reg, count: Reg, place: Reg, depth: Reg, wanted: list[Reg]) -> None:
            seed = depth + code.select(depth > _DEEP, code.address(stack), 0)
            here, there = (self._array(x) + start for x in (place, self._next(place)))
            pivot, later = self._pivot(here, count, seed, wanted), self._next(place)
            low = self._split(there, here, count, pivot, 0)
            with code.when(low > 0):
                parts, is_short = [(start, low), (start + low, count - low)], low + low < count
                for a, b in (parts[::-1], parts):
                    push(*(code.select(is_short, x, y) for x, y in zip(a, b)), later, depth + 1)
            with code.otherwise():  # The pivot is the least. If nothing equals it, all is NaN.
                equal = self._split(there, here, count, pivot, 1)
                equal = code.select(equal > 0, equal, count)
                self._copy(self.result + start, there, equal)
                push(start + equal, count - equal, later, depth + 1)
            services.spend(count * 2)

        push(*segment, code.const(0))
        with code.forever():
            code.break_if(top.get().eq(0))
            top.set(top.get() - 4)
            start, count, place, depth = (stack[top.get() + k] for k in range(4))
            wanted = self._wanted(ranks, start, count) if ranks else []
            here = self._array(place) + start
            with code.when(wanted[0] > wanted[1] if wanted else code.const(False, BOOL)):
                self._copy(self.result + start, here, count)
            with code.otherwise():
                with code.when(count <= self.short):
                    self._sort_short(self.result + start, here, count)
                with code.otherwise():
                    split(start, count, place, depth, wanted)

    def _sort_on_threads(self, parts: Reg) -> None:
        """Every segment is split, a level at a time, until there are several for each thread."""
        ends, length = code.local(INT64, _MOST_SEGMENTS + 1), self.context.size(self.length)
        ends[0], ends[_MOST_SEGMENTS] = 0, length
        steps, places = (code.Variable(code.const(x)) for x in (_MOST_SEGMENTS, _SOURCE))
        with code.forever():
            step, place = steps.get(), places.get()
            segments = _MOST_SEGMENTS / step
            code.break_if(parts.eq(1) | step.eq(1) | (segments >= parts * 4))
            with code.task(code.minimum(parts, segments)) as (part, shares):
                with code.loop(part * step, _MOST_SEGMENTS, shares * step) as k:
                    start = ends[k]
                    count, middle = ends[k + step] - start, ends + (k + (step >> 1))
                    here, there = (self._array(x) + start for x in (place, self._next(place)))
                    with code.when(count <= self.short):
                        self._copy(there, here, count)
                        middle[0] = start
                    with code.otherwise():
                        pivot = self._pivot(here, count, k)
                        middle[0] = start + self._split(there, here, count, pivot, 0)
            steps.set(step >> 1)
            places.set(self._next(place))
        step, place = steps.get(), places.get()
        with code.task(parts, code.maximum(_MOST_SEGMENTS / step / parts, 1)) as (part, shares):
            with code.loop(part * step, _MOST_SEGMENTS, shares * step) as k:
                self._sort_segment((start := ends[k], ends[k + step] - start, place), None)

    def _order_zeros(self) -> None:
        """Put 0.0 and -0.0 in the order that they came in, as a stable sort would."""
        length, bits = self.context.size(self.length), np.dtype(f"i{self.dtype.itemsize}")
        lanes, found = self.lanes, code.Variable(code.const(0, BOOL, self.lanes))
        whole = length & -lanes

        def look(x: Reg) -> None:
            found.set(found.get() | code.bitcast(x, bits).eq(np.iinfo(bits).min))

        with code.loop(0, whole, lanes) as k:
            look(code.load(self.source + k, lanes))
        rest = code.ramp(lanes, INT32) < code.cast(length - whole, INT32)
        look(code.load(self.source + whole, lanes, rest))
        with code.when(code.any_lane(found.get()), rare=True):
            place = code.Variable(code.const(0))
            with code.loop(0, length) as k:
                place.set(place.get() + code.cast(self.source[k] < 0, INT64))
            with code.loop(0, length) as k, code.when((x := self.source[k]).eq(0)):
                self.result[place.get()] = x
                place.set(place.get() + 1)

    def sort(self, ranks: tuple[Reg, Reg] | None, parts: Reg | None = None) -> None:
        length = self.context.size(self.length)
        if isinstance(self.length, int) and self.length <= self.short:
            vectors = 1 << (max(self.length - 1, self.lanes) // self.lanes).bit_length()
            self._by_network(vectors, self.result, self.source, length)
        elif parts is None:
            self._sort_segment((code.const(0), length, code.const(_SOURCE)), ranks)
        else:
            self._sort_on_threads(parts)
        if self.dtype.kind == "f" and ranks is None:
            self._order_zeros()


def sort_rows(context: CpuContext, outputs: Sequence[Ref], inputs: Sequence[Ref]) -> None:
    """Along the last axis. With a second input, only its ranks need be in their sorted places."""
    (result,), (source, *ranks) = outputs, inputs
    *leading, length = source.shape
    rows, arrays = sizes.product(leading), [context.address(x) for x in (source, result)]
    if rows == 1 and not ranks:
        spare = context.allocate(arrays[0].dtype, (length,))
        parts = context.parts(length * WORK, length // _LEAST_SHARE)
        _Row(context, [*arrays, context.address(spare)], length).sort(None, parts)
        context.release(spare.memory)
        return
    with context.shared(rows, length * WORK) as (first, stop):
        spare = context.allocate(arrays[0].dtype, (length,))
        with code.loop(first, stop) as row:
            own = [x + row * context.size(length) for x in arrays]
            wanted = None
            for ref in ranks:
                count = context.size(ref.shape[-1])
                wanted = context.address(ref) + row * count, count
            _Row(context, [*own, context.address(spare)], length).sort(wanted)
            context.spend(length * 2, rows * length * WORK)
        context.release(spare.memory)
