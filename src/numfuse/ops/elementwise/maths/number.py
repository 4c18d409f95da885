"""What a formula computes with: a back end's value, with Python's operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar, cast

import numpy as np

from numfuse.ir.types import DType

Operand: TypeAlias = "Number | float"
Formula: TypeAlias = Callable[..., Any]
_Formula = TypeVar("_Formula", bound=Formula)
_Number = TypeVar("_Number", bound="Number")


def _operator(instruction: str) -> Callable[[_Number, Operand], _Number]:
    return lambda a, b: a.call(instruction, b)


def _comparison(relation: str) -> Callable[[_Number, Operand], _Number]:
    return lambda a, b: a.compare(relation, b)


class Number:
    """A scalar, vector or tensor of one real dtype, whose elements are called lanes.

    A back end implements the first group of methods. Each operator emits one instruction, so `/`
    and `%` truncate for integers.
    """

    dtype: DType
    value: Any  # The back end's own.

    def lift(self, operand: Operand) -> Self:
        """A Python number as a constant with this dtype and these lanes. Integers wrap around."""
        raise NotImplementedError

    def has(self, instruction: str) -> bool:
        """Whether the back end has this optional instruction, for this dtype."""
        raise NotImplementedError

    def call(self, instruction: str, *others: Operand) -> Self:
        """An instruction whose operands and result all have this type.

        They have StableHLO's names. Those that it lacks are `fma`, `copysign`, `trunc`, and
        `scale`, which is `self * 2**other`.
        """
        raise NotImplementedError

    def compare(self, relation: str, other: Operand) -> Self:
        """By one of Python's six operators, such as `"<="`."""
        raise NotImplementedError

    def select(self, condition: Number, otherwise: Operand) -> Self:
        """These lanes where the condition holds."""
        raise NotImplementedError

    def view(self, dtype: Any) -> Self:
        """As `ndarray.view`, between dtypes of one size."""
        raise NotImplementedError

    def astype(self, dtype: Any) -> Self:
        """As `ndarray.astype`."""
        raise NotImplementedError

    def reduce_angle(self) -> tuple[Number, Number]:
        """r and an integer that ends in the last two bits of n, where self = n pi / 2 + r.

        This takes very wide integers. A back end that has `sine` is not asked.
        """
        raise NotImplementedError

    def repeat(self, state: Sequence[Any], active: Formula, step: Formula, most: int) -> list[Any]:
        """See the function `repeat`."""
        raise NotImplementedError

    def patch(self, usual: Sequence[Any], compute: Callable[[], Sequence[Any]]) -> list[Any]:
        """`usual`, with the lanes where this holds taken from `compute`.

        A back end that can branch runs `compute` only if there are any, so this and `repeat` are
        for formulas that are `inlined`, `outlined` or `cold`.
        """
        return [where(self, new, old) for new, old in zip(compute(), usual, strict=True)]

    def subroutine(self, formula: Formula, hints: Sequence[str], operands: Sequence[Any]) -> Any:
        """`formula(*operands)`, which a back end may emit just once, as a function."""
        return formula(*operands)

    # The rest follows from those.

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def width(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def fraction_bits(self) -> int:
        return int(np.finfo(self.dtype).nmant)

    @property
    def bias(self) -> int:
        """The stored exponent of 1.0, which is also the largest true exponent."""
        return int(np.finfo(self.dtype).maxexp) - 1

    @property
    def tiny(self) -> float:
        """The smallest normal number."""
        return 2.0 ** (1 - self.bias)

    @property
    def bits(self) -> Self:
        return self.view(f"u{self.dtype.itemsize}")

    @property
    def signed(self) -> Self:
        return self.view(f"i{self.dtype.itemsize}")

    @property
    def as_float(self) -> Self:
        return self.view(f"f{self.dtype.itemsize}")

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __truediv__, __mod__ = map(_operator, ("subtract", "divide", "remainder"))
    __and__, __or__, __xor__, __lshift__ = map(_operator, ("and", "or", "xor", "shift_left"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = map(_comparison, ("==", "!="))

    def __rsub__(self, other: float) -> Self:
        return self.lift(other).call("subtract", self)

    def __rtruediv__(self, other: float) -> Self:
        return self.lift(other).call("divide", self)

    def __neg__(self) -> Self:
        return self.call("negate") if self.is_float else 0 - self

    def __abs__(self) -> Self:
        if self.dtype.kind in "bu":
            return self
        return self.call("abs") if self.has("abs") else where(self < 0, -self, self)

    def __invert__(self) -> Self:
        return self.call("not") if self.has("not") else self ^ -1

    def __rshift__(self, other: Operand) -> Self:
        kind = "arithmetic" if self.is_signed else "logical"
        return self.call(f"shift_right_{kind}", other)


class Complex(NamedTuple):
    """A complex scalar or vector, as its two parts."""

    real: Number
    imag: Number


def native(instruction: str) -> Callable[[_Formula], _Formula]:
    """For a formula that only the back ends without this instruction need."""

    def decorate(formula: Formula) -> Any:
        def choose(x: Number, *others: Operand) -> Any:
            return x.call(instruction, *others) if x.has(instruction) else formula(x, *others)

        return choose

    return decorate


def _subroutine(formula: _Formula, *hints: str) -> _Formula:
    """The formula gives one or two values, of its first operand's dtype."""

    @functools.wraps(formula)
    def call(*operands: Number | Complex) -> Any:
        first = operands[0] if isinstance(operands[0], Number) else operands[0].real
        return first.subroutine(formula, hints, operands)

    return cast(_Formula, call)


def inlined(formula: _Formula) -> _Formula:
    """For short formulas that belong in the caller's loop."""
    return _subroutine(formula, "alwaysinline")


def outlined(formula: _Formula) -> _Formula:
    """For formulas so long that a call costs little beside them."""
    return _subroutine(formula, "noinline")


def cold(formula: _Formula) -> _Formula:
    """For slow paths."""
    return _subroutine(formula, "noinline", "cold")


def patch(usual: Number, rare: Number, compute: Callable[[], Number]) -> Number:
    return cast(Number, rare.patch([usual], lambda: [compute()])[0])


def repeat(state: Sequence[Number], active: Formula, step: Formula, most: int = 0) -> list[Number]:
    """Apply `step` to each lane of `state` for as long as that lane is `active`.

    If the steps are known to be at `most` a few, a back end may unroll them.
    """
    return state[0].repeat(state, active, step, most)


def where(condition: Number, chosen: _Number | float, otherwise: _Number | float) -> _Number:
    """Choose lane by lane. At least one of the alternatives is a Number."""
    model = cast(_Number, chosen if isinstance(chosen, Number) else otherwise)
    return model.lift(chosen).select(condition, otherwise)


def where_complex(condition: Number, chosen: Complex, otherwise: Complex) -> Complex:
    real = where(condition, chosen.real, otherwise.real)
    return Complex(real, where(condition, chosen.imag, otherwise.imag))


def at_least(x: Number, bound: Operand) -> Number:
    """The larger of the two in one instruction; `x` if either is NaN."""
    return where(x < bound, bound, x)


def at_most(x: Number, bound: Operand) -> Number:
    """The smaller of the two in one instruction; `x` if either is NaN."""
    return where(x > bound, bound, x)


def clamp(x: Number, low: float, high: float) -> Number:
    return at_most(at_least(x, low), high)


@native("fma")
def fma(a: Number, b: Operand, c: Operand) -> Number:
    """a * b + c, with one rounding where the target can and with two elsewhere."""
    return a * b + c


def polynomial(x: Number, coefficients: Sequence[Operand]) -> Number:
    """The sum of coefficients[i] * x**i, by Horner's rule."""
    if len(coefficients) > 6:
        # Odd and even terms form two independent chains, which halves the latency. The constant
        # term, the largest, is still added last.
        square = x * x
        odd, even = (_horner(square, coefficients[start::2]) for start in (1, 2))
        return fma(fma(even, x, odd), x, coefficients[0])
    return _horner(x, coefficients)


def _horner(x: Number, coefficients: Sequence[Operand]) -> Number:
    total = x.lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def sqrt(x: Number) -> Number:
    return x.call("sqrt")


def copysign(magnitude: Operand, sign: Number) -> Number:
    x = sign.lift(magnitude)
    if x.has("copysign"):
        return x.call("copysign", sign)
    return where(signbit(sign), -abs(x), abs(x))


def floor(x: Number) -> Number:
    return x.call("floor")


def rint(x: Number) -> Number:
    return x.call("round_nearest_even")


@native("trunc")
def trunc(x: Number) -> Number:
    return copysign(floor(abs(x)), x)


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
