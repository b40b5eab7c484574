"""Treadle compiles NumPy code, with its loops and branches, to one native function."""

import importlib
from typing import TYPE_CHECKING

from numpy import (
    bool, complex64, complex128, e, float16, float32, float64, inf, int8, int16, int32, int64, nan,
    newaxis, pi, uint8, uint16, uint32, uint64,
)  # fmt: skip

from treadle.runtime.collector import lasting_objects as _lasting_objects

with _lasting_objects():  # These import nearly all the rest.
    from treadle import fft, library, linalg, nn, random
    from treadle.runtime.compiled import jit
    from treadle.api.transformations import (
        grad, hessian, jacfwd, jacobian, jacrev, jvp, value_and_grad, vjp,
    )  # fmt: skip

    # Every first call needs these, and a server would rather wait for them before it takes one.
    from treadle.backends.llvm.target import host as _host
    from treadle.tracing.source import runtime as _runtime

    _host()

from treadle.backends.cpu.host.threads import get_num_threads, set_num_threads
from treadle.tracing.dispatch import TORCH as _TORCH
from treadle.errors import (
    CheckError, FormatError, ShapeError, TraceError, TreadleError, UnsupportedError,
)  # fmt: skip
from treadle.library.elements.bits import (
    bitwise_count, frexp, gcd, lcm, ldexp, modf, nextafter, packbits, signbit, spacing, unpackbits,
)  # fmt: skip
from treadle.library.algebra.contraction import einsum
from treadle.library.creating.creation import (
    arange, array, asanyarray, asarray, asarray_chkfinite, ascontiguousarray, asfortranarray, copy,
    copyto, empty, empty_like, eye, from_dlpack, fromiter, full, full_like, identity, ones,
    ones_like, tri, zeros, zeros_like,
)  # fmt: skip
from treadle.library.ndarray.datatypes import (
    __array_api_version__, __array_namespace_info__, can_cast, common_type, finfo, iinfo,
    iscomplexobj, isdtype, isrealobj, isscalar, iterable, result_type,
)  # fmt: skip
from treadle.library.elements.elementwise import (
    abs, absolute, acos, acosh, add, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh,
    asin, asinh, astype, atan, atan2, atanh, bitwise_and, bitwise_invert, bitwise_left_shift,
    bitwise_not, bitwise_or, bitwise_right_shift, bitwise_xor, cbrt, ceil, clip, conj, conjugate,
    copysign, cos, cosh, deg2rad, degrees, divide, divmod, equal, exp, exp2, expm1, fabs,
    float_power, floor, floor_divide, fmax, fmin, fmod, greater, greater_equal, heaviside, hypot,
    invert, isfinite, isinf, isnan, left_shift, less, less_equal, log, log1p, log2, log10,
    logaddexp, logaddexp2, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, mod,
    multiply, negative, not_equal, positive, pow, power, rad2deg, radians, reciprocal, remainder,
    right_shift, rint, sign, sin, sinh, sqrt, square, subtract, tan, tanh, true_divide, trunc,
    where,
)  # fmt: skip
from treadle.library.elements.functional import apply_along_axis, apply_over_axes
from treadle.library.creating.grids import (
    fromfunction, geomspace, indices, ix_, linspace, logspace, meshgrid, ravel_multi_index,
    unravel_index,
)  # fmt: skip
from treadle.library.summaries.histograms import (
    bincount, histogram, histogram2d, histogram_bin_edges, histogramdd,
)  # fmt: skip
from treadle.library.creating.index_tricks import c_, mgrid, ogrid, r_
from treadle.library.arranging.joining import (
    append, array_split, block, column_stack, delete, dsplit, dstack, hsplit, hstack, insert,
    repeat, resize, roll, split, tile, trim_zeros, unstack, vsplit, vstack,
)  # fmt: skip
from treadle.library.arranging.matrices import (
    diag, diag_indices, diag_indices_from, diagflat, diagonal, fill_diagonal, mask_indices, trace,
    tril, tril_indices, tril_indices_from, triu, triu_indices, triu_indices_from,
)  # fmt: skip
from treadle.library.summaries.nans import (
    nanargmax, nanargmin, nancumprod, nancumsum, nanmax, nanmean, nanmin, nanprod, nanstd, nansum,
    nanvar,
)  # fmt: skip
from treadle.library.arranging.padding import pad
from treadle.library.elements.pointwise import (
    allclose, angle, around, array_equal, array_equiv, fix, i0, isclose, iscomplex, isneginf,
    isposinf, isreal, nan_to_num, piecewise, round, select, sinc,
)  # fmt: skip
from treadle.library.algebra.polynomials import (
    poly, polyadd, polyder, polydiv, polyfit, polyint, polymul, polysub, polyval, vander,
)  # fmt: skip
from treadle.library.algebra.products import (
    cross, dot, inner, kron, matmul, matvec, outer, tensordot, vdot, vecdot, vecmat,
)  # fmt: skip
from treadle.library.summaries.quantiles import (
    median, nanmedian, nanpercentile, nanquantile, percentile, quantile,
)  # fmt: skip
from treadle.library.summaries.reductions import (
    all, amax, amin, any, argmax, argmin, count_nonzero, cumprod, cumsum, cumulative_prod,
    cumulative_sum, max, mean, min, prod, ptp, std, sum, var,
)  # fmt: skip
from treadle.library.ndarray.memory import may_share_memory, require
from treadle.library.ndarray.reinterpreting import imag, real
from treadle.library.order.searching import argwhere, digitize, flatnonzero, nonzero, searchsorted
from treadle.library.order.sets import (
    intersect1d, isin, setdiff1d, setxor1d, union1d, unique, unique_all, unique_counts,
    unique_inverse, unique_values,
)  # fmt: skip
from treadle.library.arranging.shapes import (
    atleast_1d, atleast_2d, atleast_3d, broadcast_arrays, broadcast_shapes, broadcast_to, concat,
    concatenate, expand_dims, flip, fliplr, flipud, matrix_transpose, moveaxis, ndim, permute_dims,
    ravel, reshape, rollaxis, rot90, shape, size, sliding_window_view, squeeze, stack, swapaxes,
    transpose,
)  # fmt: skip
from treadle.library.algebra.signals import (
    bartlett, blackman, convolve, correlate, diff, ediff1d, gradient, hamming, hanning, interp,
    kaiser, trapezoid, unwrap,
)  # fmt: skip
from treadle.library.order.sorting import (
    argpartition,
    argsort,
    lexsort,
    partition,
    sort,
    sort_complex,
)
from treadle.library.special import erf, rsqrt
from treadle.library.summaries.statistics import average, corrcoef, cov
from treadle.library.arranging.taking import (
    choose, compress, extract, indexed_add, indexed_put, place, put, put_along_axis, putmask, take,
    take_along_axis,
)  # fmt: skip
from treadle.api.custom_rules import custom_vjp, stop_gradient
from treadle.api.quantizing import quantize
from treadle.api.rewrites import rewrite
from treadle.api.vectorising import vmap
from treadle.api.control import associative_scan, cond, fori_loop, map, scan, switch, while_loop
from treadle.tracing.effects import callback, check, hook, hooks
from treadle.tracing.tiles import steps, tiles

__all__ = [
    "CheckError", "FormatError", "ShapeError", "TraceError", "TreadleError", "UnsupportedError",
    "abs", "absolute", "acos", "acosh", "add", "all", "allclose", "amax", "amin", "angle", "any",
    "append", "apply_along_axis", "apply_over_axes", "arange", "arccos", "arccosh", "arcsin",
    "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argpartition", "argsort",
    "argwhere", "around", "array", "array_equal", "array_equiv", "array_split", "asanyarray",
    "asarray", "asarray_chkfinite", "ascontiguousarray", "asfortranarray", "asin", "asinh",
    "associative_scan", "astype", "atan", "atan2", "atanh", "atleast_1d", "atleast_2d",
    "atleast_3d", "average", "bartlett", "bincount", "bitwise_and", "bitwise_count",
    "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "blackman", "block", "bool", "broadcast_arrays", "broadcast_shapes",
    "broadcast_to", "c_", "callback", "can_cast", "cbrt", "ceil", "check", "choose", "clip",
    "column_stack", "common_type", "complex64", "complex128", "compress", "concat", "concatenate",
    "cond", "conj", "conjugate", "convolve", "copy", "copysign", "copyto", "corrcoef", "correlate",
    "cos", "cosh", "count_nonzero", "cov", "cross", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "custom_vjp", "deg2rad", "degrees", "delete", "diag", "diag_indices",
    "diag_indices_from", "diagflat", "diagonal", "diff", "digitize", "divide", "divmod", "dot",
    "dsplit", "dstack", "e", "ediff1d", "einsum", "empty", "empty_like", "equal", "erf", "exp",
    "exp2", "expand_dims", "expm1", "export", "extract", "eye", "fabs", "fft", "fill_diagonal",
    "finfo", "fix", "flatnonzero", "flip", "fliplr", "flipud", "float16", "float32", "float64",
    "float_power", "floor", "floor_divide", "fmax", "fmin", "fmod", "fori_loop", "frexp",
    "from_dlpack", "fromfunction", "fromiter", "full", "full_like", "gcd", "geomspace",
    "get_num_threads", "grad", "gradient", "greater", "greater_equal", "hamming", "hanning",
    "heaviside", "hessian", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd",
    "hook", "hooks", "hsplit", "hstack", "hypot", "i0", "identity", "iinfo", "imag", "indexed_add",
    "indexed_put", "indices", "inf", "inner", "insert", "int8", "int16", "int32", "int64", "interp",
    "intersect1d", "invert", "isclose", "iscomplex", "iscomplexobj", "isdtype", "isfinite", "isin",
    "isinf", "isnan", "isneginf", "isposinf", "isreal", "isrealobj", "isscalar", "iterable", "ix_",
    "jacfwd", "jacobian", "jacrev", "jit", "jvp", "kaiser", "kron", "lcm", "ldexp", "left_shift",
    "less", "less_equal", "lexsort", "linalg", "linspace", "load", "log", "log1p", "log2", "log10",
    "logaddexp", "logaddexp2", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logspace", "map", "mask_indices", "matmul", "matrix_transpose", "matvec", "max", "maximum",
    "may_share_memory",
    "mean", "median", "meshgrid", "mgrid", "min", "minimum", "mod", "modf", "moveaxis", "multiply",
    "nan", "nan_to_num", "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean",
    "nanmedian", "nanmin", "nanpercentile", "nanprod", "nanquantile", "nanstd", "nansum", "nanvar",
    "ndim", "negative", "newaxis", "nextafter", "nn", "nonzero", "not_equal", "ogrid", "ones",
    "ones_like", "outer", "packbits", "pad", "partition", "percentile", "permute_dims", "pi",
    "piecewise", "place", "poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul",
    "polysub", "polyval", "positive", "pow", "power", "prod", "ptp", "put", "put_along_axis",
    "putmask", "quantile", "quantize", "r_", "rad2deg", "radians", "random", "ravel",
    "ravel_multi_index", "real", "reciprocal", "remainder", "repeat", "require", "reshape",
    "resize", "result_type", "rewrite", "right_shift", "rint", "roll", "rollaxis", "rot90", "round",
    "rsqrt", "save", "scan",
    "searchsorted", "select", "set_num_threads", "setdiff1d", "setxor1d", "shape", "sign",
    "signbit", "sin", "sinc", "sinh", "size", "sliding_window_view", "sort", "sort_complex",
    "spacing", "split", "sqrt", "square", "squeeze", "stack", "std", "steps", "stop_gradient",
    "subtract", "sum", "swapaxes", "switch", "take", "take_along_axis", "tan", "tanh", "tensordot",
    "tile", "tiles", "trace", "transpose", "trapezoid", "tri", "tril", "tril_indices",
    "tril_indices_from", "trim_zeros", "triu", "triu_indices", "triu_indices_from", "true_divide",
    "trunc", "uint8", "uint16", "uint32", "uint64", "union1d", "unique", "unique_all",
    "unique_counts", "unique_inverse", "unique_values", "unpackbits", "unravel_index", "unstack",
    "unwrap", "value_and_grad", "vander", "var", "vdot", "vecdot", "vecmat", "vjp", "vmap",
    "vsplit", "vstack", "where", "while_loop", "zeros", "zeros_like",
]  # fmt: skip

_TORCH.when_imported("torch", lambda: importlib.import_module("treadle.torch._source"))

_LAZY = {"bfloat16": "ml_dtypes", **dict.fromkeys(["load", "save"], "treadle.saving.functions")}
_LAZY["export"] = "treadle.saving.export"

if TYPE_CHECKING:
    from ml_dtypes import bfloat16 as bfloat16

    from treadle.saving.export import export
    from treadle.saving.functions import load, save
else:

    def __getattr__(name):
        """These cost imports of their own, so they are fetched when first asked for."""
        if name not in _LAZY:
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "bfloat16"]
