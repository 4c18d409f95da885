"""The signs of floats, and the tests for infinity and NaN."""

from __future__ import annotations

import numpy as np

from numfuse.ops.elementwise.maths.number import Number, Operand, where


def copysign(magnitude: Operand, sign: Number) -> Number:
    x = sign.lift(magnitude)
    if x.has("copysign"):
        return x.call("copysign", sign)
    return where(signbit(sign), -abs(x), abs(x))


def flip_sign(x: Number, sign: Number) -> Number:
    """`x`, negated where the top bit of `sign` is set."""
    return (x.bits ^ (sign.bits & (1 << x.width - 1))).as_float


def signbit(x: Number) -> Number:
    return x.signed < 0


def isnan(x: Number) -> Number:
    return x.differs(x)


def isinf(x: Number) -> Number:
    return abs(x).equals(np.inf)


def isfinite(x: Number) -> Number:
    return abs(x) < np.inf
