"""Elementwise functions and conversions.

A function is its formula from `ops.elementwise.maths`, run on tensors.
"""

from __future__ import annotations

import functools
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.ir.graph import Node
from numfuse.ir.types import DType, arithmetic_dtype, kind_of
from numfuse.ops.elementwise import FUNCTIONS, Bitcast, Cast, Elementwise, Select
from numfuse.ops.elementwise.maths.number import Complex, Formula, Number, Operand
from numfuse.stablehlo.exporting.arrays import any_true, repeat_while
from numfuse.stablehlo.exporting.builder import (
    Tensor,
    aligned,
    apply,
    compare,
    full,
    isnan,
    joined,
    parts,
    where,
)
from numfuse.stablehlo.exporting.lowering import Consumer, Exporter, lowers

_NOT_STANDARD = ("fma", "copysign", "trunc", "scale", "_overflows", "multiply_high")
_ON_BOOLEANS = {"multiply": "and", "minimum": "and", "maximum": "or"}
_DIRECTIONS = {"<": "LT", "<=": "LE", ">": "GT", ">=": "GE", "==": "EQ", "!=": "NE"}
_ON_COMPLEX = ("add", "subtract", "equal", "not_equal")  # The standard's are NumPy's.


class _Elements(Number):
    """A tensor, as the formulas see it."""

    value: Tensor

    def __init__(self, target: Consumer, value: Tensor) -> None:
        self.target, self.dtype, self.value = target, value.dtype, value

    def _like(self, value: Tensor) -> _Elements:
        return _Elements(self.target, value)

    def lift(self, operand: Operand) -> _Elements:
        if isinstance(operand, Number):
            return self._like(operand.value)
        if self.dtype.kind in "iu":
            operand = np.uint64(int(operand) % 2**64).astype(self.dtype)
        return self._like(full(self.value.type, operand))

    def has(self, instruction: str) -> bool:
        is_lacking = self.dtype.char in self.target.lacking.get(instruction, "")
        return not instruction.endswith(_NOT_STANDARD) and not is_lacking

    def call(self, instruction: str, *others: Operand) -> _Elements:
        if self.dtype.kind == "b":
            instruction = _ON_BOOLEANS.get(instruction, instruction)
        return self._like(apply(instruction, self.value, *(self.lift(x).value for x in others)))

    def compare(self, relation: str, other: Operand) -> _Elements:
        return self._like(compare(_DIRECTIONS[relation], self.value, self.lift(other).value))

    def select(self, condition: Number, otherwise: Operand) -> _Elements:
        return self._like(where(condition.value, self.value, self.lift(otherwise).value))

    def view(self, dtype: Any) -> _Elements:
        return self._like(self.value.bitcast(dtype))

    def astype(self, dtype: Any) -> _Elements:
        return self._like(cast(self.value, np.dtype(dtype)))

    def repeat(self, state: Sequence[Any], active: Formula, step: Formula, most: int) -> list[Any]:
        def is_running(*now: Tensor) -> Tensor:
            return any_true(active(*map(self._like, now)).value)

        def advance(*now: Tensor) -> list[Tensor]:
            old = list(map(self._like, now))
            return [new.value for new in active(*old).patch(old, lambda: step(*old))]

        tensors = [number.value for number in state]
        for _ in range(most):
            tensors = advance(*tensors)
        return list(
            map(self._like, tensors if most else repeat_while(is_running, advance, *tensors))
        )


def function(target: Consumer, name: str, *operands: Tensor) -> Tensor:
    """The `Elementwise` function of this name."""
    dtype, number = operands[0].dtype, functools.partial(_Elements, target)
    if dtype.kind == "c" and name in _ON_COMPLEX:
        dtype = np.dtype(dtype.char.lower())
    numbers = [
        Complex(*map(number, parts(x))) if dtype.kind == "c" else number(x)
        for x in aligned(*operands)
    ]
    result = FUNCTIONS[name].decompose(dtype, numbers)
    return result.value if isinstance(result, Number) else joined(*(x.value for x in result))


def cast(x: Tensor, dtype: DType) -> Tensor:
    """As `ndarray.astype`."""
    if x.dtype == dtype:
        return x
    if dtype.kind == "b":
        return x.differs(0)
    if dtype.kind == "c":
        pair = parts(x) if x.kind == "c" else (x, full(x.type))
        return joined(*(cast(part, np.dtype(dtype.char.lower())) for part in pair))
    x = parts(x)[0] if x.kind == "c" else x
    if x.kind == "f" and kind_of(dtype) != "f":
        return _truncated(x.convert(arithmetic_dtype(x.dtype)), dtype)
    if x.dtype == np.float64 and dtype == np.float16:
        # Rounding to an odd float32 first makes the second rounding right.
        bits, lost = x.bitcast(np.int64), 2**29 - 1
        x = ((bits | ((bits & lost) + lost)) & ~lost).bitcast(np.float64).convert(np.float32)
    return x.convert(dtype)


def _truncated(x: Tensor, dtype: DType) -> Tensor:
    """C leaves values out of range undefined, so NumPy gives what this processor does."""
    size = max(dtype.itemsize, 4)
    if platform.machine().lower() in ("arm64", "aarch64"):
        limits = np.iinfo(wide := np.dtype(f"{dtype.kind}{size}"))
        inside = where(x <= float(limits.min), int(limits.min), x.convert(wide))
        inside = where(x >= float(limits.max + 1), int(limits.max), inside)
        return where(isnan(x), 0, inside).convert(dtype)
    limit = 1 << 8 * size - 1

    def signed(x: Tensor) -> Tensor:
        return where(abs(x) < float(limit), x.convert(f"i{size}"), -limit)

    if dtype.kind == "i" or dtype.itemsize < size:
        return signed(x).convert(dtype)
    return where(x >= float(limit), signed(x - float(limit)) ^ -limit, signed(x)).bitcast(dtype)


@lowers(Elementwise)
def _elementwise(lowering: Exporter, op: Elementwise, node: Node) -> Tensor:
    operands, dtype = lowering.operands(), node.result.dtype
    if (operands[0].kind in "biu" and dtype.kind == "f") or operands[0].kind == "b" != dtype.kind:
        operands = [cast(operand, dtype) for operand in operands]  # As NumPy picks its loop.
    return function(lowering.target, op.name, *operands)


@lowers(Select)
def _select(lowering: Exporter, op: Select, node: Node) -> Tensor:
    return where(*lowering.operands())


@lowers(Cast)
def _cast(lowering: Exporter, op: Cast, node: Node) -> Tensor:
    return cast(lowering.operand(node.operands[0]), node.result.dtype)


@lowers(Bitcast)
def _bitcast(lowering: Exporter, op: Bitcast, node: Node) -> Tensor:
    (x,), dtype = lowering.operands(), node.result.dtype
    return cast(x, dtype) if "b" in (x.kind, dtype.kind) else x.bitcast(dtype)
