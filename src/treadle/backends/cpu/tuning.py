"""The thresholds by which code is fitted to a processor. Work is counted as in `graph/cost.py`."""

# Threads
THREAD_WORK = 120_000  # The least work worth a thread: a few microseconds.
PIECE_WORK = 2_000_000  # The least that is worth handing to another thread once it has begun.
MOST_PIECES = 16  # Of each thread's part.

# Memory
STACK_BUFFER = 2048  # Arrays up to this many bytes go on the stack, and may end up in registers.
STACK_TOTAL = 96 << 10

# Loops
QUICK_TRIP = 200  # A trip of no more work than this is too quick to count by itself.
QUICK_STRETCH = 4096  # Fewer quick trips than this are left for an outer loop to count.
KERNEL_STRETCH = 2048  # The most trips of a kernel's loop that go uncounted.
TINY_NODES = 10  # A body of at most this many scalar nodes is unrolled,
UNROLL = 4  # this many times.
LONG_BODY = 40  # In a loop of more steps than this, each kernel is a function of its own.
