"""Finds the conditions that ranks might not agree on.

Each rank's code is scheduled by itself, so two may round their copies of a sum differently. Where a
branch or loop over sharded data depends on such a sum, the first rank decides for all.
"""

from __future__ import annotations

from collections.abc import Sequence

from numfuse.ir.graph import Node, Value, reachable
from numfuse.ir.types import BOOL
from numfuse.ops.tools import is_inexact
from numfuse.transforms.partitioning.layouts import reduced_axes
from numfuse.transforms.partitioning.planning import ShardingPlan


def _conditions(node: Node) -> list[Value]:
    return [value for value in node.op.controls(node) if value.dtype == BOOL]


class Agreement:
    def __init__(self, plan: ShardingPlan) -> None:
        self._plan = plan
        self._sources: dict[Value, list[Value]] = {}
        for node in plan.graph.walk():
            for target, sources in node.sources().items():
                self._sources[target] = [*sources, *_conditions(node)]

    def is_needed(self, node: Node) -> bool:
        plan, deciding = self._plan, _conditions(node)
        if node in plan.variation.control or not plan.variation.local.keys().isdisjoint(deciding):
            return False
        is_shared = any(any(plan[value]) for value in (*node.uses, *node.results))
        is_shared |= node.calls_host or any(inner.op.mesh for inner in node.nested)
        return is_shared and self._may_differ(deciding)

    def _may_differ(self, conditions: list[Value]) -> bool:
        """Whether they depend on a sum or a product that each rank rounds for itself."""

        def origins(value: Value) -> Sequence[Value]:
            node = value.producer
            return self._sources.get(value, node.uses if node and not self._is_sent(node) else ())

        makers = (value.producer for value in reachable(conditions, origins) if is_inexact(value))
        own = (node.op for node in makers if node and not self._is_sent(node))
        return any(op.is_reduction and op.combiner in ("add", "multiply") for op in own)

    def _is_sent(self, node: Node) -> bool:
        """Whether all ranks get a node's result from the same terms, or the same rank."""
        if node not in self._plan.factors:
            return False
        factors, splits = self._plan.factors[node]
        return node.calls_host or node.op.is_collective or bool(reduced_axes(factors, splits))
