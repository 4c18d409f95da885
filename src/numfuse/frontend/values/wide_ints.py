"""Run-time Python ints that may not fit in 64 bits.

To most of capture they are ints like any other: `value` is an int64, and reading it makes sure of
a check that the number fits. Only what knows better, such as `%` and `&`, goes round that check.

    t = a * b + c           an `Unchecked`: int64 arithmetic, whose checks are in the graph
    t % m                   is exact, and withdraws those checks
    x[t]                    reads `value`, which restores them

    h = t & (2**64 - 1)     a `Wide`, since the mask says that more than 63 bits are meant
    h >> 11                 has 53 bits, and so is an ordinary int again

A `Wide` is exact: see `limbs`. It crosses a join as its limbs, under the abstract value `Width`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numfuse.frontend.values import limbs
from numfuse.frontend.values.limbs import LIMB, Integer
from numfuse.frontend.values.reconstruction import Applied, Constant, Rebuild
from numfuse.frontend.values.tracers import TracedScalar
from numfuse.ir.graph import Node, Value
from numfuse.ir.types import INDEX, Array, ArrayType, DType
from numfuse.ops import build
from numfuse.ops.effects import Check

BEYOND_64_BITS = "a Python int in compiled code does not fit in 64 bits"
SMALLEST, LARGEST = -(2**63), 2**63 - 1
_WIDTHS = (64, 128)  # Of what crosses a join, without the sign. Each costs a pass over a loop.
_WITHDRAWN = Check(OverflowError, "")


def narrowed(number: Integer, bits: int, is_signed: bool) -> Integer:
    """A run in which it does not fit is refused."""
    low, high = -(2**bits) * is_signed, 2**bits - 1
    if number.is_within(low, high):
        return number
    build.check(number.fits(bits, is_signed), OverflowError, BEYOND_64_BITS)
    return number.assuming(low, high)


def as_int64(number: Integer) -> Value:
    value = build.cast(narrowed(number, 63, True).limbs[0], INDEX)
    if number.is_within(SMALLEST, LARGEST) and value.expression is None:
        value.low, value.high = number.low, number.high
    return value


class Wide(TracedScalar):
    def __init__(self, number: Integer) -> None:
        super().__init__(build.cast(number.limbs[0], INDEX), is_python=True)
        self._number = number

    @property
    def number(self) -> Integer:
        self.check_live()
        return self._number

    @property
    def value(self) -> Value:
        return as_int64(self.number)

    def deconstruct(self, deconstructor: Any) -> Rebuild:
        parts = list(map(deconstructor.operand, self.number.limbs))
        if self.number.is_within(0, 2**64 - 1):
            return Applied(operator.methodcaller("item"), parts)
        return Applied(limbs.joined, [Constant(self.number.low < 0), *parts])

    def converted(self, dtype: DType) -> Value | None:
        """As NumPy converts a Python int, where that needs more than `value`."""
        if dtype.kind == "b":
            return build.apply("invert", self.number.is_zero())
        if dtype == LIMB:
            message = "Python integer out of bounds for uint64"
            build.check(self.number.fits(64, False), OverflowError, message)
            return self.number.limbs[0]
        return None if dtype.kind in "iu" else build.cast(self.number.rounded(), dtype)


def holding(number: Integer) -> Any:
    """The Python int with this value."""
    if number.low == number.high:
        return number.low
    if number.is_within(SMALLEST, LARGEST):
        return TracedScalar(as_int64(number), is_python=True)
    return Wide(number)


def as_word(item: Wide) -> tuple[Value, Value]:
    """The low 64 bits of one that an int64 or a uint64 holds, and whether it needs the latter."""
    is_signed = item.number.fits(63, True)
    holds = build.any_of(is_signed, item.number.fits(64, False))
    build.check(holds, OverflowError, BEYOND_64_BITS)
    return build.cast(item.number.limbs[0], INDEX), build.apply("invert", is_signed)


def is_int(item: Any) -> bool:
    return item.python_type is int if isinstance(item, TracedScalar) else type(item) is int


def number_of(item: Any) -> Integer:
    """Of a Python int or bool."""
    if isinstance(item, Wide):
        return item.number
    return Integer.of(build.cast(item.value, INDEX) if isinstance(item, TracedScalar) else +item)


class OverflowCheck:
    """A check in the graph, which is made to pass if nothing needs the int64 that it guards."""

    def __init__(self, node: Node, always: Value) -> None:
        self._node, self._always = node, always
        self._original = node.op, node.operands
        self.holds, self.is_needed = node.operands[0], False

    def _become(self, op: Any, operands: tuple[Value, ...]) -> None:
        self._node.op, self._node.operands = op, operands
        vars(self._node).pop("uses", None)

    def withdraw(self) -> None:
        if not self.is_needed:
            self._become(_WITHDRAWN, (self._always,))

    def keep(self) -> None:
        if not self.is_needed:
            self.is_needed = True
            self._become(*self._original)


class Unchecked(TracedScalar):
    """`wrapped` is the number if all of `checks` hold. `source` says how to compute it exactly."""

    def __init__(
        self,
        wrapped: Value,
        checks: Sequence[OverflowCheck],
        source: Any = None,
        rounded: Callable[[], Value] | None = None,
    ) -> None:
        super().__init__(wrapped, is_python=True)
        self.wrapped, self.source, self._checks, self._rounded = wrapped, source, checks, rounded

    @property
    def checks(self) -> list[OverflowCheck]:
        """Those that nothing has needed so far."""
        self.check_live()
        return [check for check in self._checks if not check.is_needed]

    @property
    def value(self) -> Value:
        for check in self.checks:
            check.keep()
        self._checks = ()
        return self.wrapped

    def withdraw(self) -> None:
        for check in self.checks:
            check.withdraw()

    def converted(self, dtype: DType) -> Value | None:
        if not self._rounded or dtype.kind in "biu":
            return None
        self.withdraw()
        return build.cast(self._rounded(), dtype)


@dataclass(frozen=True)
class Width:
    """The abstract value of a Python int that is `Wide` on some path. Its phis are limbs."""

    bits: int = _WIDTHS[0]
    is_signed: bool = False

    @staticmethod
    def takes(item: Any) -> bool:
        return is_int(item) and (type(item) is not int or item.bit_length() <= _WIDTHS[-1])

    @property
    def _bounds(self) -> tuple[int, int]:
        return -(2**self.bits) * self.is_signed, 2**self.bits - 1

    @property
    def _count(self) -> int:
        return limbs.count_limbs(*self._bounds)

    def declare(self, types: list[ArrayType]) -> None:
        types += [ArrayType((), LIMB)] * self._count

    def covering(self, item: Any) -> Width:
        if type(item) is int:
            bits, is_signed = item.bit_length(), item < 0
        elif isinstance(item, Wide):
            bits, is_signed = item.number.bits, item.number.low < 0
        else:
            bits, is_signed = 63, True
        enough = next((width for width in _WIDTHS if width >= bits), _WIDTHS[-1])
        return Width(max(self.bits, enough), self.is_signed or is_signed)

    def phi_operands(self, item: Any) -> list[Value]:
        number = narrowed(number_of(item if is_int(item) else 0), self.bits, self.is_signed)
        return [number.limb(at) for at in range(self._count)]

    def elements(self, columns: Iterator[Value], dtype: DType) -> Value:
        """Arrays of the phis as one. A run is refused unless each fits an int64, or this uint64."""
        lowest, *others = (build.cast(next(columns), INDEX) for _ in range(self._count))
        signs = build.apply("right_shift", lowest, 63)
        tests = [build.apply("equal", other, 0 if dtype == LIMB else signs) for other in others]
        if not self.is_signed and dtype != LIMB:
            tests.append(build.apply("equal", signs, 0))
        holds = (build.reduce("bitwise_and", flags) for flags in tests)
        build.check(build.all_of(*holds), OverflowError, BEYOND_64_BITS)
        return build.cast(lowest, dtype)

    def items(self, columns: Iterator[Array]) -> list[int]:
        """The real ints, from arrays of the phis."""
        rows = [next(columns).tolist() for _ in range(self._count)]
        if self == Width():
            return list(rows[0])
        return [limbs.joined(self.is_signed, *parts) for parts in zip(*rows, strict=True)]

    def filled(self, phis: Iterator[Value]) -> Wide:
        return Wide(Integer.made(*self._bounds, lambda at: next(phis)))
