"""Whose code a function or a class is.

The user's is always converted, and a library's as `libraries` decides. That of Python itself, of
Treadle and of the array libraries never is.
"""

from __future__ import annotations

import builtins
import enum
import functools
import importlib.machinery
import re
import site
import sys
import sysconfig
import types
from types import FunctionType
from typing import Any

from treadle.errors import is_library_file
from treadle.tracing.tensors import is_converted
from treadle.tracing.trace import active

_STANDARD = (sysconfig.get_path("stdlib"), "<frozen ")
# On Windows `site` also lists the folder that Python is in, with its standard library.
_SITES = [folder for folder in site.getsitepackages() if folder.endswith("-packages")]
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), *_SITES)
_ARRAY_LIBRARIES = {"numpy", "torch", "jax", "jaxlib", "ml_dtypes", "numba", "optree"}
# These use NumPy, but hardly anything in them can be converted.
FRAMEWORKS = {"matplotlib", "pandas", "sympy", "transformers"}
_PLAIN_BASES = (object, dict, list)
_HEAP_TYPE = 1 << 9  # The flag of a class that was made at run time, and not in C.
_PYTHONS = {x for module in (builtins, types) for x in vars(module).values() if isinstance(x, type)}
_PYTHONS_OTHERS = re.compile(r".*iterator|(o?dict_)?(keys|values|items)|builtin_method|PyCapsule")


@functools.cache
def _is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "site-packages" in file


@functools.cache
def _is_always_users(file: str) -> bool | None:
    """None for an installed file, of which that depends on the trace."""
    if file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
        return False
    if _is_installed(file):
        return None
    return not file.startswith(_STANDARD) and not is_library_file(file)


def _is_users(file: str, module: str | None) -> bool:
    if (known := _is_always_users(file)) is not None:
        return known
    trace = active.trace
    return trace is not None and (package_of(module) in trace.packages or is_converted(module))


def package_of(module: str | None) -> str:
    return str(module or "").partition(".")[0]  # That of a class from Cython may be a descriptor.


def adopt_package(function: FunctionType) -> None:
    """Take an installed package for the user's, since its function is handed to Treadle."""
    package, file = package_of(function.__globals__.get("__name__")), function.__code__.co_filename
    if active.trace is not None and package != "scipy" and is_library_code(file, package):
        active.trace.packages.add(package)


def is_standard(function: FunctionType) -> bool:
    """Whether it is in Python's own library."""
    return package_of(function.__globals__.get("__name__")) in sys.stdlib_module_names


def is_users_file(file: str, module: str | None = None) -> bool:
    return _is_users(file, module)


def is_library_code(file: str, module: str | None) -> bool:
    """Whether a file is an installed library's, and may be converted."""
    if str(module).startswith("numpy.polynomial."):  # It has no versions for tracers.
        return True
    is_open = package_of(module) not in _ARRAY_LIBRARIES and not is_library_file(file)
    return is_open and _is_installed(file) and not _is_users(file, module)


def is_library_function(function: FunctionType) -> bool:
    return is_library_code(function.__code__.co_filename, function.__globals__.get("__name__"))


def namespace_of(x: Any) -> dict[str, Any]:
    """The globals of a function, or of the module that defines a class."""
    if isinstance(x, FunctionType):
        return x.__globals__
    return getattr(sys.modules.get(str(x.__module__)), "__dict__", {})


def is_library_class(cls: Any) -> bool:
    """Whether a class is a library's, and all the state of its objects is Python's to see."""
    file = namespace_of(cls).get("__file__") or ""
    if not file.endswith(".py") or not is_library_code(file, cls.__module__):
        return False
    # A class that is written in C has a `__new__` of its own.
    makers = [vars(base).get("__new__") for base in cls.__mro__ if base not in _PLAIN_BASES]
    is_python = all(x is None or isinstance(x, staticmethod) for x in makers)
    return is_python and not issubclass(cls, enum.Enum)


def is_open_class(cls: Any) -> bool:
    """Whether converted code works on the attributes of this class's objects."""
    trace = active.trace
    return (trace is not None and cls in trace.world.habits.adopted) or is_users_class(cls)


def is_generated(function: FunctionType) -> bool:
    """Whether Python wrote it, for a dataclass or a named tuple."""
    module = str(function.__globals__.get("__name__"))
    return "__create_fn__" in function.__code__.co_qualname or module.startswith("namedtuple_")


def is_users_function(function: FunctionType) -> bool:
    module = function.__globals__.get("__name__")
    return not is_generated(function) and _is_users(function.__code__.co_filename, module)


def is_users_module(name: str) -> bool:
    if package_of(name) in sys.stdlib_module_names:
        return False
    return _is_users(getattr(sys.modules.get(name), "__file__", None) or "", name)


def is_unplaced(cls: type) -> bool:
    """Whether it is an extension's class that names no module, and so seems to be Python's own.

    Classes from Rust and from f2py are, unless their authors see to it.
    """
    if cls.__module__ != "builtins" or cls in _PYTHONS:
        return False
    return not _PYTHONS_OTHERS.fullmatch(cls.__name__)


def is_users_class(cls: Any) -> bool:
    if cls.__module__ == "builtins":  # That is also the module of a class made by a bare `exec`.
        own = vars(cls) if cls.__flags__ & _HEAP_TYPE else {}
        return "__weakref__" in own or any(type(x) is FunctionType for x in own.values())
    return isinstance(cls.__module__, str) and is_users_module(cls.__module__)
