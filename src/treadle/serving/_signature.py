"""How a model's parameters and results appear as flat, named tensors."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.graph.ir import Value
from treadle.saving.replay import Input, SavedFunction
from treadle.saving.static import Fixed
from treadle.serving._rows import flatten
from treadle.serving._tensors import Refusal, datatype_of, shown
from treadle.tracing import trees
from treadle.tracing.foreign import is_tensor, on_host
from treadle.tracing.gpu_arrays import is_cupys

_Kind = inspect.Parameter
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Tensor(NamedTuple):
    """What is known of an input or output. A size of -1 may be anything."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @staticmethod
    def like(example: Any) -> Tensor:
        array = as_array(example)
        return Tensor(array.dtype, (-1,) * array.ndim)

    @staticmethod
    def of_value(value: Value) -> Tensor:
        """Axis 0 is always open, since requests are split and padded to what the model needs."""
        shape = [n if axis and isinstance(n, int) else -1 for axis, n in enumerate(value.shape)]
        return Tensor(value.dtype, tuple(shape))


class Signature:
    """The inputs that a callable takes. Their types come from a saved file or `declare`."""

    def __init__(self, function: Any, hidden: Container[str] = ()) -> None:
        """`hidden` parameters are not the caller's to give."""
        try:
            python = inspect.signature(function.forward if is_module(function) else function)
        except ValueError:  # some builtins have none
            python = inspect.signature(lambda *inputs: None)
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self._nested: dict[str, tuple[trees.Structure, list[str]]] = {}
        self._fixed: dict[str, Any] = {}
        self._optional: set[str] = set()
        parameters = [p for p in python.parameters.values() if p.name not in hidden]
        kinds = {parameter.kind for parameter in parameters}
        named = [p for p in parameters if p.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self._positional = [p.name for p in named if p.kind is not _Kind.KEYWORD_ONLY]
        self._keyword_required = not set(self.required) <= set(self._positional)
        self._any_positional = _Kind.VAR_POSITIONAL in kinds
        self._any_name = _Kind.VAR_KEYWORD in kinds
        if isinstance(function, SavedFunction):
            replay = function._replay
            self.declare(trees.tree_map(_saved_type, replay.arguments))
            if not replay.static_results:
                places, result = trees.typical(replay.result)
                types = (Tensor.of_value(replay.graph.results[k]) for k in places)
                self.outputs = dict(zip(output_names(result), types))

    def declare(self, inputs: Mapping[str, Any]) -> None:
        """Fixes the inputs: for each parameter, a pytree of `Tensor`s and of fixed leaves.

        A leaf inside a parameter is named by its path, as in `batch.ids` or `state.0`.
        """
        for parameter, value in inputs.items():
            leaves, tree = trees.flatten(value, lambda x: isinstance(x, Tensor))
            names = [_dotted((parameter, *path)) for path in tree.paths()]
            for name, leaf in zip(names, leaves):
                (self.inputs if isinstance(leaf, Tensor) else self._fixed)[name] = leaf
            if not tree.is_leaf():
                self._nested[parameter] = tree, names
            elif parameter in self.names and parameter not in self.required:
                self._optional.add(parameter)

    def by_parameter(self, example: Any) -> dict[str, Any]:
        """An example's values by name. It is an argument, a tuple of them or a dict."""
        if isinstance(example, Mapping):
            return dict(example)
        return self.nest(self.by_position(example if isinstance(example, tuple) else [example]))

    def name_of(self, position: int) -> str:
        """The name of the parameter that takes this positional argument."""
        extra = position - len(self._positional)
        return self._positional[position] if extra < 0 else f"input_{extra}"

    def takes(self, name: str) -> bool:
        numbered = self._any_positional and name.startswith("input_")
        return name in self.names or self._any_name or numbered

    def by_position(self, values: Sequence[Any], taken: Container[str] = ()) -> dict[str, Any]:
        """The values under the names of the first inputs that are not `taken`."""
        numbered = [f"input_{k}" for k in range(len(values) * self._any_positional)]
        free = [name for name in self.inputs or self._positional + numbered if name not in taken]
        if len(values) > len(free):
            raise Refusal(f"There are {len(values)} unnamed inputs for the parameters {free}.")
        return dict(zip(free, values))

    def bind(self, tensors: Mapping[str, NDArray[Any]]) -> Arguments:
        """The arguments for a request's tensors."""
        values = {}
        for name, array in tensors.items():
            if name in self.inputs:
                _check_type(name, array, self.inputs[name])
            values[name] = array if array.ndim else _scalar(array)
        return self.arrange(self.nest(values))

    def nest(self, values: dict[str, Any]) -> dict[str, Any]:
        """The parameters' values, from the inputs'."""
        if self.inputs and values.keys() != self.inputs.keys():
            _check_names(values, self.inputs, self.inputs.keys() - self._optional)
        values.update(self._fixed)
        for parameter, (tree, names) in self._nested.items():
            values[parameter] = tree.unflatten([values.pop(name) for name in names])
        return values

    def arrange(self, values: dict[str, Any]) -> Arguments:
        """The arguments for these parameters' values: by position as far as that goes."""
        if list(values) == self._positional and not self._keyword_required:
            return tuple(values.values()), {}
        left, args = dict(values), []
        for name in self._positional:
            if name not in left:
                break
            args.append(left.pop(name))
        else:
            while self._any_positional and (
                (name := f"input_{len(args) - len(self._positional)}") in left
            ):
                args.append(left.pop(name))
        known = self.names + ["input_0", "input_1", "..."] * self._any_positional
        _check_names(left, left if self._any_name else known, ())
        _check_names(values, values, self.required)
        return tuple(args), left


def named_outputs(value: Any) -> dict[str, NDArray[Any]]:
    """A result's arrays: under a dict's keys or a named tuple's fields, else `output_0`..."""
    if type(value) is np.ndarray:
        return {"output_0": value}
    leaves, tree = flatten(value)
    return dict(zip(output_names(tree), map(as_array, leaves)))


@functools.lru_cache(maxsize=256)
def output_names(tree: trees.Structure) -> list[str]:
    return [
        _dotted(path) if path and isinstance(path[0], str) else f"output_{position}"
        for position, path in enumerate(leaf_paths(tree))
    ]


def leaf_paths(tree: trees.Structure) -> list[list[Any]]:
    """The keys, field names and positions that lead to each leaf."""
    return [[getattr(x, "field", x.entry) for x in accessor] for accessor in tree.accessors()]


def is_module(model: object) -> bool:
    """Whether this is a PyTorch module, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def as_array(leaf: Any) -> NDArray[Any]:
    return np.asarray(on_host(leaf) if is_tensor(leaf) or is_cupys(leaf) else leaf)


def _scalar(array: NDArray[Any]) -> Any:
    """A Python number where that loses nothing, so that it does not widen the model's arrays."""
    return array.item() if array.dtype in (np.bool_, np.int64, np.float64) else array[()]


def _saved_type(leaf: Input | Fixed) -> Tensor | Fixed:
    return Tensor.of_value(leaf.value) if isinstance(leaf, Input) else leaf


def _dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def _check_names(given: Iterable[str], known: Iterable[str], required: Iterable[str]) -> None:
    for name in given:
        if name not in known:
            raise Refusal(f"There is no input {shown(name)}. The inputs are {list(known)}.")
    for name in required:
        if name not in given:
            raise Refusal(f"Input {name!r} is missing.")


def _check_type(name: str, array: NDArray[Any], wanted: Tensor) -> None:
    if array.dtype != wanted.dtype:
        have, want = datatype_of(array.dtype), datatype_of(wanted.dtype)
        if have != want:
            raise Refusal(f"Input {name!r} must have datatype {want}, not {have}.")
    fits = array.ndim == len(wanted.shape)
    for size, wanted_size in zip(array.shape, wanted.shape):
        fits = fits and wanted_size in (size, -1)
    if not fits:
        raise Refusal(
            f"Input {name!r} must have shape {list(wanted.shape)}, not {list(array.shape)}."
        )
