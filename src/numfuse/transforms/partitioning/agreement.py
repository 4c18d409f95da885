"""Finds the conditions that ranks might not agree on.

Each rank's code is scheduled by itself, so two may round their copies of a sum differently. Where a
branch or loop over sharded data depends on such a sum, the first rank decides for all.
"""

from __future__ import annotations

from numfuse.ir.graph import Node, Value
from numfuse.ops.collectives import Collective, OnMesh
from numfuse.ops.control import If, Loop
from numfuse.ops.effects import HostCall
from numfuse.ops.reductions import MatMul, Reduce
from numfuse.ops.tools import is_inexact
from numfuse.transforms.partitioning.layouts import reduced_axes
from numfuse.transforms.partitioning.planning import Plan


class Agreement:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._sources: dict[Value, list[Value]] = {}
        for node in plan.graph.walk():
            if isinstance(node.op, Loop):
                (body,) = node.regions
                columns = node.results, body.parameters[1:], node.operands[2:], body.results[1:]
                for result, parameter, *given in zip(*columns, strict=True):
                    self._sources[result] = self._sources[parameter] = [*given, body.results[0]]
            elif isinstance(node.op, If):
                for result, *given in zip(
                    node.results, *(side.results for side in node.regions), strict=True
                ):
                    self._sources[result] = [*given, *node.operands]

    def is_needed(self, node: Node) -> bool:
        plan = self._plan
        deciding = [node.operands[0]]
        if isinstance(node.op, Loop):
            deciding = [node.operands[1], node.regions[0].results[0]]
        if node in plan.variation.control or any(
            value in plan.variation.local for value in deciding
        ):
            return False
        inner = (each for region in node.regions for each in region.walk())
        is_shared = any(any(plan[value]) for value in (*node.uses, *node.results)) or any(
            isinstance(each.op, OnMesh | HostCall) for each in inner
        )
        return is_shared and self._may_differ(deciding)

    def _may_differ(self, pending: list[Value]) -> bool:
        seen: set[Value] = set()
        while pending:
            value = pending.pop()
            node = value.producer
            if value in seen or (node and self._is_sent(node)):
                continue
            seen.add(value)
            if value in self._sources:
                pending += self._sources[value]
            elif node and isinstance(node.op, Reduce | MatMul) and is_inexact(value):
                if getattr(node.op, "combine", "add") in ("add", "multiply"):
                    return True
                pending += node.uses
            elif node:
                pending += node.uses
        return False

    def _is_sent(self, node: Node) -> bool:
        """Whether all ranks get a node's result from the same terms, or the same rank."""
        if node not in self._plan.factors:
            return False
        factors, splits = self._plan.factors[node]
        return isinstance(node.op, HostCall | Collective) or bool(reduced_axes(factors, splits))
