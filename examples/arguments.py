"""A kernel is called as any Python function is: in any order, by keyword, with outputs passed in.

python examples/arguments.py
"""

import numpy as np

import treadle as td


@td.jit
def split_signs(positive, x, *, negative, gain=1.0):
    """Writes to two of its arguments, and returns how many elements were positive."""
    for r in td.tiles(len(x), 256):
        positive[r] = gain * td.maximum(x[r], 0)
        td.minimum(gain * x[r], 0, out=negative[r])
    return td.sum(x > 0)


def run(kernel, x):
    count = kernel(np.empty_like(x), x, negative=np.empty_like(x))
    positive, negative = np.empty((2, len(x)))
    # The outputs may be any views that do not overlap.
    kernel(gain=2.0, negative=negative[::-1], x=x, positive=positive)
    return count, positive, negative


if __name__ == "__main__":
    print(*run(split_signs, np.linspace(-1, 1, 5)), sep="\n")
    print("compiles:", split_signs.compile_count)
