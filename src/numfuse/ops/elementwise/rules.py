"""Rules for operations on each element alone.

As in JAX, a transpose does not conjugate: it keeps the pairing `real(cotangent * tangent)`.
"""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.build import apply
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.elementwise import Cast, Elementwise, Select
from numfuse.ops.elementwise import functions as functions  # It fills `FUNCTIONS`.
from numfuse.ops.elementwise.derivatives import derivative
from numfuse.ops.elementwise.markers import Barrier, Marker, Scale, WithSlopes
from numfuse.ops.factors import FACTORS, stacked
from numfuse.ops.fusible import Pointwise
from numfuse.ops.tables import BATCH, JVP, TRANSPOSE, NotLinearError, Tangents
from numfuse.ops.tools import or_zeros, scale, total, unchanged, widened

BATCH.register(Pointwise, Marker)(unchanged)
FACTORS.register(Pointwise)(lambda op, node: stacked(node, node.result.ndim))


@JVP.register(Elementwise)
def _elementwise_jvp(
    op: Elementwise, operands: Sequence[Value], tangents: Tangents, result: Value
) -> Value | None:
    return derivative(op.name, operands, tangents, result)


@TRANSPOSE.register(Elementwise)
def _elementwise_transpose(
    op: Elementwise, operands: Sequence[Value | Cotangent], cotangent: Value
) -> None:
    for position, operand in enumerate(operands):
        if isinstance(operand, Cotangent):
            term = _transposed(op.name, position, operands[-1 - position], cotangent)
            operand.add(build.cast(term, operand.type.dtype))


def _transposed(name: str, position: int, other: Value | Cotangent, cotangent: Value) -> Value:
    match name, position, other:
        case ("add" | "real", _, _) | ("subtract", 0, _):
            return cotangent
        case ("negative", _, _) | ("subtract", 1, _):
            return apply("negative", cotangent)
        case ("conjugate", _, _):
            return apply("conjugate", cotangent)
        case ("imag", _, _):
            return apply("complex", 0, apply("negative", cotangent))
        case ("complex", 0, _):
            return apply("real", cotangent)
        case ("complex", 1, _):
            return apply("negative", apply("imag", cotangent))
        case ("multiply", _, Value() as factor):
            return scale(cotangent, factor)
        case ("divide", 0, Value() as divisor):
            return scale(cotangent, divisor, "divide")
        case ("ldexp", 0, Value() as exponent):
            return apply("ldexp", cotangent, exponent)
    raise NotLinearError


@JVP.register(Scale)
def _scale_jvp(
    op: Scale, operands: Sequence[Value], tangents: Tangents, result: Value
) -> Value | None:
    (operand, factor), (first, second) = operands, tangents
    if second:
        divides = op.name == "divide"
        slope = apply("negative", op(result, factor)) if divides else operand
        second = Scale("multiply", symmetric=True)(second, slope)
    return total(first and op(first, factor), second)


@TRANSPOSE.register(Scale)
def _scale_transpose(op: Scale, operands: Sequence[Value | Cotangent], cotangent: Value) -> None:
    match operands:
        case (Cotangent() as operand, Value() as factor):
            plain = not op.symmetric
            operand.add(scale(cotangent, factor, op.name) if plain else op(cotangent, factor))
        case (Value() as factor, Cotangent() as operand) if op.name == "multiply":
            operand.add(Scale("multiply", symmetric=True)(cotangent, factor))
        case _:
            raise NotLinearError


@JVP.register(WithSlopes)
def _stated_jvp(
    op: WithSlopes, operands: Sequence[Value], tangents: Tangents, result: Value
) -> Value | None:
    given = [widened(value) for value in (*operands[1:], result)]
    pairs = zip(tangents[1:], op.slopes, strict=True)
    found = total(*(tangent and scale(widened(tangent), slope(*given)) for tangent, slope in pairs))
    return found and build.cast(found, result.dtype)


@JVP.register(Barrier)
def _barrier_jvp(
    op: Barrier, _: Sequence[Value], tangents: Sequence[Value], result: Value
) -> Value:
    return tangents[0]


@JVP.register(Select)
def _select_jvp(op: Select, operands: Sequence[Value], tangents: Tangents, _: Value) -> Value:
    return op(operands[0], *map(or_zeros, tangents[1:], operands[1:]))


@TRANSPOSE.register(Select)
def _select_transpose(op: Select, operands: Sequence[Value | Cotangent], cotangent: Value) -> None:
    condition, if_true, if_false = operands
    assert isinstance(condition, Value)
    if isinstance(if_true, Cotangent):
        if_true.add(build.select(condition, cotangent, 0))
    if isinstance(if_false, Cotangent):
        if_false.add(build.select(condition, 0, cotangent))


@JVP.register(Cast)
def _cast_jvp(op: Cast, operands: Sequence[Value], tangents: Sequence[Value], _: Value) -> Value:
    return op(tangents[0])


@TRANSPOSE.register(Cast)
def _cast_transpose(op: Cast, operands: Sequence[Cotangent], cotangent: Value) -> None:
    operands[0].add(build.cast(cotangent, operands[0].type.dtype))
