"""Operations that move elements by the values of index arrays.

Indexes are int64 arrays of one shape, an array for each leading axis of the base. They are in
range and not negative: capture has checked and wrapped them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Primitive, primitive
from numfuse.ir.types import BOOL, INDEX, Array, ArrayType, require
from numfuse.ops.routines import Routine
from numfuse.ops.views import combine_at


def _selected(base: ArrayType, indexes: Sequence[ArrayType]) -> ArrayType:
    require(0 < len(indexes) <= base.ndim, "too few or too many indexes")
    require(set(indexes) == {indexes[0].with_dtype(INDEX)}, "indexes need one int64 type")
    return base.with_shape(indexes[0].shape + base.shape[len(indexes) :])


@primitive
class Gather(Primitive):
    """`base[indexes]`."""

    reindexes = True

    def infer(self, base: ArrayType, *indexes: ArrayType) -> ArrayType:
        return _selected(base, indexes)

    def reference(self, base: Array, *indexes: Array) -> Array:
        return np.asarray(base[indexes])


@primitive
class Scatter(Primitive):
    """The base after `base[indexes] = update`, applied in C order so that the last write wins.

    `combine` is "set", or the name of a binary `Elementwise` function, applied as `ufunc.at`.
    """

    updates_base = True

    combine: str = "set"

    def infer(self, base: ArrayType, update: ArrayType, *indexes: ArrayType) -> ArrayType:
        require(update == _selected(base, indexes), "an update does not fit its indexes")
        return base

    def reference(self, base: Array, update: Array, *indexes: Array) -> Array:
        return combine_at(base, indexes, update, self.combine)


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
