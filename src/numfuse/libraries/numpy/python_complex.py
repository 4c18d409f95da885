"""Arithmetic on Python's complex numbers, in real operations that round as CPython's do.

Python 3.14 follows Annex G of C11, in two ways. A real operand has no imaginary part, so
`2.0 * complex(inf, 1)` is `inf+2j`, where earlier releases also add `0 * inf` and give `inf+nanj`.
And a product or quotient that comes out as `nan+nanj` is worked out again, from the directions of
its infinite operands: `complex(inf, nan) * (1+1j)` is `inf+infj`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from numfuse.frontend.control import regions
from numfuse.frontend.values.convert import python_scalar, require, value_of
from numfuse.ir.graph import Value
from numfuse.ir.python_release import PYTHON
from numfuse.libraries.numpy.operands import COMPLEX128, FLOAT64, folded
from numfuse.libraries.numpy.python_ints import require_nonzero
from numfuse.ops import build
from numfuse.ops.build import add, all_of, any_of, apply, divide, multiply, select, subtract

OPERATORS = ("add", "subtract", "multiply", "divide")
LARGEST_SQUARED = 100  # For larger exponents, CPython goes by way of polar form.
_FOLLOWS_C = PYTHON >= (3, 14)


class _Parts(NamedTuple):
    real: Value
    imag: Value

    @staticmethod
    def of(z: Value) -> _Parts:
        return _Parts(folded("real", z), folded("imag", z))

    def each(self, function: Callable[[Value], Value]) -> _Parts:
        return _Parts(*map(function, self))

    def are(self, predicate: str) -> list[Value]:
        return [folded(predicate, part) for part in self]

    def conjugate(self) -> _Parts:
        return _Parts(self.real, apply("negative", self.imag))

    def direction(self) -> _Parts:
        """Each infinite part as 1, and any other as 0, with its sign."""
        return self.each(lambda x: apply("copysign", build.cast(apply("isinf", x), FLOAT64), x))

    def without_nans(self) -> _Parts:
        return self.each(lambda x: select(apply("isnan", x), apply("copysign", 0.0, x), x))

    def times(self, other: _Parts) -> _Parts:
        (a, b), (c, d) = self, other
        return _Parts(subtract(multiply(a, c), multiply(b, d)), add(multiply(a, d), multiply(b, c)))

    def scaled(self, factor: build.Operand) -> _Parts:
        return self.each(lambda part: multiply(part, factor))


def _either(condition: Value, if_true: _Parts, if_false: _Parts) -> _Parts:
    return _Parts(*(select(condition, *pair) for pair in zip(if_true, if_false, strict=True)))


def _recovered(result: _Parts, recover: Callable[[], _Parts]) -> _Parts:
    if not _FOLLOWS_C:
        return result
    return _Parts(*build.branch(all_of(*result.are("isnan")), recover, lambda: result))


def _sum(name: str, left: Value, right: Value) -> _Parts:
    if left.dtype == FLOAT64:
        z = _Parts.of(right)
        return _Parts(apply(name, left, z.real), (z if name == "add" else z.conjugate()).imag)
    z = _Parts.of(left)
    return _Parts(apply(name, z.real, right), z.imag)


def _product(left: Value, right: Value) -> _Parts:
    if left.dtype != right.dtype:
        factor, other = (left, right) if left.dtype == FLOAT64 else (right, left)
        return _Parts.of(other).scaled(factor)
    z, w = _Parts.of(left), _Parts.of(right)
    result = z.times(w)

    def recover() -> _Parts:
        boxed = (_either(any_of(*x.are("isinf")), x.direction(), x.without_nans()) for x in (z, w))
        terms = (*z, *w, *(multiply(a, b) for a in z for b in w))
        has_infinity = any_of(*(folded("isinf", term) for term in terms))
        return _either(has_infinity, _Parts.times(*boxed).scaled(math.inf), result)

    return _recovered(result, recover)


def _quotient(left: Value, right: Value) -> _Parts:
    """Smith's method: numerator and denominator are first divided by the divisor's larger part."""
    require_nonzero(right, ZeroDivisionError, "division by zero")
    if right.dtype == FLOAT64:
        return _Parts.of(left).each(lambda part: divide(part, right))
    w = _Parts.of(right)
    is_wide = apply("greater_equal", apply("absolute", w.real), apply("absolute", w.imag))
    large, small = _either(is_wide, w, _Parts(w.imag, w.real))
    ratio = divide(small, large)
    if left.dtype == FLOAT64:
        z, reduced = _Parts(left, left), multiply(left, ratio)
        top = _either(is_wide, _Parts(left, reduced), _Parts(reduced, left)).conjugate()
    else:
        z = _Parts.of(left)
        a, b = z.scaled(ratio)
        wide = _Parts(add(z.real, b), subtract(z.imag, a))
        top = _either(is_wide, wide, _Parts(add(a, z.imag), subtract(b, z.real)))
    bottom = add(large, multiply(small, ratio))
    result = top.each(lambda part: divide(part, bottom))

    def recover() -> _Parts:
        vanishes = all_of(any_of(*w.are("isinf")), *z.are("isfinite"))
        toward = w.direction().conjugate()
        if left.dtype == FLOAT64:
            return _either(vanishes, toward.scaled(left).scaled(0.0), result)
        blows_up = all_of(any_of(*z.are("isinf")), *w.are("isfinite"))
        infinite = z.direction().times(w.conjugate()).scaled(math.inf)
        return _either(blows_up, infinite, _either(vanishes, z.times(toward).scaled(0.0), result))

    return _recovered(result, recover)


def operate(name: str, left: Value, right: Value) -> Value:
    """The operator whose ufunc has this name. One operand may be a float64."""
    if not _FOLLOWS_C:
        left, right = (build.cast(operand, COMPLEX128) for operand in (left, right))
    if name == "multiply":
        return apply("complex", *_product(left, right))
    if name == "divide":
        return apply("complex", *_quotient(left, right))
    if left.dtype == right.dtype:
        return apply(name, left, right)
    return apply("complex", *_sum(name, left, right))


def _by_squaring(base: Value, exponent: int, result: Value | None) -> Value:
    """`result * base ** exponent`, for an exponent above 0."""
    for bit in range(exponent.bit_length()):
        if bit:
            base = operate("multiply", base, base)
        if exponent >> bit & 1:
            result = base if result is None else operate("multiply", result, base)
    assert result is not None
    return result


def unless_infinite(power: Value) -> Value:
    require(apply("invert", apply("isinf", power)), OverflowError, "complex exponentiation")
    return power


def whole_power(base: Value, exponent: int) -> Value:
    """For an exponent that is not 0, and no larger than `LARGEST_SQUARED`."""
    one = build.constant(1, COMPLEX128)
    if exponent < 0:
        return unless_infinite(operate("divide", one, _by_squaring(base, -exponent, one)))
    # CPython starts from `1+0j`, a factor that changes only zeros, infinities and NaNs.
    quick = _by_squaring(base, exponent, None)
    area = multiply(*_Parts.of(quick))
    is_ordinary = all_of(apply("isfinite", area), apply("not_equal", area, 0))
    power = regions.branch(
        is_ordinary,
        lambda: python_scalar(quick),
        lambda: python_scalar(unless_infinite(_by_squaring(base, exponent, one))),
    )
    return value_of(power, COMPLEX128)
