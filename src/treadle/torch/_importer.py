"""Importing a lowered FX graph: a walk over its nodes that calls converters on tracers.

Views and writes need nothing special, since tracers already share memory as tensors do. Each
result is given the dtype and the shape that PyTorch recorded, so converters need not promote.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from treadle.graph import ops
from treadle.graph.build import at_source
from treadle.graph.dtypes import DType, is_inexact
from treadle.graph.ir import Value
from treadle.library.linalg import matrices
from treadle.pages import sealed
from treadle.torch._metadata import SYMBOLIC, dtype_of, example, inputs_of, results_of, written_by
from treadle.tracing.foreign import on_host, torch_linalg_error
from treadle.tracing.operands import conforming, lift
from treadle.tracing.source.entry import convert
from treadle.tracing.tracer import Form, Tracer, wrap
from treadle.transforms.custom import stop_gradient

if TYPE_CHECKING:
    from treadle.torch._symbols import Symbols

_node: ContextVar[fx.Node] = ContextVar("node")


def current_node() -> fx.Node:
    """The node whose converter is running."""
    return _node.get()


def expected() -> Any:
    """The example of what the running converter must return."""
    return example(current_node())


def result_dtype() -> DType:
    """The dtype of the running converter's result, or of the first of several."""
    result = expected()
    return dtype_of((result if isinstance(result, torch.Tensor) else result[0]).dtype)


def as_array(x: Any) -> Any:
    """A new array, which shares memory with no other, from a graph value or anything traceable."""
    return wrap(x if isinstance(x, Value) else lift(x).value, Form.ARRAY)


def captured(tensor: torch.Tensor) -> Tracer:
    """A constant. The tensor is ours and never changes, so it is not copied again."""
    array = on_host(tensor)
    assert array is not None
    return lift(sealed(array))


class Importer:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols

    def call(self, graph: fx.Graph, arguments: Sequence[Any]) -> Any:
        """The results of a whole graph."""
        pairs = zip(inputs_of(graph), arguments, strict=True)
        values = {node: self.fitted(x, example(node), view=True) for node, x in pairs}
        self.run((node for node in graph.nodes if node.op not in ("placeholder", "output")), values)
        return fx.node.map_arg(results_of(graph), values.__getitem__)

    def run(self, nodes: Iterable[fx.Node], values: dict[fx.Node, Any]) -> None:
        """Add the result of each node to `values`."""
        for node in nodes:
            with at_source(node.meta.get("source")):
                values[node] = self._result(node, values)

    def _result(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if "constant" in node.meta:
            return captured(node.meta["constant"])
        if "body" in node.meta:
            return lambda *arguments: self.call(node.meta["body"], arguments)
        chosen, is_view = node.meta["converter"], node.meta.get("alias", False)
        function, read = chosen.function, values.__getitem__
        if not chosen.built_in:
            function, own = convert(function), written_by(node)

            def read(x: fx.Node) -> Any:  # So that a converter's `x += 1` stays its own business.
                shared = is_view or x in own or not isinstance(example(x), torch.Tensor)
                return values[x] if shared else as_array(values[x])

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), read)
        token, error = _node.set(node), matrices.ERROR.set(torch_linalg_error())
        try:
            result = function(*args, **kwargs)
        finally:
            _node.reset(token)
            matrices.ERROR.reset(error)
        return self.fitted(result, example(node), is_view, node.meta.get("no_grad", False))

    def fitted(self, x: Any, like: Any, view: bool = False, no_grad: bool = False) -> Any:
        """`x` with the types and sizes of an example. Unless it is a `view`, it shares nothing."""
        if isinstance(like, tuple | list):
            return [self.fitted(*pair, view, no_grad) for pair in zip(x, like, strict=True)]
        if isinstance(like, SYMBOLIC) and isinstance(x, Value):
            return wrap(x, Form.PYTHON)
        if not isinstance(like, torch.Tensor):
            return x
        dtype = dtype_of(like.dtype)
        if not (view and isinstance(x, Tracer) and x.form is Form.ARRAY):
            value = ops.cast(as_array(x).value, dtype=dtype)
            x = as_array(stop_gradient(value) if no_grad and is_inexact(dtype) else value)
        shape = self.symbols.shape(like.shape, x.dims) if x.ndim == like.ndim else like.shape
        if shape != x.dims:
            x = x.through(conforming(x.dims, tuple(shape), "PyTorch recorded another shape"))
        return x
