"""One tensor of the Open Inference Protocol, as JSON values or as raw bytes."""

from __future__ import annotations

import math
import reprlib
import struct
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.saving.container import dtype_named

# The protocol's datatypes, with the code that `struct` and NumPy share for each.
_CODES = {
    "BOOL": "?",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
_DTYPES = {name: np.dtype("<" + code) for name, code in _CODES.items()}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
DATATYPES = (*_CODES, "BF16", "BYTES")
_NUMBERS = frozenset({int, float})


class Refusal(Exception):
    """A request that gets an HTTP error, with a message that is meant for the client."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def shown(value: object) -> str:
    """A client's value for a message, cut short."""
    return reprlib.repr(value)


def datatype_of(dtype: np.dtype[Any]) -> str:
    if dtype in _DATATYPES:
        return _DATATYPES[dtype]
    if dtype.name == "bfloat16":
        return "BF16"
    if dtype.kind in "OSUT":
        return "BYTES"
    if not dtype.isnative:
        return datatype_of(dtype.newbyteorder("="))
    raise Refusal(f"The Open Inference Protocol has no datatype for {dtype}.", 500)


def from_json(data: Any, datatype: str, shape: list[int]) -> NDArray[Any]:
    """The array for flat or nested `data`. No value is changed, but for rounding a float."""
    values, types = _flat(data, shape)
    if datatype == "BYTES":
        _check_types(values, types, frozenset({str}), "a string")
        return np.array(values, dtype=object).reshape(shape)
    code = "f" if datatype == "BF16" else _CODES[datatype]
    if code == "?":
        values = [bool(value) if value in (0, 1) else value for value in values]
        _check_types(values, set(map(type, values)), frozenset({bool}), "true or false")
    else:
        _check_types(values, types, _NUMBERS, "a number")
        if float in types and code not in "efd":
            values = [_whole(value) for value in values]
    try:
        raw = struct.pack(f"<{len(values)}{code}", *values)
    except (struct.error, OverflowError):
        bad = next(value for value in values if not _fits(value, code))
        raise Refusal(f"{shown(bad)} is out of range for {datatype}.") from None
    if datatype == "BF16":
        return np.ndarray(shape, _DTYPES["FP32"], raw).astype(dtype_named("bfloat16"))
    return np.ndarray(shape, _DTYPES[datatype], raw)


def from_bytes(raw: memoryview, datatype: str, shape: list[int]) -> NDArray[Any]:
    count = math.prod(shape)
    if datatype == "BYTES":
        return np.array(_split_texts(raw, count), dtype=object).reshape(shape)
    dtype = dtype_named("bfloat16") if datatype == "BF16" else _DTYPES[datatype]
    if len(raw) != count * dtype.itemsize:
        raise Refusal(
            f"{datatype} of shape {shape} takes {count * dtype.itemsize} bytes, "
            f"but binary_data_size is {len(raw)}."
        )
    if datatype == "BOOL":  # compiled code may assume that a bool's byte is 0 or 1
        return np.frombuffer(raw, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(raw, dtype).reshape(shape)


def to_json(array: NDArray[Any], datatype: str) -> Any:
    """The flat values: a list, or an array that orjson can write."""
    if datatype == "BYTES":
        try:
            return [_encoded(value).decode() for value in array.flat]
        except UnicodeDecodeError:
            raise Refusal("An output is not UTF-8 text. Ask for it as binary data.") from None
    dtype = _DTYPES["FP32" if datatype in ("FP16", "BF16") else datatype]
    return array.astype(dtype, copy=False).ravel()


def to_bytes(array: NDArray[Any], datatype: str) -> bytes:
    if datatype == "BYTES":
        return b"".join(struct.pack("<I", len(text)) + text for text in map(_encoded, array.flat))
    return array.astype(_DTYPES.get(datatype, array.dtype), copy=False).tobytes()


def _flat(data: Any, shape: list[int]) -> tuple[list[Any], set[type]]:
    """The values in row-major order and their types. Nested lists must follow `shape` exactly."""
    if type(data) is not list:
        if shape:
            raise Refusal(f'"data" must be a list, not {shown(data)}.')
        data = [data]
    types = set(map(type, data))
    if list in types:
        data = [data]
        for axis, size in enumerate(shape):
            if any(type(item) is not list or len(item) != size for item in data):
                raise Refusal(f'The nested "data" does not follow shape {shape} on axis {axis}.')
            data = list(chain.from_iterable(data))
        types = set(map(type, data))
        if list in types:
            raise Refusal(f'"data" is nested more deeply than shape {shape}.')
    if len(data) != math.prod(shape):
        raise Refusal(f'Shape {shape} holds {math.prod(shape)} values, but "data" has {len(data)}.')
    return data, types


def _check_types(values: list[Any], types: set[type], allowed: frozenset[type], what: str) -> None:
    if not types <= allowed:
        index = next(i for i, value in enumerate(values) if type(value) not in allowed)
        raise Refusal(f"Value {index} must be {what}, not {shown(values[index])}.")


def _whole(value: int | float) -> int:
    # From 2**53 a float may be the rounding of some other integer.
    if isinstance(value, float) and not (value.is_integer() and abs(value) < 2**53):
        raise Refusal(f"{value} is not an integer in range.")
    return int(value)


def _fits(value: object, code: str) -> bool:
    try:
        struct.pack("<" + code, value)
    except (struct.error, OverflowError):
        return False
    return True


def _split_texts(raw: memoryview, count: int) -> list[str | bytes]:
    """Elements that each follow their 32-bit length. UTF-8 becomes `str`, as it does in JSON."""
    texts: list[str | bytes] = []
    stop = 0
    while stop < len(raw) and len(texts) < count:
        start = stop + 4
        stop = start + int.from_bytes(raw[stop:start], "little")
        text = bytes(raw[start:stop])
        try:
            texts.append(text.decode())
        except UnicodeDecodeError:
            texts.append(text)
    if stop != len(raw) or len(texts) != count:
        raise Refusal(f"The binary data is not {count} BYTES elements, each after its length.")
    return texts


def _encoded(value: object) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="replace")
    if isinstance(value, bytes):
        return value
    raise Refusal(f"An output holds a {type(value).__name__}, which has no datatype.", 500)
