"""Questions about branches and loops, whose answers decide how they are simplified."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numfuse.ir.graph import Node, Region, Value, values_in
from numfuse.ir.types import OBJECT, Array
from numfuse.ops.elementwise import Elementwise
from numfuse.passes.algebra import IDEMPOTENT
from numfuse.passes.emitter import uniform

_LARGEST_SPECULATED = 8  # Nodes in both sides of a branch that becomes selects.
_LONGEST_GAP = 12  # Nodes between two branches that merge.


def is_number(value: Value) -> bool:
    return not value.ndim and value.dtype != OBJECT


def has_bounds(value: Value) -> bool:
    return value.low is not None or value.high is not None


def _is_cheap_scalar(node: Node) -> bool:
    return node.op.is_cheap and is_number(node.result)


def can_speculate(sides: Sequence[Region]) -> bool:
    """Whether running both sides and selecting is as good as a branch."""
    if sum(len(side.nodes) for side in sides) > _LARGEST_SPECULATED:
        return False
    # Bounds may hold only under the condition.
    nodes = [node for side in sides for node in side.nodes]
    return all(_is_cheap_scalar(node) and not has_bounds(node.result) for node in nodes)


def _same_constant(a: Value, b: Value) -> bool:
    first, second = (value.producer.op if value.producer else None for value in (a, b))
    return first is not None and first.contents is not None and first == second


def unchanging(loop: Node) -> list[bool]:
    """For each carried value, whether it keeps its initial value whatever path the body takes."""
    origins = loop.sources()

    def origins_of(value: Value) -> Sequence[Value] | None:
        """The values that this one may be a copy of."""
        match node := value.producer:
            case Node(op) if choices := op.choices(node):
                return choices
            case Node(Elementwise(name), operands) if name in IDEMPOTENT:
                return operands
        if node and value not in origins:
            origins.update(node.sources())
        return origins.get(value)

    def keeps(parameter: Value, initial: Value) -> bool:
        pending, seen = [parameter], {initial}
        while pending:
            value = pending.pop()
            if value in seen or _same_constant(value, initial):
                continue
            seen.add(value)
            if (found := origins_of(value)) is None:
                return False
            pending += found
        return True

    carried = set(loop.regions[0].parameters)
    fixed: dict[Value, bool] = {}
    for initial, parameter, _, _ in loop.op.carries(loop):
        sizes = carried.intersection(values_in(parameter.shape))
        fixed[parameter] = all(fixed[size] for size in sizes) and keeps(parameter, initial)
    return list(fixed.values())


def mergeable_tail(nodes: Sequence[Node], position: int) -> Sequence[Node]:
    """The nodes up to the next branch, if it can move into this one with no work duplicated."""
    first = nodes[position]
    for end in range(position + 1, min(position + _LONGEST_GAP + 2, len(nodes))):
        if not _is_cheap_scalar(nodes[end]):
            break
    else:
        return ()
    between, second = nodes[position + 1 : end], nodes[end]
    if not second.regions or second.op.trips(second):
        return ()
    local = {node.result for node in between}
    mentioned = (dim for at in second.results for dim in (*at.shape, at.low or 0, at.high or 0))
    if local.intersection(values_in(mentioned)):
        return ()
    outcomes = [_outcome(first, taken, between, second.operands[0]) for taken in (True, False)]
    if outcomes == [None, None]:
        return ()
    for taken, side in zip((True, False), second.regions, strict=True):
        duplicated = (not taken) not in outcomes
        if duplicated and any(node.op.contents is None for node in side.nodes):
            return ()
    return (*between, second)


def _outcome(branch: Node, taken: bool, nodes: Sequence[Node], condition: Value) -> bool | None:
    """The condition that `nodes` compute after one side of a branch, if that side decides it."""
    side = branch.regions[0 if taken else 1]
    arrays: dict[Value, Array | None] = {branch.operands[0]: np.array(taken)}

    def contents(value: Value) -> Array | None:
        return arrays[value] if value in arrays else uniform(value)

    arrays.update(zip(branch.results, map(contents, side.results), strict=True))
    for node in nodes:
        operands = list(map(contents, node.operands))
        if operands and all(operand is not None for operand in operands):
            with np.errstate(all="ignore"):
                arrays[node.result] = np.asarray(node.op.reference(*operands))
    truth = contents(condition)
    return None if truth is None else bool(truth)
