"""The derivatives that the records in `functions` name, and the ways to make one.

A derivative maps `(*operands, result, *tangents)` to the result's tangent. None is a zero tangent,
and at least one operand's is not None. `slope(lambda x, y: y)`, for `y = exp(x)`, is the derivative
that multiplies the tangent of `x` by `y`.

A complex function that is not holomorphic is differentiated as a map between real planes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from numfuse.ir.graph import Node, Value
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.build import add, apply, divide, multiply, select, subtract
from numfuse.ops.elementwise import FUNCTIONS, Elementwise
from numfuse.ops.elementwise.special import (
    cosine,
    logistic,
    logistic_slope,
    negative,
    one_minus_square,
    square,
)
from numfuse.ops.reductions import Reduce
from numfuse.ops.tools import scale, total, widened

Derivative = Callable[..., Value | None]


def slope(formula: Callable[[Value, Value], Value]) -> Derivative:
    """For a function of one operand: its slope, given the operand and the result."""
    return lambda x, y, tangent: scale(tangent, formula(x, y))


def run(formula: Callable[[Value, Value], list[Value]]) -> Derivative:
    """Factors of one over the slope. They divide in turn, as their product may be out of range."""
    return lambda x, y, tangent: _divided(tangent, formula(x, y))


def partials(first: Derivative, second: Derivative) -> Derivative:
    """For a function of two operands: each one's part, from `(a, b, result, its tangent)`."""
    return lambda a, b, y, da, db: total(da and first(a, b, y, da), db and second(a, b, y, db))


def symmetric(part: Derivative) -> Derivative:
    """The same where the order does not matter, from `(own, other, result, own tangent)`."""
    return partials(part, lambda a, b, result, tangent: part(b, a, result, tangent))


def _divided(tangent: Value, divisors: Sequence[Value]) -> Value:
    for divisor in divisors:
        tangent = scale(tangent, divisor, "divide")
    return tangent


def _nonzero(x: Value) -> Value:
    return select(apply("equal", x, 0), 1, x)


def gaussian(x: Value) -> Value:
    return apply("exp", negative(square(x)))


def _times_i(z: Value) -> Value:
    """Unlike a product, this keeps the sign of a zero, which picks the side of a branch cut."""
    return apply("complex", negative(apply("imag", z)), apply("real", z))


def _either_side(z: Value) -> list[Value]:
    """`1 - z` and `1 + z`, which keep the sign of a zero imaginary part."""
    return [negative(subtract(z, 1)), subtract(z, -1)]


def _roots(*factors: Value) -> list[Value]:
    return [apply("sqrt", factor) for factor in factors]


def tanh_slope(x: Value, _: Value) -> Value:
    return multiply(logistic_slope(add(x, x)), 4)


def tan_slope(x: Value, y: Value) -> Value:
    """Far from the real axis, `1 + tan(z)**2` cancels."""
    return tanh_slope(_times_i(x), y) if x.dtype.kind == "c" else add(1, square(y))


def arcsin_run(x: Value, _: Value) -> list[Value]:
    return _roots(*arctanh_run(x, _))


def arcsinh_run(x: Value, _: Value) -> list[Value]:
    return _roots(*_either_side(_times_i(x))) if x.dtype.kind == "c" else [apply("hypot", x, 1)]


def arccosh_run(x: Value, _: Value) -> list[Value]:
    return _roots(subtract(x, 1), subtract(x, -1))


def arctanh_run(x: Value, _: Value) -> list[Value]:
    return _either_side(x) if x.dtype.kind == "c" else [one_minus_square(x)]


def arctan(x: Value, _: Value, tangent: Value) -> Value:
    """Beyond 1, where `x**2` may overflow, the slope is `u**2 / (1 + u**2)` with `u = 1 / x`."""
    if x.dtype.kind == "c":
        return _divided(tangent, _either_side(_times_i(x)))
    is_far = apply("greater", apply("absolute", x), 1)
    factor = divide(1, select(is_far, x, 1))
    rest = divide(factor, add(square(select(is_far, factor, x)), 1))
    return scale(scale(tangent, factor), rest)


def logarithm(base: int) -> Derivative:
    return lambda x, _, tangent: scale(multiply(tangent, 1 / math.log(base)), x, "divide")


def reciprocal(_: Value, y: Value, tangent: Value) -> Value:
    return scale(scale(tangent, y), negative(y))


def absolute(x: Value, _: Value, tangent: Value) -> Value:
    if x.dtype.kind == "c":
        return apply("real", scale(tangent, apply("conjugate", apply("sign", x))))
    return scale(tangent, apply("sign", x))


def sign(x: Value, y: Value, tangent: Value) -> Value | None:
    if x.dtype.kind != "c":
        return None
    turn = apply("imag", scale(tangent, _nonzero(x), "divide"))
    return scale(build.cast(turn, x.dtype), multiply(y, 1j))


def linear(name: str) -> Derivative:
    """For `real`, `imag` and `conjugate`."""

    def of_part(x: Value, _: Value, tangent: Value) -> Value | None:
        return apply(name, tangent) if x.dtype.kind == "c" else None if name == "imag" else tangent

    return of_part


def mantissa(x: Value, _: Value, tangent: Value) -> Value:
    return apply("ldexp", tangent, negative(build.cast(apply("frexp_exponent", x), INDEX)))


def unchanged(a: Value, b: Value, result: Value, tangent: Value) -> Value:
    return tangent


def difference(a: Value, b: Value, _: Value, da: Value | None, db: Value | None) -> Value | None:
    return subtract(da, db) if da and db else da or (db and negative(db))


def product(a: Value, b: Value, _: Value, da: Value | None, db: Value | None) -> Value | None:
    if da and (a, da) == (b, db):
        return scale(da, add(a, a))
    return total(da and scale(da, b), db and scale(db, a))


def quotient(a: Value, b: Value, y: Value, da: Value | None, db: Value | None) -> Value | None:
    """One division serves both operands, in either direction."""
    moved = difference(a, b, y, da, db and scale(db, y))
    return moved and scale(moved, b, "divide")


def joined(a: Value, b: Value, z: Value, da: Value | None, db: Value | None) -> Value | None:
    return apply("complex", da or 0, db) if db else da and build.cast(da, z.dtype)


def remainder_by_divisor(a: Value, b: Value, _: Value, tangent: Value) -> Value:
    return scale(tangent, negative(apply("floor_divide", a, b)))


def fmod_by_divisor(a: Value, b: Value, result: Value, tangent: Value) -> Value:
    return scale(tangent, apply("rint", divide(subtract(result, a), b)))


def copysign(a: Value, b: Value, _: Value, tangent: Value) -> Value:
    kept = apply("equal", apply("signbit", a), apply("signbit", b))
    return select(kept, tangent, negative(tangent))


def power_by_base(base: Value, exponent: Value, _: Value, tangent: Value) -> Value | None:
    fixed = build.known(exponent)
    if fixed is None or fixed.ndim:
        return scale(tangent, scale(exponent, apply("power", base, subtract(exponent, 1))))
    number = fixed.item()
    if number in (0, 1):
        return tangent if number else None
    lower = base if number == 2 else apply("power", base, number - 1)
    return scale(tangent, multiply(lower, exponent))


def power_by_exponent(base: Value, _: Value, result: Value, tangent: Value) -> Value:
    return scale(tangent, multiply(result, apply("log", _nonzero(base))))


def angle_by_rise(rise: Value, across: Value, _: Value, tangent: Value) -> Value:
    return scale(tangent, _over_squared_length(across, rise, across))


def angle_by_run(rise: Value, across: Value, _: Value, tangent: Value) -> Value:
    return scale(tangent, _over_squared_length(negative(rise), rise, across))


def hypot(own: Value, other: Value, result: Value, tangent: Value) -> Value:
    return scale(tangent, cosine(own, other, result))


def logaddexp(base: float) -> Derivative:
    def part(own: Value, other: Value, _: Value, tangent: Value) -> Value:
        gap = subtract(own, other)  # The result may have rounded this away.
        are_infinite = build.all_of(apply("isinf", own), apply("equal", own, other))
        gap = select(are_infinite, 0, gap if base == math.e else multiply(gap, math.log(base)))
        return scale(tangent, logistic(gap))

    return part


def _contested(own: Value, other: Value, wins: Value, loses: Value, tangent: Value) -> Value:
    """The operand that loses is selected away, not scaled: its tangent may be infinite."""
    unless_tied = select(wins, build.constant(1, own.dtype), math.nan)
    return select(loses, 0, scale(tangent, select(apply("equal", own, other), 0.5, unless_tied)))


def maximum(own: Value, other: Value, _: Value, tangent: Value) -> Value:
    """Only the operands are read, so that a backward pass need not keep the result too."""
    return _contested(own, other, apply("less", other, own), apply("less", own, other), tangent)


def minimum(own: Value, other: Value, _: Value, tangent: Value) -> Value:
    return _contested(own, other, apply("less", own, other), apply("less", other, own), tangent)


def extreme_of_numbers(own: Value, other: Value, result: Value, tangent: Value) -> Value:
    """For `fmax` and `fmin`, in which a NaN loses."""
    wins = apply("equal", own, result)
    loses = build.all_of(apply("invert", wins), apply("equal", result, result))
    return _contested(own, other, wins, loses, tangent)


def attains(candidate: Value, extreme: Value) -> Value:
    """Whether a candidate has a share in the slope of a maximum. All share in that of a NaN."""
    return apply("bitwise_or", apply("equal", candidate, extreme), apply("isnan", extreme))


def mean_of_ties(summed: Value, ties: Value, extreme: Value) -> Value:
    """The tangent of a maximum, from the summed tangents of the candidates that attain it."""
    ties = select(apply("isnan", extreme), math.nan, ties)
    return build.cast(scale(summed, ties, "divide"), extreme.dtype)


def _over_squared_length(x: Value, a: Value, b: Value) -> Value:
    length = apply("hypot", a, b)
    return divide(divide(x, length), length)


def _is_two(value: Value) -> bool:
    fixed = build.known(value)
    return fixed is not None and bool((fixed == 2).all())


def _squared_modulus_tangent(x: Value, tangent: Value) -> Value:
    if x.dtype.kind != "c":
        return scale(tangent, add(x, x))
    return apply("real", scale(tangent, apply("conjugate", add(x, x))))


def squared_norm(node: Node) -> tuple[Value, Callable[[Value, Value], Value]] | None:
    """For `abs(x)**2` or `sqrt(x)**2` of a sum: `x`, and the tangent given `x` and its tangent.

    Both are smooth at the origin, where the chain rule would make second derivatives zero.
    """
    match node.op, node.operands:
        case Elementwise("multiply"), (root, other) if root is other:
            pass
        case Elementwise("power"), (root, other) if _is_two(other):
            pass
        case _:
            return None
    match root.producer:
        case Node(op=Elementwise("absolute"), operands=(x,)):
            return x, _squared_modulus_tangent
        case Node(op=Elementwise("sqrt"), operands=(Value(producer=Node(op=Reduce())) as x,)):
            return x, lambda _, tangent: tangent
    return None


def derivative(
    name: str, operands: Sequence[Value], tangents: Sequence[Value | None], result: Value
) -> Value | None:
    """The tangent of `result`, which is the function `name` of the operands."""
    if result.dtype == np.float16:  # The terms of a slope would be out of its range.
        wide = {value: widened(value) for value in (*operands, *tangents) if value}
        moves = [tangent and wide[tangent] for tangent in tangents]
        found = derivative(name, [wide[value] for value in operands], moves, widened(result))
        return found and build.cast(found, result.dtype)
    rule = FUNCTIONS[name].derivative
    if rule is None:
        raise NotImplementedError(f"the derivative of {name}")
    return rule(*operands, result, *tangents) if any(tangents) else None
