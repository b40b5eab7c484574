"""Time a new process's first answer, with an empty disk cache and then with a warm one.

It also times the import, and compiles of longer and deeper functions.

python benchmarks/starting.py [--minilm]
"""

import linecache
import os
import subprocess
import sys
import tempfile
import time

import engines
import numpy as np
from workloads import WORKLOADS, normal

import treadle as td


def network():
    layers = [(normal(k, 64, 64, scale=0.1), normal(k, 64), normal(-k % 99, 64)) for k in range(40)]

    def forward(x):
        for w, b, gain in layers:
            h = np.tanh(x @ w + b)
            x = x + gain * (h - h.mean(-1, keepdims=True)) / (h.std(-1, keepdims=True) + 1e-5)
        return x

    return forward, normal(0, 8, 64)


def save_minilm(path):
    import torch
    from models import MODELS, load

    import treadle.torch

    name, tokens, size = MODELS["minilm_1x16"]
    x = torch.from_numpy(*tokens(size))
    sizes = {"x": {1: torch.export.Dim("length", max=512)}}
    td.save(path, treadle.torch.compile(load(name), (x,), dynamic_shapes=sizes, freeze=True), x)


def first_answer(case):
    """In this process, from the end of the imports."""
    if os.path.exists(case):
        start = time.perf_counter()
        function = td.load(case)
        function(**function._example())
    else:
        _, make_inputs, size = WORKLOADS[case](engines.python_loops(np, np.asarray))
        function, inputs = engines.treadle(WORKLOADS[case])[0], make_inputs(size)
        start = time.perf_counter()
        function(*inputs)
    return time.perf_counter() - start


def cold_and_warm(case):
    def in_own_process(folder):
        environment = os.environ | {"TREADLE_CACHE_DIR": folder}
        command = [sys.executable, __file__, "--one", case]
        return float(subprocess.check_output(command, env=environment))

    with tempfile.TemporaryDirectory() as folder:
        return in_own_process(folder), min(in_own_process(folder) for _ in range(2))


def import_time(module):
    script = f"import numpy, time; t = time.time(); import {module}; print(time.time() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))


def compile_time(depth, statements):
    lines = ["def f(x):", " s = 0.0"]
    lines += [" " * (k + 1) + f"for i{k} in range(len(x)):" for k in range(depth)]
    lines += [" " * (depth + 1) + f"s = s * 0.5 + x[i{k % depth}] * {k}" for k in range(statements)]
    text, file, space = "\n".join([*lines, " return s\n"]), f"<{depth} {statements}>", {}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), space)
    start = time.perf_counter()
    td.jit(space["f"])(np.ones(1))
    return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        cases = {"saved, 40 layers": f"{folder}/network"}
        td.save(cases["saved, 40 layers"], *network())
        if "--minilm" in sys.argv:
            save_minilm(cases.setdefault("saved MiniLM", f"{folder}/minilm"))
        print(f"{'':20} {'cold ms':>8} {'warm ms':>8} {'ratio':>6}")
        for name, case in (cases | {name: name for name in WORKLOADS}).items():
            cold, warm = cold_and_warm(case)
            print(f"{name:20} {cold * 1e3:8.0f} {warm * 1e3:8.0f} {cold / warm:6.1f}", flush=True)
        for module in ("treadle", "jax"):
            print(f"import {module:13} {import_time(module) * 1e3:8.0f}")
        os.environ["TREADLE_CACHE_DIR"] = folder
        compile_time(1, 1)
        for depth, statements in [(4, 1), (8, 1), (12, 1), (16, 1), (1, 100), (1, 200), (1, 400)]:
            seconds = compile_time(depth, statements)
            print(f"{depth:2} loops deep, {statements:3} statements {seconds * 1e3:8.0f}")


if __name__ == "__main__":
    print(first_answer(sys.argv[2])) if "--one" in sys.argv else main()
