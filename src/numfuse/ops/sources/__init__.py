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
        if not isinstance(other, Constant):
            return False
        mine, theirs = self.value, other.value
        is_alike = mine.shape == theirs.shape and mine.dtype == theirs.dtype
        return mine is theirs or (is_alike and mine.tobytes() == theirs.tobytes())

    def __hash__(self) -> int:
        value = self.value
        return hash((value.shape, (value.flat[:8] if value.ndim else value).tobytes()))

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
