"""What a formula computes with: a back end's value, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar, cast

import numpy as np

from numfuse.ir.types import DType

Operand: TypeAlias = "Number | float"
Formula: TypeAlias = Callable[..., Any]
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

        They have StableHLO's names. Those that it lacks are `fma`, `copysign`, `trunc`, `scale`,
        which is `self * 2**other`, and the three such as `add_overflows`, which give booleans.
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
        """See `control.repeat`."""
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


def where(condition: Number, chosen: _Number | float, otherwise: _Number | float) -> _Number:
    """Choose lane by lane. At least one of the alternatives is a Number."""
    model = cast(_Number, chosen if isinstance(chosen, Number) else otherwise)
    return model.lift(chosen).select(condition, otherwise)


def where_complex(condition: Number, chosen: Complex, otherwise: Complex) -> Complex:
    real = where(condition, chosen.real, otherwise.real)
    return Complex(real, where(condition, chosen.imag, otherwise.imag))
