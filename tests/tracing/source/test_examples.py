"""Each example's kernels give what independent NumPy and SciPy code gives."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import scipy.special
from support import assert_same

EXAMPLES = Path(__file__).parents[3] / "examples"


def silu(x):
    return x * scipy.special.expit(x)


def gelu(x):
    return x * scipy.special.expit(1.5957691216 * (x + 0.044715 * x**3))


def feed_forward(x, up, down, gate, activation):
    if activation == "swiglu":
        return (silu(x @ gate) * (x @ up)) @ down
    return (gelu(x @ up) if activation == "gelu" else (x @ up).clip(0)) @ down


def attention(q, k, v, causal=False):
    scores = q @ k.mT / 4
    mask = np.tri(*scores.shape[1:], dtype=bool) | (not causal)
    return scipy.special.softmax(np.where(mask, scores, -np.inf), axis=-1) @ v


def mean_pool(x, lengths):
    kept = np.arange(x.shape[1]) < lengths[:, None]
    return (x * kept[..., None]).sum(axis=1) / lengths.clip(1)[:, None]


def limit_blocks(x, limit):
    blocks = np.split(x, range(32, len(x), 32))
    return np.vstack([block * min(1, limit / np.abs(block).max()) for block in blocks])


def leaky_sums(x, decay):
    return np.stack([scipy.signal.lfilter([1], [1, -d], c) for d, c in zip(decay, x.T)], axis=1)


REFERENCES = {
    "silu": silu,
    "gelu": gelu,
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu(gate) * up,
    "softmax": lambda x: scipy.special.softmax(x, axis=-1),
    "layer_norm": lambda x, g, b: ((x.T - x.mean(1)) / np.sqrt(x.var(1) + 1e-5)).T * g + b,
    "rms_norm": lambda x, g: (x.T / np.sqrt((x * x).mean(1) + 1e-6)).T * g,
    "matmul": np.matmul,
    "feed_forward": feed_forward,
    "attention": attention,
    "mean_pool": mean_pool,
    "scale": lambda x, rectify: 2 * (x.clip(0) if rectify else x),
    "limit_blocks": limit_blocks,
    "column_means": lambda x: x.mean(axis=0),
    "leaky_sums": leaky_sums,
    "largest_eigenvalue": lambda matrix: np.linalg.eigvals(matrix).real.max(),
}
KERNELS = "activations softmax norms matmul feed_forward attention dynamic_shapes conditions"


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.parametrize("name", [*KERNELS.split(), "nested_loops"])
def test_kernels(name):
    for function, *args in load(name)["cases"]():
        want = REFERENCES[function.__name__](*args)
        tolerance = 1e-9 if want.dtype == np.float64 else None
        assert_same(function(*args), want, tolerance)
        assert_same(function.__wrapped__(*args), want, tolerance)  # Undecorated, it is NumPy.
        assert "run in order" not in str(function.explain(*args))
    assert name != "dynamic_shapes" or function.compile_count == 1


def test_loops():
    for function, *args in load("loops")["cases"]():
        assert_same(function(*args), function.__wrapped__(*args))


def test_arguments():
    example, x = load("arguments"), np.linspace(-1, 1, 601)
    want = np.int64(300), 2 * x.clip(0), 2 * x.clip(None, 0)[::-1]
    assert_same(example["run"](example["split_signs"], x), want)


def test_writing_in_place_saves_the_memory_of_a_copy():
    example, cache, row = load("in_place"), np.zeros((2, 3, 4)), np.arange(4.0)
    want = cache.copy()
    want[:, 1] = row, -row
    assert_same(example["appended"](cache, 1, row, -row), want)
    example["append"](cache, 1, row, -row)
    assert_same(cache, want)
    text = subprocess.check_output(
        [sys.executable, EXAMPLES / "in_place.py"], text=True, timeout=120
    )
    copying, in_place = map(int, re.findall(r"(\d+) MB more", text))
    assert copying > 48 and in_place < 8


def test_the_guide_lists_every_example():
    listed = set(re.findall(r"\]\((\w+\.py)\)", (EXAMPLES / "README.md").read_text()))
    assert listed == {path.name for path in EXAMPLES.glob("*.py")}
