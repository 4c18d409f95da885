"""Rules for the operations on a mesh. All but the extremes are linear."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from numfuse.ir import meshes
from numfuse.ir.graph import Value
from numfuse.ops import build
from numfuse.ops.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    AxisIndex,
    Collect,
    Collective,
    Constrain,
    Enter,
    Exit,
    OnMesh,
    Permute,
    ReduceScatter,
    Share,
)
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.tables import BATCH, JVP, TRANSPOSE, NotLinearError
from numfuse.ops.tools import linear_jvp, unchanged

JVP.register(Constrain, Enter, Exit, Share, Collect)(linear_jvp)
JVP.register(AllGather, ReduceScatter, AllToAll, Permute)(linear_jvp)
BATCH.register(AllReduce, Permute, Share, Collect)(unchanged)


@JVP.register(AllReduce)
def _reduce_jvp(
    op: AllReduce, operands: Sequence[Value], tangents: Sequence[Value], result: Value
) -> Value:
    total = dataclasses.replace(op, combine="add")
    if op == total:
        return op(tangents[0])
    # Ranks that tie share the derivative, as elements do in `np.max`.
    wins = build.apply("equal", operands[0], result)
    ties = total(build.cast(wins, result.dtype))
    return build.divide(total(build.select(wins, tangents[0], 0)), ties)


@TRANSPOSE.register(Constrain, AllReduce, AllToAll, Share, Collect)
def _symmetric_transpose(op: OnMesh, operands: Sequence[Any], cotangent: Value) -> None:
    if getattr(op, "combine", "add") != "add" or Cotangent in map(type, operands[1:]):
        raise NotLinearError
    operands[0].add(op(cotangent, *operands[1:]))


@TRANSPOSE.register(Enter)
def _enter_transpose(op: Enter, operands: Sequence[Cotangent], cotangent: Value) -> None:
    if copies := meshes.others(op.mesh, op.spec):
        cotangent = AllReduce(op.mesh, copies, "add")(cotangent)
    operands[0].add(Exit(op.mesh, op.spec)(cotangent))


@TRANSPOSE.register(Exit)
def _exit_transpose(op: Exit, operands: Sequence[Cotangent], cotangent: Value) -> None:
    block = Enter(op.mesh, op.spec)(cotangent)
    copies = meshes.others(op.mesh, op.spec)
    if copies and op.name:
        block = build.divide(block, meshes.count(op.mesh, copies))
    elif copies:  # The blocks may differ, and only the first was used.
        block = build.select(build.apply("equal", AxisIndex(op.mesh, copies)(), 0), block, 0)
    operands[0].add(block)


@TRANSPOSE.register(AllGather, ReduceScatter)
def _dual_transpose(op: Collective, operands: Sequence[Cotangent], cotangent: Value) -> None:
    dual = ReduceScatter if isinstance(op, AllGather) else AllGather
    operands[0].add(dual(op.mesh, op.axes)(cotangent))


@TRANSPOSE.register(Permute)
def _permute_transpose(op: Permute, operands: Sequence[Cotangent], cotangent: Value) -> None:
    back = tuple((target, source) for source, target in op.pairs)
    operands[0].add(Permute(op.mesh, op.axes, back)(cotangent))


@BATCH.register(Constrain)
def _constrain_batch(op: Constrain, operand: Value) -> Value:
    return Constrain(op.mesh, (None, *op.spec))(operand)


@BATCH.register(Enter, Exit)
def _boundary_batch(op: Enter | Exit, operand: Value) -> Value:
    return dataclasses.replace(op, spec=((), *op.spec))(operand)


@BATCH.register(AllGather, ReduceScatter, AllToAll)
def _rows_batch(op: Collective, operand: Value) -> Value:
    """The rows for the ranks stay in front."""
    result = op(operand if isinstance(op, AllGather) else build.move_axis(operand, 0, 1))
    return result if isinstance(op, ReduceScatter) else build.move_axis(result, 1, 0)
