"""Which values a derivative flows into, and which nodes a result needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from numfuse.ir.graph import Node, Region, Value, values_in
from numfuse.ir.types import OBJECT
from numfuse.ops.control import If, Loop
from numfuse.ops.control.calls import Call, Checkpoint, CustomCall
from numfuse.ops.elementwise.markers import WithSlopes
from numfuse.ops.elementwise.rules import is_locally_constant
from numfuse.ops.tools import is_inexact
from numfuse.transforms.shifts import cancelled_shifts


def dependents(region: Region, seeds: Iterable[Value], enter_custom: bool) -> set[Value]:
    """The inexact values that vary smoothly with the seeds, those in nested regions included.

    Unless `enter_custom`, every result of a custom call varies with every operand.
    """
    found = set(filter(is_inexact, seeds))

    def pass_on(sources: Sequence[Value], targets: Sequence[Value]) -> None:
        found.update(new for old, new in zip(sources, targets, strict=True) if old in found)

    def sweep(nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node.op, Loop):
                (body,) = node.regions
                pass_on(node.operands[2:], body.parameters[1:])
                before = None
                while before != len(found):
                    sweep(body.nodes)
                    before = len(found)
                    pass_on(body.results[1:], body.parameters[1:])
                pass_on(body.parameters[1:], node.results)
            elif isinstance(node.op, If | Call) and (
                enter_custom or not isinstance(node.op, CustomCall)
            ):
                for inner in node.regions:
                    pass_on(node.operands[: len(inner.parameters)], inner.parameters)
                    sweep(inner.nodes)
                    pass_on(inner.results, node.results)
            elif not found.isdisjoint(node.operands) and not is_locally_constant(node.op):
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
            if isinstance(node.op, Loop):
                (body,) = node.regions
                ends = node.results, body.parameters[1:], node.operands[2:], body.results[1:]
                before = None
                while before != len(found):
                    before = len(found)
                    for carried in zip(*ends, strict=True):
                        note(() if found.isdisjoint(carried[:2]) else carried)
                    sweep(body.nodes)
            elif isinstance(node.op, If | Checkpoint):
                for inner in node.regions:
                    pairs = zip(node.results, inner.results, strict=True)
                    note([value for result, value in pairs if result in found])
                    sweep(inner.nodes)
            elif isinstance(node.op, WithSlopes):
                note(node.operands[1:])
            elif not is_locally_constant(node.op):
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
