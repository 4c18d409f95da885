"""Removes the operations that only the transforms understand."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir.graph import Graph, Node, Value
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.control.calls import RegionCall
from numfuse.ops.elementwise.markers import Barrier, Marker, Scale, StopGradient, WithSlopes
from numfuse.transforms.sensitivities import Solution
from numfuse.transforms.solves import LinearSolve


def inline_calls(graph: Graph, keep_barriers: bool = False) -> Graph:
    """Leave no `RegionCall` and no marker. A graph that has none is returned as it is.

    Barriers are meant for the passes: keep them until those have run.
    """
    if any(isinstance(node.op, RegionCall | LinearSolve | Marker) for node in graph.walk()):
        return _Inliner(keep_barriers).graph(graph)
    return graph


class _Inliner(Cloner):
    def __init__(self, keep_barriers: bool) -> None:
        super().__init__()
        self.keep_barriers = keep_barriers

    def visit(self, node: Node) -> Sequence[Value]:
        operands = self.values(node.operands)
        match node.op:
            case RegionCall():
                return self.inline(node.regions[0], operands)
            case LinearSolve(system):  # Other solves share its region.
                return _Inliner(self.keep_barriers).inline(system.first, operands)
            case StopGradient() | WithSlopes() | Solution():
                return operands[:1]
            case Barrier() if not self.keep_barriers:
                return operands
            case Scale(name, symmetric):
                absorbing = operands if symmetric else operands[:1]
                absorbed = build.any_of(*(build.apply("equal", value, 0) for value in absorbing))
                return [build.select(absorbed, 0, build.apply(name, *operands))]
        return super().visit(node)
