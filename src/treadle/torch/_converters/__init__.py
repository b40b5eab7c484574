"""The built-in converters. Importing this package registers them.

A converter takes its operator's arguments: tracers for tensors and symbolic numbers, and the rest
as they stand in the graph. It returns tracers or graph values, which the importer casts to the
dtypes that PyTorch recorded.
"""

from treadle.torch._converters import (
    control,
    creation,
    elementwise,
    indexing,
    layers,
    linalg,
    ordering,
    pooling,
    recurrent,
    reductions,
    scalars,
    views,
)
