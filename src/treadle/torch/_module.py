"""`treadle.torch.compile` and `dry_run`, and the compiled module that the first returns."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from treadle.errors import ShapeError, TraceError, UnsupportedError, located
from treadle.runtime.collector import rare_collections
from treadle.runtime.compiled import Compiled
from treadle.runtime.program import Options, check_backend
from treadle.torch._backend import Dynamo
from treadle.torch._export import Export
from treadle.torch._metadata import changing_mode, example, is_autocasting, name_of, sizes_of
from treadle.torch._report import Report, announce
from treadle.torch._version import Choices, Version, as_array, tensor_from
from treadle.tracing import foreign, tensors
from treadle.tracing.trace import current, tracing

_MOST_VERSIONS = 8
_MOST_CHANGES = 3  # Of one place, in as many calls in a row, before Dynamo takes over.
_exporting = threading.RLock()  # An export puts stand-ins in the module while it runs.


def compile(
    module: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    freeze: bool = False,
    fallback: bool = False,
    min_block_size: int = 5,
    torch_executed_ops: Iterable[Any] = (),
    backend: str | None = None,
    optimize: bool = True,
    exact: bool = False,
    fast_math: bool = False,
) -> CompiledModule:
    """Compile a module, a function or an `ExportedProgram`. A call means what calling that means.

    With `freeze`, the tensors that it only reads are copied now, to be folded and packed once.

    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export.export`. An operator that cannot
    be imported is an `UnsupportedError`, or with `fallback` runs in PyTorch, as do those in
    `torch_executed_ops` and any run of fewer than `min_block_size` operators between them.
    `backend`, `optimize`, `exact` and `fast_math` are as for `td.jit`.
    """
    check_backend(backend)
    options, requested = Options(backend, optimize, exact, fast_math), _listed(torch_executed_ops)
    choices = Choices(options, freeze, fallback, min_block_size, requested)
    return CompiledModule(module, (args, kwargs), dynamic_shapes, choices)


def dry_run(
    module: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    min_block_size: int = 5,
    torch_executed_ops: Iterable[Any] = (),
    freeze: bool = False,
    fallback: bool = False,
    backend: str | None = None,
    optimize: bool = True,
    exact: bool = False,
    fast_math: bool = False,
) -> Report:
    """The report of `compile` with these arguments. Nothing is compiled, and nothing refused."""
    choices = Choices(Options(), False, fallback, min_block_size, _listed(torch_executed_ops))
    with _exporting:
        return Version(module, Export(module, args, kwargs, dynamic_shapes), choices, {}).report


def _listed(ops: Any) -> list[Any]:
    return [ops] if isinstance(ops, str) or callable(ops) else list(ops)


class CompiledModule(Compiled):
    """A module as a compiled function: it nests in others, and `td.save` takes it.

    It is exported again when something that it reads has changed, other than a tensor's numbers.
    What no export can stand for goes through Dynamo.
    """

    def __init__(self, module: Any, examples: Any, dynamic_shapes: Any, choices: Choices) -> None:
        self._module, self._examples, self._dynamic_shapes = module, examples, dynamic_shapes
        self._choices, self._copies = choices, dict[Any, torch.Tensor]()
        self._versions: list[Version] = []  # The latest comes first.
        self._retired = 0  # The compiles of versions that are gone.
        self._changes: collections.Counter[str] = collections.Counter()
        self._dynamo, self._obstacle = Dynamo(module, choices.for_backend()), ""
        self._latest = first = self._export(examples, dynamic_shapes, self._versions)
        self._takes = first.takes

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._traced(tensors.plain(self._leaves(args, kwargs)))

        vars(forward)["__signature__"] = first.signature
        forward.__name__ = forward.__qualname__ = name_of(getattr(module, "__name__", type(module)))
        super().__init__(forward, choices.options)

    @property
    def report(self) -> Report:
        """How the module was run last, or else how it was exported."""
        reason = self._obstacle or self._latest.obstacle
        return dataclasses.replace(self._latest.report, through_dynamo=reason)

    @property
    def compile_count(self) -> int:
        return self._retired + self._dynamo.count + sum(x.compile_count for x in self._versions)

    def clear_cache(self) -> None:
        """Forget every program, and any frozen weights, which the next call takes again."""
        self._retired, self._obstacle = self.compile_count, ""
        self._versions, self._copies, self._changes = [], {}, collections.Counter()
        self._dynamo = Dynamo(self._module, self._choices.for_backend())

    def _export(self, examples: Any, shapes: Any, among: list[Version]) -> Version:
        args, kwargs = examples
        with _exporting, rare_collections():
            export = Export(self._module, args, kwargs, shapes)
            version = Version(self._module, export, self._choices, self._copies)
            version.made_from = args, kwargs, shapes
        announce(version.report, self._choices.fallback)
        among.insert(0, version)
        while len(among) > _MOST_VERSIONS:
            self._retired += among.pop().compile_count
        return version

    def _current(self, leaves: list[Any] | None) -> tuple[Version, list[Any]]:
        """The version for the module as it is now, and what it reads."""
        for version in self._versions:
            if type(found := version.read()) is list and _suits(version, found, leaves):
                self._changes.clear()
                return version, found
        with _exporting:  # Another thread may have been exporting, with its stand-ins in place.
            changed = [version.read() for version in self._versions]
            for version, found in zip(self._versions, changed):
                if type(found) is list and _suits(version, found, leaves):
                    return version, found
            if changed and isinstance(changed[0], str):
                self._changes[changed[0]] += 1
                if leaves is not None and self._changes[changed[0]] >= _MOST_CHANGES:
                    self._obstacle = f"reads {changed[0]}, which changes between calls"
                    return self._latest, []
            examples = self._examples
            if leaves is not None and not _fits(self._latest, leaves):  # As after `model.double()`.
                examples = self._takes.unflatten(leaves)
            version = self._export(examples, self._dynamic_shapes, self._versions)
            self._examples = examples
            return version, _read(version)

    def _settle_doubts(self, version: Version) -> None:
        """Code often asks whether a length is 1, and then does the same whatever the answer."""

        def is_idle(inverted: Sequence[str]) -> bool:
            try:
                other = Export(self._module, *version.made_from, inverted)
            except Exception:  # The other way may not even work for the example's sizes.
                return False
            asked = other.observer.questions.keys() - {"True", "False"}
            return asked <= version.asked and other.outline() == version.outline

        with _exporting, rare_collections(), torch.set_grad_enabled(version.saw_gradients):
            doubts, answers, version.in_doubt = version.in_doubt, version.conditions.answers, []
            claims = {answers[text] for text in doubts}
            subsets = (chosen for n in (1, 2, 3) for chosen in itertools.combinations(claims, n))
            ways = ([text for text in doubts if answers[text] in chosen] for chosen in subsets)
            if len(claims) <= 3 and not version.obstacle and all(map(is_idle, ways)):
                version.conditions.forget(doubts)

    def _for_small_sizes(self, general: Version, given: list[Any]) -> Version:
        """PyTorch traces a dynamic size as if it were at least 2. This holds smaller ones fixed."""
        small = general.conditions.small_axes(given)
        for version in general.special:
            if version.small == small and _fits(version, given) and type(version.read()) is list:
                return version
        shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        given = [x.detach() if torch.is_tensor(x) else x for x in given]
        for k, (node, x) in enumerate(zip(general.nodes, given)):
            sizes = enumerate(sizes_of(example(node)))
            free = [a for a, n in sizes if isinstance(n, torch.SymInt) and (k, a) not in small]
            if torch.is_tensor(x):
                shapes[x] = dict.fromkeys(free, Dim.AUTO)
        args, kwargs = self._takes.unflatten(given)
        spec = shapes.dynamic_shapes(getattr(self._module, "forward", self._module), args, kwargs)
        version = self._export((args, kwargs), spec, general.special)
        version.small = small
        return version

    def _traced(self, leaves: list[Any]) -> Any:
        """The module on tracers. Each call of the outer function fetches the weights again."""
        world = current().world
        script, is_frozen = world.script, world.frozen is not None
        fetch = script.constant(self._fetch_frozen if is_frozen else self._fetch)
        state = script.read("{}()", self._name, fetch)
        version, weights = state.value
        script.guard(state, "{0}[0] is {1}", version)
        refs = [script.read(f"{{}}[1][{k}]", self._name, state) for k in range(len(weights))]
        trains = not is_frozen and any(x.requires_grad for x in weights)
        return version.traced([*map(world.enter, refs)], leaves, trains, is_frozen)

    def _fetch(self) -> tuple[Version, list[Any]]:
        with tracing(None):
            version, found = self._current(None)
            if version.in_doubt:
                self._settle_doubts(version)
        return version, version.weights(found)

    def _fetch_frozen(self) -> tuple[Version, list[Any]]:
        with torch.no_grad():
            return self._fetch()

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A call's arguments in the order of the graph's inputs."""
        positional, named = self._takes.children()
        try:
            given = self._binding.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(located(f"{self._name}(): {error}")) from None
        pairs = zip([*positional.children(), *named.children()], given.items())
        leaves = []
        for structure, (name, x) in pairs:
            try:
                leaves += structure.flatten_up_to(x)
            except ValueError as error:
                raise TraceError(located(f"{name} differs from the example: {error}")) from None
        return leaves

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = self._leaves(args, kwargs)
        as_numpy = any(isinstance(x, np.ndarray) for x in leaves) and not any(
            map(foreign.is_tensor, leaves)
        )
        if as_numpy and torch.is_grad_enabled():  # An array cannot carry a gradient.
            with torch.no_grad():
                return self._call(args, kwargs)
        version, found = (self._latest, []) if self._obstacle else self._current(leaves)
        if self._obstacle:
            return self._through_dynamo(self._obstacle, args, kwargs, as_numpy)
        given = version.checked(leaves)
        small = not isinstance(self._module, ExportedProgram) and version.conditions.small_axes(
            given
        )
        if small and version.in_doubt and not version.conditions.answers_hold(given):
            self._settle_doubts(version)
        if not small or version.conditions.answers_hold(given):
            try:
                return self._run(version, found, given, args, kwargs, as_numpy)
            except ShapeError:
                if not (small and version.repeatable):
                    raise
        version = self._for_small_sizes(version, given)
        return self._run(version, _read(version), given, args, kwargs, as_numpy)

    def _run(
        self, version: Version, found: Any, given: Any, args: Any, kwargs: Any, as_numpy: bool
    ) -> Any:
        self._latest, given = version, version.weights(found) + given
        trains = foreign.needs_gradient(given)
        reason = version.obstacle
        if version.repeats_effects:  # Each further export would make them happen once more.
            self._obstacle = reason
        if trains and version.own_gradients:
            reason = reason or "has a custom backward pass or a hook on a gradient"
        if is_autocasting() and not isinstance(self._module, ExportedProgram):
            reason = reason or "is called under autocast"
        if (mode := changing_mode()) and not isinstance(self._module, ExportedProgram):
            foreign.refuse_recording(given)
            reason = reason or f"is called under a {mode}"
        if reason:
            return self._through_dynamo(reason, args, kwargs, as_numpy)
        return version.call(found, given, trains, as_numpy)

    def _through_dynamo(self, reason: str, args: Any, kwargs: Any, as_numpy: bool) -> Any:
        if not self._dynamo.announced:
            self._dynamo.announced = True
            message = f"Treadle runs {self._name} through torch.compile, since it {reason}"
            warnings.warn(located(message), stacklevel=2)
        if any(isinstance(x, np.ndarray) for x in pytree.tree_leaves((args, kwargs))):
            args, kwargs = pytree.tree_map_only(np.ndarray, tensor_from, (args, kwargs))
        result = self._dynamo(*args, **kwargs)
        return pytree.tree_map(as_array, result) if as_numpy else result

    def explain(self, *args: Any, **kwargs: Any) -> Any:
        """A report on the native function, if the module is exactly one."""
        leaves = self._leaves(args, kwargs)
        version, found = self._current(leaves)
        plan = version.plan(False)
        if (
            self._obstacle
            or version.obstacle
            or len(plan.native) != 1
            or plan.report.in_torch
            or plan.draws
        ):
            raise UnsupportedError(located(f"explain needs one native call, not {self.report}"))
        given = version.weights(found) + version.checked(leaves)
        return plan.native[0].explain(dict(zip(plan.inputs, given)))

    def __reduce__(self) -> Any:
        raise TypeError(located("a compiled module cannot be pickled; use td.save and td.load"))


def _suits(version: Version, found: list[Any], leaves: list[Any] | None) -> bool:
    """An export under `no_grad` does not show which parts the module itself keeps from autograd."""
    if version.saw_gradients:
        return True
    return not foreign.needs_gradient([*version.weights(found), *(leaves or ())])


def _fits(version: Version, leaves: list[Any]) -> bool:
    try:
        version.checked(leaves)
    except (ShapeError, TraceError):
        return False
    return True


def _read(version: Version) -> list[Any]:
    found: list[Any] | str = version.read()
    if isinstance(found, str):
        raise TraceError(located(f"{found} changed while the module was being exported"))
    return found
