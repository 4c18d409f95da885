"""Removes the operations that only the transforms understand."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir.graph import Graph, Node, Value
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.control.calls import Call
from numfuse.ops.elementwise.markers import Barrier, Marker, Scale, StopGradient, WithSlopes


def inline_calls(graph: Graph, keep_barriers: bool = False) -> Graph:
    """Leave no `Call` and no marker. A graph that has none is returned as it is.

    Barriers are meant for the passes: keep them until those have run.
    """
    if any(isinstance(node.op, Call | Marker) for node in graph.walk()):
        return _Inliner(keep_barriers).graph(graph)
    return graph


class _Inliner(Cloner):
    def __init__(self, keep_barriers: bool) -> None:
        super().__init__()
        self.keep_barriers = keep_barriers

    def visit(self, node: Node) -> Sequence[Value]:
        operands = self.values(node.operands)
        match node.op:
            case Call():
                return self.inline(node.regions[0], operands)
            case StopGradient() | WithSlopes():
                return operands[:1]
            case Barrier() if not self.keep_barriers:
                return operands
            case Scale(name, symmetric):
                absorbed = build.apply("equal", operands[0], 0)
                if symmetric:
                    absorbed = build.apply(
                        "bitwise_or", absorbed, build.apply("equal", operands[1], 0)
                    )
                return [build.select(absorbed, 0, build.apply(name, *operands))]
        return super().visit(node)
