"""Functions of integers and booleans."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from numfuse.backends.codegen.llvm.maths.casts import astype
from numfuse.backends.codegen.llvm.maths.control import inlined, repeat
from numfuse.backends.codegen.llvm.maths.number import Number, at_least, at_most, fma, where


def _truncating_divide(a: Number, b: Number) -> tuple[Number, Number]:
    """C's quotient and remainder, without traps: both are 0 for a zero divisor."""
    if not a.is_signed:
        divisor = at_least(b, 1)
        quotient = where(b.equals(0), 0, a.instruction("udiv", divisor))
        return quotient, a.instruction("urem", divisor)
    would_trap = b.equals(0) | b.equals(-1)
    divisor = where(would_trap, 1, b)
    return where(would_trap, a * b, a.instruction("sdiv", divisor)), a.instruction("srem", divisor)


def _floor_divmod(a: Number, b: Number) -> tuple[Number, Number]:
    quotient, rest = _truncating_divide(a, b)
    if not a.is_signed:
        return quotient, rest
    rounded_up = where(b < 0, rest > 0, rest < 0)
    return where(rounded_up, quotient - 1, quotient), where(rounded_up, rest + b, rest)


@inlined
def floor_divide(a: Number, b: Number) -> Number:
    return _floor_divmod(a, b)[0]


@inlined
def remainder(a: Number, b: Number) -> Number:
    return _floor_divmod(a, b)[1]


@inlined
def power(base: Number, exponent: Number) -> Number:
    def step(product: Number, square: Number, bits: Number) -> list[Number]:
        return [where((bits & 1).equals(1), product * square, product), square * square, bits >> 1]

    start = [base.lift(1), base, exponent.bits]
    return repeat(start, lambda product, square, bits: bits.differs(0), step)[0]


@inlined
def gcd(a: Number, b: Number) -> Number:
    def step(x: Number, y: Number) -> list[Number]:
        return [y, _truncating_divide(x, y)[1]]

    return repeat([abs(a).bits, abs(b).bits], lambda x, y: y.differs(0), step)[0].view(a.dtype)


def reciprocal(x: Number) -> Number:
    # NumPy computes 1.0 / x and casts, so zero gives whatever infinity converts to.
    return astype(1.0 / astype(x, np.float64), x.dtype)


def left_shift(x: Number, count: Number) -> Number:
    return where(count.bits < x.width, x << count, 0)


def right_shift(x: Number, count: Number) -> Number:
    if x.is_signed:
        return x >> at_most(count.bits, x.width - 1)
    return where(count < x.width, x >> count, 0)


def sign(x: Number) -> Number:
    return at_most(at_least(x, -1) if x.is_signed else x, 1)


def _identity(x: Number) -> Number:
    return x


def _always(truth: bool) -> Callable[[Number], Number]:
    return lambda x: x.equals(x).lift(truth)


FUNCTIONS: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "multiply_add": fma,
    "floor_divide": floor_divide,
    "remainder": remainder,
    "fmod": lambda a, b: _truncating_divide(a, b)[1],
    "power": power,
    "gcd": gcd,
    "negative": operator.neg,
    "absolute": abs,
    "sign": sign,
    "reciprocal": reciprocal,
    "maximum": at_least,
    "minimum": at_most,
    "fmax": at_least,
    "fmin": at_most,
    "floor": _identity,
    "ceil": _identity,
    "trunc": _identity,
    "isnan": _always(False),
    "isinf": _always(False),
    "isfinite": _always(True),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": left_shift,
    "right_shift": right_shift,
    "bitwise_count": lambda x: astype(abs(x).call("ctpop"), np.uint8),
}

BOOLEAN_FUNCTIONS: dict[str, Callable[..., Number]] = {
    **FUNCTIONS,
    "add": operator.or_,
    "multiply_add": lambda a, b, c: (a & b) | c,
}
