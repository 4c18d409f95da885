"""The slopes of the incomplete gamma and beta functions in their shapes, which have no closed form.

The smaller tail of either is a power times a continued fraction `1 / (1 + d1 / (1 + d2 / ...))`
(DLMF 8.9 and 8.17(v)). SciPy gives the tail, so only the slope of its logarithm is wanted. That of
the power is elementary. The terms `d` are rational in the shape, so the fraction's comes from
evaluating it a tiny imaginary step away, which subtracts nothing and so loses no digits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.special.terms import F, Term, where

_STEP = 1e-30
_TOLERANCE = 1e-14
_MOST_PAIRS = 100_000  # Of terms. The number needed grows as the root of the shape.


def _logarithmic_slope(pair: Callable[[Term], tuple[Term, Term]], tail: Term) -> Term:
    """By Lentz's method. `pair(m)` gives the terms `d[2 m + 1]` and `d[2 m + 2]`.

    Where the tail is NaN or 0 the fraction is not needed, and might never settle.
    """

    def step(index: Value, *state: Value) -> Sequence[Value]:
        upper, lower, total, is_open = map(Term, state)
        for term in pair(Term(build.broadcast(index, shape))):
            upper, lower = 1 + term / upper, 1 / (1 + term * lower)
            factor = upper * lower
            change = F.imag(factor) / F.real(factor) / _STEP
            total = where(is_open, total - change, total)
        moved = abs(F.real(factor) - 1) + abs(change) / (1 + abs(total))
        is_open = is_open & (moved > _TOLERANCE)
        goes_on = build.reduce("bitwise_or", is_open.value)
        return [goes_on, upper.value, lower.value, total.value, is_open.value]

    shape = tail.value.shape
    start = [build.broadcast(build.constant(item), shape) for item in (1 + 0j, 0j, 0.0)]
    start.append((abs(tail) > 0).value)
    *_, total, is_open = map(Term, build.repeat_while(_MOST_PAIRS, start, step))
    return where(is_open, math.nan, total)


def _share(tail: Term, slope: Term) -> Term:
    """At an end of the range the tail is 0, and so is its slope."""
    return where(F.equal(tail, 0), 0, tail * slope)


def gamma_slope(a: Term, x: Term) -> Term:
    """Of `gammainc(a, x)` in `a`."""
    is_lower, moved = x < a + 1, a + _STEP * 1j

    def pair(m: Term) -> tuple[Term, Term]:
        level = moved + 2 * m + 1
        odd = where(is_lower, -(moved + m) * x / ((level - 1) * level), (m + 1 - moved) / x)
        return odd, (m + 1) * where(is_lower, x / (level * (level + 1)), 1 / x)

    tail = where(is_lower, F.gammainc(a, x), -F.gammaincc(a, x))
    slope = F.log(x) - F.psi(where(is_lower, a + 1, a))
    return _share(tail, slope + _logarithmic_slope(pair, tail))


def beta_slope(a: Term, b: Term, x: Term, rest: Term) -> Term:
    """Of `betainc(a, b, x)` in `a`. `rest` is `1 - x`, which the caller may know better."""
    is_lower, moved = x < (a + 1) / (a + b + 2), a + _STEP * 1j
    p, q, z = where(is_lower, moved, b), where(is_lower, b, moved), where(is_lower, x, rest)

    def pair(m: Term) -> tuple[Term, Term]:
        level = p + 2 * m + 1
        odd = -(p + m) * (p + q + m) * z / ((level - 1) * level)
        return odd, (m + 1) * (q - m - 1) * z / (level * (level + 1))

    tail = F.betainc(F.real(p), F.real(q), z)
    slope = F.log(x) + F.psi(a + b) - F.psi(where(is_lower, a + 1, a))
    return _share(where(is_lower, tail, -tail), slope + _logarithmic_slope(pair, tail))
