"""One graph that does the work of every rank, for back ends that partition it themselves or not.

A local value gets a leading axis with a row for each rank, as under `vmap`. The collectives then
are ordinary operations along that axis.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numfuse.errors import CaptureError
from numfuse.ir import dims, meshes
from numfuse.ir.graph import Graph, Node, Value
from numfuse.ir.meshes import Axes, Grid
from numfuse.ir.rewrite import by_op
from numfuse.ir.types import INDEX
from numfuse.ops import build
from numfuse.ops.collectives import Collective, Constrain, Enter, Leave
from numfuse.ops.tools import row
from numfuse.ops.views import Window
from numfuse.transforms.batched_calls import spread
from numfuse.transforms.batching import Batcher
from numfuse.transforms.partitioning.variation import mesh_of


def without_mesh(graph: Graph, keep_constraints: bool = False) -> Graph:
    """A settled graph with no operation on a mesh left, except `Constrain` if that is kept."""
    if (mesh := mesh_of(graph)) is None:
        return graph
    new = _Unmapper(mesh, keep_constraints).graph(graph)
    for node in new.walk():
        if node.op.mesh and not (keep_constraints and type(node.op) is Constrain):
            raise CaptureError(
                "this back end needs the ranks' arrays to have one shape at each collective",
                node.location,
                hint="use the CPU back end, or keep a fixed shape and mask with `np.where`",
            )
    return new


class _Unmapper(Batcher):
    def __init__(self, mesh: Grid, keep_constraints: bool) -> None:
        super().__init__(mesh.size, None)
        self.mesh = mesh
        self.keep_constraints = keep_constraints

    def is_shared(self, node: Node) -> bool:
        is_plain = not any(each.op.mesh for each in (node, *node.nested))
        return is_plain and super().is_shared(node)

    def constrained(self, value: Value, spec: Sequence[Axes | None]) -> Value:
        return Constrain(self.mesh, tuple(spec))(value) if self.keep_constraints else value

    def vectorised(self, node: Node) -> Sequence[Value] | None:
        is_ragged = node.op.mesh and any(map(self.is_ragged, node.operands))
        return None if is_ragged else self.unmapped(node)

    @by_op
    def unmapped(self, node: Node) -> Sequence[Value] | None:
        return super().vectorised(node)

    @unmapped.register(Constrain)
    def constraint(self, node: Node, op: Constrain) -> Sequence[Value]:
        return [self.constrained(self.value(node.operands[0]), op.spec)]

    def local(self, node: Node, rows: Value) -> Sequence[Value]:
        self.batched.update(node.results)
        return [self.constrained(rows, [self.mesh.axis_names, *[()] * (rows.ndim - 1)])]

    @unmapped.register(Enter)
    def blocks(self, node: Node, op: Enter) -> Sequence[Value]:
        whole = self.constrained(self.value(node.operands[0]), op.spec)
        names, shape = self.mesh.axis_names, op.infer(whole.type).shape
        index = []
        for axis, (size, axes) in enumerate(zip(shape, op.spec, strict=True)):
            block: dims.Dim = 0
            for name in axes:
                block = block * self.mesh.shape[name] + dims.axis(names.index(name))
            index.append(block * size + dims.axis(len(names) + axis))
        grid = build.view(whole, Window.of((*self.mesh.shape.values(), *shape), index))
        return self.local(node, build.reshape(grid, (self.mesh.size, *shape)))

    @unmapped.register(Leave)
    def joined(self, node: Node, op: Leave) -> Sequence[Value]:
        rows = self.wide(node.operands[0])
        names, shape = self.mesh.axis_names, rows.shape[1:]
        grid = build.reshape(rows, (*self.mesh.shape.values(), *shape))
        order = [names.index(name) for name in meshes.others(self.mesh, op.spec)]
        first = [0] * len(order)
        for axis, axes in enumerate(op.spec):
            order += [*map(names.index, axes), len(names) + axis]
        whole = op.infer(rows.type.with_shape(shape)).shape
        blocks = row(build.transpose(grid, order), *first)
        return [self.constrained(build.reshape(blocks, whole), op.spec)]

    def regrouped(self, rows: Value, before: Axes, after: Axes) -> Value:
        """Rows that go through the mesh's axes in one order, put in another."""
        grid = build.reshape(rows, (*(self.mesh.shape[name] for name in before), *rows.shape[1:]))
        order = [*map(before.index, after), *range(len(before), grid.ndim)]
        return build.reshape(build.transpose(grid, order), rows.shape)

    @unmapped.register(Collective)
    def collective(self, node: Node, op: Collective) -> Sequence[Value]:
        names, size = self.mesh.axis_names, self.mesh.size
        if not node.operands:
            places = [meshes.position(self.mesh, rank, op.axes) for rank in range(size)]
            return self.local(node, build.constant(np.array(places, INDEX)))
        order = (*op.axes, *meshes.others(self.mesh, [op.axes]))
        rows = self.regrouped(self.wide(node.operands[0]), names, order)
        # The first axis is the position in the group. The group goes last, out of the way.
        grid = build.reshape(rows, (op.count, size // op.count, *rows.shape[1:]))
        result = spread(*op.on_rows(build.move_axis(grid, 1, grid.ndim - 1)), op.count)
        result = build.move_axis(result, result.ndim - 1, 1)
        rows = build.reshape(result, (size, *result.shape[2:]))
        return self.local(node, self.regrouped(rows, order, names))
