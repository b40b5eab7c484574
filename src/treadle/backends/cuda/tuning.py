"""The thresholds by which code is fitted to a GPU. They are estimates: none has been measured."""

# Launches
WARP = 32
BLOCK = 256  # Threads.
SPARSE_BLOCK = 64  # The same where each has a loop of its own, so that more processors take part.
MOST_BLOCKS = 4096
DEVICE_THREADS = 1 << 16  # About as many as keep a device busy.
ONE_BLOCK = 2048  # A nest of no more elements gets one block, and so can share a launch.

# The widest step, in elements, that a loop gives to a thread, a warp and a block:
WIDEST_ALONE = (8, 256, 1 << 16)  # if there are few such loops at once,
WIDEST_AMONG_MANY = (32, 1024, 1 << 22)  # and if there are
MANY = 128  # this many.

# Memory
PRIVATE_BYTES = 256  # A thread's array up to this size is local, and may end up in registers.
SHARED_BYTES = 48 << 10  # What a block may declare, on any device.
WORKSPACE_BYTES = 256 << 20  # A launch whose temporaries would take more gets fewer blocks.

# Code
UNROLLED_OPERATIONS = 1500
NARROW_SUM = 64  # A thread adds up any more float32 terms in float64,
NARROW_DOT = 512  # or any more than this if they are products.
LARGE_PRODUCT = 1 << 24  # With so many multiplications, one outside a loop goes to cuBLAS.
TILE = 32  # The side of the tiles of a matrix product.
TILE_BYTES = 2 * TILE * (TILE + 1) * 8
