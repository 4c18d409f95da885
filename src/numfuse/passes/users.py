"""Who reads each value, for the rewrites that pay only when they leave the old work dead."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from numfuse.ir.graph import Graph, Node, Region, Value
from numfuse.passes.simplify import Simplifier

Users: TypeAlias = Mapping[Value, set[Node | Region]]

LARGEST_REDONE = 256  # Elementwise nodes that one rewrite may emit again.


def find_users(graph: Graph) -> Users:
    """The nodes that have each value as an operand, and the regions that return it."""
    users: defaultdict[Value, set[Node | Region]] = defaultdict(set)
    regions: list[Region] = [graph]
    for region in regions:
        for node in region.nodes:
            regions += node.regions
            for operand in node.operands:
                users[operand].add(node)
        for result in region.results:
            users[result].add(region)
    return users


def redo(
    simplifier: Simplifier, root: Value, work: Iterable[Node], leaf: Callable[[Value], Value]
) -> Value:
    """Emit the elementwise work that leads to `root` again, on what `leaf` makes of its inputs."""
    made: dict[Value, Value] = {}
    for node in sorted(work, key=lambda node: node.result.serial):
        operands = [made.get(operand) or leaf(operand) for operand in node.operands]
        made[node.result] = simplifier.out.make(node.op, *operands)
    return made.get(root) or leaf(root)
