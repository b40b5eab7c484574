"""Writes docs/functions.md from what the library registers: `make docs`."""

import importlib
import textwrap
from pathlib import Path

import numpy as np

import treadle as td
from treadle.library.ndarray.attributes import UNSUPPORTED
from treadle.library.ufuncs import METHODS, Ufunc
from treadle.tracing.dispatch import FUNCTIONS, MEMBERS
from treadle.tracing.tracer import Tracer

PAGE = Path(__file__).parent.parent / "docs" / "functions.md"
TEMPLATE = Path(__file__).with_name("functions.template.md")
NUMPY = ".".join(np.__version__.split(".")[:2])

# The page's topics, each with the library's modules that belong to it.
TOPICS = {
    "Elementwise": "elementwise bits pointwise reinterpreting",
    "Creation": "creation grids memory",
    "Shapes": "shapes joining padding matrices",
    "Indexing": "taking",
    "Reductions": "reductions nans",
    "Statistics": "statistics quantiles histograms",
    "Sorting and sets": "sorting searching sets",
    "Products": "products contraction",
    "Signals": "signals",
    "Polynomials": "polynomials",
    "Applying functions": "functional",
    "Types": "datatypes",
}
SUBMODULES = ("numpy.linalg", "numpy.fft", "scipy.linalg", "scipy.signal", "scipy.special")

DEPRECATED = {"row_stack"}

# These take no array data, so they simply run while a function is traced.
PLAIN = """
get_include get_printoptions getbufsize geterr geterrcall info isdtype issubdtype mintypecode
printoptions promote_types set_printoptions setbufsize seterr seterrcall show_config show_runtime
test typename
"""


def functions_of(module):
    found = {name: getattr(module, name) for name in sorted(set(module.__all__) - DEPRECATED)}
    return {k: f for k, f in found.items() if callable(f) and not isinstance(f, type)}


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def paragraph(names):
    return textwrap.fill(listed(names) + ".", 100)


def topic_of(traced):
    if isinstance(traced, Ufunc):
        return "Elementwise"
    module = traced.__module__.rpartition(".")[2]
    return next(topic for topic, modules in TOPICS.items() if module in modules.split())


def supported():
    """NumPy's top-level functions that compile, by name."""
    return {name: FUNCTIONS[f] for name, f in functions_of(np).items() if f in FUNCTIONS}


def unsupported():
    return sorted(functions_of(np).keys() - supported().keys() - set(PLAIN.split()))


def page():
    ours = supported()
    by_topic = {t: [name for name, f in ours.items() if topic_of(f) == t] for t in TOPICS}
    rows = []
    for module in map(importlib.import_module, SUBMODULES):
        names = functions_of(module)
        have = [name for name, f in names.items() if f in FUNCTIONS]
        lack = listed(names.keys() - have) if module.__name__.startswith("numpy") else "The rest"
        rows.append(f"| `{module.__name__}` | {listed(have)} | {lack or 'None'} |")
    members = [name for name in dir(np.ndarray) if name[0] != "_" and name not in UNSUPPORTED]
    return TEMPLATE.read_text().format(
        version=NUMPY,
        count=len(ours),
        total=len(functions_of(np)),
        topics="\n".join(f"| {topic} | {listed(names)} |" for topic, names in by_topic.items()),
        ufunc_methods=listed(METHODS),
        members=paragraph(name for name in members if name in {*MEMBERS, *dir(Tracer)}),
        submodules="\n".join(rows),
        own="\n".join(
            f"| `td.{m}` | {listed(getattr(td, m).__all__)} |"
            for m in ("linalg", "fft", "random", "nn")
        ),
        plain=paragraph(PLAIN.split()),
        unsupported=paragraph(unsupported()),
        missing_members=paragraph(UNSUPPORTED),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
