"""Straight-line code for matrices so small that they stay in registers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.builder import F64, I1, I64, Value
from numfuse.backends.codegen.routines.function import BufferView, Function, Size
from numfuse.ir.types import DType
from numfuse.ops.elementwise.maths.number import Number
from numfuse.ops.factorisations import REAL, TriangularSolve


class _Arithmetic:
    """On real or complex elements."""

    def __init__(self, function: Function, dtype: DType) -> None:
        self._builder, self._target, self._dtype = function.builder, function.target, dtype
        self.zero = types.constant(0, dtype, 1)

    def __call__(self, name: str, *operands: Value) -> Value:
        return maths.apply(self._builder, self._target, name, self._dtype, operands)

    def real(self, value: Value) -> Number:
        return maths.Lanes(self._builder, self._target, REAL, value)

    def from_real(self, number: Number) -> Value:
        return maths.cast(self._builder, self._target, number.value, REAL, self._dtype)

    def magnitude(self, element: Value) -> Number:
        """The measure by which LAPACK chooses pivots."""
        size = abs(self.real(self("real", element)))
        return size + abs(self.real(self("imag", element))) if self._dtype.kind == "c" else size

    def minus_dot(self, start: Value, pairs: Iterable[tuple[Value, Value]]) -> Value:
        total = None
        for pair in pairs:
            total = self("multiply", *pair) if total is None else self("multiply_add", *pair, total)
        return start if total is None else self("subtract", start, total)


def _load(matrix: BufferView) -> list[list[Value]]:
    side = matrix.shape[0]
    return [[matrix[i * side + j] for j in range(side)] for i in range(side)]


def _store(array: BufferView, elements: Iterable[Value]) -> None:
    for position, element in enumerate(elements):
        array[position] = element


def lu(
    function: Function, a: BufferView, factors: BufferView, pivots: BufferView, order: BufferView
) -> None:
    """Column by column. Each row carries its number as a last element."""
    builder, apply = function.builder, _Arithmetic(function, a.dtype)
    rows = [[*row, I64(number)] for number, row in enumerate(_load(a))]
    for j in range(len(rows)):
        for i, row in enumerate(rows):
            row[j] = apply.minus_dot(row[j], [(row[k], rows[k][j]) for k in range(min(i, j))])
        pivot, largest = I64(j), apply.magnitude(rows[j][j])
        for i in range(j + 1, len(rows)):
            size = apply.magnitude(rows[i][j])
            is_larger = (size > largest).value
            pivot = builder.select(is_larger, I64(i), pivot)
            largest = apply.real(builder.select(is_larger, size.value, largest.value))
        pivots[j] = pivot
        for i in range(j + 1, len(rows)):
            swaps = builder.icmp_signed("==", pivot, I64(i))
            pairs = list(zip(rows[i], rows[j], strict=True))
            rows[j] = [maths.select(builder, swaps, lower, upper) for lower, upper in pairs]
            rows[i] = [maths.select(builder, swaps, upper, lower) for lower, upper in pairs]
        # A column of zeros stays as it is, and a subnormal pivot has no finite reciprocal.
        is_small = (largest < float(np.finfo(REAL).tiny)).value
        boost = apply.real(builder.select(is_small, F64(2.0**64), F64(1)))
        divisor = apply("multiply", rows[j][j], apply.from_real(boost))
        inverse = maths.select(
            builder, largest.equals(0).value, apply.zero, apply("reciprocal", divisor)
        )
        for row in rows[j + 1 :]:
            row[j] = apply("multiply", apply("multiply", row[j], apply.from_real(boost)), inverse)
    _store(factors, (element for row in rows for element in row[:-1]))
    _store(order, (row[-1] for row in rows))


def cholesky(function: Function, a: BufferView, factor: BufferView) -> Value:
    """Returns whether it failed. As in OpenBLAS, NaN is no failure."""
    builder, apply = function.builder, _Arithmetic(function, a.dtype)
    rows, failed = _load(a), I1(0)
    for j, own in enumerate(rows):
        mirrored = [apply("conjugate", element) for element in own[:j]]
        for row in rows[j:]:
            row[j] = apply.minus_dot(row[j], zip(row[:j], mirrored, strict=True))
        square = apply.real(apply("real", own[j]))
        failed = builder.or_(failed, (square <= 0).value)
        root = square.call("sqrt")
        own[j:] = [apply.from_real(root), *[apply.zero] * (len(rows) - j - 1)]
        for row in rows[j + 1 :]:
            row[j] = apply("multiply", row[j], apply.from_real(1 / root))
    _store(factor, (element for row in rows for element in row))
    return failed


def triangular_solve(
    function: Function, op: TriangularSolve, a: BufferView, b: BufferView, x: BufferView
) -> None:
    apply, (side, sides) = _Arithmetic(function, a.dtype), b.shape
    rows: Any = list(zip(*_load(a), strict=True)) if op.transposed else _load(a)
    with function.builder.loop(0, sides) as loop:
        column: Size = loop.index
        solved: dict[int, Value] = {}
        for i in range(side) if op.lower != op.transposed else reversed(range(side)):
            known = [(rows[i][k], element) for k, element in solved.items()]
            rest = apply.minus_dot(b[i * sides + column], known)
            solved[i] = rest if op.unit else apply("divide", rest, rows[i][i])
            x[i * sides + column] = solved[i]
