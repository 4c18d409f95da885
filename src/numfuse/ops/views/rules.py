"""Rules for views, their updates, reshapes and joins. All of them are linear."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.tables import BATCH, JVP, TRANSPOSE, Tangents
from numfuse.ops.tools import or_zeros
from numfuse.ops.views import Concatenate, Reshape, Update, View, Window


def _batched(window: Window, size: Dim) -> Window:
    shifted = window.at([dims.axis(at + 1) for at in range(len(window.shape))])
    return Window.of((size, *window.shape), (dims.axis(0), *shifted))


@JVP.register(View)
def _view_jvp(op: View, operands: Sequence[Value], tangents: Sequence[Value], _: Value) -> Value:
    return build.view(tangents[0], op.window)


@TRANSPOSE.register(View)
def _view_transpose(op: View, operands: Sequence[Cotangent], cotangent: Value) -> None:
    operands[0].add_window(cotangent, op.window)


@BATCH.register(View)
def _view_batch(op: View, operand: Value) -> Value:
    return build.view(operand, _batched(op.window, operand.shape[0]))


@JVP.register(Update, Reshape, Concatenate)
def _linear_jvp(
    op: Update | Reshape | Concatenate, operands: Sequence[Value], tangents: Tangents, _: Value
) -> Value | None:
    if op.combiner == "add" and not tangents[1]:
        return tangents[0]
    return op(*map(or_zeros, tangents, operands))


@TRANSPOSE.register(Update)
def _update_transpose(op: Update, operands: Sequence[Value | Cotangent], cotangent: Value) -> None:
    base, update = operands
    if isinstance(update, Cotangent):
        update.add(build.view(cotangent, op.window))
    if isinstance(base, Cotangent):
        if op.combine == "set":
            base.add_except(cotangent, op.window)
        else:
            base.add(cotangent)


@BATCH.register(Update)
def _update_batch(op: Update, base: Value, update: Value) -> Value:
    return build.update(base, _batched(op.window, base.shape[0]), update, op.combine)


@TRANSPOSE.register(Reshape)
def _reshape_transpose(op: Reshape, operands: Sequence[Cotangent], cotangent: Value) -> None:
    operands[0].add(build.reshape(cotangent, operands[0].type.shape))


@BATCH.register(Reshape)
def _reshape_batch(op: Reshape, operand: Value) -> Value:
    return build.reshape(operand, (operand.shape[0], *op.shape))


@TRANSPOSE.register(Concatenate)
def _concatenate_transpose(
    op: Concatenate, operands: Sequence[Value | Cotangent], cotangent: Value
) -> None:
    for operand, window in zip(operands, op.windows([x.type.shape for x in operands]), strict=True):
        if isinstance(operand, Cotangent):
            operand.add(build.view(cotangent, window))


@BATCH.register(Concatenate)
def _concatenate_batch(op: Concatenate, *operands: Value) -> Value:
    if op.axis or isinstance(operands[0].shape[1], int):
        return Concatenate(op.axis + 1)(*operands)
    # A push is cheap only along axis 0. A batched loop keeps its stacks that way round.
    return build.move_axis(op(*(build.move_axis(operand, 0, 1) for operand in operands)), 1, 0)
