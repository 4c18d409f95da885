"""Packing truth values into bytes."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from numfuse.ir.graph import primitive
from numfuse.ir.types import BOOL, Array, ArrayType, require
from numfuse.ops.routines import Routine


@primitive
class PackBits(Routine):
    """As `np.packbits` along the last axis. With `is_big`, a byte's first bit is its highest."""

    item_axes: ClassVar[int] = 1

    is_big: bool

    def infer(self, mask: ArrayType) -> ArrayType:
        require(mask.dtype == BOOL and mask.ndim > 0, "packing needs rows of truth values")
        return ArrayType((*mask.shape[:-1], (mask.shape[-1] + 7) // 8), np.dtype(np.uint8))

    def reference(self, mask: Array) -> Array:
        return np.packbits(mask, -1, bitorder="big" if self.is_big else "little")
