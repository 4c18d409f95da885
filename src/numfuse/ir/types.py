"""The type of a value: a shape and a dtype. Scalars have no axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INDEX: DType = np.dtype(np.int64)
OBJECT: DType = np.dtype(object)
DTYPES: tuple[DType, ...] = tuple(
    map(
        np.dtype,
        ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"],
    )
)


class GraphError(Exception):
    """A graph breaks a rule. This is a fault in the compiler, never in the user's code."""


@dataclass(frozen=True)
class ArrayType:
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def with_shape(self, shape: Shape) -> ArrayType:
        return ArrayType(shape, self.dtype)

    def with_dtype(self, dtype: DType) -> ArrayType:
        return ArrayType(self.shape, dtype)

    def map_dims(self, convert: Callable[[Dim], Dim]) -> ArrayType:
        return ArrayType(tuple(map(convert, self.shape)), self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


INDEX_SCALAR = ArrayType((), INDEX)
BOOL_SCALAR = ArrayType((), BOOL)
# A Python object, which only host calls, checks and regions handle. Outside compiled code it
# travels in an array with no axes: see `box`.
OPAQUE = ArrayType((), OBJECT)


def box(item: object) -> Array:
    boxed = np.empty((), OBJECT)
    boxed[()] = item
    return boxed


def require(condition: bool, message: str) -> None:
    if not condition:
        raise GraphError(message)
