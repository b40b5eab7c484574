"""Treadle compiles NumPy code, with its loops and branches, to one native function."""

from numpy import (
    bool, complex64, complex128, e, float16, float32, float64, inf, int8, int16, int32, int64, nan,
    newaxis, pi, uint8, uint16, uint32, uint64,
)  # fmt: skip

from treadle import library, linalg, nn
from treadle.cpu.threads import get_num_threads, set_num_threads
from treadle.errors import (
    CheckError, FormatError, ShapeError, TraceError, TreadleError, UnsupportedError,
)  # fmt: skip
from treadle.library.contraction import einsum
from treadle.library.creation import (
    arange, array, asanyarray, asarray, asarray_chkfinite, ascontiguousarray, asfortranarray, copy,
    copyto, empty, empty_like, eye, from_dlpack, fromiter, full, full_like, identity, ones,
    ones_like, tri, zeros, zeros_like,
)  # fmt: skip
from treadle.library.elementwise import (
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
from treadle.library.grids import (
    fromfunction, geomspace, indices, ix_, linspace, logspace, meshgrid, ravel_multi_index,
    unravel_index,
)  # fmt: skip
from treadle.library.joining import (
    append, array_split, block, column_stack, delete, dsplit, dstack, hsplit, hstack, insert,
    repeat, resize, roll, split, tile, trim_zeros, unstack, vsplit, vstack,
)  # fmt: skip
from treadle.library.matrices import (
    diag, diag_indices, diag_indices_from, diagflat, diagonal, fill_diagonal, mask_indices, trace,
    tril, tril_indices, tril_indices_from, triu, triu_indices, triu_indices_from,
)  # fmt: skip
from treadle.library.padding import pad
from treadle.library.pointwise import (
    allclose, angle, around, array_equal, array_equiv, fix, i0, imag, isclose, iscomplex, isneginf,
    isposinf, isreal, nan_to_num, piecewise, real, round, select, sinc,
)  # fmt: skip
from treadle.library.products import (
    cross, dot, inner, kron, matmul, matvec, outer, tensordot, vdot, vecdot, vecmat,
)  # fmt: skip
from treadle.library.reductions import (
    all, amax, amin, any, argmax, argmin, count_nonzero, cumprod, cumsum, cumulative_prod,
    cumulative_sum, max, mean, min, prod, ptp, std, sum, var,
)  # fmt: skip
from treadle.library.searching import argwhere, digitize, flatnonzero, nonzero, searchsorted
from treadle.library.shapes import (
    atleast_1d, atleast_2d, atleast_3d, broadcast_arrays, broadcast_shapes, broadcast_to, concat,
    concatenate, expand_dims, flip, fliplr, flipud, matrix_transpose, moveaxis, ndim, permute_dims,
    ravel, reshape, rollaxis, rot90, shape, size, sliding_window_view, squeeze, stack, swapaxes,
    transpose,
)  # fmt: skip
from treadle.library.signals import (
    bartlett, blackman, convolve, correlate, diff, ediff1d, gradient, hamming, hanning, interp,
    kaiser, trapezoid, unwrap,
)  # fmt: skip
from treadle.library.sorting import argpartition, argsort, lexsort, partition, sort, sort_complex
from treadle.library.taking import (
    choose, compress, extract, indexed_add, indexed_put, place, put, put_along_axis, putmask, take,
    take_along_axis,
)  # fmt: skip
from treadle.runtime.compiled import jit
from treadle.runtime.saving import load, save
from treadle.tracing.control import associative_scan, cond, fori_loop, map, scan, switch, while_loop
from treadle.tracing.effects import check, hook, hooks

__all__ = [
    "CheckError", "FormatError", "ShapeError", "TraceError", "TreadleError", "UnsupportedError",
    "abs", "absolute", "acos", "acosh", "add", "all", "allclose", "amax", "amin", "angle", "any",
    "append", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "argmax", "argmin", "argpartition", "argsort", "argwhere", "around", "array", "array_equal",
    "array_equiv", "array_split", "asanyarray", "asarray", "asarray_chkfinite", "ascontiguousarray",
    "asfortranarray", "asin", "asinh", "associative_scan", "astype", "atan", "atan2", "atanh",
    "atleast_1d", "atleast_2d", "atleast_3d", "bartlett", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "blackman", "block", "bool", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "cbrt",
    "ceil", "check", "choose", "clip", "column_stack", "complex64", "complex128", "compress",
    "concat", "concatenate", "cond", "conj", "conjugate", "convolve", "copy", "copysign", "copyto",
    "correlate", "cos", "cosh", "count_nonzero", "cross", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "deg2rad", "degrees", "delete", "diag", "diag_indices", "diag_indices_from",
    "diagflat", "diagonal", "diff", "digitize", "divide", "divmod", "dot", "dsplit", "dstack", "e",
    "ediff1d", "einsum", "empty", "empty_like", "equal", "exp", "exp2", "expand_dims", "expm1",
    "extract", "eye", "fabs", "fill_diagonal", "fix", "flatnonzero", "flip", "fliplr", "flipud",
    "float16", "float32", "float64", "float_power", "floor", "floor_divide", "fmax", "fmin", "fmod",
    "fori_loop", "from_dlpack", "fromfunction", "fromiter", "full", "full_like", "geomspace",
    "gradient", "greater", "greater_equal", "hamming", "hanning", "heaviside", "hook", "hooks",
    "hsplit", "hstack", "hypot", "i0", "identity", "imag", "indexed_add", "indexed_put", "indices",
    "inf", "inner", "insert", "int8", "int16", "int32", "int64", "interp", "invert", "isclose",
    "iscomplex", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal", "ix_", "jit",
    "kaiser", "kron", "left_shift", "less", "less_equal", "lexsort", "linalg", "linspace", "load",
    "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2", "logical_and", "logical_not",
    "logical_or", "logical_xor", "logspace", "map", "mask_indices", "matmul", "matrix_transpose",
    "matvec", "max", "maximum", "mean", "meshgrid", "min", "minimum", "mod", "moveaxis", "multiply",
    "nan", "nan_to_num", "ndim", "negative", "newaxis", "nn", "nonzero", "not_equal", "ones",
    "ones_like", "outer", "pad", "partition", "permute_dims", "pi", "piecewise", "place",
    "positive", "pow", "power", "prod", "ptp", "put", "put_along_axis", "putmask", "rad2deg",
    "radians", "ravel", "ravel_multi_index", "real", "reciprocal", "remainder", "repeat", "reshape",
    "resize", "right_shift", "rint", "roll", "rollaxis", "rot90", "round", "save", "scan",
    "searchsorted", "select", "shape", "sign", "sin", "sinc", "sinh", "size", "sliding_window_view",
    "sort", "sort_complex", "split", "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum",
    "swapaxes", "switch", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "trace",
    "transpose", "trapezoid", "tri", "tril", "tril_indices", "tril_indices_from", "trim_zeros",
    "triu", "triu_indices", "triu_indices_from", "true_divide", "trunc", "uint8", "uint16",
    "uint32", "uint64", "unravel_index", "unstack", "unwrap", "var", "vdot", "vecdot", "vecmat",
    "vsplit", "vstack", "where", "while_loop", "zeros", "zeros_like",
]  # fmt: skip
