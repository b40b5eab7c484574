"""The block of int64 words that each thread of a call works with. Generated code gets it first."""

THREADS = 0  # How many threads a task started from here may use.
STRIDE = 1  # The words from one block to the next.
PART = 2  # This block's position.
ROOT = 3  # The address of block 0.
FUEL = 4  # Work left before the next poll.
POLLED = 5  # When Python was last asked about signals, in milliseconds.
HELD = 6  # Bytes in this block's slots.

# In block 0 alone:
HANDLER = 7  # The Python function behind failures and callbacks.
STOP = 8  # Set to make the other threads give up.
CALLER = 9  # The calling thread, which alone can see signals.
POOL = 10  # The address of the thread pool.
ARGUMENTS = 11  # The address of room for the call's arguments.
SWOLLEN = 12  # Added to the status: 0, or TOO_LARGE_TO_KEEP.

NEXT_PIECE = 16  # In each block, and alone in its cache line: the first that nobody has claimed.
SLOTS = 32  # From here on, each heap slot's address and capacity.

FAILED = 1  # Statuses. The handler, or Python's error indicator, holds the exception.
OUT_OF_MEMORY = 2
TOO_LARGE_TO_KEEP = 4  # No failure, but the slots hold more than KEPT_BYTES and should be freed.
KEPT_BYTES = 256 << 20
PAGE = 4096  # A slot's memory was allocated at the multiple of this below its address.
