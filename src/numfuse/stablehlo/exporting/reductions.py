"""Operations along axes: reductions, running totals, sorting and the matrix product."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Value
from numfuse.ir.types import BOOL, INDEX, arithmetic_dtype, replaced
from numfuse.ops.control import FOREVER
from numfuse.ops.reductions import (
    COMBINERS,
    Accumulate,
    ArgReduce,
    ArgSort,
    Extremes,
    MatMul,
    PackBits,
    Partition,
    Reduce,
    Sort,
    identity,
)
from numfuse.ops.stencils import Correlate
from numfuse.stablehlo.exporting import arrays
from numfuse.stablehlo.exporting.arrays import iota, slice_axis
from numfuse.stablehlo.exporting.builder import (
    Tensor,
    apply,
    broadcast,
    constant,
    full,
    isnan,
    operation,
    parts,
    region,
    scalar,
    where,
)
from numfuse.stablehlo.exporting.elementwise import function
from numfuse.stablehlo.exporting.lowering import Exporter, lowers

_LONGEST_UNROLLED = 16


def _widened(x: Tensor) -> Tensor:
    return x.convert(arithmetic_dtype(x.dtype))


def _reduced(lowering: Exporter, name: str, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The masked operand and its reduction, both in the dtype for arithmetic."""
    (value,) = lowering.node.operands
    neutral = identity(name, arithmetic_dtype(value.dtype))
    x = _widened(lowering.masked(value, axes, neutral))
    return x, arrays.reduce(x, axes, functools.partial(function, lowering.target, name), neutral)


def _in_order(lowering: Exporter, op: Reduce, value: Value) -> Tensor:
    """StableHLO's `reduce` may regroup, so each axis is a loop, which stops before the padding."""
    x = lowering.operand(value)
    kept = [size for axis, size in enumerate(x.shape) if axis not in op.axes]
    start = full(x.type.with_shape(tuple(kept)), identity(op.combine, x.dtype))
    if 0 in x.shape:
        return start
    box = [1 if axis in op.axes else size for axis, size in enumerate(x.shape)]

    def fold(total: Tensor, axes: Sequence[int], corner: Sequence[Dim | Tensor]) -> Tensor:
        if not axes:
            term = arrays.reshape(arrays.sliced(x, corner, box), kept)
            return function(lowering.target, op.combine, total, term)

        def step(index: Dim | Tensor, total: Tensor) -> list[Tensor]:
            return [fold(total, axes[1:], replaced(corner, axes[0], index))]

        size = value.shape[axes[0]]
        if len(axes) > 1 or not isinstance(size, int) or size > _LONGEST_UNROLLED:
            return arrays.repeat(size, step, total)[0]
        for index in range(size):
            (total,) = step(index, total)
        return total

    return fold(start, op.axes, [0] * x.ndim)


@lowers(Reduce)
def _reduce(lowering: Exporter, op: Reduce, node: Node) -> Tensor:
    if op.in_order:
        return _in_order(lowering, op, node.operands[0])
    return _reduced(lowering, op.combine, op.axes)[1].convert(node.result.dtype)


@lowers(ArgReduce)
def _arg_reduce(lowering: Exporter, op: ArgReduce, node: Node) -> Tensor:
    axis = op.axis
    x, best = _reduced(lowering, op.combine, (axis,))
    is_best = x.equals(broadcast(best, x.shape, replaced(range(x.ndim), axis)))
    if x.kind in "fc":
        is_best |= function(lowering.target, "isnan", x)
    first = first_true(is_best, axis)
    return where(first.equals(FOREVER), 0, first)


def first_true(mask: Tensor, axis: int) -> Tensor:
    positions = where(mask, iota(mask.shape, axis), FOREVER)
    return arrays.reduce(positions, [axis], functools.partial(apply, "minimum"), FOREVER)


def scan(x: Tensor, axis: int, combine: arrays.Combine) -> Tensor:
    """Running totals of an associative function, in as many steps as the length has bits."""
    length = x.shape[axis]

    def double(step: Tensor, x: Tensor) -> list[Tensor]:
        reach = scalar(1) << step  # XLA aborts on a counter whose increment is not constant.
        earlier = slice_axis(arrays.concatenate([x, x], axis), axis, scalar(length) - reach, length)
        return [where(iota(x.shape, axis) < reach, x, combine(earlier, x))]

    if isinstance(length, int):
        return arrays.repeat(max(length - 1, 0).bit_length(), double, x)[0]
    return arrays.repeat(64 - apply("count_leading_zeros", length), double, x)[0]


@lowers(Accumulate)
def _accumulate(lowering: Exporter, op: Accumulate, node: Node) -> Tensor:
    (x,), name, axis = lowering.operands(), op.combine, op.axis
    combine = functools.partial(function, lowering.target, name)
    if 0 in x.shape:
        return x
    rounds = x.kind in "fc" and name in ("add", "multiply") and not lowering.target.fast_math
    if name in COMBINERS and not rounds:
        return scan(x, axis, combine)

    def step(index: Tensor, total: Tensor, totals: Tensor) -> list[Tensor]:
        total = combine(total, slice_axis(x, axis, index + 1, 1))
        return [total, arrays.overwrite(totals, total, replaced([0] * x.ndim, axis, index + 1))]

    return arrays.repeat(node.result.shape[axis] - 1, step, slice_axis(x, axis, 0, 1), x)[1]


def _sorts_before(a: Tensor, b: Tensor) -> Tensor:
    if a.kind != "c":
        a, b = _widened(a), _widened(b)
        return (a < b) | (isnan(b) & ~isnan(a)) if a.kind == "f" else a < b
    (a_real, a_imaginary), (b_real, b_imaginary) = parts(a), parts(b)
    before = _sorts_before(a_imaginary, b_imaginary)
    # NumPy's order is: no NaN, an imaginary NaN, a real NaN, both.
    keys = [(a_real, b_real), (isnan(a_imaginary), isnan(b_imaginary))]
    for left, right in (*keys, (isnan(a_real), isnan(b_real))):
        before = _sorts_before(left, right) | (~_sorts_before(right, left) & before)
    return before


@lowers(Sort, ArgSort, Partition)
def _sort(lowering: Exporter, op: Sort | ArgSort | Partition | Extremes, node: Node) -> Tensor:
    """A stable sort, which keeps the padding after the largest elements."""
    value = node.operands[0]
    last: Any = complex(np.nan, np.nan) if value.dtype.kind == "c" else np.nan
    if value.dtype.kind in "biu":
        last = identity("minimum", value.dtype)
    x = lowering.masked(value, [value.ndim - 1], last)
    operands = [x, iota(x.shape, x.ndim - 1)] if op.gives_order else [x]
    if 0 in x.shape:
        return operands[-1]
    elements = [operand.type.with_shape(()) for operand in operands for _ in range(2)]
    comparison = region(elements, lambda a, b, *_: [_sorts_before(a, b)], is_closed=True)
    attributes = f"dimension = {x.ndim - 1} : i64, is_stable = true"
    types = [operand.type for operand in operands]
    return operation("sort", operands, types, attributes, [comparison])[-1]


@lowers(Extremes)
def _extremes(lowering: Exporter, op: Extremes, node: Node) -> Tensor:
    whole, shape = _sort(lowering, op, node), lowering.type(node.result).shape
    if not op.is_largest or 0 in whole.shape or 0 in shape:
        return arrays.resize(whole, shape)
    start, last = node.operands[0].shape[-1] - op.count, whole.ndim - 1
    # The result's padding may reach beyond the row's.
    longer = arrays.resize(whole, replaced(whole.shape, last, whole.shape[last] + shape[last]))
    return slice_axis(longer, last, start, shape[last])


@lowers(MatMul)
def _matmul(lowering: Exporter, op: MatMul, node: Node) -> Tensor:
    left, right = node.operands
    a, b = lowering.masked(left, [left.ndim - 1], 0), lowering.masked(right, [right.ndim - 2], 0)
    if a.dtype == BOOL:  # A sum of ones and zeros never rounds to 0.
        return arrays.matmul(a.convert(np.float32), b.convert(np.float32)).differs(0)
    return arrays.matmul(_widened(a), _widened(b)).convert(a.dtype)


@lowers(Correlate)
def _correlate(lowering: Exporter, op: Correlate, node: Node) -> Tensor:
    (signal, weights), shape = lowering.operands(), lowering.type(node.result).shape
    signal = arrays.resize(signal, replaced(shape, op.axis, shape[op.axis] + op.taps - 1))
    shifted = (slice_axis(signal, op.axis, k, shape[op.axis]) for k in range(op.taps))
    factors = (broadcast(slice_axis(weights, op.axis, k, 1), shape) for k in range(op.taps))
    return functools.reduce(Tensor.__add__, map(Tensor.__mul__, shifted, factors))


@lowers(PackBits)
def _pack_bits(lowering: Exporter, op: PackBits, node: Node) -> Tensor:
    (value,), type = node.operands, lowering.type(node.result)
    if 0 in type.shape:
        return full(type)
    mask = lowering.masked(value, [value.ndim - 1], False)
    mask = arrays.resize(mask, [*type.shape[:-1], 8 * type.shape[-1]])
    weights = 1 << np.arange(8, dtype=INDEX)[:: -1 if op.is_big else 1]
    bits = where(arrays.reshape(mask, [*type.shape, 8]), constant(weights, np.uint8), 0)
    return arrays.reduce(bits, [type.ndim], Tensor.__or__, 0)
