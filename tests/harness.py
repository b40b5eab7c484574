"""Running a piece of loop IR over arrays, with no tracing or scheduling."""

import ctypes

import numpy as np

from treadle.backends.cpu.host.linker import Library
from treadle.backends.llvm.module import Module
from treadle.backends.llvm.target import host
from treadle.loops import code
from treadle.loops.ir import Type, verify_function


def mapped(build, dtype, arity=1, lanes=None):
    """A Python function that applies `build(*registers)` natively to arrays of one length."""
    dtype = np.dtype(dtype)
    lanes = lanes or host().machine.lanes(dtype)
    pointers = [Type(dtype, 1, True)] * (arity + 1)
    with code.function("run", *pointers, Type(np.dtype(np.int64))) as (function, parameters):
        out, *inputs, count = parameters
        with code.loop(0, count, lanes) as i:
            code.store(out + i, build(*(code.load(x + i, lanes) for x in inputs)))
    verify_function(function)
    library = Library.of(Module([function], host()))
    native = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * (arity + 2))

    def run(*arrays):
        size = len(arrays[0])
        padded = [np.resize(np.asarray(x, dtype), size + -size % lanes) for x in arrays]
        out = np.empty_like(padded[0])
        native(library.address("run"))(*(x.ctypes.data for x in (out, *padded)), len(out))
        return out[:size]

    return run
