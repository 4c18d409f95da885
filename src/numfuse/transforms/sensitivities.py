"""Differentiates what a solver in Python has computed, by solving again for each direction.

The derivative of an integral along a direction is another integral, and that of a trajectory is
another trajectory. A host call cannot be transposed, so each unit direction gets a solve of its
own, and the tangent is a product with these *columns*:

    y = quad(f(x, p))               c[k] = quad(jvp(f)(x, unit(k)));  dy = c @ dp

That serves both modes. A column is such a solution too, which gives the higher orders. Only the
operands that have a tangent cost a solve.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field

from numfuse.errors import CaptureError
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value, primitive
from numfuse.ir.types import ArrayType
from numfuse.ops import build
from numfuse.ops.elementwise.markers import Marker
from numfuse.ops.slopes import order
from numfuse.ops.tables import BATCH, JVP, Tangents
from numfuse.ops.tools import row, scale
from numfuse.transforms.implicit import frozen
from numfuse.transforms.stacking import Row, stack_rows

Rule = Callable[[Value, Sequence[Value], Tangents], Value | None]


@primitive
class Solution(Marker):
    """Its first operand, as a function of the others, which may have any types."""

    rules: tuple[Rule] = field(repr=False)

    def infer(self, first: ArrayType, *others: ArrayType) -> ArrayType:
        return first


BATCH.exempt.add(Solution)  # Its rule is for one element.


@JVP.register(Solution)
def _jvp(op: Solution, given: Sequence[Value], tangents: Tangents, result: Value) -> Value | None:
    return op.rules[0](result, given[1:], tangents[1:]) if any(tangents[1:]) else None


def with_rule(value: Value, operands: Sequence[Value], rule: Rule) -> Value:
    """A frozen `value`, whose tangent is `rule(value, operands, tangents)`. None is a zero."""
    return Solution((rule,))(value, *operands) if order.get() else value


def by_columns(
    like: Value, operands: Sequence[Value], tangents: Tangents, column: Callable[[Tangents], Value]
) -> Value | None:
    """A tangent of the type of `like`. `column` emits it for a direction that is no tangent."""
    moving = {at: tangent for at, tangent in enumerate(tangents) if tangent}
    if not moving:
        return None
    if any(operands[at].dtype.kind == "c" for at in moving):
        hint = "differentiate for its real and imaginary parts, and join them inside the callback"
        raise CaptureError("a solver in SciPy is differentiated for a complex value", hint=hint)

    def joined(values: Sequence[Value]) -> Value:
        rows = [build.reshape(value, (value.type.size,)) for value in values]
        return build.concatenate([build.cast(one, like.dtype) for one in rows], 0)

    # A column for a large operand would be lost in the solver's absolute tolerance.
    sizes = build.apply("absolute", frozen(joined([operands[at] for at in moving])))
    lengths = build.select(build.apply("isfinite", sizes), build.apply("maximum", sizes, 1), 1)
    (count,) = lengths.shape

    def solved(index: Dim) -> list[Value]:
        unit = build.select(build.apply("equal", build.iota((count,), 0), index), lengths, 0)
        direction: list[Value | None] = [None] * len(operands)
        start: Dim = 0
        for at in moving:
            type = operands[at].type
            part = build.reshape(build.slice_axis(unit, 0, start, type.size), type.shape)
            direction[at], start = build.cast(part, type.dtype), start + type.size
        return [build.divide(column(direction), row(lengths, index))]

    (columns,) = stack_rows(count, [Row(like.shape, like.dtype)], solved)
    weights = build.broadcast(joined(list(moving.values())), columns.shape, [0])
    return build.reduce("add", scale(weights, columns), [0])
