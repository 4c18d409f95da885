"""Batching along an axis that collectives name, as if each element were a rank of a mesh."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from numfuse.errors import CaptureError
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Region, Value, current_region
from numfuse.ir.meshes import Grid
from numfuse.ops import build
from numfuse.ops.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    AxisIndex,
    Collective,
    Permute,
    ReduceScatter,
)
from numfuse.transforms.batching import Batcher, batch


def on_rows(op: Collective, rows: Value) -> tuple[Value, bool]:
    """A collective on a row from each rank, and whether it too has a row for each, or is shared."""
    match op:
        case AllReduce(combine=combine):
            return build.reduce(combine, rows, [0]), False
        case AllGather():
            return rows, False
        case ReduceScatter():
            return build.reduce("add", rows, [0]), True
        case AllToAll():
            return build.move_axis(rows, 0, 1), True
    assert isinstance(op, Permute)
    sources = {target: source for source, target in op.pairs}
    part = functools.partial(build.slice_axis, rows, 0, size=1)
    nothing = build.zeros(part(0).type)
    parts = [part(sources[at]) if at in sources else nothing for at in range(op.count)]
    return build.concatenate(parts, 0), True


def batch_on(
    mesh: Grid, region: Region, arguments: Sequence[Value], batched: Sequence[bool]
) -> tuple[list[Value], list[bool]]:
    """As `batch` with `each`, and no collective on `mesh` is left."""
    emitted = current_region().nodes
    before = len(emitted)
    found = batch(region, arguments, batched, mesh.size, True, functools.partial(_Named, mesh))
    for node in emitted[before:]:
        if left := _collective_in(node, mesh):
            raise CaptureError(
                "`vmap` has to run this part for one element at a time, so it cannot combine them",
                left.location,
                hint="move the collective out of custom derivatives, and away from host calls and "
                "the branches, loops and shapes that depend on the element",
            )
    return found


def _collective_in(node: Node, mesh: Grid) -> Node | None:
    if isinstance(node.op, Collective):
        return node if node.op.mesh == mesh else None
    inner = (_collective_in(each, mesh) for region in node.regions for each in region.nodes)
    return next(filter(None, inner), None)


class _Named(Batcher):
    def __init__(self, mesh: Grid, size: Dim, outermost: Region | None) -> None:
        super().__init__(size, outermost)
        self.mesh = mesh

    def is_shared(self, node: Node) -> bool:
        return super().is_shared(node) and not _collective_in(node, self.mesh)

    def both_sides(self, node: Node) -> Sequence[Value] | None:
        """Running both sides would mix in the elements that took the other one."""
        inner = (each for region in node.regions for each in region.walk())
        if any(each.operands and _collective_in(each, self.mesh) for each in inner):
            return None
        return super().both_sides(node)

    def vectorised(self, node: Node) -> Sequence[Value] | None:
        if not isinstance(op := node.op, Collective) or op.mesh != self.mesh:
            return super().vectorised(node)
        if any(map(self.is_ragged, node.operands)):
            return None
        if isinstance(op, AxisIndex):
            result, is_batched = build.iota((self.size,), 0), True
        else:
            result, is_batched = on_rows(op, self.wide(node.operands[0]))
        self.mark(node.results, [is_batched])
        return [result]
