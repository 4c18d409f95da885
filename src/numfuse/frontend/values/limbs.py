"""Exact arithmetic on integers of a few machine words.

An `Integer` is a row of uint64 *limbs*, the lowest first, in two's complement. It also has bounds
that are known while compiling, and those decide how many limbs it takes. So with `h` from 0 to
2**64 - 1:

    h * 31              is below 2**69      two limbs
    h * 31 & 0xFFFF     is below 2**16      one limb

Limbs are ordinary scalars. The product's upper limb is dead code here, which leaves one wrapping
multiplication and one mask.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import SupportsInt

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, DType
from numfuse.ops import build
from numfuse.ops.build import apply, select

BITS = 64
LIMB: DType = np.dtype(np.uint64)
_FLOAT: DType = np.dtype(np.float64)
_ONES = 2**BITS - 1


def _word(number: int) -> Value:
    return build.constant(number & _ONES, LIMB)


def _is_zero(limb: Value) -> bool:
    return (known := build.known(limb)) is not None and not known


def _bits(low: int, high: int) -> int:
    """Without the sign."""
    return max((~bound if bound < 0 else bound).bit_length() for bound in (low, high))


def count_limbs(low: int, high: int) -> int:
    return max(1, -(-(_bits(low, high) + (low < 0)) // BITS))


def _shift_signed(limb: Value, count: Value | int) -> Value:
    places = count if isinstance(count, int) else build.cast(count, INDEX)
    return build.cast(apply("right_shift", build.cast(limb, INDEX), places), LIMB)


@dataclass(frozen=True)
class Integer:
    limbs: tuple[Value, ...]
    low: int
    high: int

    @staticmethod
    def made(low: int, high: int, limb: Callable[[int], Value]) -> Integer:
        """`limb` is asked for each that the bounds need, from the lowest up."""
        return Integer(tuple(map(limb, range(count_limbs(low, high)))), low, high)

    @staticmethod
    def of(item: int | Value) -> Integer:
        """A constant, or a scalar of int64 or uint64."""
        if isinstance(item, int):
            return Integer.made(item, item, lambda at: _word(item >> at * BITS))
        if item.dtype == LIMB:
            return Integer((item,), 0, _ONES)
        low = 0 if dims.nonnegative(item.dim) else -(2**63)
        high = item.high if isinstance(item.high, int) else 2**63 - 1
        return Integer((build.cast(item, LIMB),), low, high)

    @property
    def bits(self) -> int:
        return _bits(self.low, self.high)

    @property
    def sign(self) -> Value:
        """A limb of ones if this is negative, and else of zeros."""
        return _shift_signed(self.limbs[-1], BITS - 1) if self.low < 0 else _word(0)

    def limb(self, at: int) -> Value:
        return self.limbs[at] if at < len(self.limbs) else self.sign

    def is_within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high

    def assuming(self, low: int, high: int) -> Integer:
        """This, given that it lies within these bounds."""
        return Integer.made(low, high, self.limb)

    def is_negative(self) -> Value:
        if self.low >= 0 or self.high < 0:
            return build.constant(self.high < 0)
        return apply("less", build.cast(self.limbs[-1], INDEX), 0)

    def is_zero(self) -> Value:
        merged = functools.reduce(functools.partial(apply, "bitwise_or"), self.limbs)
        return apply("equal", merged, _word(0))

    def fits(self, bits: int, is_signed: bool) -> Value:
        """Whether this is below `2**bits`, and at least `-2**bits` or else 0."""
        if self.is_within(-(2**bits) * is_signed, 2**bits - 1):
            return build.constant(True)
        rest = self >> bits
        return (rest ^ (self >> self.bits) if is_signed else rest).is_zero()

    def rounded(self) -> Value:
        """As a float64. Past 64 bits, the last place may be rounded the other way."""
        total, *lower = (build.cast(limb, _FLOAT) for limb in reversed(abs(self).limbs))
        for limb in lower:
            total = build.add(build.multiply(total, 2.0**BITS), limb)
        return select(self.is_negative(), apply("negative", total), total)

    def __add__(self, other: Integer) -> Integer:
        low, high = self.low + other.low, self.high + other.high
        columns = [[self.limb(at), other.limb(at)] for at in range(count_limbs(low, high))]
        return Integer(_summed(columns), low, high)

    def __sub__(self, other: Integer) -> Integer:
        low, high = self.low - other.high, self.high - other.low
        # a - b is ~(~a + b).
        columns = [
            [apply("invert", self.limb(at)), other.limb(at)] for at in range(count_limbs(low, high))
        ]
        return Integer(tuple(apply("invert", limb) for limb in _summed(columns)), low, high)

    def __neg__(self) -> Integer:
        return Integer.of(0) - self

    def __pos__(self) -> Integer:
        return self

    def __abs__(self) -> Integer:
        if self.low >= 0:
            return self
        return chosen(self.is_negative(), -self, self).assuming(0, max(-self.low, self.high))

    def __invert__(self) -> Integer:
        return Integer.made(~self.high, ~self.low, lambda at: apply("invert", self.limb(at)))

    def __mul__(self, other: Integer) -> Integer:
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        count = count_limbs(min(corners), max(corners))
        columns: list[list[Value]] = [[] for _ in range(count)]
        for at in range(count):
            for step in range(count - at):
                a, b = self.limb(at), other.limb(step)
                if not (_is_zero(a) or _is_zero(b)):
                    columns[at + step].append(build.multiply(a, b))
                    if at + step + 1 < count:
                        columns[at + step + 1].append(apply("multiply_high", a, b))
        return Integer(_summed(columns), min(corners), max(corners))

    def _bitwise(self, name: str, other: Integer, most: Sequence[int] = ()) -> Integer:
        """With `most`, the result is no more than any of those, and is not negative."""
        limit = 2 ** max(self.bits, other.bits)
        low, high = -limit * (min(self.low, other.low) < 0), limit - 1
        if most:
            low, high = 0, min(most)
        return Integer.made(low, high, lambda at: apply(name, self.limb(at), other.limb(at)))

    def __and__(self, other: Integer) -> Integer:
        return self._bitwise("bitwise_and", other, [x.high for x in (self, other) if x.low >= 0])

    def __or__(self, other: Integer) -> Integer:
        return self._bitwise("bitwise_or", other)

    def __xor__(self, other: Integer) -> Integer:
        return self._bitwise("bitwise_xor", other)

    def __lshift__(self, count: int | Integer) -> Integer:
        """A run-time count is not negative, and its bound is small."""
        if isinstance(count, int) or count.low == count.high:
            return self * Integer.of(1 << (count if isinstance(count, int) else count.low))

        def limb(at: int) -> Value:  # A shift by 64 or more gives 0, and so does a wrapped one.
            return apply("left_shift", _word(1), build.subtract(count.limbs[0], _word(at * BITS)))

        return self * Integer.made(1, 1 << count.high, limb)

    def __rshift__(self, count: int | Integer) -> Integer:
        """A run-time count is not negative, and has one limb."""
        if isinstance(count, int) or count.low == count.high:
            places = count if isinstance(count, int) else count.low
            skipped, part = divmod(min(places, len(self.limbs) * BITS), BITS)
            low, high = self.low >> places, self.high >> places
            return Integer.made(low, high, lambda at: self._across(at + skipped, _word(part)))
        whole = apply("right_shift", count.limbs[0], _word(6))
        rest = apply("bitwise_and", count.limbs[0], _word(BITS - 1))

        def limb(at: int) -> Value:
            found = self._across(at, rest)
            for skipped in range(1, min(len(self.limbs) - at, count.high // BITS) + 1):
                is_past = apply("less_equal", _word(skipped), whole)
                found = select(is_past, self._across(at + skipped, rest), found)
            return found

        return Integer.made(min(self.low, 0), max(self.high, 0), limb)

    def _across(self, at: int, count: Value) -> Value:
        """The 64 bits that start `count` bits into a limb."""
        if _is_zero(count) or at >= len(self.limbs):
            return self.limb(at)
        if at + 1 == len(self.limbs):
            top = self.limbs[at]
            return _shift_signed(top, count) if self.low < 0 else apply("right_shift", top, count)
        upper = apply("left_shift", self.limbs[at + 1], build.subtract(_word(BITS), count))
        return apply("bitwise_or", apply("right_shift", self.limbs[at], count), upper)

    def __divmod__(self, divisor: Integer) -> tuple[Integer, Integer]:
        """The divisor is not zero. Its size is below 2**64, or is a constant power of two."""
        if divisor.low == divisor.high > 0 and divisor.low.bit_count() == 1:
            return self >> divisor.low.bit_length() - 1, self & Integer.of(divisor.low - 1)
        if divisor.low < 0:
            flips = divisor.is_negative()
            size = abs(divisor).assuming(1, min(max(-divisor.low, divisor.high), _ONES))
            quotient, rest = divmod(chosen(flips, -self, self), size)
            return quotient, chosen(flips, -rest, rest)
        if self.low < 0:  # x // d is ~(~x // d).
            sign = Integer((self.sign,), -1, 0)
            quotient = divmod((self ^ sign).assuming(0, 2**self.bits - 1), divisor)[0] ^ sign
        else:
            quotient = self._divided(divisor)
        rest_limb = build.subtract(
            self.limbs[0], build.multiply(quotient.limbs[0], divisor.limbs[0])
        )
        return quotient, Integer((rest_limb,), 0, divisor.high - 1)

    def _divided(self, divisor: Integer) -> Integer:
        """Long division, a limb at a time."""
        size = divisor.limbs[0]
        digits = [apply("floor_divide", self.limbs[-1], size)]
        for above, limb in zip(self.limbs[:0:-1], self.limbs[-2::-1], strict=True):
            rest = build.subtract(above, build.multiply(digits[-1], size))
            digits.append(apply("divide_wide", rest, limb, size))
        return Integer.made(0, self.high // max(divisor.low, 1), lambda at: digits[-1 - at])

    def __floordiv__(self, divisor: Integer) -> Integer:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: Integer) -> Integer:
        return divmod(self, divisor)[1]


def _summed(columns: Sequence[Sequence[Value]]) -> tuple[Value, ...]:
    """The limbs of a sum, given the words that fall in each. The last carry is dropped."""
    limbs, carries = [], list[Value]()
    for column in columns:
        total, *others = [x for x in (*column, *carries) if not _is_zero(x)] or [_word(0)]
        carries = []
        for word in others:
            total = build.add(total, word)
            if column is not columns[-1]:
                carries.append(build.cast(apply("less", total, word), LIMB))
        limbs.append(total)
        carries = [functools.reduce(build.add, carries)] if carries else []
    return tuple(limbs)


def chosen(condition: Value, if_true: Integer, if_false: Integer) -> Integer:
    low, high = min(if_true.low, if_false.low), max(if_true.high, if_false.high)
    return Integer.made(
        low, high, lambda at: select(condition, if_true.limb(at), if_false.limb(at))
    )


def joined(is_signed: bool, *limbs: SupportsInt) -> int:
    """The Python int that these limbs hold at run time."""
    whole: int = functools.reduce(
        operator.or_, (int(limb) << at * BITS for at, limb in enumerate(limbs))
    )
    width = len(limbs) * BITS
    return whole - (1 << width) if is_signed and whole >> width - 1 else whole
