"""A compiled function as one step of PyTorch's autograd. Imported only once PyTorch has been.

The function's graph is split in two. The forward program also returns the values that the backward
one reads, so nothing runs twice.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from treadle.errors import UnsupportedError, located
from treadle.graph.build import building
from treadle.graph.ir import Block, values_in
from treadle.graph.rewrite import Rewriter
from treadle.lazy import lazy
from treadle.runtime.collector import rare_collections
from treadle.runtime.program import Options, Program, running
from treadle.runtime.signature import Traced, is_passed_by_value
from treadle.tracing import trees
from treadle.tracing.foreign import as_numpy, as_tensor, is_tensor, on_host
from treadle.tracing.gpu_arrays import GpuArray
from treadle.transforms import flow
from treadle.transforms.custom import alike
from treadle.transforms.halves import standing_alone
from treadle.transforms.reverse import Pullback
from treadle.transforms.uses import with_uses


def _runner(graph: Block, options: Options) -> Callable[[Sequence[Any]], list[Any]]:
    """A graph as a function from tensors, arrays and numbers to tensors."""
    with rare_collections():
        bare = Traced(Rewriter().graph(graph), [], [], [], [], trees.flatten(None)[1])
        run = Program(bare, options).run
    if options.backend == "cuda":
        from treadle.runtime import devices

        return devices.on_tensors(run, bare)
    by_value = [is_passed_by_value(x) for x in graph.inputs]

    def passed(x: Any, as_number: bool) -> Any:
        if isinstance(x, int | float):
            return x
        return x.item() if as_number else as_numpy(x)

    return lambda given: [as_tensor(x) for x in run(*map(passed, given, by_value))]


class _Step:
    """A graph, to be differentiated with respect to the inputs at some positions."""

    def __init__(self, graph: Block, wrt: tuple[int, ...], options: Options) -> None:
        self.graph, self.options, self.count = graph, options, len(graph.results)
        active = flow.connected_values(graph, [graph.inputs[k] for k in wrt], graph.results)
        self.wrt = [k for k in wrt if graph.inputs[k] in active]
        self.tracked = [k for k, x in enumerate(graph.results) if x in active]
        self._reached = {tuple(self.tracked): set(self.wrt)}
        self.graph, self.flags = with_uses(graph, self.wrt)
        forward, backward = self._halves()
        self._backward, residuals = standing_alone(backward)
        made = [x for x in residuals if x not in forward.inputs]
        # Where each residual is among the forward program's inputs, and then its extra results.
        self.places = [(forward.inputs + made).index(x) for x in residuals]
        saving = Block(forward.inputs, forward.nodes, forward.results + made)
        self.forward = _runner(saving, options)

    @lazy
    def backward(self) -> Callable[[Sequence[Any]], list[Any]]:
        """Many a call is recorded only because nobody turned gradients off."""
        return _runner(self._backward, self.options)

    def reached_from(self, results: tuple[int, ...]) -> set[int]:
        """The inputs that these results depend on. Only they get a gradient, as in eager."""
        if results not in self._reached:
            graph, ends = self.graph, [self.graph.results[k] for k in results]
            active = flow.connected_values(graph, [graph.inputs[k] for k in self.wrt], ends)
            self._reached[results] = {k for k in self.wrt if graph.inputs[k] in active}
        return self._reached[results]

    def refuse_inner(self, result: int, ends: tuple[int, ...]) -> None:
        """Autograd sees none of the gradient that comes to one result from the others."""
        graph, inputs = self.graph, [self.graph.inputs[k] for k in self.wrt]
        others = [graph.results[k] for k in ends if k != result]
        if graph.results[result] in flow.connected_values(graph, inputs, others):
            problem = "retain_grad() of a result from which a compiled function makes another"
            advice = "Compile the parts before and after that result separately."
            raise UnsupportedError(located(f"{problem} would miss some of its gradient. {advice}"))

    def _halves(self) -> tuple[Block, Block]:
        """The forward block, and the backward one, which reads values of the first."""
        graph, positions = self.graph, range(len(self.graph.results))
        order = self.tracked + [k for k in positions if k not in self.tracked]
        tracked_first = Block(graph.inputs, graph.nodes, [graph.results[k] for k in order])
        with building(Rewriter().fresh(graph.inputs), alone=True) as forward:
            pullback = Pullback(tracked_first, forward.inputs, self.wrt, len(self.tracked))
            forward.results = [pullback.results[order.index(k)] for k in positions]
            with building([alike(forward.results[k]) for k in self.tracked]) as backward:
                backward.results = pullback(backward.inputs)
        return forward, backward

    @lazy
    def gradient(self) -> _Function:
        """From the inputs and the cotangents to the gradients, whole, to differentiate again."""
        forward, backward = self._halves()
        if any(x not in forward.inputs for c in backward.inputs for x in values_in(c.shape)):
            message = "second derivatives need results whose shapes do not depend on data"
            raise UnsupportedError(located(message))
        inputs, nodes = forward.inputs + backward.inputs, forward.nodes + backward.nodes
        return _Function(Rewriter().graph(Block(inputs, nodes, backward.results)), self.options)


class _Function:
    """A graph that autograd can go through."""

    def __init__(self, graph: Block, options: Options) -> None:
        self.graph, self.options = graph, options
        self.steps: dict[tuple[int, ...], _Step] = {}

    def __call__(self, given: Sequence[Any]) -> Sequence[Any]:
        wrt = tuple(k for k, x in enumerate(given) if is_tensor(x) and x.requires_grad)
        if wrt not in self.steps:
            with rare_collections():
                self.steps[wrt] = _Step(self.graph, wrt, self.options)
        # Autograd would walk on through an input that nothing depends on, whose graph may be gone.
        if idle := set(wrt).difference(self.steps[wrt].wrt):
            given = [x.detach() if k in idle else x for k, x in enumerate(given)]
        results: Sequence[Any] = Treadle.apply(self.steps[wrt], *given)  # type: ignore[no-untyped-call]
        if len(tracked := self.steps[wrt].tracked) > 1 and results[tracked[0]].grad_fn:
            results[tracked[0]].grad_fn.results = {k: weakref.ref(results[k]) for k in tracked}
        return results


class Treadle(torch.autograd.Function):
    """The name that autograd shows in `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, step: _Step, *given: Any) -> tuple[Any, ...]:
        outputs = step.forward(given)
        results, made = outputs[: step.count], outputs[len(step.graph.results) :]
        ctx.flags = outputs[step.count : len(step.graph.results)]
        saved = map([*given, *made].__getitem__, step.places)
        ctx.save_for_backward(*(x if is_tensor(x) else None for x in saved))
        ctx.mark_non_differentiable(*(x for k, x in enumerate(results) if k not in step.tracked))
        ctx.step, ctx.given, ctx.versions = step, given, _versions(given)
        ctx.set_materialize_grads(False)
        ctx.results = {}
        ctx.types = [(x.shape, x.dtype, x.device) for x in results]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        step, saved = ctx.step, list(ctx.saved_tensors)
        # PyTorch's complex gradients are the conjugates of ours.
        cotangents = [
            _zeros(*ctx.types[k]) if incoming[k] is None else incoming[k].conj()
            for k in step.tracked
        ]
        ends = tuple(k for k in step.tracked if incoming[k] is not None)
        reached = step.reached_from(ends)
        for k, result in ctx.results.items():
            if getattr(result(), "retains_grad", False):
                step.refuse_inner(k, ends)
        if skipped := {k for k, flag in enumerate(ctx.flags, step.count) if not flag}:
            reached = {k for k in reached if step.flags.get(k) not in skipped}
        if torch.is_grad_enabled():
            if _versions(ctx.given) != ctx.versions:
                raise RuntimeError("an argument needed for a second derivative has been modified")
            gradients = step.gradient([*ctx.given, *cotangents])
        else:
            residuals = [ctx.given[k] if x is None else x for k, x in zip(step.places, saved)]
            gradients = step.backward(residuals + cotangents)
        found = {k: x.conj().resolve_conj() for k, x in zip(step.wrt, gradients) if k in reached}
        if step.options.backend == "cuda":  # Some inputs may be on the CPU.
            found = {k: x.to(ctx.given[k].device) for k, x in found.items()}
        return None, *map(found.get, range(len(ctx.given)))


def _zeros(shape: Any, dtype: Any, device: Any) -> Any:
    return torch.zeros(shape, dtype=dtype, device=device)


def _versions(given: Sequence[Any]) -> list[int]:
    return [x._version for x in given if is_tensor(x) and not x.is_inference()]


_functions: weakref.WeakKeyDictionary[Program, _Function] = weakref.WeakKeyDictionary()


def call_recorded(program: Program, options: Options, leaves: list[Any], arrays: list[Any]) -> Any:
    """Call a program's function on tensors, for autograd. `arrays` has NumPy's view of each."""
    traced = program.traced
    if program not in _functions:
        options.check_reach(traced)
        _functions[program] = _Function(traced.graph, options.chosen_for(traced))
    given = list(program.bind(arrays))
    program.refuse_unsafe_writes(arrays)
    for k, parameter in enumerate(traced.parameters):
        leaf, at = leaves[parameter.leaf], len(traced.axes) + k
        if is_tensor(leaf):  # The backward pass may read an argument as it was before a write.
            given[at] = leaf.clone() if k in traced.written else leaf
        elif isinstance(given[at], np.ndarray | GpuArray):
            given[at] = given[at].copy()
    with running(traced, leaves):
        results = list(_functions[program](given))
    for k, new in zip(traced.written, results[program.returned :]):
        _write(leaves[traced.parameters[k].leaf], arrays[traced.parameters[k].leaf], new)
    return traced.result(results[: program.returned], leaves, lambda x: x)


def _write(target: Any, array: Any, new: Any) -> None:
    if not is_tensor(target):
        array[...] = on_host(new)
    elif (target._base if target._is_view() else target).is_leaf and target.requires_grad:
        target.detach().copy_(new.detach())  # As an optimiser changes a parameter.
    else:
        target.copy_(new)
