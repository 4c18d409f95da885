"""Where the elements of a strided argument lie.

Lowering and dependence analysis see every array as C-ordered, and only an element's offset follows
the strides. For `table[::-1, :2]` of a table 5 wide they are `(-5, 1)`, so element `(i, j)` is at
`-5*i + j`. Seen as a flat array, its element `k` is at `-5*(k // 2) + k % 2`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from numfuse.ir.dims import Dim, Shape
from numfuse.ir.shapes import offset_of, unravel
from numfuse.ir.strides import may_repeat, regrouped


@dataclass(frozen=True)
class Layout:
    shape: Shape
    strides: Shape  # In elements.

    def strides_as(self, shape: Shape) -> Shape | None:
        """Those of the array under another shape. None if its offsets then take divisions."""
        if shape == self.shape:
            return self.strides
        return regrouped(self.shape, self.strides, shape, 1)

    def offset(self, shape: Shape, index: Shape) -> Dim:
        """From the first element to this one, of the array under this shape."""
        if (strides := self.strides_as(shape)) is None:
            strides, index = self.strides, unravel(offset_of(shape, index), self.shape)
        return sum(entry * stride for entry, stride in zip(index, strides, strict=True))

    def repeats(self, guess: Callable[[Dim], int]) -> bool:
        """Whether it is likely a window or a broadcast. A run-time stride is taken to be long."""
        pairs = zip(self.shape, self.strides, strict=True)
        known = [(guess(size), step) for size, step in pairs if isinstance(step, int)]
        return may_repeat(tuple(size for size, _ in known), tuple(step for _, step in known), 1)
