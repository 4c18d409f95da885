"""Elements of a joined or padded array that is not stored.

An element of `np.concatenate([a, b])` is `a[i]` or `b[i - len(a)]`, by which side of a *border* `i`
is on. No back end sees a border, since `passes/pieces.py` cuts each nest at them.
"""

from __future__ import annotations

from collections.abc import Callable

from numfuse.ir.dims import Dim
from numfuse.ir.graph import primitive
from numfuse.ir.shapes import at_most
from numfuse.ir.types import ArrayType
from numfuse.loops.ir.expressions import Apply, Expression, Position
from numfuse.loops.ir.program import Nest
from numfuse.ops.fusible import Pointwise


@primitive
class _Border(Pointwise):
    """Its second operand where its first is negative, else its third. The other may not exist."""

    def infer(self, gap: ArrayType, before: ArrayType, after: ArrayType) -> ArrayType:
        return before


def either(
    gap: Dim, before: Callable[[], Expression], after: Callable[[], Expression]
) -> Expression:
    """`before()` where `gap` is negative. That has a static step along at most one axis."""
    if at_most(0, gap) or at_most(gap, -1):
        return after() if at_most(0, gap) else before()
    first = before()
    return Apply(_Border(), (Position(gap), first, after()), first.dtype)


def gap_of(node: Expression) -> Dim | None:
    if isinstance(node, Apply) and isinstance(node.op, _Border):
        assert isinstance(node.operands[0], Position)
        return node.operands[0].dim
    return None


def gaps_in(nest: Nest) -> list[Dim]:
    return [gap for node in nest.expressions if (gap := gap_of(node)) is not None]
