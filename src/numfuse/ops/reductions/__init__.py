"""Operations along axes: reductions, running totals, sorting and the matrix product.

None of them changes the dtype that it accumulates in. Capture has promoted it, and has widened
float16 for sums and products.
"""

from __future__ import annotations

from dataclasses import field
from typing import Any, ClassVar

import numpy as np

from numfuse.ir.graph import Primitive, primitive
from numfuse.ir.types import INDEX, Array, ArrayType, DType, require
from numfuse.ops.routines import Routine

COMBINERS = (
    *("add", "multiply", "maximum", "minimum", "fmax", "fmin"),
    *("bitwise_and", "bitwise_or", "bitwise_xor"),
)


def identity(combine: str, dtype: DType) -> Array:
    """The element that changes nothing when it is combined with another."""
    element: Any
    if combine in ("fmax", "fmin") and dtype.kind in "fc":
        element = np.nan
    elif combine in ("maximum", "fmax", "minimum", "fmin"):
        largest = combine in ("minimum", "fmin")
        if dtype.kind in "iu":
            element = np.iinfo(dtype).max if largest else np.iinfo(dtype).min
        elif dtype.kind == "b":
            element = largest
        else:
            bound = np.inf if largest else -np.inf
            element = complex(bound, bound) if dtype.kind == "c" else bound
    else:
        element = {"multiply": 1, "bitwise_and": -1}.get(combine, 0)
    return np.asarray(np.array(element).astype(dtype))


def _without(operand: ArrayType, axes: tuple[int, ...]) -> ArrayType:
    require(all(0 <= axis < operand.ndim for axis in axes), "an axis is out of range")
    return operand.with_shape(tuple(n for axis, n in enumerate(operand.shape) if axis not in axes))


@primitive
class Reduce(Primitive):
    """Combines along `axes` (ascending). Nothing reduces to `identity`.

    The grouping is free, unless `in_order` asks for one element after another in C order. Products
    of floats need that: 100, 0.01, 100, 0.01, ... stays near 1, but overflows in two vector lanes.
    """

    is_reduction = True

    combine: str
    axes: tuple[int, ...]
    in_order: bool = field(default=False, kw_only=True)

    def infer(self, operand: ArrayType) -> ArrayType:
        require(self.combine in COMBINERS, "a reduction needs an associative function")
        return _without(operand, self.axes)

    def reference(self, operand: Array) -> Any:
        if self.in_order:
            operand = np.ascontiguousarray(operand)  # NumPy follows the memory.
        start = {} if operand.size else {"initial": identity(self.combine, operand.dtype)[()]}
        return getattr(np, self.combine).reduce(operand, self.axes, operand.dtype, **start)


@primitive
class ArgReduce(Primitive):
    """Where the first NaN lies, or else the first "maximum" or "minimum". 0 for an empty axis."""

    is_reduction = True

    combine: str
    axis: int

    def infer(self, operand: ArrayType) -> ArrayType:
        return _without(operand, (self.axis,)).with_dtype(INDEX)

    def reference(self, operand: Array) -> Any:
        if not operand.shape[self.axis]:
            return np.zeros_like(operand.sum(self.axis), INDEX)
        find = np.argmax if self.combine == "maximum" else np.argmin
        return find(operand, self.axis)


@primitive
class Accumulate(Primitive):
    """`ufunc.accumulate`, strictly in order, for any binary `Elementwise` function."""

    combine: str
    axis: int

    def infer(self, operand: ArrayType) -> ArrayType:
        _without(operand, (self.axis,))
        return operand

    def reference(self, operand: Array) -> Any:
        return getattr(np, self.combine).accumulate(operand, self.axis, operand.dtype)


@primitive
class Sort(Routine):
    """Sorts along the last axis: ascending, with NaN last. If `stable`, ties keep their order."""

    item_axes: ClassVar[int] = 1

    stable: bool = False

    def infer(self, operand: ArrayType) -> ArrayType:
        return operand

    def reference(self, operand: Array) -> Array:
        return np.sort(operand, stable=self.stable)


@primitive
class ArgSort(Routine):
    """The order that `Sort` gives."""

    item_axes: ClassVar[int] = 1

    stable: bool = True

    def infer(self, operand: ArrayType) -> ArrayType:
        return operand.with_dtype(INDEX)

    def reference(self, operand: Array) -> Array:
        return np.argsort(operand, stable=self.stable)


@primitive
class MatMul(Primitive):
    """`[..., m, k] @ [..., k, n]`, with equal batch axes. Vectors come as views with m or n 1."""

    is_reduction = True

    def infer(self, left: ArrayType, right: ArrayType) -> ArrayType:
        require(left.ndim == right.ndim >= 2 and left.dtype == right.dtype, "matmul's operands")
        require((*left.shape[:-2], left.shape[-1]) == right.shape[:-1], "matmul's shapes")
        return left.with_shape((*left.shape[:-1], right.shape[-1]))

    def reference(self, left: Array, right: Array) -> Any:
        return left @ right
