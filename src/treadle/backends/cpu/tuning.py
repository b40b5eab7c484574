"""The thresholds by which code is fitted to a processor. Work is counted as in `graph/cost.py`."""

# Threads
THREAD_WORK = 120_000  # The least work worth a thread: a few microseconds.
PIECE_WORK = 2_000_000  # The least that is worth handing to another thread once it has begun.
MOST_PIECES = 16  # Of each thread's part.

# Memory
STACK_BUFFER = 2048  # Arrays up to this many bytes go on the stack, and may end up in registers.
STACK_TOTAL = 96 << 10
STAGED_TOTAL = 256 << 10  # Of the buffers between stages, which are on the stack too.

# Loops
QUICK_TRIP = 200  # A trip of no more work than this is too quick to count by itself.
QUICK_STRETCH = 4096  # Fewer quick trips than this are left for an outer loop to count.
KERNEL_STRETCH = 2048  # The most trips of a kernel's loop that go uncounted.
COUNTED_AS = 128  # A length that the loop around does not know. A nest multiplies any excess.
TINY_NODES = 10  # A body of at most this many scalar nodes is unrolled,
UNROLL = 4  # this many times.
LONG_BODY = 40  # In a loop of more steps than this, each kernel is a function of its own.
CROWDED_BODY = 100  # In one of more than this, so are rather small ones.
FEW_KERNELS = 4  # A loop of no more kernels is quick, however many scalar steps it has.

# Subgraphs
LONG_GRAPH = 200  # Repeats are looked for in a block of so many nodes.
SHORTEST_SUBGRAPH = 12  # In nodes that compute.
FEWEST_PACKED_REPEATS = 4  # Of layers whose weights are packed, which share only their code.

# Kernels
SHORT_VECTORS = 32  # In a loop, an axis of up to so many vectors gets a plain loop in place,
SHORT_AXES = 64  # and so do two axes of up to this length,
SHORT_OPERATIONS = 48  # if an index takes no more than this.
HEAVY_OPERATIONS = 20  # With so many for an index, over four vectors are never straight-line code.
LONG_CHAIN = 32  # A trip whose operations wait on each other for more cycles than this
STAGE_CHAIN = 28  # is cut into stages of about so many,
LAST_CHAIN = 40  # or up to so many for the last,
STAGED_TRIPS = 16  # each of which runs this many trips at a time,
FEWEST_STAGED = 4  # unless the loop has fewer than these,
MOST_STAGED = 400  # or more instructions than these,
DIVISION_WORK = 20  # or fewer than these for each division.
NARROW_TRIPS = 16  # Of a long float32 sum, before it is widened. NumPy adds as many in turn.
BAND_ROWS = 16  # About as many streams as the processor prefetches.
SHORT_ROW = 4  # Totals of rows of up to so many vectors are folded several rows at a time.
BAND_COLUMNS = 64  # Of a band, where strides would waste cache lines.
PREFETCHED_BYTES = range(1 << 8, 1 << 16)  # The sizes of tile that are worth prefetching.
FETCHING_OPERATIONS = 24  # With so many, even a loop's only kernel prefetches.
TURNED_ROWS = 32  # Of a tile that is transposed in registers.
MOST_TURNED = 4  # The inputs of one kernel that may be.
LEAST_TURNED = 2048  # The fewest elements for which that pays.

# Tiles
ROW_TILES = 6  # So many tiles of rows, as of a softmax, fill the first cache.
PRODUCT_TILE_ROWS = 48  # Of a tile that holds a product, as in attention.
HEAD_SIZE = 64  # The inner axis of such a product, if its length is not known.
SETTLING = 4  # The vectors of float64 that go through a masked loop together.
STENCIL_BYTES = 30 << 20  # A smaller stencil runs as quickly from the last cache as in tiles.
STENCIL_LINES_BYTES = 2 << 20  # The most that it keeps if it runs line by line.
STENCIL_ROW_BYTES = 2048  # The least that a tile reads at a stretch.
NARROWEST_BYTES = 256  # Threads that write closer together than this fight over cache lines.

# Products
LONGEST_SUM = 4096  # A longer inner axis is cut into pieces, whose operands stay cached.
SUM_PIECE = 512  # The length of those.
PIECE_COLUMNS = 64  # The least that a thread takes over from another,
PIECE_ROWS = 192  # by columns or by rows.
PREFETCH_BYTES = 1024  # How far ahead a panel is fetched.
FETCHING_STRIPS = 32  # How many share the prefetching of the next block,
FETCHING_ROWS_STRIPS = 4  # and how many if its rows are far apart, and so stay less long.
BLOCK_BYTES = 256 << 10  # Of a block of panels, if that is a quarter to a half of the second cache.
STRETCH = 256  # Of a sum whose large, unpacked right operand has dense rows: see `matrix.py`.
STRETCH_BYTES = 128 << 10  # Of its block of panels, which shares the cache with the next, unpacked.
STRETCHED_ROWS = 256  # With more, packing takes too little of the time to matter.
FETCHED_RESULT_BYTES = 64 << 10  # A smaller result is likely to be cached.
CACHED_PANELS = 4  # A loop's panels of this share of the second cache need no prefetching.
THIN_VECTORS = 8  # A product with no more than these takes as long as reading its matrix.
TRIANGLE_VECTORS = 12  # A symmetric product that is this many vectors wide and deep is halved.
UNCOPIED_COLUMNS = 256  # For more, a left operand is first given dense rows.
DOTTED_ROWS = 12  # Up to so many rows, dense columns are read where they are.
FLIPPED_ROWS = 128  # So they are up to this many, by `flipping.py`,
FLIPPING_COST = 3  # if this times the rows' and results' elements is less than the matrix has.
BAND_TILES = 8  # It goes along dense rows for so many tiles.
STREAMED_ROWS = 8  # No more than the first cache has ways, since they may all share one set.

# Products whose right operand is stored small.
UNWIDENED_ROWS = 48  # For more rows than these, its panels are widened ahead.
UNDECODED_ROWS = 4, 24  # The same for a quantized one, without AVX-512 and with it.
DECODED_COLUMNS = 12, 64  # Of a block that the program decodes itself, for few rows and for many.
QUANTIZED_PREFETCH_BYTES = 2048  # How far ahead a quantized panel is fetched,
TURNED_PREFETCH_BYTES = 256  # and how far if all of them are read side by side.
