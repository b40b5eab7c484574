"""The int64 words of device memory through which one call's kernels reach each other and the host.

They start as zeros. Every kernel takes their address, and then its launch's serial number.
"""

from typing import NamedTuple

FAILED_IN = 0  # The serial number of the launch that failed. Later ones do nothing.
SITE = 1  # Which check it was,
DETAILS = 2  # and the bits of its details.
MOST_DETAILS = 8
URGENCY = 10  # Higher for an earlier trip's failure, which replaces a later one's.
LOCK = 11
ARRIVED = 12  # Counts the blocks that have reached a barrier of the grid.
CELLS = 16  # From here on: the scalars that outlive a kernel.

# The host's code calls Python with these in place of a site's number. Their words are:
LAUNCH = -2  # the kernel's number, the blocks, and the kernel's other arguments;
FETCH = -3  # a cell's position, which Python replaces by its contents;
FAIL = -4  # a check's site, and the bits of its details;
MULTIPLY = -5  # the launch's number, and a `Gemm`.


class Gemm(NamedTuple):
    """`c = a @ b` for a batch of column-major matrices, which are `apart` by so many elements."""

    itemsize: int
    a_is_flipped: int
    b_is_flipped: int
    m: int
    n: int
    k: int
    batch: int
    a: int
    a_stride: int
    a_apart: int
    b: int
    b_stride: int
    b_apart: int
    c: int
    c_stride: int
    c_apart: int
