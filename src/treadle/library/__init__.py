"""The array functions, composed from primitives.

Importing a module teaches tracers to answer its NumPy functions. `treadle` imports those that have
public names; the ones here only add operators and methods.
"""

from treadle.library import objects, stats
from treadle.library.algebra import filters
from treadle.library.elements import ufunc_methods
from treadle.library.ndarray import attributes, indexing, memory, operators
from treadle.library.summaries import bottleneck_names
