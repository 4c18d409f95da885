"""Reading and writing through index arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from numfuse.ir import dims
from numfuse.ir.graph import Node
from numfuse.ir.types import INDEX, ArrayType
from numfuse.ops.indexing import Gather, Nonzero, Scatter
from numfuse.ops.reductions import COMBINERS
from numfuse.stablehlo.exporting import arrays
from numfuse.stablehlo.exporting.arrays import iota, reshape
from numfuse.stablehlo.exporting.builder import Tensor, apply, full, scalar, where
from numfuse.stablehlo.exporting.elementwise import function
from numfuse.stablehlo.exporting.lowering import Exporter, lowers
from numfuse.stablehlo.exporting.reductions import scan


@lowers(Gather)
def _gather(lowering: Exporter, op: Gather, node: Node) -> Tensor:
    base, indexes = lowering.tensors[node.operands[0]], map(lowering.operand, node.operands[1:])
    return arrays.gather(base, list(indexes))


@lowers(Scatter)
def _scatter(lowering: Exporter, op: Scatter, node: Node) -> Tensor:
    base, name = lowering.tensors[node.operands[0]], op.combine
    new, *indexes = map(lowering.operand, node.operands[1:])
    if 0 in base.shape or 0 in new.shape:
        return base
    if mask := lowering.within(indexes[0], node.operands[2].shape, range(indexes[0].ndim)):
        indexes[0] = where(mask, indexes[0], base.shape[0])
    count = indexes[0].type.size
    new = reshape(new, [count, *new.shape[indexes[0].ndim :]])
    indexes = [reshape(index, [count]) for index in indexes]
    combine = functools.partial(function, lowering.target, name)
    may_regroup = lowering.target.scatters_in_order or lowering.target.fast_math
    if name in COMBINERS and (may_regroup or name != "multiply" or base.kind in "biu"):
        return arrays.scatter(base, indexes, new, combine)
    if name != "set":
        return _one_by_one(base, indexes, new, combine)
    if count != 1 and not lowering.target.scatters_in_order:
        order, table = iota([count]), full(ArrayType(base.shape[: len(indexes)], INDEX))
        last = arrays.scatter(table, indexes, order, functools.partial(apply, "maximum"))
        indexes[0] = where(arrays.gather(last, indexes).equals(order), indexes[0], base.shape[0])
    return arrays.scatter(base, indexes, new, None)


def _one_by_one(
    base: Tensor, indexes: Sequence[Tensor], new: Tensor, combine: arrays.Combine
) -> Tensor:
    def step(position: Tensor, base: Tensor) -> list[Tensor]:
        at = [reshape(arrays.slice_axis(index, 0, position, 1), []) for index in indexes]
        starts = [*at, *[scalar(0)] * (new.ndim - 1)]
        shape = [*[1] * len(at), *new.shape[1:]]
        old = arrays.sliced(base, starts, shape)
        combined = combine(old, reshape(arrays.slice_axis(new, 0, position, 1), shape))
        return [arrays.overwrite(base, where(at[0] < base.shape[0], combined, old), starts)]

    return arrays.repeat(new.shape[0], step, base)[0]


@lowers(Nonzero)
def _nonzero(lowering: Exporter, op: Nonzero, node: Node) -> Tensor:
    mask, type = lowering.masked(node.operands[0], [0], False), lowering.type(node.result)
    places = where(mask, scan(mask.convert(INDEX), 0, Tensor.__add__) - 1, dims.product(type.shape))
    return arrays.scatter(full(type), [places], iota(mask.shape), None)
