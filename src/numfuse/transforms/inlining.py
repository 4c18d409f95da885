"""Removes the operations that only the transforms understand."""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir.graph import Graph, Node, Value
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.calls import Call
from numfuse.ops.markers import Scale, StopGradient


def inline_calls(graph: Graph) -> Graph:
    """Leave no `Call`, `StopGradient` or `Scale`. A graph that has none is returned as it is."""
    if any(isinstance(node.op, Call | StopGradient | Scale) for node in graph.walk()):
        return _Inliner().graph(graph)
    return graph


class _Inliner(Cloner):
    def visit(self, node: Node) -> Sequence[Value]:
        operands = self.values(node.operands)
        match node.op:
            case Call():
                return self.inline(node.regions[0], operands)
            case StopGradient():
                return operands
            case Scale(name, symmetric):
                absorbed = build.apply("equal", operands[0], 0)
                if symmetric:
                    absorbed = build.apply(
                        "bitwise_or", absorbed, build.apply("equal", operands[1], 0)
                    )
                return [build.select(absorbed, 0, build.apply(name, *operands))]
        return super().visit(node)
