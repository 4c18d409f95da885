"""Operations along axes: reductions, running totals, sorting, bit packing and the matrix product.

None of them changes the dtype that it accumulates in. Capture has promoted it, and has widened
float16 for sums and products.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import field
from typing import Any, ClassVar, cast

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Node, Primitive, primitive
from numfuse.ir.shapes import LONGEST_UNROLLED, at_most
from numfuse.ir.types import BOOL, INDEX, Array, ArrayType, DType, require
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.fusible import Cone, E, Elements, Fusible, Read
from numfuse.ops.routines import Routine

COMBINERS = (
    *("add", "multiply", "maximum", "minimum", "fmax", "fmin"),
    *("bitwise_and", "bitwise_or", "bitwise_xor"),
)
_SMALL_MATRIX_VECTOR = 1 << 16
_TINY_PRODUCT = 512
_TITLES = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_TITLES |= {"bitwise_and": "all", "bitwise_or": "any"}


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


class Reduction(Fusible):
    """Combines *terms* along some axes. They are computed in its loop, and never stored."""

    is_reduction = True

    def terms(self, node: Node) -> tuple[Shape, tuple[int, ...], str]:
        """The shape of all the terms, the axes to combine them along, and the function for that."""
        raise NotImplementedError

    def term(self, elements: Elements[E], node: Node, index: Shape) -> E:
        return elements.at(node.operands[0], index)


@primitive
class Reduce(Reduction):
    """Combines along `axes` (ascending). Nothing reduces to `identity`.

    The grouping is free, unless `in_order` asks for one element after another in C order. Products
    of floats need that: 100, 0.01, 100, 0.01, ... stays near 1, but overflows in two vector lanes.
    """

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

    def terms(self, node: Node) -> tuple[Shape, tuple[int, ...], str]:
        return node.operands[0].shape, self.axes, self.combine

    def cone(self, node: Node, below: Cone) -> Cone | None:
        """A few terms are written out, and then fuse with their readers too."""
        count = dims.product(node.operands[0].shape[axis] for axis in self.axes)
        if isinstance(count, int) and count <= LONGEST_UNROLLED:
            return below._replace(cost=below.cost + 1).times(count)
        return None

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        kept, dtype, combine = iter(index), node.result.dtype, Elementwise(self.combine)
        shape: Any = node.operands[0].shape
        choices: list[Sequence[Dim]] = [
            range(size) if axis in self.axes else [next(kept)] for axis, size in enumerate(shape)
        ]
        terms = [self.term(elements, node, position) for position in itertools.product(*choices)]
        neutral = elements.literal(identity(self.combine, dtype)[()], dtype)
        if not terms or self.combine == "add":  # NumPy's sum of negative zeros is positive.
            terms.append(neutral)
        elif self.in_order and dtype.kind == "c":  # Its first 1 changes an infinity.
            terms.insert(0, neutral)
        return functools.reduce(lambda a, b: elements.apply(combine, (a, b), dtype, node), terms)

    @property
    def title(self) -> str:
        return _TITLES.get(self.combine, self.combine)


@primitive
class ArgReduce(Reduction):
    """Where the first NaN lies, or else the first "maximum" or "minimum". 0 for an empty axis."""

    combine: str
    axis: int

    def infer(self, operand: ArrayType) -> ArrayType:
        return _without(operand, (self.axis,)).with_dtype(INDEX)

    def reference(self, operand: Array) -> Any:
        if not operand.shape[self.axis]:
            return np.zeros_like(operand.sum(self.axis), INDEX)
        find = np.argmax if self.combine == "maximum" else np.argmin
        return find(operand, self.axis)

    def counts_to(self, node: Node) -> Dim:
        return node.operands[0].shape[self.axis]

    def terms(self, node: Node) -> tuple[Shape, tuple[int, ...], str]:
        return node.operands[0].shape, (self.axis,), self.combine

    @property
    def title(self) -> str:
        return "arg" + _TITLES.get(self.combine, self.combine)


@primitive
class Accumulate(Primitive):
    """`ufunc.accumulate`, strictly in order, for any binary `Elementwise` function."""

    is_total = True

    combine: str
    axis: int

    def infer(self, operand: ArrayType) -> ArrayType:
        _without(operand, (self.axis,))
        return operand

    def reference(self, operand: Array) -> Any:
        return getattr(np, self.combine).accumulate(operand, self.axis, operand.dtype)

    @property
    def title(self) -> str:
        return "cum" + _TITLES.get(self.combine, self.combine)


@primitive
class Sort(Routine):
    """Sorts along the last axis: ascending, with NaN last. If `stable`, ties keep their order."""

    gives_order = False

    item_axes: ClassVar[int] = 1

    stable: bool = False

    def infer(self, operand: ArrayType) -> ArrayType:
        return operand

    def reference(self, operand: Array) -> Array:
        return np.sort(operand, stable=self.stable)


@primitive
class ArgSort(Routine):
    """The order that `Sort` gives."""

    gives_order = True

    item_axes: ClassVar[int] = 1

    stable: bool = True

    def infer(self, operand: ArrayType) -> ArrayType:
        return operand.with_dtype(INDEX)

    def reference(self, operand: Array) -> Array:
        return np.argsort(operand, stable=self.stable)

    def counts_to(self, node: Node) -> Dim:
        return node.operands[0].shape[-1]


@primitive
class Partition(Routine):
    """As `Sort`, from position `first` to `last` of each row. On either side, in any order.

    Those two operands have an int64 for each row, and `0 <= first <= last < length` unless the rows
    are empty. With `gives_order`, the result is the indexes of that same arrangement.
    """

    item_axes: ClassVar[int] = 1

    gives_order: bool = False

    def infer(self, rows: ArrayType, first: ArrayType, last: ArrayType) -> ArrayType:
        require(first == last == ArrayType(rows.shape[:-1], INDEX), "a partition's positions")
        return rows.with_dtype(INDEX) if self.gives_order else rows

    def reference(self, rows: Array, first: Array, last: Array) -> Array:
        return np.argsort(rows) if self.gives_order else np.sort(rows)

    def counts_to(self, node: Node) -> Dim | None:
        return node.operands[0].shape[-1] if self.gives_order else None


@primitive
class Extremes(Routine):
    """The first `count` elements that `Sort` or `ArgSort` gives, or with `is_largest` the last.

    `count` is at most the length of a row. Only passes make it: see `passes.selections`.
    """

    item_axes: ClassVar[int] = 1

    count: Dim
    is_largest: bool
    gives_order: bool
    stable: bool

    def infer(self, rows: ArrayType) -> ArrayType:
        return ArrayType((*rows.shape[:-1], self.count), INDEX if self.gives_order else rows.dtype)

    def reference(self, rows: Array) -> Array:
        whole = (np.argsort if self.gives_order else np.sort)(rows, stable=self.stable)
        return (
            whole[..., rows.shape[-1] - self.count :]
            if self.is_largest
            else whole[..., : self.count]
        )

    def counts_to(self, node: Node) -> Dim | None:
        return node.operands[0].shape[-1] if self.gives_order else None


@primitive
class PackBits(Routine):
    """As `np.packbits` along the last axis. With `is_big`, a byte's first bit is its highest."""

    item_axes: ClassVar[int] = 1

    is_big: bool

    def infer(self, mask: ArrayType) -> ArrayType:
        require(mask.dtype == BOOL and mask.ndim > 0, "packing needs rows of truth values")
        return ArrayType((*mask.shape[:-1], (mask.shape[-1] + 7) // 8), np.dtype(np.uint8))

    def reference(self, mask: Array) -> Array:
        return np.packbits(mask, -1, bitorder="big" if self.is_big else "little")


@primitive
class MatMul(Reduction):
    """`[..., m, k] @ [..., k, n]`, with equal batch axes. Vectors come as views with m or n 1."""

    sums_products = True
    combine = "add"

    def infer(self, left: ArrayType, right: ArrayType) -> ArrayType:
        require(left.ndim == right.ndim >= 2 and left.dtype == right.dtype, "matmul's operands")
        require((*left.shape[:-2], left.shape[-1]) == right.shape[:-1], "matmul's shapes")
        return left.with_shape((*left.shape[:-1], right.shape[-1]))

    def reference(self, left: Array, right: Array) -> Any:
        return left @ right

    def terms(self, node: Node) -> tuple[Shape, tuple[int, ...], str]:
        return (*node.result.shape, node.operands[0].shape[-1]), (node.result.ndim,), "add"

    def term(self, elements: Elements[E], node: Node, index: Shape) -> E:
        (left, right), (*batch, row, column, at) = node.operands, index
        factors = elements.at(left, (*batch, row, at)), elements.at(right, (*batch, at, column))
        return elements.apply(Elementwise("multiply"), factors, left.dtype, node)

    def reads(self, node: Node) -> Iterator[Read]:
        for operand, other in zip(node.operands, node.result.shape[::-1], strict=False):
            yield Read(operand, repeated=other != 1, in_memory=self.is_library_call(node))

    def is_library_call(self, node: Node) -> bool:
        """Whether it pays to call the tuned routine. If not, it is a plain reduction."""
        return self._is_large(node) and not self._is_shallow(node)

    def cone(self, node: Node, below: Cone) -> Cone | None:
        """A large product of a few terms is written out, as a short sum is."""
        if not (self._is_large(node) and self._is_shallow(node)):
            return None
        return below._replace(cost=below.cost + 2).times(cast(int, node.operands[0].shape[-1]))

    def element(self, elements: Elements[E], node: Node, index: Shape) -> E:
        dtype, depth = node.result.dtype, cast(int, node.operands[0].shape[-1])
        terms = [self.term(elements, node, (*index, at)) for at in range(depth)]
        terms.append(elements.literal(0, dtype))  # A sum of negative zeros is positive.
        add = Elementwise("add")
        return functools.reduce(lambda a, b: elements.apply(add, (a, b), dtype, node), terms)

    def _is_shallow(self, node: Node) -> bool:
        depth = node.operands[0].shape[-1]
        return isinstance(depth, int) and depth <= LONGEST_UNROLLED

    def _is_large(self, node: Node) -> bool:
        rows, columns = node.result.shape[-2:]
        work = rows * columns * node.operands[0].shape[-1]
        if node.result.dtype.char not in "fd" or rows == columns == 1:
            return False
        return not at_most(work, _SMALL_MATRIX_VECTOR if 1 in (rows, columns) else _TINY_PRODUCT)
