"""Functions that derivatives are written in. Each keeps its digits at every scale."""

from __future__ import annotations

import math

from numfuse.ir.graph import Value
from numfuse.ops.build import add, apply, divide, multiply, select, subtract
from numfuse.ops.slopes import with_slopes
from numfuse.ops.tools import scale

_DIGAMMA_SHIFT = 10
# Bernoulli numbers B(2k) / 2k. From 10 up, the next term is below double precision.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_SINC_SPLIT = 2
_SINC_TERMS = 13  # Below the split, the next is under double precision.


def square(x: Value) -> Value:
    return multiply(x, x)


def negative(x: Value) -> Value:
    return apply("negative", x)


def one_minus_square(x: Value) -> Value:
    value = multiply(subtract(1, x), add(1, x))
    return with_slopes(value, [x], lambda x, _: multiply(x, -2))


def decay(x: Value) -> Value:
    """`exp(-|x|)`, with a slope at 0 that suits the formulas for `x >= 0`."""
    is_left = apply("less", apply("real", x) if x.dtype.kind == "c" else x, 0)
    return apply("exp", select(is_left, x, negative(x)))


def logistic(x: Value) -> Value:
    """`1 / (1 + exp(-x))`."""
    small = decay(x)
    value = divide(select(apply("less", x, 0), small, 1), add(small, 1))
    return with_slopes(value, [x], lambda x, _: logistic_slope(x))


def logistic_slope(x: Value) -> Value:
    """It is computed from `x`, since a logistic function or `tanh` that is near 1 has lost it."""
    small = decay(x)
    value = divide(small, square(add(small, 1)))
    return with_slopes(value, [x], lambda x, y: multiply(y, apply("tanh", multiply(x, -0.5))))


def cosine(own: Value, other: Value, length: Value) -> Value:
    """`own / length`, where `length` is `hypot(own, other)`. It is 0 at the origin."""

    def of_own(own: Value, other: Value, _: Value) -> Value:
        length = apply("hypot", own, other)
        return scale(square(cosine(other, own, length)), length, "divide")

    def of_other(own: Value, other: Value, result: Value) -> Value:
        length = apply("hypot", own, other)
        return scale(negative(multiply(result, cosine(other, own, length))), length, "divide")

    return with_slopes(scale(own, length, "divide"), [own, other], of_own, of_other)


def digamma(x: Value) -> Value:
    """Reflects a negative argument, then steps up to where the asymptotic series holds."""
    reflected = apply("less", x, 0)
    positive = select(reflected, subtract(1, x), x)
    far = add(positive, _DIGAMMA_SHIFT)
    inverse = divide(1, far)
    inverse_square = square(inverse)
    series = multiply(inverse_square, _DIGAMMA_SERIES[-1])
    for coefficient in _DIGAMMA_SERIES[-2::-1]:
        series = multiply(inverse_square, add(series, coefficient))
    result = subtract(apply("log", far), add(multiply(inverse, 0.5), series))
    for step in range(_DIGAMMA_SHIFT):
        result = subtract(result, divide(1, add(positive, step)))
    angle = multiply(subtract(x, apply("rint", x)), math.pi)
    cotangent = divide(apply("cos", angle), apply("sin", angle))
    return select(reflected, subtract(result, multiply(cotangent, math.pi)), result)


def sinc_derivative(count: int, x: Value) -> Value:
    """Derivative number `count` of `sin(x) / x`: its Taylor series near 0, else Leibniz's rule."""
    powers = range(count % 2, 2 * _SINC_TERMS, 2)
    *rest, last = [(-1) ** ((k + count) // 2) / math.factorial(k) / (k + count + 1) for k in powers]
    near = multiply(square(x), last)
    for coefficient in rest[:0:-1]:
        near = multiply(add(near, coefficient), square(x))
    near = multiply(add(near, rest[0]), x) if count % 2 else add(near, rest[0])
    waves = [apply("sin", x), apply("cos", x)]
    waves += [negative(wave) for wave in waves]
    far = divide(waves[0], x)
    for step in range(1, count + 1):
        far = divide(subtract(waves[step % 4], multiply(far, step)), x)
    value = select(apply("less", apply("absolute", x), _SINC_SPLIT), near, far)
    return with_slopes(value, [x], lambda x, _: sinc_derivative(count + 1, x))
