"""Rules for gathers and scatters, and for the checks that guard them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numfuse.ir import dims
from numfuse.ir.graph import Node, Value, emit
from numfuse.ir.types import INDEX, ArrayType
from numfuse.ops import build
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.effects import Check
from numfuse.ops.elementwise.derivatives import attains, derivative, mean_of_ties
from numfuse.ops.factors import FACTORS, Factors
from numfuse.ops.indexing import Gather, Nonzero, Scatter
from numfuse.ops.reductions import ArgReduce
from numfuse.ops.sources import Constant, Iota, Undefined
from numfuse.ops.tables import BATCH, JVP, TRANSPOSE, NotLinearError, Tangents
from numfuse.ops.tools import (
    counted_loop,
    drop_axes,
    linear_jvp,
    or_zeros,
    repeats,
    row,
    row_window,
    widened,
)
from numfuse.ops.views import View

_EXTREMES = ("maximum", "minimum", "fmax", "fmin")


JVP.register(Gather)(linear_jvp)
BATCH.exempt.add(Nonzero)  # Its count belongs to one element of the batch.


@TRANSPOSE.register(Gather)
def _gather_transpose(op: Gather, operands: Sequence[Value | Cotangent], cotangent: Value) -> None:
    assert isinstance(operands[0], Cotangent)
    operands[0].add_scattered(cotangent, *_values(operands[1:]))


@BATCH.register(Gather)
def _gather_batch(op: Gather, base: Value, *indexes: Value) -> Value:
    if 0 in repeats(base):
        return op(drop_axes(base, [0]), *indexes)
    return op(base, build.iota(indexes[0].shape, 0), *indexes)


def _values(operands: Sequence[Value | Cotangent]) -> list[Value]:
    return [operand for operand in operands if isinstance(operand, Value)]


@JVP.register(Scatter)
def _scatter_jvp(
    op: Scatter, operands: Sequence[Value], tangents: Tangents, result: Value
) -> Value | None:
    if op.combine in ("add", "subtract") and not tangents[1]:
        return tangents[0]
    base, update, *indexes = operands
    base_tangent, update_tangent = map(or_zeros, tangents, [base, update])
    if op.combine in ("set", "add", "subtract"):
        return op(base_tangent, update_tangent, *indexes)
    if op.combine not in _EXTREMES:
        return _replay(op.combine, operands, base_tangent, update_tangent)
    # The candidates that tie for an element share it equally.
    kept, won = attains(base, result), attains(update, Gather()(result, *indexes))
    moves = (
        widened(build.select(kept, base_tangent, 0)),
        widened(build.select(won, update_tangent, 0)),
    )
    ties = Scatter("add")(*(build.cast(flag, moves[0].dtype) for flag in (kept, won)), *indexes)
    return mean_of_ties(Scatter("add")(*moves, *indexes), ties, result)


def _replay(
    combine: str, operands: Sequence[Value], base_tangent: Value, update_tangent: Value
) -> Value:
    """The tangent of a scatter, from applying its updates one at a time."""
    base, updates, *indexes = operands
    count = indexes[0].type.size
    indexes = [build.reshape(index, (count,)) for index in indexes]
    flat = (count, *base.shape[len(indexes) :])
    updates, update_tangent = build.reshape(updates, flat), build.reshape(update_tangent, flat)

    def step(at: dims.Dim, primal: Value, tangent: Value) -> list[Value]:
        window = row_window(base.shape, [row(index, at).dim for index in indexes])
        pair = [build.view(primal, window), row(updates, at)]
        new = build.apply(combine, *pair)
        moved = derivative(
            combine, pair, [build.view(tangent, window), row(update_tangent, at)], new
        )
        return [
            build.update(primal, window, new),
            build.update(tangent, window, or_zeros(moved, new)),
        ]

    return counted_loop(count, [base, base_tangent], step)[1]


@TRANSPOSE.register(Scatter)
def _scatter_transpose(
    op: Scatter, operands: Sequence[Value | Cotangent], cotangent: Value
) -> None:
    if op.combine not in ("set", "add", "subtract"):
        raise NotLinearError
    base, update, indexes = operands[0], operands[1], _values(operands[2:])
    if isinstance(update, Cotangent):
        read = Gather()(cotangent, *indexes)
        if op.combine == "set":
            read = _last_writes(read, cotangent, indexes)
        update.add(build.apply("negative", read) if op.combine == "subtract" else read)
    if isinstance(base, Cotangent):
        overwrites = op.combine == "set"
        base.add(op(cotangent, build.zeros(update.type), *indexes) if overwrites else cotangent)


def _last_writes(update: Value, base: Value, indexes: Sequence[Value]) -> Value:
    """`update`, with zeros where a later write to the same place replaces it."""
    shape, count = indexes[0].shape, indexes[0].type.size
    distinct = any(at.producer and isinstance(at.producer.op, Nonzero | Iota) for at in indexes)
    if distinct or count == 1:
        return update
    order = build.reshape(Iota(count)(), shape)
    # Only the places that are written are read back, so the rest need no filling.
    writers = Scatter()(Undefined(ArrayType(base.shape[: len(indexes)], INDEX))(), order, *indexes)
    last = build.apply("equal", Gather()(writers, *indexes), order)
    return build.select(build.broadcast(last, update.shape, range(len(shape))), update, 0)


@BATCH.register(Scatter)
def _scatter_batch(op: Scatter, base: Value, update: Value, *indexes: Value) -> Value:
    return op(base, update, build.iota(indexes[0].shape, 0), *indexes)


def _counted_axis(index: Value) -> int | None:
    """The axis along which an index array is 0, 1, 2, ..., if it is constant along the others."""
    match index.producer:
        case Node(Iota()):
            return 0
        case Node(Constant()) if index.ndim == 1:  # As from `range(n)`.
            known = np.asarray(build.known(index))
            return 0 if np.array_equal(known, np.arange(known.size)) else None
        case Node(View(_, (entry,)), [base]) if _counted_axis(base) == 0:
            return next((axis for axis in range(index.ndim) if entry == dims.axis(axis)), None)
    return None


@FACTORS.register(Gather, Scatter)
def _indexed_factors(op: Gather | Scatter, node: Node) -> Factors:
    """In `z[np.arange(n), y]`, the first axis of `z` goes with that of the indexes."""
    base, first = node.operands[0], 2 if op.updates_base else 1
    indexes = node.operands[first:]
    counters: dict[int, int] = {}
    shape = indexes[0].shape
    for at, index in enumerate(indexes):
        axis = _counted_axis(index)
        if axis is not None and shape[axis] == base.shape[at] and axis not in counters.values():
            counters[first + at] = axis
    trailing = range(len(shape), len(shape) + base.ndim - len(indexes))
    of_base = [*(counters.get(first + at) for at in range(len(indexes))), *trailing]
    # Ranks may add up a scatter's terms apart, which pays if the terms outnumber the sums.
    is_free = not op.updates_base or (
        op.combiner == "add" and dims.nonnegative(node.operands[1].type.size - base.type.size)
    )
    of_index = [axis if is_free or axis in of_base else None for axis in range(len(shape))]
    selected, of_indexes = [*of_index, *trailing], [of_index] * len(indexes)
    if not op.updates_base:
        return Factors([of_base, *of_indexes], [selected], counters=counters)
    return Factors([of_base, selected, *of_indexes], [of_base], counters=counters)


@BATCH.register(Check)
def _check_batch(op: Check, holds: Value, *details: Value) -> Sequence[Value]:
    everywhere = build.reduce("bitwise_and", holds)
    if all(0 in repeats(detail) for detail in details):
        return emit(op, [everywhere, *(drop_axes(detail, [0]) for detail in details)]).results

    def fail() -> Sequence[Value]:
        first = ArgReduce("minimum", 0)(holds).dim
        return emit(op, [everywhere, *(row(detail, first) for detail in details)]).results

    return build.branch(everywhere, list, fail)
