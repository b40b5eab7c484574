"""Reads that come after a late call. The script makes them before it, so the call must leave them.

See `python_calls`. Each is made again once the native code has run.
"""

from __future__ import annotations

import collections
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.errors import TraceError, located
from treadle.tracing import foreign
from treadle.tracing.boxes import Box, serials
from treadle.tracing.outside.script import Ref, caught, identical
from treadle.tracing.outside.within import is_small
from treadle.tracing.trace import current

if TYPE_CHECKING:
    from treadle.tracing.outside.world import World

_CONTAINERS = (list, tuple, set, dict, collections.deque)


class Contents(list[Any]):
    """All that some nested containers hold."""


def contents(x: Any) -> Contents:
    found, waiting, seen = Contents(), [x], set[int]()
    while waiting:
        found.append(x := waiting.pop())
        if isinstance(x, _CONTAINERS) and id(x) not in seen:
            seen.add(id(x))
            waiting += (len(x), *x, *(x.values() if isinstance(x, dict) else ()))
    return found


def attribute_names(x: Any) -> Contents:
    return Contents(vars(x))


def is_same(a: Any, b: Any) -> bool:
    if type(a) is type(b) is Contents:
        return are_same(a, b)
    return a is b or (np.isscalar(a) and identical(a, b))


def are_same(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(map(is_same, before, after))


def may_have_changed(world: World, ref: Ref) -> bool:
    """Whether a late call that may change anything has been handed what holds this object."""
    return world.within(world.late.changed).has(ref.value)


def refuse_derived(world: World, owner: Ref, found: Ref) -> None:
    """For what an object makes anew for each read, which cannot be compared afterwards."""
    is_data = not (callable(found.value) or np.isscalar(found.value))
    if is_data and may_have_changed(world, owner):
        problem = f"{found.name} is read after it may have been changed by {world.late.effect}"
        raise TraceError(located(f"{problem}\nRead it before that call, or use td.callback."))


def note(world: World, owner: Ref, get: Callable[..., Any], *keys: Any) -> None:
    """Traced code relies on `get(owner, *keys)`, which a late call that reaches it may change."""
    late, script = world.late, world.script
    if not (late.effect and late.is_unknown):
        return
    parts = script.constant(get), owner, *map(script.constant, keys)
    asked = tuple(part.code for part in parts), len(late.handed)
    if asked not in late.asked and world.within(late.handed).has(owner.value):
        ref = script.read(f"{{}}({', '.join(['{}'] * (1 + len(keys)))})", owner.name, *parts)
        late.reads[ref.path] = owner, lambda x: caught(lambda: get(x, *keys)), ref
    late.asked.add(asked)


def after_call(world: World) -> None:
    """In a loop, what was read before a call is read after it too."""
    if world.late.since is None:
        world.late.since = next((x.serial for x in current().journals), next(serials))
    # A container that a variable holds by now can be read with no word to the script.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if type(frame.f_globals) is not dict:  # Traced code has a shadow of its globals.
            for x in frame.f_locals.values():
                if issubclass(type(x), _CONTAINERS) and (ref := world.ref_of(x)) is not None:
                    note(world, ref, contents)


def _watched_arrays(world: World) -> list[Ref]:
    """Those that are read after a call that may write to them. The native code is given copies,
    since it keeps no order between its reads and such a call. A copy of a weight would have no
    gradient, so for one of those any read counts."""
    late, written, watched = world.late, world.written(), []
    late.lent.difference_update(written)  # Their memory may not yet hold what has been written.
    if late.since is None:
        return []
    reached = world.within(late.changed)
    for box, owner in world.arrays.items():
        is_reached = any(map(owner.is_under, late.changed)) or reached.may_write(owner.value)
        is_reached |= box in late.lent or is_small(owner.value)
        has_no_gradient = type(owner.value) is np.ndarray or box.value in current().examples
        if is_reached and box not in written:
            if not isinstance((ref := world.spelling[box.value]).value, np.ndarray):
                continue  # It is on a GPU.
            if has_no_gradient:
                world.spelling[box.value] = world.script.read("{}.copy('K')", ref.name, ref)
                late.copied.add(box)
            watched += [ref] * (box.read_at > (late.since if has_no_gradient else 0))
    return watched


def bits_of(array: Any) -> bytes:
    return np.asarray(foreign.on_host(array)).tobytes()


def stamps(world: World, are_read: dict[Box, bool]) -> Ref:
    """The stamps of these tensors, which is how a call's changes are seen whatever way it took."""
    script = world.script
    parts = [script.constant(foreign.stamp), *(world.tensors[box] for box in are_read)]
    each = (f"{{0}}({{{k + 1}}}, {is_read}), " for k, is_read in enumerate(are_read.values()))
    return script.read(f"({''.join(each)})", "a tensor", *parts)


def _stamps_before(world: World) -> tuple[list[tuple[int, bool, str]], int]:
    """Each tensor's place, whether its contents count, and its name; and their stamps' place."""
    if not (world.late.is_unknown and world.tensors):
        return [], 0
    written, hand = world.written(), world.script.hand
    are_read = {
        box: box.read_at > 0 and box not in written and box not in world.late.copied
        for box in world.tensors
    }
    tensors = [(hand(ref), are_read[box], ref.name) for box, ref in world.tensors.items()]
    return tensors, hand(stamps(world, are_read))


def _held_twice(world: World) -> list[tuple[Ref, str]]:
    """The arrays of which the native code has its own version, which would miss a call's write."""
    since = world.late.since or 0
    written = (world.arrays[box] for box in world.written())
    kept = (loan for loan in world.loans if loan.array.box.owner.read_at > since)
    return [
        *((ref, f"{ref.name}, which the compiled function writes to as well") for ref in written),
        *((loan.copy, f"an array that {loan.keeper} has kept, and is read later") for loan in kept),
    ]


def recheck(world: World) -> Callable[[Sequence[Any]], None] | None:
    """A function that fails if a late call has changed what the script had read for later."""
    script, late = world.script, world.late
    advice = "Read it before that call, or take it as the result of a td.callback." + late.excuse
    effect = late.effect
    reads = [
        (script.hand(owner), get, script.hand(ref), ref.name)
        for owner, get, ref in late.reads.values()
    ]
    arrays = [
        (script.hand(ref), script.hand(script.read("{}.tobytes()", ref.name, ref)), ref.name)
        for ref in _watched_arrays(world)
    ]
    tensors, old_stamps = _stamps_before(world)
    for reaches, found in late.watches:
        found += [(script.hand(ref), name) for ref, name in _held_twice(world) if reaches(ref)]

    kept = late.kept

    def check(leaves: Sequence[Any]) -> None:
        if kept is not None:
            leaves[kept].check()
        changed = [name for k, get, old, name in reads if not is_same(get(leaves[k]), leaves[old])]
        changed += [name for k, old, name in arrays if bits_of(leaves[k]) != leaves[old]]
        if tensors:
            now = (foreign.stamp(leaves[k], is_read) for k, is_read, _ in tensors)
            changed += [x[2] for x, new, old in zip(tensors, now, leaves[old_stamps]) if new != old]
        if changed:
            raise TraceError(f"{changed[0]} is read after it is changed by {effect}\n{advice}")

    is_needed = reads or arrays or tensors or any(x for _, x in late.watches) or kept is not None
    return check if is_needed else None
