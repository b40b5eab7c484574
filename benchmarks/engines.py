"""Each engine turns a workload into `(call, convert)`: the function, and its input conversion.

An engine returns None for a workload that it has no sensible version of.
"""

import io
import os
from types import SimpleNamespace

import by_hand
import numpy as np

THREADS = len(os.sched_getaffinity(0))


def python_loops(xp, array):
    def scan(step, carry, xs, reverse=False):
        rows = list(zip(*xs)) if isinstance(xs, tuple) else list(xs)
        ys = []
        for row in reversed(rows) if reverse else rows:
            carry, y = step(carry, row)
            ys.append(y)
        return carry, xp.stack(ys[::-1] if reverse else ys)

    def while_loop(more, step, state):
        while more(state):
            state = step(state)
        return state

    return SimpleNamespace(xp=xp, array=array, scan=scan, while_loop=while_loop)


def numpy(workload):
    return workload(python_loops(np, np.asarray))[0], np.asarray


def treadle(workload, **options):
    import treadle as td

    ops = SimpleNamespace(xp=td, array=np.asarray, scan=td.scan, while_loop=td.while_loop)
    return td.jit(workload(ops)[0], **options), np.asarray


def jax(workload):
    import jax

    jax.config.update("jax_enable_x64", True)
    jnp, lax = jax.numpy, jax.lax
    ops = SimpleNamespace(xp=jnp, array=jnp.asarray, scan=lax.scan, while_loop=lax.while_loop)
    compiled = jax.jit(workload(ops)[0])
    return lambda *inputs: compiled(*inputs).block_until_ready(), jnp.asarray


def numba(workload):
    function = by_hand.for_numba(workload.__name__)
    return function and (function, np.asarray)


def torch(workload):
    import torch
    from array_api_compat import torch as xp

    torch.set_grad_enabled(False)
    fused = by_hand.for_torch(workload.__name__)
    return fused or workload(python_loops(xp, torch.from_numpy))[0], torch.from_numpy


def inductor(workload):
    import torch
    from array_api_compat import torch as xp
    from torch._higher_order_ops import scan, while_loop
    from torch.utils._pytree import tree_map

    def unaliased(step):  # PyTorch's loop operators refuse results that alias anything
        return lambda *args: tree_map(torch.clone, step(*args))

    torch.set_grad_enabled(False)
    torch._dynamo.config.capture_scalar_outputs = True
    ops = SimpleNamespace(
        xp=xp,
        array=torch.from_numpy,
        scan=lambda step, *args, **options: scan(unaliased(step), *args, **options),
        while_loop=lambda more, step, state: while_loop(
            lambda *s: more(s), unaliased(lambda *s: step(s)), state
        ),
    )
    return torch.compile(workload(ops)[0], fullgraph=True), torch.from_numpy


def onnx_session(module, inputs, free):
    """Export a module with the axes `free` dynamic, and return a call into ONNX Runtime."""
    import onnxruntime
    import torch

    file, names = io.BytesIO(), [f"x{i}" for i in range(len(inputs))]
    axes = {name: {k: f"{name}_{k}" for k in free if k < x.ndim} for name, x in zip(names, inputs)}
    torch.onnx.export(
        module.eval(),
        tuple(map(torch.from_numpy, inputs)),
        file,
        input_names=names,
        dynamic_axes=axes,
        opset_version=20,
        dynamo=False,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda *values: session.run(None, dict(zip(names, values)))[0]


def onnxruntime(workload):
    module = by_hand.for_torch(workload.__name__)
    _, inputs, size = workload(python_loops(np, np.asarray))
    example = inputs(size)
    return module and (onnx_session(module, example, range(example[0].ndim - 1)), np.asarray)


ENGINES = {e.__name__: e for e in (treadle, jax, numba, torch, inductor, onnxruntime, numpy)}
ENGINES["treadle-frozen"] = lambda workload: treadle(workload, freeze=True)
