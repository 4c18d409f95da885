"""What the code for small matrices is written with: elements, arrays of them, and loops.

An element is a scalar, or a vector that holds one entry of several items that lie side by side.
The same text serves for both, and for loops that are unrolled or not:

    for i in items.range(side):
        a[i, i] = a[i, i] + 1
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.builder import I1, I8, Builder, Value
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.llvm.vectors import Access, Lanes
from numfuse.backends.codegen.routines.function import BufferView, Size
from numfuse.ir.types import BOOL, INDEX, DType
from numfuse.ops.factorisations import REAL

LONGEST_UNROLLED = 4


def _function(name: str, dtype: DType | None = None) -> Callable[..., Element]:
    def method(self: Element, *others: Element | float) -> Element:
        items, operands = self.items, [self.value, *(self.lift(other).value for other in others)]
        value = maths.apply(items.builder, items.target, name, self.dtype, operands)
        return Element(items, dtype or self.dtype, value)

    return method


@dataclass(frozen=True, eq=False)
class Element:
    """A real or complex number, an integer or a truth value, in each lane."""

    items: Items
    dtype: DType
    value: Value

    def lift(self, other: Element | Size | float) -> Element:
        return other if isinstance(other, Element) else self.items.number(other, self.dtype)

    def astype(self, dtype: DType) -> Element:
        if dtype == self.dtype:
            return self
        value = maths.cast(self.items.builder, self.items.target, self.value, self.dtype, dtype)
        return Element(self.items, dtype, value)

    __add__, __sub__, __mul__ = map(_function, ("add", "subtract", "multiply"))
    __truediv__, __neg__, __abs__ = map(_function, ("divide", "negative", "absolute"))
    __and__, __or__, __invert__ = map(_function, ("bitwise_and", "bitwise_or", "invert"))
    __lt__, __le__ = _function("less", BOOL), _function("less_equal", BOOL)
    __gt__, __ge__ = _function("greater", BOOL), _function("greater_equal", BOOL)
    equals, real, imag = _function("equal", BOOL), _function("real", REAL), _function("imag", REAL)
    sqrt, copysign, conjugate = map(_function, ("sqrt", "copysign", "conjugate"))
    reciprocal, multiply_add = map(_function, ("reciprocal", "multiply_add"))

    def at_least(self, other: Element) -> Element:
        """The larger, where neither is NaN."""
        return where(other > self, other, self)


def where(condition: Element, chosen: Element | float, otherwise: Element | float) -> Element:
    model = chosen if isinstance(chosen, Element) else otherwise
    assert isinstance(model, Element)
    sides = model.lift(chosen).value, model.lift(otherwise).value
    return replace(model, value=maths.select(model.items.builder, condition.value, *sides))


class Variable:
    def __init__(self, initial: Element) -> None:
        self._model = initial
        self._variable = initial.items.builder.variable(initial.value)

    @property
    def value(self) -> Element:
        return replace(self._model, value=self._variable.get())

    @value.setter
    def value(self, element: Element) -> None:
        self._variable.set(element.value)


@dataclass(frozen=True)
class Array:
    """A scalar, vector or matrix for each lane. An entry lies `spacing` after the one before."""

    items: Items
    buffer: BufferView
    spacing: int

    @property
    def side(self) -> int:
        side: int = self.buffer.shape[0]
        return side

    def _locate(self, index: Any) -> tuple[Access, Value]:
        is_matrix = isinstance(index, tuple)
        position = index[0] * self.buffer.shape[1] + index[1] if is_matrix else index
        access = Access(self.items.builder, self.buffer.dtype, self.items.lanes)
        return access, self.buffer.pointer(position * self.spacing)

    def __getitem__(self, index: Any) -> Element:
        access, pointer = self._locate(index)
        return Element(self.items, self.buffer.dtype, access.load(pointer, 1))

    def __setitem__(self, index: Any, element: Element) -> None:
        access, pointer = self._locate(index)
        access.store(element.value, pointer, 1)


@dataclass(frozen=True)
class Items:
    """The items that are being worked on at once, one in each lane."""

    builder: Builder
    target: Target
    lanes: Lanes
    is_unrolled: bool

    def number(self, number: Size | float, dtype: DType = REAL) -> Element:
        """A constant, or an index of a loop, in every lane."""
        if isinstance(number, int | float):
            return Element(self, dtype, types.constant(number, dtype, self.lanes.width))
        return self.spread(Element(self, INDEX, number)).astype(dtype)

    def spread(self, scalar: Element) -> Element:
        value = types.splat(self.builder, scalar.value, self.lanes.width)
        return Element(self, scalar.dtype, value)

    def local(self, *shape: int) -> Array:
        """Real numbers on the stack."""
        width, size = self.lanes.width, shape[0] * (shape[1] if shape[1:] else 1)
        data = self.builder.stack(I8, max(size, 1) * width * REAL.itemsize, align=64)
        return Array(self, BufferView(self.builder, data, shape, REAL), width)

    def range(self, start: Size, stop: Size, backwards: bool = False) -> Iterator[Any]:
        """Python's loop runs over ints if it is unrolled, or else once, inside a loop of LLVM's."""
        if self.is_unrolled and isinstance(start, int) and isinstance(stop, int):
            yield from reversed(range(start, stop)) if backwards else range(start, stop)
            return
        with self.builder.loop(start, stop) as loop:
            yield start + stop - 1 - loop.index if backwards else loop.index

    def least(self, first: Size, second: Size) -> Size:
        is_known = isinstance(first, int) and isinstance(second, int)
        return min(first, second) if is_known else self.builder.minimum(first, second)

    def dot(
        self, start: Size, stop: Size, pair: Callable[[Any], tuple[Element, Element]], dtype: DType
    ) -> Element:
        """The sum of the pairs' products, in order."""
        if self.is_unrolled and isinstance(start, int) and isinstance(stop, int):
            total = None
            for left, right in map(pair, range(start, stop)):
                total = left * right if total is None else left.multiply_add(right, total)
            return total or self.number(0, dtype)
        running = Variable(self.number(0, dtype))
        for at in self.range(start, stop):
            left, right = pair(at)
            running.value = left.multiply_add(right, running.value)
        return running.value

    def bits(self, condition: Element) -> Value:
        """An integer with a bit for each lane."""
        return self.builder.bitcast(condition.value, ir.IntType(self.lanes.width))

    def any(self, condition: Element) -> Value:
        bits = self.bits(condition)
        return bits if bits.type == I1 else self.builder.icmp_unsigned("!=", bits, bits.type(0))

    def if_any(self, condition: Element, likely: bool | None = None) -> AbstractContextManager[Any]:
        entered: AbstractContextManager[Any] = self.builder.if_then(self.any(condition), likely)
        return entered
