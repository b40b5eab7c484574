"""Reading a command's inputs from files and literals, and writing its outputs."""

from __future__ import annotations

import ast
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from treadle.serving._signature import Arguments, Signature

FORMATS = (".npy", ".npz", ".safetensors")


def read_arguments(function: Callable[..., Any], texts: Sequence[str]) -> Arguments:
    signature = Signature(function)
    return signature.arrange(signature.nest(read_inputs(signature, texts)))


def read_inputs(signature: Signature, texts: Sequence[str]) -> dict[str, Any]:
    """The value of each input. Those without a name take the free parameters in order."""
    named: dict[str, Any] = {}
    unnamed = []
    for text in texts:
        name, equals, rest = text.partition("=")
        if not equals or not name.replace(".", "_").isidentifier() or os.path.exists(text):
            name, rest = "", text
        value = _read(rest)
        found = value if isinstance(value, dict) else {"": value}
        for key, item in found.items():
            # A file of one array fills the parameter that it is given for, whatever its own name.
            key = name if name and len(found) == 1 else ".".join(filter(None, [name, key]))
            if key in named:
                raise ValueError(f"The input {key!r} is given twice.")
            if key and not (key.startswith("arr_") and key[4:].isdigit()):  # `np.savez`'s names
                named[key] = item
            else:
                unnamed.append(item)
    return named | signature.by_position(unnamed, named)


def write_outputs(path: Path, outputs: dict[str, NDArray[Any]]) -> None:
    if path.suffix == ".safetensors":
        dense = {name: np.asarray(array, order="C") for name, array in outputs.items()}
        safetensors.numpy.save_file(dense, path)
    elif any(array.dtype.kind == "V" for array in outputs.values()):
        raise ValueError(f"{path.suffix} cannot hold bfloat16. Write a .safetensors file.")
    elif path.suffix == ".npz":
        np.savez(path, allow_pickle=False, **outputs)
    elif len(outputs) == 1:
        np.save(path, next(iter(outputs.values())), allow_pickle=False)
    else:
        raise ValueError(f"A .npy file holds one array, and there are {len(outputs)}. Use .npz.")


def _read(text: str) -> Any:
    """An array, a dict of arrays, or a literal."""
    if text.startswith("--"):
        raise ValueError(f"There is no option {text}.")
    suffix = Path(text).suffix.lower()
    if suffix in FORMATS:
        if not Path(text).is_file():
            raise FileNotFoundError(f"There is no file {text}.")
        try:
            return _read_file(text, suffix)
        except (ValueError, EOFError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
            raise ValueError(f"Cannot read {text}: {error}") from error
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ValueError(
            f"{text!r} is neither a {', '.join(FORMATS)} file nor a literal such as 0.5 or [1, 2]."
        ) from None
    return np.array(value) if isinstance(value, list) else value


def _read_file(path: str, suffix: str) -> Any:
    if suffix == ".safetensors":
        import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")

        return safetensors.numpy.load_file(path)
    with open(path, "rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):  # else NumPy suggests unpickling it
            raise ValueError("NumPy did not write it.")
        file.seek(0)
        loaded = np.load(file, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
