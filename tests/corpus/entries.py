"""What an entry is, and the data that entries are given."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from corpus import libraries

LIBRARIES = [module.name for module in pkgutil.iter_modules(libraries.__path__)]


class Entry(NamedTuple):
    name: str  # Of the library's function.
    call: Callable
    data: tuple[Callable, ...]  # Each makes one argument, from a generator and a size.
    sizes: tuple[int, int]
    grad: bool  # Whether a loss around it is differentiated too, by its first argument.
    tolerance: float

    def arguments(self, seed, size):
        rng = np.random.default_rng(seed)
        return [make(rng, size) for make in self.data]


_ENTRIES = {}


def entry(name, *data, sizes=(40, 400), grad=False, tolerance=1e-8):
    def add(call):
        library = call.__module__.rpartition(".")[2]
        _ENTRIES.setdefault(library, []).append(Entry(name, call, data, sizes, grad, tolerance))
        return call

    return add


def entries_of(library):
    importlib.import_module(f"corpus.libraries.{library}")
    return _ENTRIES[library]


def normal(*shape, mean=0.0, scale=1.0):
    """An array, with the size wherever its shape has None."""
    return lambda rng, n: rng.normal(mean, scale, [n if k is None else k for k in shape])


def uniform(low, high, *shape):
    """As `normal`. With no shape, it is a Python float."""
    return lambda rng, n: rng.uniform(low, high, [n if k is None else k for k in shape] or None)


def near(*values):
    return lambda rng, n: np.array(values) * rng.uniform(0.95, 1.05, np.shape(values))


def size(rng, n):
    return n


def walk(rng, n):
    return np.cumsum(rng.normal(0.5, 1.0, n))


def covariance(k=None):
    def make(rng, n):
        a = rng.normal(size=(k or n, k or n))
        return a @ a.T / len(a) + np.eye(len(a))

    return make


def stable(rng, n):
    a = rng.normal(size=(n, n))
    return 0.8 * a / np.abs(np.linalg.eigvals(a)).max()


def unit(*shape):
    def make(rng, n):
        x = normal(*shape)(rng, n)
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    return make


def rotations(rng, n):
    q = np.linalg.qr(rng.normal(size=(n, 3, 3))).Q
    return q * np.linalg.det(q)[:, None, None]


series, returns = normal(None), normal(None, mean=0.001, scale=0.02)
