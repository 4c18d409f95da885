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
    Constrain,
    Enter,
    Leave,
    OnMesh,
    Permute,
    ReduceScatter,
    Share,
)
from numfuse.ops.cotangents import Cotangent
from numfuse.ops.tables import BATCH, JVP, TRANSPOSE, NotLinearError
from numfuse.ops.tools import linear_jvp, unchanged

JVP.register(Constrain, Enter, Leave, Share, Collect)(linear_jvp)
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
    operands[0].add(Leave(op.mesh, op.spec)(cotangent))


@TRANSPOSE.register(Leave)
def _exit_transpose(op: Leave, operands: Sequence[Cotangent], cotangent: Value) -> None:
    block = Enter(op.mesh, op.spec)(cotangent)
    copies = meshes.others(op.mesh, op.spec)
    if copies and op.name:
        block = build.divide(block, meshes.count(op.mesh, copies))
    elif copies:  # The blocks may differ, and only the first was used.
        block = build.select(build.apply("equal", AxisIndex(op.mesh, copies)(), 0), block, 0)
    operands[0].add(block)


@TRANSPOSE.register(AllGather)
def _gather_transpose(op: AllGather, operands: Sequence[Cotangent], cotangent: Value) -> None:
    operands[0].add(ReduceScatter(op.mesh, op.axes)(cotangent))


@TRANSPOSE.register(ReduceScatter)
def _scatter_transpose(op: ReduceScatter, operands: Sequence[Cotangent], cotangent: Value) -> None:
    operands[0].add(AllGather(op.mesh, op.axes)(cotangent))


@TRANSPOSE.register(Permute)
def _permute_transpose(op: Permute, operands: Sequence[Cotangent], cotangent: Value) -> None:
    back = tuple((target, source) for source, target in op.pairs)
    operands[0].add(Permute(op.mesh, op.axes, back)(cotangent))


@BATCH.register(Constrain)
def _constrain_batch(op: Constrain, operand: Value) -> Value:
    return Constrain(op.mesh, (None, *op.spec))(operand)


@BATCH.register(Enter, Leave)
def _boundary_batch(op: Enter | Leave, operand: Value) -> Value:
    return dataclasses.replace(op, spec=((), *op.spec))(operand)


# The rows for the ranks stay in front of the batch axis.
BATCH.register(AllGather)(lambda op, x: build.move_axis(op(x), 1, 0))
BATCH.register(ReduceScatter)(lambda op, x: op(build.move_axis(x, 0, 1)))
BATCH.register(AllToAll)(lambda op, x: build.move_axis(op(build.move_axis(x, 0, 1)), 1, 0))
