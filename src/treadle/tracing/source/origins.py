"""Telling the user's code from that of libraries, which is called and not converted."""

from __future__ import annotations

import functools
import site
import sys
import sysconfig
from types import FunctionType
from typing import Any

from treadle.errors import is_library_file
from treadle.tracing.trace import active

_STANDARD = (sysconfig.get_path("stdlib"), "<frozen ")
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), *site.getsitepackages())
_ARRAY_LIBRARIES = {"numpy", "scipy", "torch", "jax"}


@functools.cache
def _is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "site-packages" in file


def _is_users(file: str, module: str | None) -> bool:
    if _is_installed(file):
        return active.trace is not None and package_of(module) in active.trace.packages
    return not file.startswith(_STANDARD) and not is_library_file(file)


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def adopt_package(function: FunctionType) -> None:
    """Take an installed package for the user's, since its function is handed traced values."""
    package, file = package_of(function.__globals__.get("__name__")), function.__code__.co_filename
    if active.trace is not None and package not in _ARRAY_LIBRARIES and not is_library_file(file):
        active.trace.packages.add(package)


def is_standard(function: FunctionType) -> bool:
    """Whether it is in Python's own library."""
    return package_of(function.__globals__.get("__name__")) in sys.stdlib_module_names


def is_users_file(file: str) -> bool:
    return _is_users(file, None)


def is_users_function(function: FunctionType) -> bool:
    code, module = function.__code__, function.__globals__.get("__name__")
    generated = "__create_fn__" in code.co_qualname or str(module).startswith("namedtuple_")
    return not generated and _is_users(code.co_filename, module)


def is_users_module(name: str) -> bool:
    if package_of(name) in sys.stdlib_module_names:
        return False
    return _is_users(getattr(sys.modules.get(name), "__file__", None) or "", name)


def is_users_class(cls: Any) -> bool:
    if cls.__module__ == "builtins":  # That is also the module of a class made by a bare `exec`.
        return any(type(x) is FunctionType for x in vars(cls).values()) or "__weakref__" in vars(
            cls
        )
    return isinstance(cls.__module__, str) and is_users_module(cls.__module__)
