"""Batching along an axis that collectives name, as if each element were a rank of a mesh."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from numfuse.errors import CaptureError
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Node, Region, Value, current_region
from numfuse.ir.meshes import Grid
from numfuse.ops.collectives import Collective
from numfuse.ops.control import If
from numfuse.transforms.batching import Batcher, batch


def batch_on(
    mesh: Grid, region: Region, arguments: Sequence[Value], batched: Sequence[bool]
) -> tuple[list[Value], list[bool]]:
    """As `batch` with `each`, and no collective on `mesh` is left."""
    emitted = current_region().nodes
    before = len(emitted)
    found = batch(region, arguments, batched, mesh.size, True, functools.partial(_Named, mesh))
    if left := _collectives(Region(nodes=emitted[before:]).walk(), mesh):
        raise CaptureError(
            "`vmap` has to run this part for one element at a time, so it cannot combine them",
            left[0].location,
            hint="move the collective out of custom derivatives, and away from host calls and "
            "the branches, loops and shapes that depend on the element",
        )
    return found


def _collectives(nodes: Iterable[Node], mesh: Grid) -> list[Node]:
    return [node for node in nodes if node.op.is_collective and node.op.mesh == mesh]


class _Named(Batcher):
    def __init__(self, mesh: Grid, size: Dim, outermost: Region | None) -> None:
        super().__init__(size, outermost)
        self.mesh = mesh

    def is_shared(self, node: Node) -> bool:
        return super().is_shared(node) and not _collectives([node, *node.nested], self.mesh)

    def both_sides(self, node: Node, op: If) -> Sequence[Value] | None:
        """Running both sides would mix in the elements that took the other one."""
        if any(each.operands for each in _collectives(node.nested, self.mesh)):
            return None
        return super().both_sides(node, op)

    def vectorised(self, node: Node) -> Sequence[Value] | None:
        if not isinstance(op := node.op, Collective) or op.mesh != self.mesh:
            return super().vectorised(node)
        if any(map(self.is_ragged, node.operands)):
            return None
        result, is_batched = op.on_rows(*map(self.wide, node.operands))
        self.mark(node.results, [is_batched])
        return [result]
