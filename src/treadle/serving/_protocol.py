"""The bodies of the Open Inference Protocol's requests, and of its infer responses."""

from __future__ import annotations

import functools
import json
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from treadle.serving import _tensors
from treadle.serving._tensors import Refusal, shown

_MAX_RANK = 32
_N = ord("n")
_NONE: dict[str, Any] = {}


@dataclass(slots=True)
class Call:
    """What an infer request asks for."""

    inputs: dict[str, NDArray[Any]]
    outputs: dict[str, bool] | None  # whether each is wanted as binary data; None means all
    binary: bool  # the same, for when `outputs` is None
    id: str | None
    key: str | int | None
    timeout: float | None


@dataclass(slots=True)
class Prompt:
    """What a generate request asks for."""

    arguments: dict[str, Any]
    id: str | None
    key: str | int | None
    timeout: float | None


def decompress(body: bytes, encoding: str, max_body: int) -> bytes:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise Refusal(f"Content-Encoding {shown(encoding)} is not gzip or deflate.", 415)
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    try:
        body = stream.decompress(body, max_body + 1)
    except zlib.error as error:
        raise Refusal(f"The body is not valid {encoding} data: {error}.") from None
    if len(body) > max_body:
        raise Refusal(f"The body expands past the limit of {max_body} bytes.", 413)
    if not stream.eof or stream.unused_data:
        raise Refusal(f"The body is not one whole {encoding} stream.")
    return body


def read_call(body: bytes, json_length: int | None, max_elements: int) -> Call:
    """Parses a request. With the binary extension, tensors follow `json_length` bytes of JSON."""
    tail = memoryview(b"")
    if json_length is not None:
        if json_length > len(body):
            raise Refusal(f"Inference-Header-Content-Length is past the body's {len(body)} bytes.")
        body, tail = body[:json_length], memoryview(body)[json_length:]
    message = _parse(body, max_elements)
    entries = message.get("inputs") if type(message) is dict else None
    if type(entries) is not list or not entries:
        raise Refusal('The body must be a JSON object whose "inputs" is a list of tensors.')
    inputs: dict[str, NDArray[Any]] = {}
    room = max_elements
    for entry in entries:
        name = _name(entry, "inputs")
        try:
            if name in inputs:
                raise Refusal("It is given twice.")
            shape, elements = _shape(entry)
            room -= elements
            if room < 0:
                raise Refusal(f"A request may have at most {max_elements} elements.", 413)
            inputs[name], tail = _tensor(entry, shape, tail)
        except Refusal as error:
            raise Refusal(f"Input {shown(name)}: {error}", error.status) from None
    if tail:
        raise Refusal(f"{len(tail)} bytes of binary data belong to no input.")
    call = Call(inputs, None, False, None, None, None)
    if len(message) > 1:
        _read_options(message, call)
    return call


def read_prompt(body: bytes, max_elements: int) -> Prompt:
    """Parses a generate request, whose arguments may stand beside `parameters` or in it."""
    message = _parse(body, max_elements)
    if type(message) is not dict:
        raise Refusal('The body must be a JSON object, such as {"text_input": "..."}.')
    parameters = _parameters(message)
    message.pop("parameters", None)
    for name in message.keys() & parameters.keys():
        if message[name] != parameters[name]:
            raise Refusal(f"{shown(name)} is given twice, with different values.")
    arguments = message | parameters
    if _count(arguments) > max_elements:
        raise Refusal(f"A request may have at most {max_elements} elements.", 413)
    identity = _field(arguments, "id", (str,), "a string")
    prompt = Prompt(arguments, identity, _key(arguments), _timeout(arguments))
    for name in ("id", "key", "timeout"):
        arguments.pop(name, None)
    return prompt


def _count(value: Any, depth: int = 0) -> int:
    """How many numbers and strings a JSON value holds."""
    if type(value) not in (list, dict):
        return 1
    if depth > _MAX_RANK:
        raise Refusal("The body's JSON is nested too deeply.")
    items = value.values() if type(value) is dict else value
    if {list, dict}.isdisjoint(map(type, items)):
        return len(items)
    return sum(_count(item, depth + 1) for item in items)


def write_answer(
    model: str, call: Call, outputs: dict[str, NDArray[Any]]
) -> tuple[bytes, list[bytes]]:
    """The response's JSON, and the binary tensors that follow it."""
    entries, binaries = [], []
    for name in call.outputs or outputs:
        if name not in outputs:
            raise Refusal(f"There is no output {shown(name)}. The outputs are {list(outputs)}.")
        array = outputs[name]
        datatype, heading = _heading(name, array.dtype, array.shape)
        if call.outputs[name] if call.outputs else call.binary:
            binaries.append(_tensors.to_bytes(array, datatype))
            rest = b'"parameters":{"binary_data_size":%d}' % len(binaries[-1])
            entries.append(b"{%b,%b}" % (heading, rest))
        else:
            entries.append(b'{%b,"data":%b}' % (heading, dump(_tensors.to_json(array, datatype))))
    identity = b"" if call.id is None else b',"id":' + dump(call.id)
    text = b'{"model_name":%b,"outputs":[%b]%b}' % (dump(model), b",".join(entries), identity)
    return text, binaries


@functools.lru_cache(maxsize=256)
def _heading(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[str, bytes]:
    """An output's datatype, and the fields of its JSON object that describe it."""
    datatype = _tensors.datatype_of(dtype)
    return datatype, dump({"name": name, "datatype": datatype, "shape": shape})[1:-1]


def dump(message: Any) -> bytes:
    """JSON, where NaN and the infinities are spelled as Python and Triton spell them."""
    try:
        text = orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
        # orjson makes null of them. Looking for one letter is quick, and numbers have no "n".
        if _N not in text or b"null" not in text:
            return text
    except orjson.JSONEncodeError:  # half of a surrogate pair, from a client's own text
        pass
    return json.dumps(message, default=np.ndarray.tolist, separators=(",", ":")).encode()


def _parse(text: bytes, max_elements: int) -> Any:
    # Parsing makes an object of each value, at many times its size in the text: count first.
    # A value follows a comma or opens a list; the margin is for rows' lists and for the keys.
    most = 2 * max_elements + 1024
    if len(text) > most and sum(map(text.count, (b",", b"[", b"{"))) > most:
        raise Refusal(f"A request may have at most {max_elements} elements.", 413)
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:
        # The slower parser also takes a byte-order mark, UTF-16, NaN and Infinity.
        return json.loads(text, parse_float=_finite)
    except RecursionError:
        raise Refusal("The body's JSON is nested too deeply.") from None
    except ValueError as error:
        raise Refusal(f"The body is not valid JSON: {error}.") from None


def _finite(text: str) -> float:
    if abs(value := float(text)) == np.inf:
        raise ValueError(f"{shown(text)} is out of range")
    return value


def _name(entry: Any, section: str) -> str:
    name = entry.get("name") if type(entry) is dict else None
    if type(name) is not str:
        raise Refusal(f'Each of "{section}" must be an object with a "name", not {shown(entry)}.')
    return name


def _shape(entry: dict[str, Any]) -> tuple[list[int], int]:
    """The shape, and its elements. An empty axis counts as 1, since rows cost even when empty."""
    shape = entry.get("shape")
    if type(shape) is not list or len(shape) > _MAX_RANK:
        raise Refusal(f'"shape" must be a list of at most {_MAX_RANK} sizes, not {shown(shape)}.')
    elements = 1
    for axis, size in enumerate(shape):
        if type(size) is float and size.is_integer():  # some languages have only floats
            size = shape[axis] = int(size)
        if type(size) is not int or size < 0:
            raise Refusal(f'"shape" must hold whole numbers from 0 up, not {shown(size)}.')
        elements *= size or 1
    return shape, elements


def _tensor(
    entry: dict[str, Any], shape: list[int], tail: memoryview
) -> tuple[NDArray[Any], memoryview]:
    """An input's array, and the binary data that is left after it."""
    datatype = entry.get("datatype")
    if datatype not in _tensors.DATATYPES:
        known = ", ".join(_tensors.DATATYPES)
        raise Refusal(f'"datatype" must be one of {known}, not {shown(datatype)}.')
    size = None
    if "parameters" in entry:
        size = _field(_parameters(entry), "binary_data_size", (int,), "a number of bytes")
    if (size is None) == (entry.get("data") is None):
        raise Refusal('It needs either "data" or the parameter "binary_data_size".')
    if size is None:
        return _tensors.from_json(entry["data"], datatype, shape), tail
    if not 0 <= size <= len(tail):
        raise Refusal(
            f"binary_data_size is {shown(size)}, but {len(tail)} bytes are left after "
            "Inference-Header-Content-Length."
        )
    return _tensors.from_bytes(tail[:size], datatype, shape), tail[size:]


def _read_options(message: dict[str, Any], call: Call) -> None:
    parameters = _parameters(message)
    call.id = _field(message, "id", (str,), "a string")
    call.key, call.timeout = _key(parameters), _timeout(parameters)
    call.binary = bool(_field(parameters, "binary_data_output", (bool,), "true or false"))
    if entries := _field(message, "outputs", (list,), "a list"):
        call.outputs = {}
        for entry in entries:
            name = _name(entry, "outputs")
            binary = _field(_parameters(entry), "binary_data", (bool,), "true or false")
            call.outputs[name] = call.binary if binary is None else binary


def _key(parameters: dict[str, Any]) -> str | int | None:
    key: str | int | None = _field(parameters, "key", (str, int), "a string or an integer")
    return key


def _timeout(parameters: dict[str, Any]) -> float | None:
    """In seconds. As in Triton it is given in microseconds, where 0 means no deadline."""
    timeout = _field(parameters, "timeout", (int, float), "a number of microseconds")
    if timeout and not 0 < timeout < 2**64:
        raise Refusal(f'"timeout" must be a number of microseconds, not {shown(timeout)}.')
    return timeout / 1e6 if timeout else None


def _parameters(owner: dict[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(owner, "parameters", (dict,), "an object") or _NONE
    # Ignoring these would answer another question than the one asked.
    for extension in ("classification", "shared_memory_region"):
        if parameters.get(extension):
            raise Refusal(f'The parameter "{extension}" is not supported.')
    return parameters


def _field(owner: dict[str, Any], name: str, types: tuple[type, ...], what: str) -> Any:
    """An optional field, None if it is absent."""
    value = owner.get(name)
    if value is not None and type(value) not in types:
        raise Refusal(f'"{name}" must be {what}, not {shown(value)}.')
    return value
