"""Handing a large product outside any kernel to cuBLAS."""

from __future__ import annotations

from dataclasses import replace

from treadle.backends.cuda import tuning
from treadle.backends.cuda.extents import typical
from treadle.backends.cuda.kernels.context import GpuContext
from treadle.backends.cuda.kernels.nests import run_nest
from treadle.backends.cuda.record import Gemm
from treadle.graph import sizes
from treadle.graph.sizes import Size
from treadle.loops import code
from treadle.loops.code import Reg
from treadle.lower.memory import Ref
from treadle.lower.nest import Nest, Product

_Layout = tuple[bool, Size]  # Whether a matrix is transposed, and the stride that is not 1.


def _layout(rows: Size, columns: Size, down: Size, across: Size) -> _Layout | None:
    if across == 1 and sizes.at_least(down, columns):
        return False, down
    return (True, across) if down == 1 and sizes.at_least(across, rows) else None


def _layouts(nest: Nest, product: Product) -> tuple[_Layout, _Layout] | None:
    left, right = nest.inputs[product.left], nest.inputs[product.right]
    (m, n), k = nest.shape[-2:], product.depth
    assert product.right_step is not None
    a = _layout(m, k, left.strides[-2], product.left_step)
    b = _layout(k, n, product.right_step, right.strides[-1])
    goes_forwards = all(sizes.at_least(s, 0) for ref in (left, right) for s in ref.strides[:-2])
    is_large = typical((*nest.shape, k)) >= tuning.LARGE_PRODUCT
    return (a, b) if a and b and goes_forwards and is_large else None


def run_by_cublas(context: GpuContext, nest: Nest, products: list[Product]) -> bool:
    """False if they are not for cuBLAS. Whatever follows them in the nest gets its own launch."""
    nest = nest.merged(kept=2)
    if context.team is not None or not context.fuses_sums or len(nest.shape) > 3:
        return False
    layouts = [found for product in products if (found := _layouts(nest, product))]
    if len(layouts) < len(products):
        return False
    if len(products) == len(nest.stores) == 1 and not nest.members:
        (store,) = nest.stores
        if store.how == "set" and store.ref.is_dense and store.value is products[0].result:
            _multiply(context, nest, products[0], layouts[0], store.ref)
            return True
    results = {x.result: context.allocate(x.result.dtype, nest.shape) for x in products}
    for product, layout in zip(products, layouts):
        _multiply(context, nest, product, layout, results[product.result])
    operands = {x for product in products for x in (product.left, product.right)}
    inputs = {x: ref for x, ref in nest.inputs.items() if x not in operands}
    run_nest(context, replace(nest, inputs=inputs | results))
    for ref in results.values():
        context.release(ref.memory)
    return True


def _multiply(
    context: GpuContext, nest: Nest, product: Product, layouts: tuple[_Layout, _Layout], result: Ref
) -> None:
    """To BLAS, which is column-major, `a @ b` in row-major order is `b @ a`."""
    *batch, m, n = nest.shape

    def matrix(ref: Ref, stride: Size) -> list[Reg]:
        apart = context.size(ref.strides[0] if batch else 0)
        return [code.address(context.address(ref)), code.maximum(context.size(stride), 1), apart]

    (a_is_flipped, a_stride), (b_is_flipped, b_stride) = layouts
    numbers = product.result.dtype.itemsize, b_is_flipped, a_is_flipped, n, m, product.depth
    words = [
        *map(context.size, (*numbers, sizes.product(batch))),
        *matrix(nest.inputs[product.right], b_stride),
        *matrix(nest.inputs[product.left], a_stride),
        *matrix(result, n),
    ]
    assert len(words) == len(Gemm._fields)
    report = replace(context.kernels[-1], kind="cuBLAS", operations=["matmul"], boundary="")
    code.instruction("gemm", None, *words, detail=report)
