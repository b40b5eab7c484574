"""GPT-2's time for each token, beside the time that reading its weights once must take."""

import runpy
import timeit
from pathlib import Path

import numpy as np

import treadle as td

GPT2 = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "gpt2.py"))["GPT2"]


def least(function):
    return min(timeit.repeat(function, number=1, repeat=3))


def main():
    model, prompt = GPT2.from_hub(), np.array([464, 13325, 2376, 296, 287, 262, 3939, 373])
    unread = ("wpe.weight", ".attn.bias")  # One row of the first, and the second is a mask.
    size = sum(w.nbytes for name, w in model.weights.items() if not name.endswith(unread))
    tokens = len(model.generate(prompt, 41)) - 1
    # The bound is the quicker of two ways to stream as many bytes: BLAS's, and a plain sum.
    matrix, total = np.ones((size // 4096, 1024), np.float32), td.jit(np.sum)
    streams, steps = [], []
    for _ in range(3):
        steps.append(least(lambda: model.generate(prompt, 41)))
        steps[-1] = (steps[-1] - least(lambda: model.generate(prompt, 1))) / tokens
        streams += [least(lambda: total(matrix)), least(lambda: matrix @ matrix[0])]
    stream, step = min(streams), min(steps)
    print(f"{size / 1e6:.0f} MB of weights, and memory gives {size / stream / 1e9:.1f} GB/s")
    print(f"{step * 1e3:.1f} ms a token, which is {stream / step:.0%} of the bound")


if __name__ == "__main__":
    main()
