"""PyTorch inside `td.jit`: Treadle converts the source, and each operator meets its converter.

Traced code holds a `tensor.Tensor`, which is a tracer in PyTorch's dress. A call of a PyTorch
function goes through PyTorch's own argument parser (`calling`), with our sizes for its symbolic
ints (`numbers`), and arrives as ATen operators (`operators`). Each is run once on an example, to
learn its result's dtype (`examples`), and then converted. No size is taken from an example.

Importing this package fills `tracing.dispatch.TORCH`. It needs neither Dynamo nor SymPy, which take
longer to import than most functions take to compile.
"""

from treadle.torch._metadata import dtype_of
from treadle.torch._source import callees, calling, methods, packed, tensor, wrappers
from treadle.tracing.dispatch import TORCH

TORCH.update(
    tensor=tensor.Tensor,
    dtype=dtype_of,
    callee=callees.callee,
    shadow=callees.shadow,
    given=tensor.given,
    wrapper=wrappers.shadow,
    call=calling.call,
)
