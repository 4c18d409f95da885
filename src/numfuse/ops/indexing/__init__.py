"""Operations that move elements by the values of index arrays.

Indexes are int64 arrays of one shape, an array for each leading axis of the base. They are in
range and not negative: capture has checked and wrapped them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import field
from typing import ClassVar

import numpy as np

from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Value, primitive
from numfuse.ir.shapes import at_most
from numfuse.ir.types import BOOL, INDEX, Array, ArrayType, require
from numfuse.ops.fusible import Cone, E, Elements, Fusible, Modification, Read
from numfuse.ops.routines import Routine
from numfuse.ops.views import combine_at

_SPARSE = 4  # A gather of this small a share may compute what it picks.


def _selected(base: ArrayType, indexes: Sequence[ArrayType]) -> ArrayType:
    require(0 < len(indexes) <= base.ndim, "too few or too many indexes")
    require(set(indexes) == {indexes[0].with_dtype(INDEX)}, "indexes need one int64 type")
    return base.with_shape(indexes[0].shape + base.shape[len(indexes) :])


def _indexed(elements: Elements[E], indexes: Sequence[Value], index: Shape) -> Shape:
    """Where in the base this element of `base[indexes]` lies."""
    return elements.indexes(indexes, index[: indexes[0].ndim]) + index[indexes[0].ndim :]


@primitive
class Gather(Fusible):
    """`base[indexes]`."""

    reindexes = True

    def infer(self, base: ArrayType, *indexes: ArrayType) -> ArrayType:
        return _selected(base, indexes)

    def reference(self, base: Array, *indexes: Array) -> Array:
        return np.asarray(base[indexes])

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        return elements.at(node.operands[0], _indexed(elements, node.operands[1:], index))

    def cone(self, node: Node, below: Cone) -> Cone:
        by_rows = node.result.ndim > node.operands[1].ndim
        return below._replace(cost=below.cost + (1 if by_rows else 4), flat=False)

    def reads(self, node: Node) -> Iterator[Read]:
        base, *indexes = node.operands
        yield Read(base, node, not at_most(_SPARSE * node.result.type.size, base.type.size))
        yield from (Read(index, repeated=base.ndim > len(indexes)) for index in indexes)


@primitive
class Scatter(Modification):
    """The base after `base[indexes] = update`, applied in C order so that the last write wins.

    `combine` is "set", or the name of a binary `Elementwise` function, applied as `ufunc.at`.
    Unless they are `in_order`, the updates may be grouped freely, as the terms of a `Reduce` may.
    """

    combine: str = "set"
    in_order: bool = field(default=True, kw_only=True)

    def infer(self, base: ArrayType, update: ArrayType, *indexes: ArrayType) -> ArrayType:
        require(update == _selected(base, indexes), "an update does not fit its indexes")
        return base

    def reference(self, base: Array, update: Array, *indexes: Array) -> Array:
        return combine_at(base, indexes, update, self.combine)

    def target(self, elements: Elements[E], node: Node, index: Shape) -> Shape:
        return _indexed(elements, node.operands[2:], index)

    def reads(self, node: Node) -> Iterator[Read]:
        base, update, *indexes = node.operands
        yield from (Read(base, node), Read(update))
        yield from (Read(index, repeated=base.ndim > len(indexes)) for index in indexes)


@primitive
class Nonzero(Routine):
    """The positions at which a mask with one axis is true. Exactly `count` of them are."""

    item_axes: ClassVar[int] = 1

    count: Dim

    def infer(self, mask: ArrayType) -> ArrayType:
        require(mask.dtype == BOOL and mask.ndim == 1, "nonzero needs a flat mask")
        return ArrayType((self.count,), INDEX)

    def reference(self, mask: Array) -> Array:
        return np.flatnonzero(mask).astype(INDEX)

    def counts_to(self, node: Node) -> Dim:
        return node.operands[0].shape[0]
