"""Decides whether a branch may run for the elements of a batch that do not take it."""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.dims import Shape, Symbol
from numfuse.ir.graph import Node, Region
from numfuse.ops.control import If
from numfuse.ops.elementwise import Bitcast, Cast, Elementwise, Select
from numfuse.ops.elementwise.markers import Barrier, Scale, StopGradient, WithSlopes
from numfuse.ops.reductions import Accumulate, ArgReduce, ArgSort, Reduce, Sort
from numfuse.ops.sources import Constant, DimValue, Iota, Undefined
from numfuse.ops.views import Concatenate, Reshape, Update, View, Window

# A matrix product or a custom derivative would turn a zero cotangent into NaN, so they are absent.
_HARMLESS = (
    *(Elementwise, Select, Cast, Bitcast, Barrier, Scale, StopGradient, Constant, DimValue),
    *(Reduce, ArgReduce, Accumulate, Sort, ArgSort, Concatenate, If, WithSlopes),
)


def is_harmless(region: Region) -> bool:
    """Whether the region ends, has no effect and stays in bounds, whatever its data."""
    return all(map(_is_harmless, region.walk()))


def _is_harmless(node: Node) -> bool:
    if isinstance(node.op, View | Update):
        shape = node.operands[0].shape
        return _sizes_exist(node, node.op.shape) and _is_inside(node.op.window, shape)
    if isinstance(node.op, Reshape):
        same = node.result.type.size == node.operands[0].type.size
        return same and _sizes_exist(node, node.op.shape)
    if isinstance(node.op, Iota | Undefined):
        return _sizes_exist(node, node.result.shape)
    return isinstance(node.op, _HARMLESS)


def _sizes_exist(node: Node, shape: Shape) -> bool:
    existing = {size for operand in node.operands for size in operand.shape}
    return all(size in existing or dims.nonnegative(size) for size in shape)


def _is_inside(window: Window, shape: Shape) -> bool:
    anywhere = window.at([dims.of(Symbol(0, size - 1)) for size in window.shape])
    return all(
        dims.nonnegative(index) and dims.nonnegative(size - 1 - index)
        for index, size in zip(anywhere, shape, strict=True)
    )
