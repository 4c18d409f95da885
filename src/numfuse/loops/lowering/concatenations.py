"""Says which joined or padded arrays can be read from their parts."""

from __future__ import annotations

from numfuse.ir.graph import Node
from numfuse.ir.sizes import follow_inputs, when_large
from numfuse.ops.views import Concatenate, Update, Window
from numfuse.passes.layout import is_fill

_MOST_PARTS = 3
_FEWEST_ELEMENTS = 2048  # Copying fewer costs less than the extra loops would.


def is_join(node: Node) -> bool:
    """Whether this joins a few arrays, or pads one with a scalar, in sizes that the call fixes."""
    if not isinstance(node.op, Concatenate | Update) or len(node.operands) > _MOST_PARTS:
        return False
    sizes = [value.type.size for value in (*node.operands, node.result)]
    if 0 in sizes or not follow_inputs(sizes):
        return False
    if node.op.updates_base and not (replaced_box(node) and is_fill(node.operands[0])):
        return False
    return when_large(sizes[-1]) >= _FEWEST_ELEMENTS


def replaced_box(node: Node) -> Window | None:
    """The window that the node overwrites, if that is a box which the call's shapes fix."""
    op = node.op
    if not isinstance(op, Update) or op.combine != "set" or not follow_inputs(op.shape + op.index):
        return None
    is_box = len(op.index) == len(op.shape) and op.window == Window.box(op.shape, op.window.start)
    return op.window if is_box else None
