"""Operators on Python ints whose intermediate values may pass 64 bits: see `values.wide_ints`.

Sums, products, shifts and bitwise operators stay int64 operations with checks, but remember how
they were made. A mask or a modulus computes that expression again, exactly:

    (h * 31 + c) & 0xFFFFFFFF     the low limb, which is wrapping arithmetic
    (a * b + c) % m               the int64 remainder if nothing overflows, else a long division

An operand that is `Wide`, or a constant past 64 bits, makes the operation exact at once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numfuse.frontend.trace import current
from numfuse.frontend.values.convert import python_scalar, require, value_of
from numfuse.frontend.values.limbs import LIMB, Integer, chosen
from numfuse.frontend.values.lowerings import Unlowered
from numfuse.frontend.values.storage import refuse_if
from numfuse.frontend.values.tracers import Traced
from numfuse.frontend.values.wide_ints import (
    BEYOND_64_BITS,
    LARGEST,
    SMALLEST,
    OverflowCheck,
    Unchecked,
    Wide,
    holding,
    narrowed,
    number_of,
)
from numfuse.ir.graph import Value, current_region
from numfuse.ir.types import BOOL, INDEX
from numfuse.libraries.numpy import python_ints
from numfuse.ops import build
from numfuse.ops.build import apply, repeat, select
from numfuse.ops.effects import Check

_MOST_BITS = 400  # Of an exact result. The code for a product grows with the square of this.
_MOST_STEPS = 32  # In an expression that is remembered.
_LONGEST_SHIFT = 127  # To the left, by a run-time count.
_USUAL_BITS = 31  # What an int is guessed to have, where only the time to compile depends on it.
_LARGE = 2**62  # Under a smaller modulus, a sum of two residues cannot overflow.
_EXACT: dict[str, Callable[..., Integer]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "negative": operator.neg,
    "positive": operator.pos,
    "invert": operator.invert,
    "absolute": abs,
}
_SHIFTS = ("left_shift", "right_shift")
_DIVISIONS = ("floor_divide", "remainder")
_Narrow = Callable[..., Value]  # An operator on int64 values, with its checks.


@dataclass(frozen=True)
class _Expression:
    exact: Callable[[], Integer]
    bits: int = 63
    usual_bits: int = _USUAL_BITS
    steps: int = 0
    has_product: bool = False
    counts: tuple[Value, ...] = ()  # Of its shifts to the left, where they may be too long.


def is_huge(item: Any) -> bool:
    return type(item) is int and not SMALLEST <= item <= LARGEST


def _is_open(item: Any) -> bool:
    return isinstance(item, Unchecked) and item.source is not None and bool(item.checks)


def int64_of(item: Any) -> Value:
    value = value_of(item, INDEX)
    is_bool = isinstance(item, Traced) and item.dtype == BOOL
    return python_ints.bounded(value, 0, 1) if is_bool else value


def _expression(item: Any) -> _Expression:
    if _is_open(item):
        source: _Expression = item.source
        return source
    if isinstance(item, Traced):
        return _Expression(functools.partial(Integer.of, int64_of(item)))
    return _Expression(functools.partial(Integer.of, +item), item.bit_length(), item.bit_length())


def _most_places(count: Value) -> int:
    is_short = python_ints.is_within(count.dim, SMALLEST, 63)
    return count.dim if isinstance(count.dim, int) else 63 if is_short else _LONGEST_SHIFT


def _combined(name: str, operands: Sequence[Any]) -> _Expression:
    parts = list(map(_expression, operands))
    bits, counts = max(part.bits for part in parts) + 1, sum((part.counts for part in parts), ())
    scales = name == "multiply" or (name == "left_shift" and isinstance(operands[0], Traced))
    usual = max(part.usual_bits for part in parts)
    if name == "multiply":
        bits, usual = sum(part.bits for part in parts) + 1, sum(part.usual_bits for part in parts)
    elif name in _SHIFTS and isinstance(operands[1], Traced):
        count = int64_of(operands[1])
        most = _most_places(count) if name == "left_shift" else LARGEST
        parts[1] = _Expression(lambda: Integer.of(count).assuming(0, most))
        if name == "left_shift":
            bits, counts = parts[0].bits + most, counts + (count,) * (most == _LONGEST_SHIFT)
    elif name == "left_shift":
        bits = parts[0].bits + operands[1]
    if name == "left_shift":
        usual = parts[0].usual_bits + bits - parts[0].bits
    return _Expression(
        lambda: _EXACT[name](*(part.exact() for part in parts)),
        bits,
        usual,
        1 + sum(part.steps for part in parts),
        scales or any(part.has_product for part in parts),
        counts,
    )


def deferring(compute: Callable[[], Value]) -> tuple[Value, list[OverflowCheck]]:
    """A result, and the checks for overflow that computing it has emitted."""
    always, nodes = build.constant(True), current_region().nodes
    start, result = len(nodes), compute()
    return result, [
        OverflowCheck(node, always)
        for node in nodes[start:]
        if isinstance(node.op, Check) and node.op.message == BEYOND_64_BITS
    ]


def _remembered(name: str, narrow: _Narrow, operands: Sequence[Any]) -> Any:
    source = _combined(name, operands)
    if source.bits > _MOST_BITS or source.steps > _MOST_STEPS:
        values = list(map(int64_of, operands))  # They count as plain ints from here on.
        if (source := _combined(name, operands)).bits > _MOST_BITS:
            return python_scalar(narrow(*values))
    values = [item.wrapped if _is_open(item) else int64_of(item) for item in operands]
    earlier = [check for item in operands if _is_open(item) for check in item.checks]
    result, own = deferring(lambda: narrow(*values))
    checks = list(dict.fromkeys([*earlier, *own]))
    return Unchecked(result, checks, source) if checks else python_scalar(result)


def _fits(item: Unchecked) -> Value:
    return build.all_of(*(check.holds for check in item.checks))


def _opened(item: Any) -> Callable[[], Integer]:
    """What computes an operand exactly. Its checks for overflow are withdrawn."""
    if not _is_open(item):
        return functools.partial(number_of, item)
    source: _Expression = item.source
    if source.counts:
        are_short = build.all_of(*(build.at_most(n.dim, _LONGEST_SHIFT) for n in source.counts))
        python_ints.require_fits(build.any_of(are_short, _fits(item)))
    item.withdraw()
    return source.exact


def exactly(item: Any) -> Integer:
    return _opened(item)()


def _divisor(item: Any, kind: type[Exception], message: str) -> Integer:
    if type(item) is int and abs(item) >= 2**64:
        if item < 0 or item.bit_count() > 1:
            raise Unlowered
        return Integer.of(item)
    number = number_of(item)
    require(build.constant(bool(item)) if type(item) is int else _is_set(number), kind, message)
    if number.is_within(-(2**64) + 1, 2**64 - 1):
        return number
    return narrowed(number, 64, False)


def _is_set(number: Integer) -> Value:
    return apply("invert", number.is_zero())


def _count(name: str, item: Any) -> Integer:
    if is_huge(item):
        raise Unlowered
    count = int64_of(item)
    python_ints.require_nonnegative(count, "negative shift count")
    if isinstance(count.dim, int):
        if name == "left_shift" and count.dim > _MOST_BITS:
            raise Unlowered
        return Integer.of(count.dim)
    if name == "right_shift":
        is_short = python_ints.is_within(count.dim, SMALLEST, 63)
        return Integer.of(count).assuming(0, 63 if is_short else LARGEST)
    if (most := _most_places(count)) == _LONGEST_SHIFT:
        python_ints.require_fits(build.at_most(count.dim, most))
    return Integer.of(count).assuming(0, most)


def _wide(name: str, operands: Sequence[Any]) -> Any:
    if name not in _EXACT or any(type(x) is int and x.bit_length() > _MOST_BITS for x in operands):
        raise Unlowered
    if name in _DIVISIONS:
        others = [_divisor(operands[1], ZeroDivisionError, "integer division or modulo by zero")]
    else:
        others = [_count(name, x) if name in _SHIFTS else exactly(x) for x in operands[1:]]
    result = _EXACT[name](exactly(operands[0]), *others)
    return holding(narrowed(result, _MOST_BITS, True))


def _remainder(left: Unchecked, right: Any) -> Any:
    """Range analysis can often prove that nothing overflows, and then the branch goes."""
    divisor, fits = int64_of(right), _fits(left)
    python_ints.require_nonzero(divisor, ZeroDivisionError, "integer modulo by zero")
    exact = _opened(left)

    def wide() -> list[Value]:
        size = Integer.of(divisor.dim if isinstance(divisor.dim, int) else divisor)
        return [build.cast((exact() % size).limbs[0], INDEX)]

    (rest,) = build.branch(fits, lambda: [apply("remainder", left.wrapped, divisor)], wide)
    if isinstance(divisor.dim, int) and divisor.dim > 0:
        python_ints.bounded(rest, 0, divisor.dim - 1)
    return python_scalar(rest)


def _masked(left: Unchecked, mask: Any) -> Any:
    """Only a negative mask keeps the upper bits."""
    value = int64_of(mask)
    python_ints.require_fits(build.any_of(build.at_most(0, value.dim), _fits(left)))
    low = build.cast(exactly(left).limbs[0], INDEX)
    return python_scalar(apply("bitwise_and", low, value))


def _reduced(name: str, left: Unchecked, right: Any) -> Any:
    """`left` brought back to 64 bits by `right`, or None where it is unlikely to have left them."""
    is_fixed = type(right) is int and right > 0
    if not (left.source.has_product or (is_fixed and right >= _LARGE)):
        return None
    if name == "bitwise_and":
        return _wide(name, [left, right]) if is_fixed else _masked(left, right)
    if name == "remainder":
        if is_fixed and right.bit_count() == 1:
            return _wide(name, [left, right])
        is_small = is_fixed and right < 2**_USUAL_BITS and left.source.usual_bits < 63
        # A long division takes time to compile, and under `jit` an overflow is replayed.
        return None if is_small and current().decisions.may_break else _remainder(left, right)
    return _wide(name, [left, right]) if name == "right_shift" and is_fixed and right > 62 else None


def operate(name: str, narrow: dict[str, _Narrow], operands: Sequence[Any]) -> Any:
    """The operator whose ufunc has this name, on Python ints and bools."""
    left, right = operands[0], operands[-1]
    if name == "power" and type(right) is int and 2 <= right <= 4:
        return functools.reduce(lambda a, b: operate("multiply", narrow, (a, b)), [left] * right)
    is_far = name == "left_shift" and type(right) is int and 63 <= right <= _LONGEST_SHIFT
    if any(map(is_huge, operands)) or (name in _EXACT and (is_far or Wide in map(type, operands))):
        return _wide(name, operands)
    if name == "bitwise_and" and not (_is_open(left) and left.source.has_product):
        left, right = (right, left) if _is_open(right) else (left, right)
    if _is_open(left) and len(operands) == 2:
        if (result := _reduced(name, left, right)) is not None:
            return result
    if name in _EXACT and name not in (*_DIVISIONS, "absolute"):
        return _remembered(name, narrow[name], operands)
    return python_scalar(narrow[name](*map(int64_of, operands)))


def compare(name: str, left: Any, right: Any) -> Any:
    if any(type(item) is int and item.bit_length() > _MOST_BITS for item in (left, right)):
        raise Unlowered
    if name in ("greater", "less_equal"):
        left, right = right, left
    a, b = number_of(left), number_of(right)
    found = (a ^ b).is_zero() if name in ("equal", "not_equal") else (a - b).is_negative()
    return python_scalar(found if name in ("equal", "less", "greater") else apply("invert", found))


def modular_power(base: Any, exponent: Any, modulus: Any) -> Any:
    """By squaring, in a step for each bit of the exponent."""
    if any(type(item) is int and abs(item) >= 2**64 for item in (exponent, modulus)):
        raise Unlowered
    signed = _divisor(modulus, ValueError, "pow() 3rd argument cannot be 0")
    power, size = number_of(exponent), abs(signed)
    message = "`pow` with a modulus and a negative exponent is not supported"
    refuse_if(power.is_negative(), message, "use `nf.host_call`")
    (times,), (word,) = narrowed(power, 64, False).limbs, size.limbs

    def residue(limb: Value) -> Integer:
        return Integer((limb,), 0, size.high - 1)

    def multiply(a: Value, b: Value) -> Value:
        def short() -> list[Value]:
            return [apply("remainder", build.multiply(a, b), word)]

        is_short = build.constant(True) if size.high <= 2**32 else size.fits(32, False)
        return build.branch(is_short, short, lambda: (residue(a) * residue(b) % size).limbs)[0]

    def step(bit: Value, total: Value, square: Value) -> list[Value]:
        is_set = apply("bitwise_and", apply("right_shift", times, build.cast(bit, LIMB)), 1)
        total = select(apply("equal", is_set, 1), multiply(total, square), total)
        return [total, multiply(square, square)]

    start = [(number % size).limbs[0] for number in (Integer.of(1), exactly(base))]
    result = residue(repeat(build.bit_length(times).dim, start, step)[0])
    if signed.low >= 0:
        return holding(result)
    is_below = build.all_of(signed.is_negative(), _is_set(result))
    return holding(chosen(is_below, result - size, result).assuming(signed.low, signed.high))
