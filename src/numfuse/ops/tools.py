"""Shorthand that the rules and the transforms share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Primitive, Value, emit
from numfuse.ir.types import BOOL, arithmetic_dtype, kind_of
from numfuse.ops import build
from numfuse.ops.elementwise.markers import Scale
from numfuse.ops.views import Window


def is_inexact(value: Value) -> bool:
    return kind_of(value.dtype) in "fc"


def or_zeros(tangent: Value | None, primal: Value) -> Value:
    return tangent or build.zeros(primal.type)


def widened(value: Value) -> Value:
    """A 16-bit float as float32. A constant stays visibly constant."""
    dtype, fixed = arithmetic_dtype(value.dtype), build.known(value)
    if dtype != value.dtype and fixed is not None and not fixed.ndim:
        return build.full(value.shape, fixed, dtype)
    return build.cast(value, dtype)


def are_alike(a: Value, b: Value) -> bool:
    """Whether two values are computed alike, as two reads of one view are."""
    first, second = a.producer, b.producer
    if a is b or not first or not second or first.regions:
        return a is b
    is_alike = first.op == second.op and len(first.operands) == len(second.operands)
    return is_alike and all(map(are_alike, first.operands, second.operands))


def total(*terms: Value | None) -> Value | None:
    """The sum of the terms that are not symbolic zeros."""
    found = None
    for term in filter(None, terms):
        found = build.add(found, term) if found else term
    return found


def _is_finite(value: Value) -> bool:
    node = value.producer
    if node and node.op.copies_operand and node.operands[0].dtype == BOOL:
        return True
    choices = map(build.known, (node and node.op.choices(node)) or [value])
    return all(choice is not None and np.isfinite(choice).all() for choice in choices)


def scale(operand: Value, factor: Value, name: Literal["multiply", "divide"] = "multiply") -> Value:
    """A product or quotient in which zeros of `operand` stay zero. Only doubt costs anything."""
    fixed, first = build.known(factor), build.known(operand)
    if fixed is not None and np.all(fixed == 1):
        return operand
    if _is_finite(factor) and (name == "multiply" or (fixed is not None and fixed.all())):
        return build.apply(name, operand, factor)
    if first is not None and first.all():
        unit = name == "multiply" and np.all(first == 1)
        return factor if unit else build.apply(name, operand, factor)
    return Scale(name)(operand, factor)


def half_square_tangent(x: Value, tangent: Value) -> Value:
    """The tangent of `abs(x)**2 / 2`. Where `x` is 0 it is 0, whatever its cotangent."""
    if x.dtype.kind != "c":
        return Scale("multiply", symmetric=True)(tangent, x)
    return build.apply("real", Scale("multiply", True)(tangent, build.apply("conjugate", x)))


def halves(value: Value) -> tuple[Value, Value]:
    """Two floats of 26 bits whose sum is `value`, so that their products are exact."""
    scaled = build.multiply(value, 2.0**27 + 1)
    high = build.subtract(scaled, build.subtract(scaled, value))
    return high, build.subtract(value, high)


def fit(value: Value, shape: Shape) -> Value:
    """`value`, typed with a shape that is known to equal its own at run time."""
    return value if value.shape == shape else build.view(value, Window.whole(shape))


def row_window(shape: Shape, position: Sequence[Dim]) -> Window:
    """The window `[position]` on an array of this shape."""
    rest = shape[len(position) :]
    return Window.of(rest, [*position, *map(dims.axis, range(len(rest)))])


def row(operand: Value, *position: Dim) -> Value:
    return build.view(operand, row_window(operand.shape, position))


def without_axes(window: Window, axes: Sequence[int]) -> Window:
    """The part of a window at position 0 along `axes`."""
    kept = [axis for axis in range(len(window.shape)) if axis not in axes]
    return window.then(Window.transposing(window.shape, kept))


def repeats(value: Value) -> list[int]:
    """The axes along which `value` is visibly a broadcast."""
    view = build.as_view(value)
    return view[1].repeated_axes if view else []


def drop_axes(value: Value, axes: Sequence[int]) -> Value:
    """`value` without axes that have size 1, or that it `repeats`."""
    # A new view would read `value`'s base again, after updates that could then not be in place.
    return build.view(value, without_axes(Window.whole(value.shape), axes)) if axes else value


def counted_loop(
    count: Dim, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """As `build.repeat`, with the index as a dimension."""
    return build.repeat(count, initial, lambda index, *carried: step(index.dim, *carried))


def linear_jvp(
    op: Primitive, operands: Sequence[Value], tangents: Sequence[Value | None], _: Value
) -> Value | None:
    """The JVP rule of what is linear in its first operand, and does not vary with the others."""
    return tangents[0] and op(tangents[0], *operands[1:])


def unchanged(op: Primitive, *operands: Value) -> Sequence[Value]:
    """The BATCH rule of what treats all its leading axes alike, however many there are."""
    return emit(op, operands).results
