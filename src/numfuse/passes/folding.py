"""Rules that compute at compile time: on constants, on dimensions and on ranges."""

from __future__ import annotations

import math

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Node, Primitive, Value
from numfuse.ir.types import BOOL, OBJECT, Array, ArrayType
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.sources import Constant, DimValue, Iota
from numfuse.ops.views import View
from numfuse.passes.emitter import LARGEST_FOLDED, Emitter
from numfuse.passes.ranges import COMPARISONS, OVERFLOWS

_LARGEST_CREATED = 64  # Elements of a constant that replaces work on broadcasts and Iota alone.


def _size(type: ArrayType) -> float:
    size = type.size if type.shape else 1
    return size if isinstance(size, int) else math.inf


def _is_constant(value: Value) -> bool:
    match value.producer:
        case Node(Constant()):
            return value.dtype != OBJECT
        case Node(Iota() | View() as op, operands):
            return not op.dim_values and all(map(_is_constant, operands))
    return False


def _contents(value: Value) -> Array:
    assert value.producer
    return np.asarray(value.producer.op.reference(*map(_contents, value.producer.operands)))


def fold_constants(out: Emitter, op: Primitive, *operands: Value) -> Value | None:
    if not all(map(_is_constant, operands)) or op.dim_values:
        return None
    (type,) = op.result_types(operands, ())
    stored = [item for item in operands if item.producer and item.producer.op.contents is not None]
    largest = max((_size(item.type) for item in stored), default=0)
    if isinstance(op, View):
        # A view is free as it is, and of a constant it is worth a copy only if that is no larger.
        allowed = min(largest, LARGEST_FOLDED) if operands[0].ndim else 0
    elif any(_size(operand.type) > LARGEST_FOLDED for operand in operands):
        return None
    else:
        allowed = max(largest, _LARGEST_CREATED)
    if not 0 < _size(type) <= allowed:
        return None
    try:
        with np.errstate(all="ignore"):
            array = np.asarray(op.reference(*map(_contents, operands)))
    except (IndexError, ValueError):
        return None  # The node is behind a check that fails.
    return out.constant(array) if array.shape == type.shape else None


def fold_dimension(out: Emitter, op: DimValue) -> Value | None:
    if isinstance(op.dim, int):
        return out.dim_value(op.dim)
    atom = dims.as_atom(op.dim)
    return atom if isinstance(atom, Value) else None


def decide_by_range(out: Emitter, op: Elementwise, *operands: Value) -> Value | None:
    first = operands[0]
    if first.dtype.kind not in "iu":
        return None
    if op.name in COMPARISONS or op.name in OVERFLOWS:
        truth = out.ranges.decide(op.name, *operands)
        return None if truth is None else out.fill(first.shape, truth, BOOL)
    if op.name in ("minimum", "maximum"):
        for small, large in (operands, operands[::-1]):
            if out.ranges.decide("less_equal", small, large):
                return small if op.name == "minimum" else large
    if op.name == "absolute" and out.ranges.span(first)[0] >= 0:
        return first
    return None
