"""Finding the model that a command line or a deployment names."""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from treadle.saving.functions import load

_FORMS = "a saved file, module:attribute or file.py:attribute"


def load_target(target: str | os.PathLike[str]) -> Any:
    """The object in a saved file, or at `module:attribute` or `file.py:attribute`."""
    target = os.fspath(target)
    if os.path.isfile(target) and not target.lower().endswith(".py"):
        return load(target)
    place, colon, attribute = target.rpartition(":")
    if not colon:
        if os.path.isfile(target):
            raise ValueError(f"Say which object of {target} to use, as in {target}:model.")
        raise FileNotFoundError(f"There is no file {target}. A target is {_FORMS}.")
    if not place or not attribute:
        raise ValueError(f"{target!r} is not {_FORMS}.")
    found = _import_file(Path(place)) if place.lower().endswith(".py") else _import_module(place)
    for name in attribute.split("."):
        if not hasattr(found, name):
            raise AttributeError(f"{place} has no attribute {attribute!r}.")
        found = getattr(found, name)
    return found


def default_name(target: object) -> str:
    """A file's stem or an attribute's name."""
    if not isinstance(target, str | os.PathLike):
        return "model"
    text = os.fspath(target)
    return Path(text).stem if os.path.isfile(text) else text.rpartition(":")[2]


def _search_first(folder: str) -> None:
    """Lets a module import its neighbours, as it can when Python runs it."""
    if folder not in sys.path:
        sys.path.insert(0, folder)


def _import_module(module: str) -> Any:
    _search_first(os.getcwd())
    return importlib.import_module(module)


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    path = path.resolve()
    # The file may share its name with a module that is imported already, such as `random`.
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{abs(hash(path))}"
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _search_first(str(path.parent))
    spec.loader.exec_module(module)
    return module
