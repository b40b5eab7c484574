"""Trying a converter on stand-ins, to learn before anything is compiled whether it declines."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from treadle.graph import ops
from treadle.graph.build import building
from treadle.graph.dtypes import BOOL, FLOAT64, INT64
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.torch._importer import Importer, as_array
from treadle.torch._metadata import SYMBOLIC, dtype_of, example, hint, used_results
from treadle.torch._symbols import Symbols, expression
from treadle.tracing.outside.world import unwatched_trace
from treadle.tracing.trace import tracing
from treadle.tracing.tracer import Form, wrap


def signature_of(node: fx.Node) -> Any:
    """All that a built-in converter can see of a node."""

    def described(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            layout = (*x.shape, *x.stride()) if x.layout == torch.strided else ()
            return x.dtype, tuple(map(expression, layout))
        if isinstance(x, tuple | list):
            return tuple(map(described, x))
        return type(x), expression(x) if isinstance(x, SYMBOLIC) else repr(x)

    return (
        node.target,
        used_results(node),
        described(example([node.args, list(node.kwargs.items()), node])),
    )


def objection(node: fx.Node) -> str | None:
    """Why the converter that the node has been given cannot import it, if it cannot."""
    trace, symbols = unwatched_trace(), dict[Any, Value]()

    def size(n: Any) -> Size:
        if isinstance(term := expression(n), int):
            return term
        if term not in symbols:
            symbols[term] = Value(INT64)
            if (known := hint(n)) is not None:
                trace.examples[symbols[term]] = known
        return symbols[term].expr

    def stand_in(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            shape = [size(n) for n in x.shape]
            for symbol in [symbols[n] for n in map(expression, x.shape) if n in symbols]:
                symbol.low = 0
            return as_array(Value(dtype_of(x.dtype), shape))
        if isinstance(x, torch.SymInt):
            return wrap(ops.size_value(size(x)), Form.PYTHON)
        if isinstance(x, SYMBOLIC):
            return wrap(Value(BOOL if isinstance(x, torch.SymBool) else FLOAT64), Form.PYTHON)
        return [stand_in(part) for part in x] if isinstance(x, tuple | list) else x

    try:
        with tracing(trace), building(alone=True):
            values = {x: stand_in(example(x)) for x in node.all_input_nodes}
            Importer(Symbols()).run([node], values)
    except Exception as error:  # Whatever it is, the report shows it, and the node is not imported.
        return str(error).split("\n")[0] or type(error).__name__
    return None
