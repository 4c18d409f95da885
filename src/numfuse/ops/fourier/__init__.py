"""The discrete Fourier transform."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import primitive
from numfuse.ir.types import Array, ArrayType, require
from numfuse.ops.routines import Routine


@primitive
class Fourier(Routine):
    """NumPy's function `name` along the last axis, in single or double precision.

    The signal has `length` points, at least one, and the operand has just as many as it needs.
    Whatever the direction, the sum is divided by `length ** scaling`.
    """

    sums_products = True

    item_axes: ClassVar[int] = 1

    name: Literal["fft", "ifft", "rfft", "irfft"]
    length: Dim
    scaling: float  # 0, 0.5 or 1.

    def infer(self, operand: ArrayType) -> ArrayType:
        require(operand.dtype.char in ("fd" if self.name == "rfft" else "FD"), "an FFT's dtype")
        letter = operand.dtype.char.lower() if self.name == "irfft" else operand.dtype.char.upper()
        size = dims.floordiv(self.length, 2) + 1 if self.name == "rfft" else self.length
        return ArrayType((*operand.shape[:-1], size), np.dtype(letter))

    def reference(self, operand: Array) -> Any:
        if self.length == 0:  # The node has moved ahead of the check that rejects this.
            result: Any = self.infer(ArrayType(operand.shape, operand.dtype))
            return np.zeros(result.shape, result.dtype)
        scaling = 1 - self.scaling if self.name.startswith("i") else self.scaling
        norm = {0: "backward", 0.5: "ortho", 1: "forward"}[scaling]
        return getattr(np.fft, self.name)(operand, self.length, norm=norm)
