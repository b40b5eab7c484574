"""The benchmarks' programs and the examples' tile kernels. `make test-cuda` runs them all."""

import copy
import importlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gpus import BACKEND, EVERYTHING, HAS_GPU, spilled_bytes
from support import assert_same

import treadle as td

ROOT = Path(__file__).parents[3]
WORKLOADS = runpy.run_path(str(ROOT / "benchmarks" / "workloads.py"))["WORKLOADS"]
GRADIENTS = ["gru", "selective_scan", "kalman", "hmm", "oscillators"]
TEXTS = {path.stem: path.read_text() for path in sorted(ROOT.glob("examples/*.py"))}
EXAMPLES = [name for name, text in TEXTS.items() if "td.tiles" in text and "def cases" in text]
SIZES = {"softmax": 70, "layer_norm": 70, "swiglu_ffn": 17, "attention": 33, "matmul": 17}
SIZES |= {"lstm": 2, "conjugate_gradient": 300}
OURS = SimpleNamespace(xp=td, array=np.asarray, scan=td.scan, while_loop=td.while_loop)


@pytest.fixture
def numpys(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("engines").python_loops(np, np.asarray)


@pytest.mark.parametrize("name", WORKLOADS if EVERYTHING else ["selective_scan", "softmax"])
def test_a_workload_agrees_with_numpy_and_does_not_spill(name, numpys, tmp_path):
    plain, make, full = WORKLOADS[name](numpys)
    inputs = make(full if HAS_GPU else SIZES.get(name, 5))
    compiled = td.jit(WORKLOADS[name](OURS)[0], backend=BACKEND)
    assert_same(compiled(*inputs), plain(*inputs), 1e-3 if HAS_GPU else 1e-5)
    report = compiled.explain(*make(full))
    assert not any("the host controls" in note for note in report.notes)
    assert spilled_bytes(report.ptx, tmp_path) == 0


@pytest.mark.parametrize("name", GRADIENTS if EVERYTHING else ["hmm"])
def test_a_gradient_agrees_with_differences_and_does_not_spill(name, numpys, tmp_path):
    function, (plain, make, _) = WORKLOADS[name](OURS)[0], WORKLOADS[name](numpys)
    compiled = td.jit(td.grad(lambda xs: 0.5 * td.sum(function(*xs) ** 2)), backend=BACKEND)
    inputs, rng = make(5), np.random.default_rng(0)
    steps = [1e-7 * rng.standard_normal(x.shape) for x in inputs]
    up, down = (plain(*(x + sign * d for x, d in zip(inputs, steps))) for sign in (1, -1))
    slope = sum(np.sum(g * d) for g, d in zip(compiled(inputs), steps))
    assert slope == pytest.approx(np.sum(up**2 - down**2) / 4, rel=1e-3)
    report = compiled.explain(inputs)
    assert not any("the host controls" in note for note in report.notes)
    assert spilled_bytes(report.ptx, tmp_path) == 0


@pytest.mark.parametrize("name", EXAMPLES if EVERYTHING else ["softmax"])
def test_a_tile_kernel_agrees_with_numpy_and_assembles(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    for kernel, *args in runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["cases"]():
        compiled = td.jit(kernel.__wrapped__, shapes=kernel._shapes, backend=BACKEND)
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_same(compiled(*ours), kernel.__wrapped__(*theirs), 1e-4)
        spilled_bytes(compiled.explain(*args).ptx, tmp_path)
