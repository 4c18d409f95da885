"""A `Number` in an LLVM register: what each instruction of the formulas is in LLVM."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
from llvmlite import ir

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.builder import I32, declare
from numfuse.backends.codegen.llvm.target import Target
from numfuse.backends.codegen.llvm.vectors import integers, shuffle
from numfuse.ir.types import BOOL, DType
from numfuse.ops.elementwise.maths.number import Number, Operand

_CURRENT_ROUNDING = 4
_ARITHMETIC = {"add": "add", "subtract": "sub", "multiply": "mul", "negate": "neg"}
_DIVISIONS = {"divide": "div", "remainder": "rem"}
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor"}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
_OVERFLOWS = {"add_overflows": "sadd", "subtract_overflows": "ssub", "multiply_overflows": "smul"}
_INTRINSICS = {"abs": "fabs", "round_nearest_even": "rint", "popcnt": "ctpop"}  # The rest agree.


@dataclass(eq=False)
class Register(Number):
    """A scalar or a vector."""

    builder: ir.IRBuilder
    target: Target
    dtype: DType
    value: ir.Value

    @property
    def lanes(self) -> int:
        return types.lane_count(self.value.type)

    def like(self, value: ir.Value, dtype: Any = None) -> Self:
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        return type(self)(self.builder, self.target, dtype, value)

    def lift(self, operand: Operand) -> Self:
        if isinstance(operand, Number):
            return cast(Self, operand)
        return self.like(types.constant(operand, self.dtype, self.lanes))

    def has(self, instruction: str) -> bool:
        if not self.is_float:
            return instruction in _OVERFLOWS or (instruction == "multiply_high" and self.lanes == 1)
        match instruction:
            case "fma":
                return self.target.has_fma
            case "maximum" | "minimum":
                return self.target.is_arm
            case "scale":
                return self.target.has("avx512f") and self.lanes * self.width in (512, 1024)
        return instruction in ("abs", "copysign", "trunc")

    def call(self, instruction: str, *others: Operand) -> Self:
        operands = [self.value, *(self.lift(other).value for other in others)]
        if opcode := _ARITHMETIC.get(instruction):
            opcode = f"f{opcode}" if self.is_float else opcode
        elif opcode := _DIVISIONS.get(instruction):
            opcode = ("f" if self.is_float else "s" if self.is_signed else "u") + opcode
        if opcode := opcode or _BITWISE.get(instruction) or _SHIFTS.get(instruction):
            return self.like(getattr(self.builder, opcode)(*operands))
        if instruction == "scale":
            return self._scale(*operands)
        if instruction == "multiply_high":
            double = ir.IntType(2 * self.width)
            product = self.builder.mul(*(self.builder.zext(item, double) for item in operands))
            upper = self.builder.lshr(product, double(self.width))
            return self.like(self.builder.trunc(upper, self.value.type))
        if instruction in _OVERFLOWS:
            both = ir.LiteralStructType([self.value.type, types.register_type(BOOL, self.lanes)])
            name = f"llvm.{_OVERFLOWS[instruction]}.with.overflow.{types.mangle(self.value.type)}"
            function = declare(self.builder.module, name, both, [self.value.type] * 2)
            result = self.builder.call(function, operands)
            return self.like(self.builder.extract_value(result, 1), BOOL)
        name = _INTRINSICS.get(instruction, instruction)
        return self.like(types.intrinsic(self.builder, name, self.value.type, operands))

    def _scale(self, x: ir.Value, n: ir.Value) -> Self:
        """x * 2**n, rounded once, in one or two AVX-512 registers."""
        builder, lanes = self.builder, 512 // self.width
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if self.width == 32 else 'pd'}.512"
        parts = []
        for start in range(0, self.lanes, lanes):
            a, b = (shuffle(builder, item, range(start, start + lanes)) for item in (x, n))
            operands = [a, b, a, ir.IntType(lanes)(-1), I32(_CURRENT_ROUNDING)]
            function = declare(builder.module, name, a.type, [item.type for item in operands])
            parts.append(builder.call(function, operands))
        order = integers(range(self.lanes), I32)
        return self.like(builder.shuffle_vector(parts[0], parts[-1], order))

    def compare(self, relation: str, other: Operand) -> Self:
        builder = self.builder
        if self.is_float:
            compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if self.is_signed else builder.icmp_unsigned
        return self.like(compare(relation, self.value, self.lift(other).value), BOOL)

    def select(self, condition: Number, otherwise: Operand) -> Self:
        other = self.lift(otherwise)
        return self.like(self.builder.select(condition.value, self.value, other.value))

    def convert(self, opcode: str, dtype: Any) -> Self:
        llvm_type = types.register_type(np.dtype(dtype), self.lanes)
        return self.like(getattr(self.builder, opcode)(self.value, llvm_type), dtype)

    def view(self, dtype: Any) -> Self:
        return self.convert("bitcast", dtype)
