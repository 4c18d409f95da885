"""The derivative of each `Elementwise` function.

A complex function that is not holomorphic is differentiated as a map between real planes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from numfuse.ir.graph import Node, Value
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.build import add, apply, divide, multiply, select, subtract
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.reductions import Reduce
from numfuse.ops.rules.tools import scale, total

STEPWISE = frozenset(["floor", "ceil", "trunc", "rint", "floor_divide"])
_LN2, _LN10 = math.log(2), math.log(10)
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_DIGAMMA_SHIFT = 10
# Bernoulli numbers B(2k) / 2k. From 10 up, the next term is below double precision.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)


def _square(x: Value) -> Value:
    return multiply(x, x)


def _negative(x: Value) -> Value:
    return apply("negative", x)


def _one_minus_square(x: Value) -> Value:
    return multiply(subtract(1, x), add(1, x))


def _nonzero(x: Value) -> Value:
    return select(apply("equal", x, 0), 1, x)


def _gaussian(x: Value) -> Value:
    return apply("exp", _negative(_square(x)))


def _digamma(x: Value) -> Value:
    """Reflects a negative argument, then steps up to where the asymptotic series holds."""
    reflected = apply("less", x, 0)
    positive = select(reflected, subtract(1, x), x)
    far = add(positive, _DIGAMMA_SHIFT)
    inverse_square = divide(1, _square(far))
    series = multiply(inverse_square, _DIGAMMA_SERIES[-1])
    for coefficient in _DIGAMMA_SERIES[-2::-1]:
        series = multiply(inverse_square, add(series, coefficient))
    result = subtract(apply("log", far), add(divide(0.5, far), series))
    for step in range(_DIGAMMA_SHIFT):
        result = subtract(result, divide(1, add(positive, step)))
    angle = multiply(subtract(x, apply("rint", x)), math.pi)
    return select(reflected, subtract(result, divide(math.pi, apply("tan", angle))), result)


# The slope, given the operand and the result.
_SLOPES: dict[str, Callable[[Value, Value], Value]] = {
    "reciprocal": lambda x, y: _negative(_square(y)),
    "exp": lambda x, y: y,
    "exp2": lambda x, y: multiply(y, _LN2),
    "expm1": lambda x, y: apply("exp", x),
    "sin": lambda x, y: apply("cos", x),
    "cos": lambda x, y: _negative(apply("sin", x)),
    "tan": lambda x, y: add(1, _square(y)),
    "sinh": lambda x, y: apply("cosh", x),
    "cosh": lambda x, y: apply("sinh", x),
    "tanh": lambda x, y: subtract(1, _square(y)),
    "erf": lambda x, y: multiply(_gaussian(x), _ERF_SLOPE),
    "erfc": lambda x, y: multiply(_gaussian(x), -_ERF_SLOPE),
    "gammaln": lambda x, y: _digamma(x),
}

# One over the slope.
_RUNS: dict[str, Callable[[Value, Value], Value]] = {
    "sqrt": lambda x, y: add(y, y),
    "cbrt": lambda x, y: multiply(_square(y), 3),
    "log": lambda x, y: x,
    "log2": lambda x, y: multiply(x, _LN2),
    "log10": lambda x, y: multiply(x, _LN10),
    "log1p": lambda x, y: add(x, 1),
    "arcsin": lambda x, y: apply("sqrt", _one_minus_square(x)),
    "arccos": lambda x, y: _negative(apply("sqrt", _one_minus_square(x))),
    "arctan": lambda x, y: add(_square(x), 1),
    "arcsinh": lambda x, y: apply("cosh", y),
    "arccosh": lambda x, y: multiply(apply("sqrt", subtract(x, 1)), apply("sqrt", add(x, 1))),
    "arctanh": lambda x, y: _one_minus_square(x),
}


def _unary(name: str, x: Value, result: Value, tangent: Value) -> Value | None:
    if name in _SLOPES:
        return scale(tangent, _SLOPES[name](x, result))
    if name in _RUNS:
        return scale(tangent, _RUNS[name](x, result), "divide")
    is_complex = x.dtype.kind == "c"
    match name:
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
            return apply("ldexp", tangent, _negative(exponent))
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
            return scale(tangent, scale(own, result, "divide"))
        case "logaddexp" | "logaddexp2":
            # Equal infinities would leave NaN.
            gap = select(apply("equal", own, result), 0, subtract(own, result))
            return scale(tangent, apply(name.removeprefix("logadd"), gap))
        case "maximum":
            chosen = apply("greater_equal", own, other)
        case "minimum":
            chosen = apply("less_equal", own, other)
        case "fmax" | "fmin":
            chosen = apply("equal", own, result)
        case _:
            raise NotImplementedError(f"the derivative of {name}")
    # The operand that loses is selected away, not scaled: its tangent may be infinite.
    share = select(apply("equal", own, other), build.constant(0.5, own.dtype), 1)
    return select(chosen, scale(tangent, share), 0)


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
            return select(kept, tangent, _negative(tangent))
        case "arctan2":
            return scale(tangent, divide(b, add(_square(a), _square(b))))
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
            return _negative(tangent)
        case "remainder":
            return scale(tangent, _negative(apply("floor_divide", a, b)))
        case "fmod":
            return scale(tangent, apply("rint", divide(subtract(result, a), b)))
        case "power":
            return scale(tangent, multiply(result, apply("log", _nonzero(a))))
        case "arctan2":
            return scale(tangent, divide(_negative(a), add(_square(a), _square(b))))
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
        return scale(subtract(first, pull) if first else _negative(pull), b, "divide")
    return total(
        first and _first(name, a, b, result, first), second and _second(name, a, b, result, second)
    )
