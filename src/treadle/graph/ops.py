"""Every primitive, and the functions that build nodes, under one name."""

from treadle.graph.build import (
    constant, emit,
)  # fmt: skip
from treadle.graph.compute import (
    COMBINERS, GATHER, MATMUL, REDUCE, SCATTER, UPDATE, gather, identity, matmul, reduce,
    scatter, update,
)  # fmt: skip
from treadle.graph.control import (
    COND, FOREVER, LOOP, NO_HINTS, SELDOM, Hints, carry_inputs, cond, cond_of, loop,
    loop_index, loop_outputs, varying_sizes,
)  # fmt: skip
from treadle.graph.draws import DRAW
from treadle.graph.effects import (
    CALLBACK, CHECK, LAPACK, REQUIRE, ROUTINE, Failure, callback, check, lapack, require, routine,
)  # fmt: skip
from treadle.graph.elementwise import (
    Elementwise, uniform, add, sub, mul, div, floordiv, mod, fmod, power, neg, absolute,
    maximum, minimum, eq, ne, lt, le, select, bit_and, bit_or, bit_xor, invert, shift_left,
    shift_right, cast, bitcast, copy, real, imag, make_complex, floor, ceil, trunc, rint,
    copysign, sqrt, cbrt, hypot, exp, exp2, expm1, log, log2, log10, log1p, sin, cos, tan, asin,
    acos, atan, atan2, sinh, cosh, tanh, asinh, acosh, atanh, erf, erfc, lgamma,
    mul_high, add_fits, sub_fits, mul_fits,
)  # fmt: skip
from treadle.graph.layout import (
    CONCAT, EMPTY, IOTA, RESHAPE, SIZE, VIEW, as_size, broadcast, concat, empty, full, iota,
    known, move_axis, narrow, offsets, pick, reshape, size_value, splat, splitting, transpose,
    unsplit, unview, view,
)  # fmt: skip
