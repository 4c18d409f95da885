"""Finds the elements that a write through a view of another dtype leaves alone."""

from __future__ import annotations

import dataclasses

from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.elementwise import Select
from numfuse.ops.indexing import Gather, Scatter
from numfuse.ops.sources import Iota
from numfuse.ops.tools import are_alike
from numfuse.ops.views import Concatenate, Reshape, Update, View


def _positions(shape: Shape) -> Value:
    return build.reshape(Iota(dims.product(shape))(), shape)


def _origins(value: Value, old: Value) -> Value:
    """The position in `old` that each element was moved from, or -1 if it was computed."""
    if are_alike(value, old):
        return _positions(old.shape)
    if node := value.producer:
        match node.op:
            case View() | Reshape() | Concatenate() | Update(combine="set"):
                return node.op(*(_origins(operand, old) for operand in node.operands))
            case Select():
                return node.op(node.operands[0], *(_origins(x, old) for x in node.operands[1:]))
            case Gather():
                return node.op(_origins(node.operands[0], old), *node.operands[1:])
            case Update() | Scatter():
                base, update, *indexes = node.operands
                moved = _origins(update, old)
                if node.op.combine != "set":
                    moved = build.full(update.shape, -1, INDEX)
                return dataclasses.replace(node.op, combine="set")(
                    _origins(base, old), moved, *indexes
                )
    return build.full(value.shape, -1, INDEX)


def untouched(old: Value, new: Value) -> Value:
    """Which elements of `new` are those of `old`. Equal bits may also have been written afresh."""
    return build.apply("equal", _origins(new, old), _positions(new.shape))
