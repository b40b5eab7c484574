"""What each primitive asks of its operands, beyond what it needs to infer its outputs.

Tracing never breaks these rules, so the primitives do not spend time on them. A file may.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.graph import ops
from treadle.graph.dtypes import BOOL, INT64
from treadle.graph.ir import Node, Value
from treadle.graph.sizes import Expr, Size
from treadle.saving.graphs import expect
from treadle.transforms.custom import CUSTOM_VJP, WITH_PULLBACK

_LAPACK = ("float32", "float64", "complex64", "complex128")
_REAL = ("bool", "bfloat16", *(np.dtype(code).name for code in "bhilBHILqQefd"))
# The composites whose definitions stay inside their operands if these have such dtypes, such last
# axes, and equal axes before those. One of the form "R" is int64. Any other composite is judged
# by its definition.
TRUSTED: dict[str, tuple[Sequence[str], Sequence[str]]] = {
    "argsort": (["int32", "int64"], ["n"]),
    "sort": (_REAL, ["n"]),
    "partition": (_REAL, ["n", "R"]),
    "rfft": (["float32", "float64"], ["n"]),
    "fft": (["complex64", "complex128"], ["n"]),
    "eigh_within": (_LAPACK, ["nn"]),
    "pinv": (_LAPACK, ["mn", "", ""]),
    "band_solve": (_LAPACK, ["wn", "nk"]),
    "band_factors": (_LAPACK, ["wn"]),
    **dict.fromkeys(["solve", "solve_triangular"], (_LAPACK, ["nn", "nk"])),
    **dict.fromkeys(["cholesky", "slogdet", "det", "cofactors", "eigh", "eig"], (_LAPACK, ["nn"])),
    **dict.fromkeys(["lu", "svd", "qr"], (_LAPACK, ["mn"])),
}
# Not `lapack`, which takes any routine and any pointers. `td.save` writes the composite instead.
_PRIMITIVES = {
    ops.SIZE, ops.IOTA, ops.EMPTY, ops.VIEW, ops.RESHAPE, ops.CONCAT, ops.REDUCE, ops.MATMUL,
    ops.UPDATE, ops.GATHER, ops.SCATTER, ops.LOOP, ops.COND, ops.CHECK, ops.REQUIRE, ops.CALLBACK,
    CUSTOM_VJP, WITH_PULLBACK,
}  # fmt: skip


def check_operands(node: Node) -> None:
    op, inputs, params = node.op, node.inputs, node.params
    known = op in _PRIMITIVES or isinstance(op, ops.Elementwise) or (op.expand and not node.blocks)
    if not known:
        raise ValueError(f"a saved file cannot hold the operation {op.name!r}")
    fits = not op.elementwise or len({x.shape for x in (*inputs, *node.outputs)}) == 1
    if op is ops.select:
        fits &= len(inputs) == 3 and inputs[0].dtype == BOOL
    elif op is ops.bitcast:
        fits &= inputs[0].dtype.itemsize == node.output.dtype.itemsize
    elif op is ops.SIZE:
        fits = type(params["size"]) in (int, Expr)
    elif op is ops.CONCAT:
        fits = all(0 <= params["axis"] < x.rank for x in inputs)
    elif op is ops.CALLBACK:
        fits = not node.outputs
    elif op is ops.LOOP:
        index = node.blocks[0].inputs[0]
        kinds = [type(params[name]) for name in ("reverse", "exits")]
        fits = (index.dtype, index.shape, kinds) == (INT64, (), [bool, bool])
        fits &= type(params["count"]) in (int, Expr)
    elif op is CUSTOM_VJP:
        fits = all(alike(b.inputs, inputs) and alike(b.results, node.outputs) for b in node.blocks)
    elif op is WITH_PULLBACK:
        pullback = params["pullback"]
        fits = alike([*pullback.results, *pullback.inputs], inputs)
    elif op.name == "irfft":  # A back end's routine reads as much as the count implies.
        fits = _has_form(inputs, ["complex64", "complex128"], ["n"])
        fits = fits and inputs[0].shape[-1] == params["count"] // 2 + 1
    elif op.name == "sort_words":  # Only a part of `argsort`, which is never saved in parts.
        fits = False
    elif op.name in TRUSTED:
        fits = _has_form(inputs, *TRUSTED[op.name])
        for name, x in params.items():
            fits &= type(x) in ((int, Expr) if name in ("start", "count", "above") else (bool, str))
    expect(fits, f"a node of {op.name}")


def alike(these: Sequence[Value], those: Sequence[Value]) -> bool:
    return [(x.dtype, x.shape) for x in these] == [(x.dtype, x.shape) for x in those]


def _has_form(operands: Sequence[Value], dtypes: Sequence[str], forms: Sequence[str]) -> bool:
    first = operands[0]
    leading = first.shape[: first.rank - len(forms[0])]
    named: dict[str, Size] = {}
    for x, form in zip(operands, forms):
        own = [named.setdefault(name, n) for name, n in zip(form, x.shape[len(leading) :])]
        if x.shape != (*leading, *own) or len(own) != len(form):
            return False
        if form and x.dtype != (INT64 if form == "R" else first.dtype):
            return False
    return len(operands) == len(forms) and first.dtype.name in dtypes
