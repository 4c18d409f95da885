"""Says which joined or padded arrays can be read from their parts, and by what."""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.graph import Node, Value
from numfuse.ops.views import Concatenate, Update, View, Window
from numfuse.passes.layout import POINTWISE, is_fill
from numfuse.passes.windows import used_axes

_MOST_PARTS = 3
_FEWEST_ELEMENTS = 2048  # Copying fewer costs less than the extra loops would.


def is_join(node: Node) -> bool:
    """Whether this joins a few arrays of static size, or pads one with a scalar."""
    if not isinstance(node.op, Concatenate | Update) or len(node.operands) > _MOST_PARTS:
        return False
    sizes = [value.type.size for value in (*node.operands, node.result)]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return False
    if isinstance(op := node.op, Update):
        is_box = len(op.index) == len(op.shape) and op.window == box(op.window.start, op.shape)
        if op.combine != "set" or op.dim_values or not (is_box and is_fill(node.operands[0])):
            return False
    return dims.nonnegative(sizes[-1] - _FEWEST_ELEMENTS)


def box(start: dims.Shape, shape: dims.Shape) -> Window:
    return Window.of(shape, [first + dims.axis(axis) for axis, first in enumerate(start)])


def keeps_borders_straight(node: Node, operand: Value) -> bool:
    """Whether each coordinate at which the node reads follows one of its own axes, statically."""
    op = node.op
    if isinstance(op, View):
        return not op.dim_values and all(len(used_axes((entry,))) <= 1 for entry in op.index)
    if isinstance(op, Update):
        return op.combine == "set" and operand is not node.operands[0]
    return isinstance(op, (*POINTWISE, Concatenate))
