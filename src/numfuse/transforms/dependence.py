"""Which values a derivative flows into, and which nodes a result needs.

This is activity analysis. In `a = x * 2; b = floor(x); c = w + 1; return b + c`, with `x` as the
seed, `a` varies but is not useful, and `c` is useful but does not vary. Only a value that is both
gets a tangent. Both analyses follow the `flows` across regions, and repeat a loop until it settles.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from numfuse.ir.graph import Node, Region, Value, values_in
from numfuse.ir.types import OBJECT
from numfuse.ops.elementwise.markers import WithSlopes
from numfuse.ops.tools import is_inexact
from numfuse.transforms.shifts import cancelled_shifts


def dependents(region: Region, seeds: Iterable[Value], enter_custom: bool) -> set[Value]:
    """The inexact values that vary smoothly with the seeds, those in nested regions included.

    Unless `enter_custom`, every result of a custom call varies with every operand.
    """
    found = set(filter(is_inexact, seeds))

    def pass_on(node: Node) -> bool:
        """Follow the flows across a node's regions, and say whether any value is new."""
        before = len(found)
        found.update(target for source, target in node.op.flows(node) if source in found)
        return len(found) > before

    def sweep(nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op.is_transparent or (enter_custom and node.op.runs_regions):
                pass_on(node)
                is_pending = True
                while is_pending:
                    sweep([inner for region in node.regions for inner in region.nodes])
                    is_pending = pass_on(node) and bool(node.op.trips(node))
            elif not found.isdisjoint(node.operands) and not node.op.is_locally_constant:
                found.update(filter(is_inexact, node.results))

    sweep(region.nodes)
    return found


def influences(region: Region, results: Iterable[Value]) -> set[Value]:
    """The values whose tangents those of `results` need. An opaque object may hold a number."""
    found: set[Value] = set()
    cancelled = set(cancelled_shifts(region))

    def note(values: Iterable[Value]) -> None:
        moving = (value for value in values if is_inexact(value) or value.dtype == OBJECT)
        found.update(value for value in moving if value not in cancelled)

    def sweep(nodes: Sequence[Node]) -> None:
        for node in reversed(nodes):
            if found.isdisjoint(node.results):
                continue
            if node.op.is_transparent:
                carries, before = node.op.carries(node), None
                while before is None or (carries and before != len(found)):
                    before = len(found)
                    note(carry.result for carry in carries if carry.parameter in found)
                    note(source for source, target in node.op.flows(node)[::-1] if target in found)
                    sweep([inner for region in node.regions for inner in region.nodes])
            elif isinstance(node.op, WithSlopes):
                note(node.operands[1:])
            elif not node.op.is_locally_constant:
                note(node.operands)

    note(results)
    sweep(region.nodes)
    return found


def with_sizes(values: Iterable[Value]) -> list[Value]:
    """These values, and those that their types mention."""
    return [needed for value in values for needed in (*values_in(value.shape), value)]


def needed_nodes(nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """The nodes that the results are computed from, in order. Effects count for nothing."""
    needed = set(with_sizes(results))
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.results):
            needed.update(node.uses)
            kept.append(node)
    return kept[::-1]
