"""What `td.quantize` returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from treadle.graph.dtypes import FLOAT32, Array
from treadle.graph.quantized import Format, decode
from treadle.pages import aligned_copy


class Quantized(NDArrayOperatorsMixin):
    """A read-only float32 matrix that is stored in fewer bits. It means `np.asarray(self)`.

    A compiled function reads it as it is stored. Anywhere else, each use decodes the matrix.
    """

    __slots__ = ("__weakref__", "_blocks", "_format")
    dtype, ndim = FLOAT32, 2

    def __init__(self, blocks: Array, form: Format) -> None:
        blocks.flags.writeable = False
        self._blocks, self._format = blocks, form

    @property
    def shape(self) -> tuple[int, int]:
        return self._format.rows, self._format.columns

    @property
    def size(self) -> int:
        return self._format.rows * self._format.columns

    @property
    def nbytes(self) -> int:
        """The bytes that it is stored in."""
        return self._blocks.nbytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A quantized matrix has to be decoded, so it needs a copy.")
        return np.asarray(decode(self._blocks, **self._format._asdict()), dtype)

    def _read_only(self) -> Array:
        """So that a write to a view, which would be lost, is an error."""
        matrix = np.asarray(self)
        matrix.flags.writeable = False
        return matrix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"A quantized matrix has no attribute {name!r}.")
        return getattr(self._read_only(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._read_only()[index]

    def __len__(self) -> int:
        return self._format.rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read_only())

    def __bool__(self) -> bool:
        return bool(self._read_only())

    def __reduce__(self) -> tuple[Any, ...]:
        return _copied, (self._blocks, self._format)

    def __repr__(self) -> str:
        form = self._format
        options = f"bits={form.bits}, group={form.group}" + ", activations=8" * form.rounds
        return f"Quantized(shape={self.shape}, {options})"


def _copied(blocks: Array, form: Format) -> Quantized:
    return Quantized(aligned_copy(blocks), form)  # type: ignore[abstract]
