"""Where the ranks' partial results are combined."""

from __future__ import annotations

import collections

from numfuse.ir.graph import Node, Value
from numfuse.ir.meshes import Axes
from numfuse.ops.elementwise import Elementwise
from numfuse.transforms.partitioning.layouts import reduced_axes
from numfuse.transforms.partitioning.planning import ShardingPlan


def due(plan: ShardingPlan) -> dict[Node, Axes]:
    """The mesh axes over which to combine each node's result.

    Partial sums that are only added to each other wait, so that one all-reduce serves them all.
    """
    nodes = list(plan.graph.walk())
    regions = [plan.graph, *(region for node in nodes for region in node.regions)]
    readers = collections.Counter(value for node in nodes for value in node.uses)
    readers.update(value for region in regions for value in region.results)
    found: dict[Node, Axes] = {}

    def can_wait(term: Value, total: Value) -> Axes:
        node = term.producer
        if node not in found or node in plan.scattered or readers[term] > 1:
            return ()
        is_alike = term.region is total.region and plan[term] == plan[total]
        return found[node] if is_alike and plan.factors[node][0].combine == "add" else ()

    for node in filter(plan.factors.__contains__, nodes):
        factors, splits = plan.factors[node]
        if axes := reduced_axes(factors, splits):
            found[node] = axes
        elif node.op in (Elementwise("add"), Elementwise("subtract")):
            first, second = (can_wait(term, node.result) for term in node.operands)
            if first and first == second and not plan.variation.is_local(node):
                for term in node.operands:
                    found.pop(term.producer, None)  # type: ignore[arg-type]
                found[node] = first
    return found
