"""Linear algebra. `treadle.linalg` is its public name.

The functions check their arguments and emit the composites in `primitives`. Once sizes are final,
each composite becomes straight-line code (`unrolled`) or calls to LAPACK (`lapack`).
"""

from treadle.library.linalg import (
    decompositions,
    derivatives,
    norms,
    products,
    scipy_names,
    spectral,
    systems,
    ties,
)
