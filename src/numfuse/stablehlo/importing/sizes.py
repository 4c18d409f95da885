"""Sizes and indexes, which StableHLO computes in tensors and the graph holds as dimensions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, INDEX_SCALAR
from numfuse.ops import build
from numfuse.ops.elementwise import Cast, Elementwise, Select
from numfuse.ops.sources import Constant
from numfuse.ops.tools import row
from numfuse.ops.views import Concatenate, View, Window

_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "minimum": dims.minimum,
    "maximum": dims.maximum,
}
# Each comparison, as what is not negative when it holds.
_MARGINS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "less": lambda a, b: b - a - 1,
    "less_equal": lambda a, b: b - a,
    "greater": lambda a, b: a - b - 1,
    "greater_equal": lambda a, b: a - b,
}
_DEEPEST = 12
_MISMATCH = "the StableHLO program needs a size of {}, but gets {}"


def fit(value: Value, shape: Shape) -> Value:
    """`value` with exactly this shape. Raises ValueError, now or at run time, if it differs."""
    if value.shape == shape:
        return value
    for own, size in zip(value.shape, shape, strict=True):
        require(build.all_of(build.at_most(own, size), build.at_most(size, own)), size, own)
    return build.view(value, Window.whole(shape))


def require(holds: Value, needed: Dim, given: Dim) -> None:
    if (truth := build.known(holds)) is None:
        build.check(holds, ValueError, _MISMATCH, build.dim_value(needed), build.dim_value(given))
    elif not truth:
        raise ValueError(_MISMATCH.format(needed, given))


def agreeing(*values: Value) -> list[Value]:
    """Values that must have one shape, though it may be spelled in different ways."""
    return [fit(value, values[0].shape) for value in values]


def as_indexes(value: Value) -> Value:
    """What would wrap to a negative int64 stays out of range."""
    if value.dtype == np.uint64:
        value = build.apply("minimum", value, 2**62)
    return build.cast(value, INDEX)


def index_of(value: Value, *position: int) -> Dim:
    """An element of an integer tensor."""
    return _Reader(may_wrap=True).element(value, position, _DEEPEST)


def sizes_of(vector: Value) -> Shape:
    """The elements of a tensor that gives a shape or a part of one, and so has not overflowed."""
    length = vector.shape[0]
    assert isinstance(length, int)
    return tuple(_Reader(may_wrap=False).element(vector, (at,), _DEEPEST) for at in range(length))


def shape_of(vector: Value) -> Shape:
    shape = sizes_of(vector)
    for size in shape:
        require(build.at_most(0, size), 0, size)
    return tuple(dims.maximum(size, 0) for size in shape)


class _Reader:
    """Sees through the operations that made an element, so that equal sizes look equal."""

    def __init__(self, may_wrap: bool) -> None:
        self.may_wrap = may_wrap
        self.element = functools.cache(self._element)

    def _element(self, value: Value, position: Shape, depth: int) -> Dim:
        found = self._made(value, position, depth - 1) if depth else None
        if found is not None and (self._fits(found, value) or not self.may_wrap):
            return found
        scalar = as_indexes(row(value, *position))
        return scalar.dim

    @staticmethod
    def _fits(dim: Dim, value: Value) -> bool:
        limits = np.iinfo(value.dtype)
        highest = min(int(limits.max), 2**62)
        return dims.nonnegative(dim - int(limits.min)) and dims.nonnegative(highest - dim)

    def _made(self, value: Value, position: Shape, depth: int) -> Dim | None:
        node = value.producer
        if not node or not all(isinstance(at, int) for at in position):
            return None

        def read(operand: Value) -> Dim:
            return self.element(operand, position, depth)

        match node.op, node.operands:
            case Constant(array), _:
                return int(array[position])  # type: ignore[index]
            case View() as view, [base]:
                return self.element(base, view.window.at(position), depth)
            case Cast(), [source] if source.dtype.kind in "iu" and source.dtype != np.uint64:
                return read(source)
            case Elementwise(name), operands if name in _ARITHMETIC and value.dtype != np.uint64:
                return _ARITHMETIC[name](*map(read, operands))
            case Select(), [condition, if_true, if_false]:
                if (truth := self._truth(condition, read)) is not None:
                    return read(if_true if truth else if_false)
            case Concatenate(), parts if value.ndim == 1:
                (at,) = position
                for part in parts:
                    if dims.nonnegative(at) and dims.nonnegative(part.shape[0] - 1 - at):
                        return self.element(part, (at,), depth)
                    at -= part.shape[0]
        return value.dim if value.type == INDEX_SCALAR else None

    @staticmethod
    def _truth(condition: Value, read: Callable[[Value], Dim]) -> bool | None:
        node = condition.producer
        if node and isinstance(node.op, Elementwise) and node.op.name in _MARGINS:
            dtype = node.operands[0].dtype
            if dtype.kind == "i":
                margin = _MARGINS[node.op.name](*map(read, node.operands))
                if dims.nonnegative(margin) or dims.nonnegative(-margin - 1):
                    return dims.nonnegative(margin)
        return None
