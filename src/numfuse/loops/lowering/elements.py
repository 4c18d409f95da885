"""Builds the expression for one element of a value, inlining whatever is not stored."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Value
from numfuse.ir.shapes import offset_of, unravel
from numfuse.ir.types import INDEX, OBJECT
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Literal,
    Load,
    Place,
    Position,
    Scalar,
    Slot,
    as_index,
    combined,
    machine_dtype,
)
from numfuse.loops.lowering.fusion import POINTWISE
from numfuse.loops.lowering.pieces import either
from numfuse.ops.indexing import Gather
from numfuse.ops.reductions import Reduce, identity
from numfuse.ops.sources import Constant, DimValue, Iota, Undefined
from numfuse.ops.views import Concatenate, Reshape, Update, View


class Elements:
    """Knows where each stored array is."""

    def __init__(self) -> None:
        self.slots: MutableMapping[Value, Slot] = {}
        self.objects: list[object] = [None]
        self._built: dict[tuple[Value, Shape], Expression] = {}

    def scalar(self, value: Value) -> Expression:
        op = value.producer.op if value.producer else None
        if isinstance(op, Constant) and value.dtype == OBJECT:
            self.objects.append(op.value[()])
            return Literal(len(self.objects) - 1, INDEX)
        if isinstance(op, Constant):
            return Literal(op.value[()], value.dtype)
        return Scalar(value)

    def at(self, value: Value, index: Sequence[Dim]) -> Expression:
        if not value.ndim:
            return self.scalar(value)
        key = (value, tuple(index))
        if key not in self._built and value in self.slots:
            self._built[key] = Load(Place(self.slots[value], value.shape, key[1]))
        elif key not in self._built:
            assert value.producer
            self._built[key] = self.compute(value.producer, key[1])
        return self._built[key]

    def forget(self) -> None:
        """Stop sharing the expressions built so far, before slots change hands."""
        self._built.clear()

    def redirected(self, copies: Mapping[Value, Slot]) -> Elements:
        """The same arrays, with some read from copies."""
        other = Elements()
        other.slots, other.objects = ChainMap(dict(copies), self.slots), self.objects
        return other

    def indexes(self, values: Sequence[Value], index: Shape) -> Shape:
        """An element of each int64 array, for use as an index."""
        return tuple(as_index(self.at(item, index)) if item.ndim else item.dim for item in values)

    def compute(self, node: Node, index: Shape) -> Expression:
        """An element of the node's result, in terms of its operands."""
        return self._compute(node, index).made_by(node)

    def _compute(self, node: Node, index: Shape) -> Expression:
        op, operands, dtype = node.op, node.operands, machine_dtype(node.result.dtype)
        match op:
            case View():
                return self.at(operands[0], op.window.at(index))
            case Reshape() if operands[0] in self.slots:
                return Load(Place(self.slots[operands[0]], op.shape, index))
            case Reshape():
                offset = offset_of(op.shape, index)
                return self.at(operands[0], unravel(offset, operands[0].shape))
            case Gather():
                leading = self.indexes(operands[1:], index[: operands[1].ndim])
                return self.at(operands[0], leading + index[operands[1].ndim :])
            case Reduce():
                return self._unrolled(node, op, index)
            case Concatenate(axis):
                return self._joined(operands, axis, index)
            case Update():
                return self._padded(op.window.start, operands[0], operands[1], index)
            case Iota():
                return Position(index[0])
            case DimValue():
                return Position(op.dim)
            case Undefined():
                return Literal(0, dtype)
        if not isinstance(op, POINTWISE):
            raise NotImplementedError(f"{type(op).__name__} has no lowering to loops")
        return Apply(op, [self.at(operand, index) for operand in operands], dtype)

    def _joined(self, parts: Sequence[Value], axis: int, index: Shape) -> Expression:
        first, *others = parts
        if not others:
            return self.at(first, index)
        beyond = (*index[:axis], index[axis] - first.shape[axis], *index[axis + 1 :])
        return either(
            beyond[axis], lambda: self.at(first, index), lambda: self._joined(others, axis, beyond)
        )

    def _padded(self, start: Shape, fill: Value, inner: Value, index: Shape) -> Expression:
        position = tuple(entry - first for entry, first in zip(index, start, strict=True))
        gaps = [*position, *(size - 1 - at for size, at in zip(inner.shape, position, strict=True))]

        def inside(gaps: Sequence[Dim]) -> Expression:
            if not gaps:
                return self.at(inner, position)
            return either(gaps[0], lambda: self.at(fill, index), lambda: inside(gaps[1:]))

        return inside(gaps)

    def _unrolled(self, node: Node, op: Reduce, index: Shape) -> Expression:
        kept, (operand,) = iter(index), node.operands
        shape: Any = operand.shape
        choices: list[Sequence[Dim]] = [
            range(size) if axis in op.axes else [next(kept)] for axis, size in enumerate(shape)
        ]
        terms = [self.at(operand, position) for position in itertools.product(*choices)]
        neutral = Literal(identity(op.combine, operand.dtype)[()], operand.dtype)
        if not terms or op.combine == "add":  # NumPy's sum of negative zeros is positive.
            terms.append(neutral)
        elif op.in_order and operand.dtype.kind == "c":  # Its first 1 changes an infinity.
            terms.insert(0, neutral)
        return functools.reduce(lambda a, b: combined(op.combine, a, b).made_by(node), terms)
