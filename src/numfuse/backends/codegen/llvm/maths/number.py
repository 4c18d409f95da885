"""LLVM values with Python's operators, so that formulas read like mathematics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.target import Target

BOOL = np.dtype(np.bool_)

Operand: TypeAlias = "Number | float"


@dataclass(frozen=True, eq=False)
class Number:
    """A scalar or vector of one real dtype. Each operator emits one instruction."""

    builder: ir.IRBuilder
    target: Target
    dtype: np.dtype[Any]
    value: ir.Value

    @property
    def lanes(self) -> int:
        return types.lane_count(self.value.type)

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

    def like(self, value: ir.Value, dtype: Any = None) -> Number:
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        return Number(self.builder, self.target, dtype, value)

    def lift(self, operand: Operand) -> Number:
        """A Python number as a constant with this dtype and these lanes."""
        if isinstance(operand, Number):
            return operand
        return self.like(types.constant(operand, self.dtype, self.lanes))

    def call(self, name: str, *others: Operand) -> Number:
        """An intrinsic whose operands and result all have this type."""
        operands = [self.value, *(self.lift(other).value for other in others)]
        return self.like(types.intrinsic(self.builder, name, self.value.type, operands))

    def instruction(self, opcode: str, other: Operand) -> Number:
        return self.like(getattr(self.builder, opcode)(self.value, self.lift(other).value))

    def convert(self, opcode: str, dtype: Any) -> Number:
        llvm_type = types.register_type(np.dtype(dtype), self.lanes)
        return self.like(getattr(self.builder, opcode)(self.value, llvm_type), dtype)

    def view(self, dtype: Any) -> Number:
        return self.convert("bitcast", dtype)

    @property
    def bits(self) -> Number:
        return self.view(f"u{self.dtype.itemsize}")

    @property
    def signed(self) -> Number:
        return self.view(f"i{self.dtype.itemsize}")

    @property
    def as_float(self) -> Number:
        return self.view(f"f{self.dtype.itemsize}")

    def __add__(self, other: Operand) -> Number:
        return self.instruction("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Number:
        return self.instruction("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Number:
        return self.instruction("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Number:
        return self.instruction("fdiv", other)

    def __radd__(self, other: float) -> Number:
        return self + other

    def __rsub__(self, other: float) -> Number:
        return self.lift(other) - self

    def __rmul__(self, other: float) -> Number:
        return self * other

    def __rtruediv__(self, other: float) -> Number:
        return self.lift(other) / self

    def __neg__(self) -> Number:
        return self.like(self.builder.fneg(self.value)) if self.is_float else 0 - self

    def __abs__(self) -> Number:
        if self.is_float:
            return self.call("fabs")
        return where(self < 0, -self, self) if self.is_signed else self

    def __and__(self, other: Operand) -> Number:
        return self.instruction("and_", other)

    def __or__(self, other: Operand) -> Number:
        return self.instruction("or_", other)

    def __xor__(self, other: Operand) -> Number:
        return self.instruction("xor", other)

    def __invert__(self) -> Number:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Number:
        return self.instruction("shl", other)

    def __rshift__(self, other: Operand) -> Number:
        return self.instruction("ashr" if self.is_signed else "lshr", other)

    def _compare(self, relation: str, other: Operand) -> Number:
        builder = self.builder
        if self.is_float:
            compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if self.is_signed else builder.icmp_unsigned
        return self.like(compare(relation, self.value, self.lift(other).value), BOOL)

    def __lt__(self, other: Operand) -> Number:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Number:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Number:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Number:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Number:
        return self._compare("==", other)

    def differs(self, other: Operand) -> Number:
        return self._compare("!=", other)


class Complex(NamedTuple):
    """A complex scalar or vector, as its two parts."""

    real: Number
    imag: Number


def where(condition: Number, chosen: Operand, otherwise: Operand) -> Number:
    """Choose lane by lane. At least one of the alternatives is a Number."""
    model = chosen if isinstance(chosen, Number) else otherwise
    assert isinstance(model, Number)
    alternatives = model.lift(chosen).value, model.lift(otherwise).value
    return model.like(model.builder.select(condition.value, *alternatives))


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


def fma(a: Number, b: Operand, c: Operand) -> Number:
    """a * b + c, with one rounding where the target can and with two elsewhere."""
    return a.call("fma", b, c) if a.is_float and a.target.has_fma else a * b + c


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
    return sign.lift(magnitude).call("copysign", sign)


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
