"""Builds the expression for one element of a value, inlining whatever is not stored.

Each operation says how its own element is computed: see `ops.fusible`. If only `x` is stored,
element `(i, j)` of `exp(x).T` asks for element `(j, i)` of `exp(x)`, and that for a load from `x`,
so the expression is `exp(x[j, i])`.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Value
from numfuse.ir.shapes import offset_of, unravel
from numfuse.ir.types import INDEX, OBJECT, DType
from numfuse.loops.ir.borders import either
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
    machine_dtype,
)
from numfuse.loops.lowering.fusion import rules_of
from numfuse.ops.fusible import Pointwise
from numfuse.ops.sources import Constant


class Elements:
    """Knows where each stored array is, and implements `ops.fusible.Elements`."""

    position = staticmethod(Position)
    either = staticmethod(either)

    def __init__(self) -> None:
        self.slots: MutableMapping[Value, Slot] = {}
        self.objects: list[object] = [None]
        self._built: dict[tuple[Value, Shape], Expression] = {}

    def scalar(self, value: Value) -> Expression:
        op = value.producer.op if value.producer else None
        if not isinstance(op, Constant):
            return Scalar(value)
        if value.dtype != OBJECT:
            return Literal(op.value[()], value.dtype)
        self.objects.append(op.value[()])
        return Literal(len(self.objects) - 1, INDEX)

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
        element: Expression = rules_of(node).element(self, node, index)
        return element.made_by(node)

    def reshaped(self, value: Value, shape: Shape, index: Shape) -> Expression:
        if value in self.slots:
            return Load(Place(self.slots[value], shape, index))
        return self.at(value, unravel(offset_of(shape, index), value.shape))

    def literal(self, value: Any, dtype: DType) -> Expression:
        return Literal(value, machine_dtype(dtype))

    def apply(
        self, op: Pointwise, operands: Sequence[Expression], dtype: DType, origin: Node
    ) -> Expression:
        return Apply(op, operands, machine_dtype(dtype)).made_by(origin)
