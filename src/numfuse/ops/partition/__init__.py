"""Sorting as far as a few positions need it."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from numfuse.ir.graph import primitive
from numfuse.ir.types import INDEX, Array, ArrayType, require
from numfuse.ops.routines import Routine


@primitive
class Partition(Routine):
    """As `Sort`, from position `first` to `last` of each row. On either side, in any order.

    Those two operands have an int64 for each row, and `0 <= first <= last < length` unless the rows
    are empty. With `gives_order`, the result is the indexes of that same arrangement.
    """

    item_axes: ClassVar[int] = 1

    gives_order: bool = False

    def infer(self, rows: ArrayType, first: ArrayType, last: ArrayType) -> ArrayType:
        require(first == last == ArrayType(rows.shape[:-1], INDEX), "a partition's positions")
        return rows.with_dtype(INDEX) if self.gives_order else rows

    def reference(self, rows: Array, first: Array, last: Array) -> Array:
        return np.argsort(rows) if self.gives_order else np.sort(rows)
