"""The derivative of each `Elementwise` function.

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
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.elementwise.special import (
    cosine,
    digamma,
    logistic,
    logistic_slope,
    negative,
    one_minus_square,
    square,
)
from numfuse.ops.reductions import Reduce
from numfuse.ops.tools import scale, total, widened

STEPWISE = frozenset(["floor", "ceil", "trunc", "rint", "floor_divide"])
_LN2 = math.log(2)
_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _nonzero(x: Value) -> Value:
    return select(apply("equal", x, 0), 1, x)


def _gaussian(x: Value) -> Value:
    return apply("exp", negative(square(x)))


def _times_i(z: Value) -> Value:
    """Unlike a product, this keeps the sign of a zero, which picks the side of a branch cut."""
    return apply("complex", negative(apply("imag", z)), apply("real", z))


def _either_side(z: Value) -> list[Value]:
    """`1 - z` and `1 + z`, which keep the sign of a zero imaginary part."""
    return [negative(subtract(z, 1)), subtract(z, -1)]


def _roots(*factors: Value) -> list[Value]:
    return [apply("sqrt", factor) for factor in factors]


def _arctan_tangent(x: Value, tangent: Value) -> Value:
    """Beyond 1, where `x**2` may overflow, the slope is `u**2 / (1 + u**2)` with `u = 1 / x`."""
    is_far = apply("greater", apply("absolute", x), 1)
    factor = divide(1, select(is_far, x, 1))
    slope = divide(factor, add(square(select(is_far, factor, x)), 1))
    return scale(scale(tangent, factor), slope)


# The slope, given the operand and the result.
_SLOPES: dict[str, Callable[[Value, Value], Value]] = {
    "exp": lambda x, y: y,
    "exp2": lambda x, y: multiply(y, _LN2),
    "expm1": lambda x, y: apply("exp", x),
    "sin": lambda x, y: apply("cos", x),
    "cos": lambda x, y: negative(apply("sin", x)),
    "sinh": lambda x, y: apply("cosh", x),
    "cosh": lambda x, y: apply("sinh", x),
    "tanh": lambda x, y: multiply(logistic_slope(add(x, x)), 4),
    "erf": lambda x, y: multiply(_gaussian(x), _ERF_SLOPE),
    "erfc": lambda x, y: multiply(_gaussian(x), -_ERF_SLOPE),
    "gammaln": lambda x, y: digamma(x),
}

# Factors of one over the slope. They divide in turn, since their product may be out of range.
_RUNS: dict[str, Callable[[Value, Value], list[Value]]] = {
    "sqrt": lambda x, y: [add(y, y)],
    "cbrt": lambda x, y: [multiply(square(y), 3)],
    "log": lambda x, y: [x],
    "log1p": lambda x, y: [add(x, 1)],
    "arcsin": lambda x, y: _roots(one_minus_square(x)),
    "arcsinh": lambda x, y: [apply("hypot", x, 1)],
    "arccosh": lambda x, y: _roots(subtract(x, 1), subtract(x, -1)),
    "arctanh": lambda x, y: [one_minus_square(x)],
}
_COMPLEX_RUNS: dict[str, Callable[[Value, Value], list[Value]]] = {
    **_RUNS,
    "arcsin": lambda z, y: _roots(*_either_side(z)),
    "arcsinh": lambda z, y: _roots(*_either_side(_times_i(z))),
    "arctanh": lambda z, y: _either_side(z),
    "arctan": lambda z, y: _either_side(_times_i(z)),
}


def _unary(name: str, x: Value, result: Value, tangent: Value) -> Value | None:
    is_complex = x.dtype.kind == "c"
    if name in _SLOPES:
        return scale(tangent, _SLOPES[name](x, result))
    if runs := (_COMPLEX_RUNS if is_complex else _RUNS).get(name):
        for run in runs(x, result):
            tangent = scale(tangent, run, "divide")
        return tangent
    match name:
        case "reciprocal":
            return scale(scale(tangent, result), negative(result))
        case "log2" | "log10":
            return scale(multiply(tangent, 1 / math.log(int(name[3:]))), x, "divide")
        case "tan" if is_complex:  # Far from the real axis, `1 + tan(z)**2` cancels.
            return scale(tangent, _SLOPES["tanh"](_times_i(x), result))
        case "tan":
            return scale(tangent, add(1, square(result)))
        case "arccos":
            return _unary("arcsin", x, result, negative(tangent))
        case "arctan":
            return _arctan_tangent(x, tangent)
        case "absolute" if is_complex:
            return apply("real", scale(tangent, apply("conjugate", apply("sign", x))))
        case "absolute":
            return scale(tangent, apply("sign", x))
        case "sign" if is_complex:
            turn = apply("imag", scale(tangent, _nonzero(x), "divide"))
            return scale(build.cast(turn, x.dtype), multiply(result, 1j))
        case "sign" | "imag" if not is_complex:
            return None
        case "real" | "conjugate" if not is_complex:
            return tangent
        case "negative" | "real" | "imag" | "conjugate":
            return apply(name, tangent)
        case "frexp_mantissa":
            exponent = build.cast(apply("frexp_exponent", x), INDEX)
            return apply("ldexp", tangent, negative(exponent))
    raise NotImplementedError(f"the derivative of {name}")


def _power_slope(base: Value, exponent: Value) -> Value | None:
    fixed = build.known(exponent)
    if fixed is None or fixed.ndim:
        return scale(exponent, apply("power", base, subtract(exponent, 1)))
    number = fixed.item()
    if number in (0, 1):
        return exponent if number else None
    return multiply(base if number == 2 else apply("power", base, number - 1), exponent)


def _symmetric(name: str, own: Value, other: Value, result: Value, tangent: Value) -> Value | None:
    """The part that one operand gives, for a function in which their order does not matter."""
    match name:
        case "add":
            return tangent
        case "multiply":
            return scale(tangent, other)
        case "hypot":
            return scale(tangent, cosine(own, other, result))
        case "logaddexp" | "logaddexp2":
            gap = subtract(own, other)  # The result may have rounded this away.
            are_infinite = build.all_of(apply("isinf", own), apply("equal", own, other))
            gap = select(are_infinite, 0, gap if name == "logaddexp" else multiply(gap, _LN2))
            return scale(tangent, logistic(gap))
        case "maximum" | "minimum":
            # Only the operands are read, so that a backward pass need not keep the result too.
            low, high = (other, own) if name == "maximum" else (own, other)
            wins, loses = apply("less", low, high), apply("less", high, low)
        case "fmax" | "fmin":
            wins = apply("equal", own, result)
            loses = build.all_of(apply("invert", wins), apply("equal", result, result))
        case _:
            raise NotImplementedError(f"the derivative of {name}")
    # The operand that loses is selected away, not scaled: its tangent may be infinite.
    unless_tied = select(wins, build.constant(1, own.dtype), math.nan)
    return select(loses, 0, scale(tangent, select(apply("equal", own, other), 0.5, unless_tied)))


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


def _first(name: str, a: Value, b: Value, result: Value, tangent: Value) -> Value | None:
    match name:
        case "subtract" | "remainder" | "fmod" | "nextafter":
            return tangent
        case "divide":
            return scale(tangent, b, "divide")
        case "power":
            slope = _power_slope(a, b)
            return slope and scale(tangent, slope)
        case "copysign":
            kept = apply("equal", apply("signbit", a), apply("signbit", b))
            return select(kept, tangent, negative(tangent))
        case "arctan2":
            return scale(tangent, _over_squared_length(b, a, b))
        case "ldexp":
            return apply("ldexp", tangent, b)
        case "complex":
            return build.cast(tangent, result.dtype)
    return _symmetric(name, a, b, result, tangent)


def _second(name: str, a: Value, b: Value, result: Value, tangent: Value) -> Value | None:
    match name:
        case "copysign" | "nextafter":
            return None
        case "subtract":
            return negative(tangent)
        case "remainder":
            return scale(tangent, negative(apply("floor_divide", a, b)))
        case "fmod":
            return scale(tangent, apply("rint", divide(subtract(result, a), b)))
        case "power":
            return scale(tangent, multiply(result, apply("log", _nonzero(a))))
        case "arctan2":
            return scale(tangent, _over_squared_length(negative(a), a, b))
        case "complex":
            return apply("complex", 0, tangent)
    return _symmetric(name, b, a, result, tangent)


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
    first, second = tangents[0], tangents[-1]
    a, b = operands[0], operands[-1]
    if name in STEPWISE:
        return None
    if len(operands) == 1:
        return first and _unary(name, a, result, first)
    if name == "multiply" and first and (a, first) == (b, second):
        return scale(first, add(a, a))
    if name in ("subtract", "complex") and first and second:
        return apply(name, first, second)
    if name == "divide" and second:
        # One division serves both operands, in either direction.
        pull = scale(second, result)
        return scale(subtract(first, pull) if first else negative(pull), b, "divide")
    return total(
        first and _first(name, a, b, result, first), second and _second(name, a, b, result, second)
    )
