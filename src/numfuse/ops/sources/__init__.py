"""Operations that make a value from nothing but their attributes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Primitive, Value, primitive
from numfuse.ir.types import INDEX, INDEX_SCALAR, Array, ArrayType
from numfuse.ops.fusible import E, Elements, Fusible


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    """An array that nothing writes. Constants are equal when their bits are."""

    is_cheap = is_total = True

    value: Array

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or self.infer() != other.infer():
            return False
        return self.value is other.value or self.value.tobytes() == other.value.tobytes()

    def __hash__(self) -> int:
        return hash((self.infer(), self.value.flat[:8].tobytes()))

    def infer(self) -> ArrayType:
        return ArrayType(self.value.shape, self.value.dtype)

    def reference(self) -> Array:
        return self.value

    def as_dim(self, *operands: Value) -> Dim:
        return int(self.value)

    @property
    def contents(self) -> Array:
        return self.value


@primitive
class Undefined(Fusible):
    """An array whose contents do not matter. A back end may leave it unwritten."""

    is_cheap = is_free = is_generated = True

    type: ArrayType

    def infer(self) -> ArrayType:
        return self.type

    def reference(self) -> Array:
        return np.zeros(self.type.shape, self.type.dtype)

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        return elements.literal(0, self.type.dtype)


@primitive
class DimValue(Fusible):
    """A dimension as an int64 scalar."""

    is_cheap = is_total = True

    dim: Dim

    def infer(self) -> ArrayType:
        return INDEX_SCALAR

    def reference(self) -> Array:
        return np.array(self.dim, INDEX)

    def as_dim(self, *operands: Value) -> Dim:
        return self.dim

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        return elements.position(self.dim)


@primitive
class Iota(Fusible):
    """0, 1, ..., size - 1."""

    title = "arange"
    is_free = is_generated = True

    size: Dim

    def infer(self) -> ArrayType:
        return ArrayType((self.size,), INDEX)

    def reference(self) -> Array:
        return np.arange(self.size, dtype=INDEX)  # type: ignore[arg-type]

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        return elements.position(index[0])

    def counts_to(self, node: Node) -> Dim:
        return self.size
