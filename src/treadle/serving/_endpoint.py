"""A named model behind a `Serving`, as the Open Inference Protocol sees it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from treadle.saving.replay import SavedFunction
from treadle.serving._batches import RowsRequest
from treadle.serving._protocol import Call
from treadle.serving._rows import Rows, flatten, has_rows
from treadle.serving._serving import Serving
from treadle.serving._signature import Signature, Tensor, is_module, named_outputs
from treadle.serving._tensors import Refusal, datatype_of
from treadle.tracing import trees
from treadle.tracing.foreign import as_tensor

_MAX_LAYOUTS = 256
# The protocol has no word for "any", and clients parse the datatype, so it is one of those taken.
ANY_TYPE = {"datatype": "FP32", "shape": [-1], "parameters": {"any_type": True}}


class _Layout(NamedTuple):
    """Where a request's inputs went among the arguments. The next of those types go there too."""

    tree: trees.Structure
    names: list[str]
    rows: int
    kind: Hashable


class Endpoint:
    def __init__(self, model: Any, name: str, example: Any, options: dict[str, Any]) -> None:
        if not isinstance(model, Serving):
            model = Serving(_on_arrays(model), **_fixed_batch(model) | options)
        self.serving: Serving = model
        self.name = name
        self._models = model._model if isinstance(model._model, dict) else {None: model._model}
        self._keyed = isinstance(model._model, dict)
        self._signatures: dict[Hashable, Signature] = {}
        self._examples: dict[Hashable, Rows] = {}
        self._layouts: dict[Hashable, _Layout] = {}
        for key, function in self._models.items():
            signature = self._signatures[key] = Signature(model._preprocess or function)
            if example is not None:
                named = signature.by_parameter(example)
                if not signature.inputs:
                    leaves, tree = flatten(named)
                    types: Any = tree.unflatten(map(Tensor.like, leaves))
                    signature.declare(types)
                self._examples[key] = model._rows(*signature.arrange(named))
            if model._postprocess:
                signature.outputs = {}

    def warm_up(self) -> None:
        """Does the compiling that the first requests would otherwise wait for."""
        batch_size = self.serving._batch_size
        for key, function in self._models.items():
            signature = self._signatures[key]
            if key in self._examples:
                # Once a compiled function has seen two batch sizes, it takes any.
                for count in sorted({1, min(2, batch_size), batch_size}):
                    batch = Rows.join([self._examples[key].view(0, 1)], pad_to=count)
                    request = self.serving._request_of(batch, key)
                    outputs = named_outputs(self.serving._wait(request, None))
                    signature.outputs = {name: Tensor.like(x) for name, x in outputs.items()}
            elif isinstance(function, SavedFunction):
                # It is not run: made-up inputs might fail a check, or never end a loop.
                function._program_for(**function._example())

    def request(self, call: Call, streamed: bool) -> RowsRequest:
        return self.serving._request_of(self._rows(call), call.key, streamed)

    def _rows(self, call: Call) -> Rows:
        """The model's arguments for a request."""
        inputs = call.inputs
        types: list[Any] = [call.key if self._keyed else None]
        for name, array in inputs.items():
            types += name, array.dtype, array.shape
        if layout := self._layouts.get(key := tuple(types)):
            tree, names, count, kind = layout
            return Rows(tree, [*map(inputs.get, names)], count, kind)
        rows = self._bind(call)
        name_of = {id(array): name for name, array in inputs.items() if array.ndim}
        if not self.serving._preprocess and name_of.keys() == set(map(id, rows.leaves)):
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            names = [name_of[id(leaf)] for leaf in rows.leaves]
            self._layouts[key] = _Layout(rows.tree, names, rows.count, rows.kind())
        return rows

    def _bind(self, call: Call) -> Rows:
        try:
            key = self.serving._known_key(call.key) if self._keyed else None
        except KeyError as error:
            raise Refusal(f'{error.args[0]} Give one as the parameter "key".') from None
        args, kwargs = self._signatures[key].bind(call.inputs)
        if self.serving._preprocess:
            return self.serving._rows(args, kwargs)
        if len(call.inputs) > 1:
            counts = {name: len(array) for name, array in call.inputs.items() if array.ndim}
            if len(set(counts.values())) > 1:
                raise Refusal(f"The inputs must have equally many rows, not {counts}.")
        return Rows.of_call(args, kwargs)

    def metadata(self) -> dict[str, Any]:
        signature = self._signatures.get("default") or next(iter(self._signatures.values()))
        untyped = [{"name": name, **ANY_TYPE} for name in signature.required]
        return {
            "name": self.name,
            "versions": ["1"],
            "platform": "treadle",
            "inputs": _described(signature.inputs) or untyped,
            "outputs": _described(signature.outputs),
        }


def _on_arrays(model: Any) -> Any:
    """Each PyTorch module as a function of NumPy arrays; any other model as it is."""
    if isinstance(model, Mapping):
        return {key: _on_arrays(each) for key, each in model.items()}
    if not is_module(model):
        return model

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        first = next(model.parameters(), None)
        device = first.device if first is not None and first.is_cuda else None

        def moved(x: Any) -> Any:
            return x if not has_rows(x) else as_tensor(x).to(device) if device else as_tensor(x)

        args, kwargs = trees.tree_map(moved, (args, kwargs))
        with sys.modules["torch"].no_grad():
            return model(*args, **kwargs)

    return forward


def _fixed_batch(model: Any) -> dict[str, Any]:
    """The options that suit a saved function whose number of rows is fixed."""
    if isinstance(model, SavedFunction):
        rows = {x.shape[0] for x in model._replay.graph.inputs if x.shape}
        if len(rows) == 1 and isinstance(count := rows.pop(), int):
            return {"batch_size": count, "pad": True}
    return {}


def _described(tensors: dict[str, Tensor]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": datatype_of(dtype), "shape": shape}
        for name, (dtype, shape) in tensors.items()
    ]
