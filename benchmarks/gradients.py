"""Time the gradient of half a workload's sum of squares, with respect to all its inputs."""

from types import SimpleNamespace

import numpy as np
import run
from engines import python_loops
from workloads import WORKLOADS, normal

NAMES = ["gru", "selective_scan", "kalman", "hmm", "oscillators"]


def loss_of(workload, ops):
    function = workload(ops)[0]
    return lambda inputs: 0.5 * ops.xp.sum(function(*inputs) ** 2)


def treadle(workload):
    import treadle as td

    ops = SimpleNamespace(xp=td, array=np.asarray, scan=td.scan)
    return td.jit(td.grad(loss_of(workload, ops)))


def jax(workload):
    import jax

    jax.config.update("jax_enable_x64", True)
    ops = SimpleNamespace(xp=jax.numpy, array=jax.numpy.asarray, scan=jax.lax.scan)
    compiled = jax.jit(jax.grad(loss_of(workload, ops)))
    return lambda inputs: jax.block_until_ready(compiled(inputs))


def torch(workload):
    import torch
    from array_api_compat import torch as xp

    loss = loss_of(workload, python_loops(xp, torch.from_numpy))

    def call(inputs):
        leaves = [torch.from_numpy(x).requires_grad_() for x in inputs]
        return torch.autograd.grad(loss(leaves), leaves)

    return call


def measure(workload, engine):
    """As in run.py; the check is a central difference in float64 along a random direction."""
    call, ops = engine(workload), python_loops(np, np.asarray)
    _, make_inputs, size = workload(ops)
    inputs, other, loss = make_inputs(size), make_inputs(size - 7), loss_of(workload, ops)
    first, got = run.timed(call, [inputs])
    steady, resized = run.steady(call, [inputs]), run.timed(call, [other])[0]
    steps = [normal(9 + k, *x.shape, scale=1e-7, dtype=np.float64) for k, x in enumerate(inputs)]
    up, down = (loss([x + sign * d for x, d in zip(inputs, steps)]) for sign in (1, -1))
    slope = sum(np.sum(np.asarray(g) * d) for g, d in zip(got, steps))
    if not abs(slope / ((up - down) / 2) - 1) < 2e-3:
        return {"failed": f"wrong gradient: {slope} against {(up - down) / 2}"}
    return {"run": steady, "first": first, "resized": resized}


if __name__ == "__main__":
    engines = {engine.__name__: engine for engine in (treadle, jax, torch)}
    run.main(__file__, {name: WORKLOADS[name] for name in NAMES}, engines, measure)
