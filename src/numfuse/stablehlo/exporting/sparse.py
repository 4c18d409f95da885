"""A sparse product, as a gather and a scatter."""

from __future__ import annotations

import functools

from numfuse.ir.graph import Node
from numfuse.ir.types import INDEX, ArrayType
from numfuse.ops.sparse import SparseProduct
from numfuse.stablehlo.exporting import arrays
from numfuse.stablehlo.exporting.builder import Tensor, broadcast, full, where
from numfuse.stablehlo.exporting.elementwise import function
from numfuse.stablehlo.exporting.lowering import Exporter, lowers
from numfuse.stablehlo.exporting.reductions import scan


@lowers(SparseProduct)
def _product(lowering: Exporter, op: SparseProduct, node: Node) -> Tensor:
    """A scatter drops what is out of range, which is where padding is sent."""
    (indptr, indices, data, x), result = lowering.operands(), full(lowering.type(node.result))
    if 0 in (*data.shape, *x.shape, *result.shape):
        return result
    add, multiply = (functools.partial(function, lowering.target, f) for f in ("add", "multiply"))
    ends = indptr.convert(INDEX)
    if is_real := lowering.within(ends, node.operands[0].shape, [0]):
        ends = where(is_real, ends, data.shape[0])
    ones = full(ends.type) + 1
    ended = arrays.scatter(full(ArrayType(data.shape, INDEX)), [ends], ones, Tensor.__add__)
    rows, columns = scan(ended, 0, Tensor.__add__) - 1, indices.convert(INDEX)
    written, read = (columns, rows) if op.transposed else (rows, columns)
    if is_real := lowering.within(data, node.operands[2].shape, [0]):
        written, read = where(is_real, written, result.shape[0]), where(is_real, read, 0)
    picked = arrays.gather(x, [read])
    terms = multiply(broadcast(data, picked.shape, [0]), picked)
    return arrays.scatter(result, [written], terms, add)
