"""Calls of Python that Treadle cannot see into, which are made again in every call.

The script makes a call *early*, before the native code, if it runs exactly once and needs nothing
that the native code computes. Its result is then read like any outside value. The native code
makes a call *late*, in its place among the other work, if the result is not used.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.errors import TraceError, located, user_source
from treadle.graph import ops
from treadle.graph.build import open_blocks
from treadle.graph.dtypes import FLOAT64, INT64
from treadle.graph.ir import Effect
from treadle.tracing import foreign
from treadle.tracing.operands import conform, python_number, value_of
from treadle.tracing.outside import (
    changes,
    filters,
    generators,
    loans,
    proxies,
    purity,
    rechecks,
)
from treadle.tracing.outside.containers import Container
from treadle.tracing.outside.exports import CALL, Exporter, Run, from_leaves
from treadle.tracing.outside.plans import Plan, name_of
from treadle.tracing.outside.script import LOG, Ref, same_bits
from treadle.tracing.outside.within import is_small
from treadle.tracing.source import lists, origins, state
from treadle.tracing.source.state import Unmergeable
from treadle.tracing.trace import Again, current
from treadle.tracing.tracer import Tracer, UnknownValue, wrap

if TYPE_CHECKING:
    from treadle.tracing.outside.world import World


class Repeated(Unmergeable):
    """A call's result is needed in a loop or a branch. Unrolling, or a guard, may remove that."""


class HandedTraced(UnknownValue):
    """A call's result is needed, and its arguments are computed by the native code."""


def _apply(given: Any) -> Any:
    function, args, named = given
    return function(*args, **dict(named))


def before_reading(world: World, owner: Ref) -> None:
    """A late call may change what the script has read already, so move it if that can be done."""
    if hasattr(type(owner.value), "random_raw"):  # One of NumPy's bit generators.
        generators.before_using(world, [owner], f"the state of {owner.name}")
    is_library = not origins.is_users_class(type(owner.value))
    if is_library or any(map(owner.is_under, world.late.handed)):
        _prefer_early(world)


def _prefer_early(world: World) -> None:
    if world.late.movable and not world.habits.calls_early:
        world.habits.calls_early = True
        raise Again


def call(
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    discarded: bool = False,
    query: bool = False,
) -> Any:
    """`function(*args, **kwargs)` in every call. A `query` changes nothing, and can be hoisted."""
    world, real = current().world, proxies.real(function)
    if purity.is_clock(real):
        return _clock(real)
    is_output = purity.is_output(real) and "file" not in kwargs
    if world.trials and not (query or is_output):
        world.give_up(located(f"it calls {name_of(function)}"))
    plan = Plan(function, args, kwargs, sees_all=function is _exit)
    for loan in plan.loans:
        loans.require_current(loan)
    if discarded and plan.arrays and not is_output and is_by_library():
        discarded = False  # Such a call is nearly always made for what it writes.
    can_be_early = plan.is_untraced and (query or world.runs_once())
    if (discarded or purity.is_output(real)) and not query:
        can_be_early = can_be_early and not world.generators.is_drawn(plan.handed, real)
        needed_early = world.habits.calls_early or (
            not is_output
            and function is not _exit
            and (plan.containers or plan.arrays or not _has_effects())
        )
        if (
            not can_be_early
            or not needed_early
            or world.late.effect
            or (is_output and world.late.any)
        ):
            world.late.movable |= can_be_early
            return _late(plan, is_output)
    if not plan.is_untraced:
        advice = "Write it with NumPy's functions, or call it through td.callback."
        raise HandedTraced(
            located(f"{plan.name} cannot be compiled, and is handed a traced value. {advice}")
        )
    if not can_be_early:
        advice = "Call it before the loop or branch, or through td.callback"
        advice += (
            "; td.random has draws that compile." if "random" in purity.module_of(real) else "."
        )
        problem = f"{plan.name} may have an effect or a changing result"
        raise Repeated(located(f"{problem}, so a compiled loop or branch cannot use it. {advice}"))
    _after_late_calls(plan, query)
    generators.before_using(world, plan.handed, plan.name)
    return _early(plan, "query" if query else "output" if is_output else "effect")


def is_by_library() -> bool:
    """Whether the call that is being traced is written in a library, and not by the user."""
    source = user_source() if state.context().libraries else None
    return source is not None and not origins.is_users_file(source.file)


def _has_effects() -> bool:
    return any(node.effect > Effect.NONE for block in open_blocks() for node in block.nodes)


def _after_late_calls(plan: Plan, query: bool) -> None:
    world, name = plan.world, plan.name
    _prefer_early(world)
    is_affected = not query or any(map(plan.reaches, world.late.changed))
    is_affected = is_affected or any(rechecks.may_have_changed(world, x) for x in plan.handed)
    if world.late.effect and world.late.is_unknown and is_affected:
        problem = f"the result of {name} is needed before the native code runs, but it comes after"
        advice = "Call it through td.callback, or outside the compiled function."
        raise TraceError(located(f"{problem} {world.late.effect}\n{advice}"))


def _clock(function: Any) -> Any:
    dtype = INT64 if function.__name__.endswith("_ns") else FLOAT64
    return python_number(ops.callback(lambda: [np.asarray(function())], [], [(dtype, ())])[0])


def _early(plan: Plan, kind: str) -> Any:
    world, script, trace = plan.world, plan.world.script, current()
    exporter, apply = Exporter(), filters.around(_apply)
    exporter.renews = kind != "query"
    wanted, unchanged = plan.changes, None
    if kind != "query":
        world.guard_assumptions()
        unchanged = _keep_arrays(plan, kind == "output")
    build = plan.builder(exporter, wanted)
    # What the callee may change, of the things that are made for it.
    arrays = [x for x in plan.arrays if x.box.owner not in world.arrays]
    changeable = [*plan.containers, *arrays] if kind == "effect" else []
    afterwards = exporter.add(tuple(changeable or arrays))
    inputs, evaluate = trace.evaluator(exporter.finish())
    count = len(inputs)

    def make(*given: Any) -> Any:
        run = Run(evaluate(*given[:count]), given[count:])
        call, copies = build(run), afterwards(run)
        before = list(map(_contents, copies))
        result = apply(call)
        return result, tuple(map(_changed, copies, before)), *copies

    watched, drawn = generators.watching(world, make, plan.name) if kind == "effect" else (make, [])
    parts = [script.constant(watched), *(world.spelling[x] for x in inputs), *exporter.refs, *drawn]
    how = f"{{}}({', '.join(['{}'] * (len(parts) - 1))})"
    world.python_calls.append((plan.name, user_source()))
    # Even a query makes the changes that it must see, and a second script must not make them again.
    both = script.call(user_source(), how, f"{plan.name}()", parts, "effect" if wanted else kind)
    if kind == "effect" and unchanged is not None:
        world.refresh()
        unchanged()
    for change in wanted:
        change.made()
    _take_back(changeable, both, f"an argument of {plan.name}")
    for loan in plan.loans if kind == "effect" else ():
        loans.take_back(world, loan)
    result = script.read("{}[0]", f"{plan.name}()", both)
    lent = [
        (x, script.read(f"{{}}[{k + 2}]", f"an argument of {plan.name}", both))
        for k, x in enumerate(changeable or arrays)
        if isinstance(x, Tracer)
    ]
    loans.note(world, lent, [ref.value for ref in plan.handed], result.value, plan.name)
    for store in world.stores if kind == "effect" else ():
        is_read = isinstance(store, Container) and store.whole is not None
        if is_read and (plan.runs_users_code or plan.reaches(store.ref)):
            store.read_whole()
    return _fresh(world.value(result), kind)


def _contents(x: Any) -> Any:
    return None if foreign.is_array(x) else state.contents(x)


def _changed(x: Any, before: Any) -> Any:
    """What a container or an object holds now. None if that is what it held before."""
    return None if before is None or not state.differs(x, before, now := _contents(x)) else now


def _take_back(originals: list[Any], outcome: Ref, name: str) -> None:
    """Do to the traced code's own objects what an early call has done to their copies."""
    world, script = current().world, current().world.script
    copies = [script.read(f"{{}}[{k + 2}]", name, outcome) for k in range(len(originals))]
    for x, ref in zip(originals, copies):
        if isinstance(x, Tracer) and not (x.read_only or x.box.owner.frozen or x.copied):
            x.assign(_like(world.value(ref), x))
        world.alias(ref, x)
    for k, x in enumerate(originals):
        if not isinstance(x, Tracer):
            now = world.value(script.read(f"{{}}[1][{k}]", name, outcome))
            if now is not None:
                state.fill(x, state.contents(now))


def _like(new: Any, old: Tracer) -> Any:
    return conform(value_of(new), old.dims, "a call changed the shape of its argument")


def _fresh(result: Any, kind: str) -> Any:
    """A query that is made once for a loop gives each trip arrays of its own."""
    if kind != "query" or current().world.runs_once():
        return result
    if type(result) is tuple:
        return tuple(_fresh(x, kind) for x in result)
    return wrap(result.value, result.form) if isinstance(result, Tracer) else result


def _keep_arrays(plan: Plan, is_output: bool) -> Callable[[], None]:
    """The callee may write to the arrays that it reaches, which the native code reads later.

    A weight is not copied, which would lose its gradient. The function that this gives refuses
    what the call has done to one, or to another tensor's shape, dtype or memory.
    """
    world, script, compared = plan.world, plan.world.script, list[Ref]()
    handed, are_read = {x.box.owner for x in plan.arrays}, dict.fromkeys(world.tensors, False)
    for box, ref in world.arrays.items():
        is_handed = box in handed or plan.may_write(ref)
        is_checked = is_handed or (not is_output and is_small(ref.value))
        if is_checked and box.value in current().examples:
            world.detach(box)
        elif is_handed and box.value not in world.spelling and type(ref.value) is np.ndarray:
            compared.append(ref)  # It has been written, so the native code has its own version.
        elif box in world.tensors and box.value in world.spelling and box.read_at > 0:
            are_read[box] = True
            if is_handed and isinstance((array := world.spelling[box.value]).value, np.ndarray):
                compared.append(array)  # A write through `.data` does not show in a stamp.

    def states() -> list[Ref]:
        found = [script.read("{}.tobytes()", ref.name, ref) for ref in compared]
        return [rechecks.stamps(world, are_read), *found] if are_read or found else []

    def check() -> None:
        for old, new in zip(before, states()):
            if new.value != old.value:
                pairs = zip(world.tensors.values(), old.value, new.value)
                name = next(x.name for x, a, b in pairs if a != b) if old is before[0] else old.name
                problem = f"{plan.name} changes {name}, which the code before it uses"
                raise TraceError(located(f"{problem}. Call it outside the compiled function."))
            script.test(f"{new.code} == {old.code}", old.name)

    before = states()
    return check


def _late(plan: Plan, is_output: bool) -> None:
    exporter = Exporter(copies=True)
    exporter.lent = None if is_output else plan.world.late.lent
    values, build = late_call(plan, exporter, is_output, unknown=plan.given[0] is not _exit)
    copies = {} if is_output else {k: x for k, x in exporter.copied if plan.lends(x)}
    advice = "Have it return the new value, through td.callback."
    problem = f"{plan.name} is given copies of the compiled function's values, and changes one"
    refusal = located(f"{problem}. {advice}") + plan.world.late.excuse
    apply, written = filters.around(_apply), list[tuple[int, str]]()
    if not is_output and plan.given[0] is not _exit:
        plan.world.late.watches.append((plan.may_write, written))
    name, source = plan.name, user_source()

    def make(arrays: Sequence[Any]) -> None:
        given, held = build(arrays)  # First, or a tensor would be made of yet another copy.
        for array in arrays:
            array.flags.writeable = False  # A write to a copy would be lost.
        before = [] if is_output else held()
        contents = [] if is_output else [x.tobytes() for x in arrays]  # C may ignore that flag.
        stored = [rechecks.bits_of(CALL.get()[k]) for k, _ in written]
        try:
            apply(given)
        except (ValueError, TypeError) as error:
            if not re.search("read-only|read-write", str(error)):
                raise
            raise TraceError(refusal) from error
        finally:
            for array in arrays:
                array.flags.writeable = True
        is_same = is_output or rechecks.are_same(before, held())
        if not (is_same and all(map(same_bits, arrays, contents))):
            raise TraceError(refusal)
        for (k, label), bits in zip(written, stored):
            if rechecks.bits_of(CALL.get()[k]) != bits:
                problem = f"{name} changes {label}"
                raise TraceError(located(f"{problem}. Call it outside that function.", source))

    loans.lend_late(plan.world, make, values, copies, plan.name)


def late_call(
    plan: Plan, exporter: Exporter, is_output: bool, unknown: bool
) -> tuple[list[Any], Callable[..., Any]]:
    """What a callback must be given, and a function from that to the callee and its arguments.

    With those comes a function that lists what the callee must not change: the native code has
    its own version of it.
    """
    world = plan.world
    stores = [changes.write(world, box) for box in plan.written]
    make = plan.builder(exporter, [*plan.changes, *stores])
    assigned, copies = changes.watching(exporter, plan.changes), exporter.items(plan.containers)

    def build(run: Run) -> Any:
        return make(run), lambda: [
            *assigned(run),
            *(y for x in copies(run) for y in state.parts(x)),
            *(str(foreign.stamp(x, False)) for x in run.made.values() if foreign.is_tensor(x)),
        ]

    values, objects = exporter.finish(), from_leaves(exporter)
    for change in plan.changes:
        if not change.repeats:
            change.made()
    late, source = world.late, user_source()
    late.any, late.handed = True, late.handed + plan.handed
    if not is_output:
        late.effect = late.effect or f"{plan.name}, at {source}"
        late.is_unknown |= unknown
        late.changed += plan.roots if unknown else []
        if unknown:
            rechecks.after_call(world)
    world.python_calls.append((plan.name, source))
    if not exporter.refs:
        return values, lambda arrays: build(Run(arrays, ()))
    world.reaches_out = True
    return values, lambda arrays: build(Run(arrays, objects(CALL.get())))


def for_callback(function: Any, args: Any) -> tuple[list[Any], Callable[..., Any]]:
    """`late_call`, for `td.callback`."""
    values, build = late_call(Plan(function, args, {}), Exporter(copies=True), False, unknown=False)
    return values, lambda arrays: build(arrays)[0]


def special(remote: proxies.Remote, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """A special method of a library's object."""
    from treadle.tracing.source.calls import callee  # A call may meet a proxy, and a proxy calls.

    x = remote.proxy
    if name == "__call__":
        return callee(x)(*args, **kwargs)
    if name == "__iter__":
        items = proxies.iterated(x)
        if items is not x or hasattr(remote.cls, "__next__"):
            return iter(lists.expanded(items)) if type(items) is list else items
    if name == "__enter__":
        return call(_enter, (x,), {})
    if name == "__exit__":  # After an error it is the log that leaves it.
        return None if args[0] is not None else call(_exit, (x,), {}, discarded=True)
    method = remote.get(name)
    if name in ("__setitem__", "__delitem__"):
        return callee(method, True)(*args)
    return callee(method)(*args, **kwargs)


def _enter(manager: Any) -> Any:
    result = manager.__enter__()
    LOG.get().entered.append(manager)
    return result


def _exit(manager: Any) -> None:
    LOG.get().entered.remove(manager)
    manager.__exit__(None, None, None)
