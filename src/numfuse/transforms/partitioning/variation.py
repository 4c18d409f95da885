"""Which values are local to a rank, and along which mesh axes each of those may differ.

Inside `shard_map` over the axis "i", a block `x` varies along "i", and so does `x * 2`. `psum(x)`
is local but the same on all ranks. Whatever a branch gives varies as its condition does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from numfuse.errors import CaptureError
from numfuse.ir import meshes
from numfuse.ir.graph import Graph, Node, Region, Value, values_in
from numfuse.ir.meshes import Axes, Grid
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.collectives import AllGather, AllReduce, Collect, Collective, Enter, Leave, Share
from numfuse.ops.effects import HostCall
from numfuse.ops.tools import row

_Names: TypeAlias = frozenset[str] | None  # None for what is global.


class SpecError(CaptureError, ValueError):
    """A spec that does not fit, for which JAX raises ValueError."""

    __module__ = "numfuse"


def mesh_of(region: Region) -> Grid | None:
    return next(filter(None, (node.op.mesh for node in region.walk())), None)


def _joined(parts: Iterable[_Names]) -> _Names:
    local = [part for part in parts if part is not None]
    return frozenset().union(*local) if local else None


class Variation:
    """With `as_typed`, it follows JAX's types, in which what `all_gather` gives still varies."""

    def __init__(self, graph: Graph, as_typed: bool = False) -> None:
        self._as_typed = as_typed
        self._mesh = mesh_of(graph)
        self.local: dict[Value, frozenset[str]] = {}
        self.control: dict[Node, frozenset[str]] = {}  # Of local branches and loops round a node.
        self._changes = 0
        self._sweep(graph, None)

    def is_local(self, node: Node) -> bool:
        """Whether each rank runs a node, which has no regions, on values of its own."""
        return node in self.control or any(value in self.local for value in node.uses)

    def steady(self, value: Value, axes: Axes) -> Axes:
        """Those of these axes along which a value is the same."""
        return tuple(name for name in axes if name not in self.local.get(value, ()))

    def _of(self, values: Iterable[Value], *more: _Names) -> _Names:
        return _joined([*map(self.local.get, values), *more])

    def _note(self, value: Value, names: _Names) -> None:
        if (names := self._of([value], names)) is not None and names != self.local.get(value):
            self.local[value] = names
            self._changes += 1

    def _sweep(self, region: Region, control: _Names) -> None:
        for node in region.nodes:
            if control is not None:
                self.control[node] = control
            if node.op.controls(node):
                self._regions(node, control)
            else:
                for result in node.results:
                    self._note(result, self._of_results(node, control))

    def _regions(self, node: Node, control: _Names) -> None:
        before = None
        while before != self._changes:
            before = self._changes
            deciding = self._of(node.op.controls(node), control)
            for source, target in node.op.flows(node):
                self._note(target, self._of([source], deciding))
            for region in node.regions:
                self._sweep(region, deciding)

    def _of_results(self, node: Node, control: _Names) -> _Names:
        used = self._of(node.uses, control)
        names = used or frozenset()
        match node.op:
            case Enter(_, spec):
                return names.union(*spec)
            case Leave():
                return None
            case AllReduce(_, axes):
                return names.difference(axes)
            case AllGather(_, axes) if not self._as_typed:
                return names.difference(axes)
            case Collective(_, axes):
                return names.union(axes)
            case Collect():
                return self.local.get(node.operands[1], frozenset())
            case Share():
                return self.local.get(node.operands[0], frozenset())
            case HostCall() if used is not None and self._mesh:
                return frozenset(self._mesh.axis_names)  # Each rank makes its own call.
        return used


def settle(graph: Graph) -> Graph:
    """Check a graph with no calls in it, and leave out the collectives that need to send nothing.

    No `Share` or `Collect` is left, and the operand of each `Leave` is the same on all its copies.
    """
    return graph if mesh_of(graph) is None else _Settler(graph).graph(graph)


class _Settler(Cloner):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.variation, self.typed = Variation(graph), Variation(graph, as_typed=True)

    def visit(self, node: Node) -> Sequence[Value]:
        op, operands = node.op, self.values(node.operands)
        if op.is_collective and operands:
            self.require_one_shape(node)
        match op:
            case Share(mesh):
                copies = self.typed.steady(node.operands[1], mesh.axis_names)
                return [_scaled("divide", operands[0], meshes.count(mesh, copies))]
            case Collect(mesh):
                copies = self.typed.steady(node.operands[1], mesh.axis_names)
                return [self.reduced(node, AllReduce(mesh, copies, "add"))]
            case AllReduce():
                return [self.reduced(node, op)]
            case Leave():
                self.require_one_shape(node)
                return [Leave(op.mesh, op.spec)(self.first_copy(node, op))]
            case Collective() if operands:
                self.require_agreement(node)
        return super().visit(node)

    def require_agreement(self, node: Node) -> None:
        if varying := self.variation.control.get(node):
            raise CaptureError(
                "this collective is in a branch or loop that may go another way on each rank of "
                f"{', '.join(map(repr, sorted(varying)))}, where some would wait for ever",
                node.location,
                hint="move it outside, or make the condition the same everywhere with `pmax`",
            )

    def require_one_shape(self, node: Node) -> None:
        if any(map(self.variation.local.get, values_in(node.operands[0].shape))):
            raise CaptureError(
                "this array may have another shape on each rank, so the ranks cannot combine it",
                node.location,
                hint="keep a fixed shape and mask with `np.where`",
            )

    def reduced(self, node: Node, op: AllReduce) -> Value:
        same = self.variation.steady(node.operands[0], op.axes)
        value = self.value(node.operands[0])
        if rest := tuple(name for name in op.axes if name not in same):
            self.require_agreement(node)
            value = dataclasses.replace(op, axes=rest)(value)
        return _scaled("multiply", value, meshes.count(op.mesh, same) if op.combine == "add" else 1)

    def first_copy(self, node: Node, op: Leave) -> Value:
        copies, value = meshes.others(op.mesh, op.spec), self.value(node.operands[0])
        same = self.variation.steady(node.operands[0], copies)
        varying = tuple(name for name in copies if name not in same)
        if varying and op.name:
            raise SpecError(
                f"the spec of {op.name} says that it is the same on every rank of the mesh axis "
                f"{varying[0]!r}, but it may differ",
                node.location,
                hint="name that axis in its spec, or reduce the array with `psum`",
            )
        if not varying:
            return value
        return row(AllGather(op.mesh, varying)(value), 0)


def _scaled(name: str, value: Value, count: int) -> Value:
    if count == 1:
        return value
    return build.apply(name, value, build.cast(build.dim_value(count), value.dtype))
