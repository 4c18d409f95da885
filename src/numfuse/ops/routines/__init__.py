"""The base of the operations that a back end does by a whole function: sorts, LAPACK, the FFT."""

from __future__ import annotations

from typing import ClassVar

from numfuse.ir.graph import Node, Primitive


class Routine(Primitive):
    """Does the same to each item of a stack, and has no effect: a failure is a result.

    An item of the first operand has `item_axes` axes. The axes before those are the stack's, and
    every operand and result starts with them.
    """

    calls_library = True

    item_axes: ClassVar[int]
    # It may never end for elements that are not finite, so it runs only where it is asked for.
    iterates: ClassVar[bool] = False

    def may_fail(self, node: Node) -> bool:
        return self.iterates
