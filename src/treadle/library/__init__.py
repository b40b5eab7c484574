"""The array functions, composed from primitives. Importing this teaches tracers to answer NumPy."""

from treadle.library import (
    creation,
    elementwise,
    indexing,
    operators,
    products,
    reductions,
    searching,
    shapes,
)
