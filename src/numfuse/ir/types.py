"""The type of a value: a shape and a dtype. Scalars have no axes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape

_Item = TypeVar("_Item")

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INDEX: DType = np.dtype(np.int64)
TAG: DType = np.dtype(np.int8)  # Says which of its types a mixed number has.
OBJECT: DType = np.dtype(object)
_NUMPYS_DTYPES: tuple[DType, ...] = tuple(
    map(
        np.dtype,
        ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"],
    )
)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V" and dtype.type.__name__ == "bfloat16" and dtype.isnative


def kind_of(dtype: DType) -> str:
    """As `dtype.kind`, except that bfloat16, to NumPy a kind of void, is a float."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def arithmetic_dtype(dtype: DType) -> DType:
    """The 16-bit floats are for storage, and are computed with in float32."""
    return np.dtype(np.float32) if dtype.itemsize == 2 and kind_of(dtype) == "f" else dtype


class _DTypes(Sequence[DType]):
    """The dtypes that values can have. bfloat16 is one once the user has imported ml_dtypes."""

    def _all(self) -> tuple[DType, ...]:
        bfloat16 = getattr(sys.modules.get("ml_dtypes"), "bfloat16", None)
        return _NUMPYS_DTYPES if bfloat16 is None else (*_NUMPYS_DTYPES, np.dtype(bfloat16))

    def __contains__(self, dtype: object) -> bool:
        return dtype in _NUMPYS_DTYPES or dtype in self._all()

    def __getitem__(self, position: Any) -> Any:
        return self._all()[position]

    def index(self, value: Any, *bounds: Any) -> int:
        return self._all().index(value, *bounds)

    def __len__(self) -> int:
        return len(self._all())


DTYPES: Sequence[DType] = _DTypes()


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
        return ArrayType(tuple(map(convert, self.shape)), self.dtype) if self.shape else self

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


INDEX_SCALAR = ArrayType((), INDEX)
BOOL_SCALAR = ArrayType((), BOOL)
# A Python object, which only host calls, checks and regions handle. Outside compiled code it
# travels in an array with no axes: see `box`.
OPAQUE = ArrayType((), OBJECT)


def replaced(items: Sequence[_Item], axis: int, *new: _Item) -> tuple[_Item, ...]:
    """A shape, or anything else with an item for each axis, with `new` in place of one."""
    return (*items[:axis], *new, *items[axis + 1 :])


def box(item: object) -> Array:
    boxed = np.empty((), OBJECT)
    boxed[()] = item
    return boxed


def require(condition: bool, message: str) -> None:
    if not condition:
        raise GraphError(message)
