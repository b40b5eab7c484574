"""Time the workloads and gradients on an NVIDIA GPU, against PyTorch, Inductor, JAX and cuDNN.

    make bench SUITE=gpu [ARGS="gru softmax"]

A name such as `gru_x256` runs so many sequences at once. Each figure is the median of a warm call,
with its inputs on the device, until its results are ready. `--device cpu` only tries the script:
Treadle then runs in its simulator, at tiny sizes.
"""

import argparse
import os
import statistics
import time
import traceback
from types import SimpleNamespace

import numpy as np
import optree
import torch
from array_api_compat import torch as torch_namespace
from engines import python_loops
from gradients import NAMES, loss_of
from workloads import WORKLOADS as SINGLE
from workloads import normal

import treadle as td

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave memory for the others.
# The dense workloads must fill a GPU. The recurrences keep their usual lengths.
SIZES = {"softmax": 65536, "layer_norm": 65536, "geglu": 32768, "swiglu_ffn": 8192}
SIZES |= {"attention": 2048, "matmul": 16384}


def batched(workload, count):
    """The same recurrence on many sequences, which lie along axis 1 as cuDNN has them."""

    def many(ops):
        def scan(step, start, xs):
            start = optree.tree_map(lambda x: ops.xp.broadcast_to(x, (count, *x.shape)) * 1, start)
            return ops.scan(ops.vmap(step), start, xs)

        def inputs(length):
            scales = np.linspace(0.5, 1, count).tolist()
            return [np.stack([x * scale for scale in scales], 1) for x in make(length)]

        run, make, size = workload(SimpleNamespace(**vars(ops) | {"scan": scan}))
        return run, inputs, size

    many.__name__ = workload.__name__
    return many


BATCHES = {"gru": 256, "selective_scan": 8, "kalman": 128}
WORKLOADS = SINGLE | {f"{name}_x{n}": batched(SINGLE[name], n) for name, n in BATCHES.items()}


def on(device, arrays):
    return [torch.from_numpy(x).to(device) for x in arrays]


def treadle(workload, gradient, inputs, device):
    ops = SimpleNamespace(xp=td, array=np.asarray, scan=td.scan, while_loop=td.while_loop)
    ops.vmap = td.vmap
    plain = workload(ops)[0]
    function = td.grad(loss_of(workload, ops)) if gradient else lambda xs: plain(*xs)
    backend = "cuda" if device == "cuda" else "cuda-simulator"
    compiled, given = td.jit(function, backend=backend, freeze=True), on(device, inputs)
    return lambda: compiled(given)


def eager(workload, gradient, inputs, device, prepare=lambda function: function):
    def zeros(*shape, **options):
        return torch.zeros(*shape, **options, device=device)

    def eye(*shape, **options):
        return torch.eye(*shape, **options, device=device)

    xp = SimpleNamespace(**vars(torch_namespace) | {"zeros": zeros, "eye": eye})
    ops = python_loops(xp, lambda x: torch.from_numpy(x).to(device))
    ops.vmap = torch.vmap
    scan = ops.scan  # Inductor compiles the step: unrolling a whole loop would take hours.
    ops.scan = lambda step, *args, **options: scan(prepare(step), *args, **options)
    given = [x.requires_grad_(gradient) for x in on(device, inputs)]
    if gradient:
        loss = loss_of(workload, ops)
        return lambda: torch.autograd.grad(loss(given), given)
    function = workload(ops)[0]
    function = prepare(function) if workload.__name__ in SIZES else function
    return lambda: function(*given)


def inductor(workload, gradient, inputs, device):
    torch._dynamo.reset()  # Past eight versions of one step, Dynamo would leave it to eager.
    return eager(workload, gradient, inputs, device, torch.compile)


def jax(workload, gradient, inputs, device):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    jnp, lax = jax.numpy, jax.lax
    ops = SimpleNamespace(xp=jnp, array=jnp.asarray, scan=lax.scan, while_loop=lax.while_loop)
    ops.vmap = jax.vmap
    plain = workload(ops)[0]
    compiled = jax.jit(jax.grad(loss_of(workload, ops)) if gradient else lambda xs: plain(*xs))
    given = [jax.device_put(x, jax.devices(device)[0]) for x in inputs]
    return lambda: jax.block_until_ready(compiled(given))


def cudnn(workload, gradient, inputs, device):
    """A layer of the same shape. Its weights are its own, so its results are not compared."""
    layer = {"gru": torch.nn.GRU, "lstm": torch.nn.LSTM}.get(workload.__name__)
    if layer is None:
        return None
    torch.backends.cudnn.allow_tf32 = False
    (xs,) = on(device, [normal(0, *inputs[0].shape)])
    module = layer(xs.shape[-1], xs.shape[-1], bias=False).to(device).requires_grad_(False)
    if gradient:
        return lambda: torch.autograd.grad(module(xs.requires_grad_())[0].square().sum(), xs)
    return lambda: module(xs)[0]


ENGINES = {engine.__name__: engine for engine in (eager, treadle, inductor, jax, cudnn)}


def flat(result):
    parts = result if isinstance(result, list | tuple) else [result]
    return np.concatenate([np.ravel(x.detach().cpu() if torch.is_tensor(x) else x) for x in parts])


def milliseconds(call, device):
    times, end = [], time.perf_counter() + 1
    while len(times) < 5 or (time.perf_counter() < end and len(times) < 200):
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def row(name, gradient, engines, device):
    workload = WORKLOADS[name]
    _, make, size = workload(python_loops(np, np.asarray))
    inputs = make(SIZES.get(name, size) if device == "cuda" else 4)
    want = flat(eager(workload, gradient, inputs, device)())
    for engine in engines:
        try:
            call = ENGINES[engine](workload, gradient, inputs, device)
            got = call and flat(call())
        except Exception:  # One engine's failure must not cost the rest of the table.
            traceback.print_exc()
            yield "failed"
            continue
        if call is None:
            yield "-"
            continue
        is_right = engine == "cudnn" or np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want)
        yield f"{milliseconds(call, device):.3f}" if is_right else "wrong"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    print(
        torch.cuda.get_device_name() if options.device == "cuda" else "No GPU: times mean nothing"
    )
    print("| ms |", " | ".join(options.engines), "|\n|---|" + "---:|" * len(options.engines))
    for name in options.names:
        for gradient in [False, True][: 1 + (WORKLOADS[name].__name__ in [*NAMES, "lstm"])]:
            cells = row(name, gradient, options.engines, options.device)
            print(f"| {name}{', gradient' * gradient} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
