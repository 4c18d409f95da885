"""Rules for reductions, running totals, sorting and the matrix product."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Value
from numfuse.ops import build
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.elementwise.derivatives import attains, derivative, mean_of_ties
from numfuse.ops.factorisations.matrices import swapped
from numfuse.ops.factors import FACTORS, Factors, stacked
from numfuse.ops.reductions import Accumulate, ArgReduce, ArgSort, MatMul, Partition, Reduce, Sort
from numfuse.ops.tables import BATCH, JVP, TRANSPOSE, NotLinearError, bilinear
from numfuse.ops.tools import counted_loop, drop_axes, or_zeros, repeats, scale, widened


def _other_axes(ndim: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes]


def _restore_order(value: Value, order: Sequence[int]) -> Value:
    """Undo `build.transpose(..., order)`."""
    return build.transpose(value, [order.index(axis) for axis in range(len(order))])


@JVP.register(Reduce)
def _reduce_jvp(
    op: Reduce, operands: Sequence[Value], tangents: Sequence[Value], result: Value
) -> Value:
    (operand,), (tangent,) = operands, tangents
    if op.combine == "add":
        return op(tangent)
    if op.combine == "multiply":
        return build.reduce("add", scale(tangent, _product_of_others(operand, op.axes)), op.axes)
    spread = build.broadcast(result, operand.shape, _other_axes(operand.ndim, op.axes))
    chosen, tangent = attains(operand, spread), widened(tangent)
    ties = build.reduce("add", build.cast(chosen, tangent.dtype), op.axes)
    summed = build.reduce("add", build.select(chosen, tangent, 0), op.axes)
    return mean_of_ties(summed, ties, result)


def _product_of_others(operand: Value, axes: Sequence[int]) -> Value:
    """Multiplies those before by those after: dividing the whole product would fail at a zero."""
    kept = _other_axes(operand.ndim, axes)
    moved = build.transpose(operand, [*kept, *axes])
    last = len(kept)
    outer, size = moved.shape[:last], dims.product(moved.shape[last:])
    flat = build.reshape(moved, (*outer, size))

    def before(factors: Value) -> Value:
        padded = build.concatenate([build.full((*outer, 1), 1, flat.dtype), factors], last)
        return Accumulate("multiply", last)(build.slice_axis(padded, last, 0, size))

    others = build.multiply(before(flat), build.flip(before(build.flip(flat, last)), last))
    return _restore_order(build.reshape(others, moved.shape), [*kept, *axes])


@TRANSPOSE.register(Reduce)
def _reduce_transpose(op: Reduce, operands: Sequence[Cotangent], cotangent: Value) -> None:
    if op.combine != "add":
        raise NotLinearError
    shape = operands[0].type.shape
    operands[0].add(build.broadcast(cotangent, shape, _other_axes(len(shape), op.axes)))


@BATCH.register(Reduce)
def _reduce_batch(op: Reduce, operand: Value) -> Value:
    return Reduce(op.combine, tuple(axis + 1 for axis in op.axes), in_order=op.in_order)(operand)


@BATCH.register(ArgReduce, Accumulate)
def _along_axis_batch(op: ArgReduce | Accumulate, operand: Value) -> Value:
    return type(op)(op.combine, op.axis + 1)(operand)


@JVP.register(Accumulate)
def _accumulate_jvp(
    op: Accumulate, operands: Sequence[Value], tangents: Sequence[Value], result: Value
) -> Value:
    if op.combine == "add":
        return op(tangents[0])

    def step(at: Dim, running: Value) -> list[Value]:
        previous, current = (build.slice_window(result.shape, op.axis, at + k, 1) for k in (0, 1))
        pair = [build.view(result, previous), build.view(operands[0], current)]
        moves = [build.view(running, previous), build.view(running, current)]
        new = build.view(result, current)
        moved = or_zeros(derivative(op.combine, pair, moves, new), new)
        return [build.update(running, current, moved)]

    count = dims.maximum(result.shape[op.axis] - 1, 0)
    return counted_loop(count, tangents, step)[0] if count else tangents[0]


@TRANSPOSE.register(Accumulate)
def _accumulate_transpose(op: Accumulate, operands: Sequence[Cotangent], cotangent: Value) -> None:
    if op.combine != "add":
        raise NotLinearError
    operands[0].add(build.flip(op(build.flip(cotangent, op.axis)), op.axis))


@JVP.register(Sort)
def _sort_jvp(op: Sort, operands: Sequence[Value], tangents: Sequence[Value], _: Value) -> Value:
    return build.reordered(tangents[0], ArgSort()(operands[0]))


@JVP.register(Partition)
def _partition_jvp(
    op: Partition, operands: Sequence[Value], tangents: Sequence[Value], _: Value
) -> Value:
    return build.reordered(tangents[0], Partition(gives_order=True)(*operands))


def matmul(left: Value, right: Value) -> Value:
    """A `MatMul` in which the batch axes that one side repeats join the other's rows or columns.

    Its transpose then sums over those axes within the contraction.
    """
    batch = range(left.ndim - 2)
    if shared := [axis for axis in repeats(right) if axis in batch]:
        return _tall_product(left, right, shared)
    if shared := [axis for axis in repeats(left) if axis in batch]:
        return swapped(_tall_product(swapped(right), swapped(left), shared))
    return MatMul()(left, right)


def _tall_product(left: Value, right: Value, shared: Sequence[int]) -> Value:
    kept = _other_axes(left.ndim - 2, shared)
    order = [*kept, *shared, left.ndim - 2, left.ndim - 1]
    left = build.transpose(left, order)
    rows = dims.product(left.shape[len(kept) : -1])
    tall = build.reshape(left, (*left.shape[: len(kept)], rows, left.shape[-1]))
    product = matmul(tall, drop_axes(right, shared))
    return _restore_order(build.reshape(product, (*left.shape[:-1], right.shape[-1])), order)


bilinear(
    MatMul,
    lambda op, left, right: matmul(left, right),
    lambda op, cotangent, right: op(cotangent, swapped(right)),
    lambda op, cotangent, left: op(swapped(left), cotangent),
)


@BATCH.register(MatMul)
def _matmul_batch(op: MatMul, left: Value, right: Value) -> Value:
    return matmul(left, right)


@FACTORS.register(Reduce, ArgReduce)
def _reduce_factors(op: Reduce | ArgReduce, node: Node) -> Factors:
    shape, reduced, combine = op.terms(node)
    axes, kept = range(len(shape)), _other_axes(len(shape), reduced)
    if isinstance(op, ArgReduce):  # Of the ranks that hold the extreme, the first has the answer.
        return Factors([axes], [kept], "minimum")
    if op.in_order:
        return Factors(stacked(node, len(shape), reduced).operands, [kept], moves_splits=True)
    return Factors([axes], [kept], combine)


@FACTORS.register(Accumulate)
def _accumulate_factors(op: Accumulate, node: Node) -> Factors:
    return stacked(node, node.result.ndim, whole=[op.axis])


@FACTORS.register(MatMul)
def _matmul_factors(op: MatMul, node: Node) -> Factors:
    *batch, rows, depth, columns = range(node.result.ndim + 1)
    return Factors([[*batch, rows, depth], [*batch, depth, columns]], [[*batch, rows, columns]])
