"""Rewrites that need a value to have no other reader, or they would duplicate work or memory.

The gradient of `x[2:5]` is `update(zeros, 2:5, g)`, and adding that to a total touches the whole
array. If nothing else reads it, the update can be made on the total itself:

    total + update(zeros, 2:5, g, "add")            update(total, 2:5, g, "add")

The simplifier cannot count readers while it builds a graph. So this pass only finds the rewrites,
and the next sweep applies them.
"""

from __future__ import annotations

import functools
import heapq
from collections.abc import Sequence

from numfuse.ir.graph import Graph, Node, Value
from numfuse.ops.build import as_view, unreshaped
from numfuse.ops.elementwise import Elementwise
from numfuse.ops.reductions import MatMul
from numfuse.ops.views import Reshape, Update, View, Window
from numfuse.passes import windows
from numfuse.passes.emitter import uniform
from numfuse.passes.layout import is_fill
from numfuse.passes.simplify import Rewrite, Simplifier
from numfuse.passes.users import LARGEST_REDONE, find_users, redo


def plan_restructuring(graph: Graph, fast_math: bool) -> dict[Node, Rewrite]:
    planner = _Planner(graph, fast_math)
    return {node: rewrite for node in graph.walk() if (rewrite := planner.plan(node))}


class _Planner:
    def __init__(self, graph: Graph, fast_math: bool) -> None:
        self._users = find_users(graph)
        self._fast_math = fast_math
        self._overwritten: dict[Node, Value] = {}  # For an update, the oldest base that will do.
        self._no_negative_zero: set[Value] = set()

    def _own(self, node: Node, operand: Value) -> Node | None:
        """The producer of an operand that only this node, in the same region, reads."""
        is_own = len(self._users[operand]) == 1 and operand.region is node.result.region
        return operand.producer if is_own else None

    def plan(self, node: Node) -> Rewrite | None:
        match node.op:
            case Reshape():
                return self._raise_reshape(node)
            case View() as view:
                return self._view(node, view.window)
            case Update(combine="set") as update:
                return self._overwrite(node, update)
            case op if op.updates_base and op.combiner == "add":
                if self._lacks_negative_zero(node.operands[0]):
                    self._no_negative_zero.add(node.result)
            case Elementwise("add") if node.result.ndim:
                if any(map(self._lacks_negative_zero, node.operands)):
                    self._no_negative_zero.add(node.result)
                left, right = node.operands
                return self._accumulate(node, left, right) or self._accumulate(node, right, left)
        return None

    def _view(self, node: Node, window: Window) -> Rewrite | None:
        (base,) = node.operands
        match self._own(node, base):
            case Node(MatMul(), [left, right]) if window == _swapping(base):
                if 1 not in base.shape[-2:]:
                    return functools.partial(_swapped_product, left, right)
            case Node(Update(combine="set") as op, [_, update]) if op.window == window:
                return lambda simplifier: simplifier.value(update)
            case Node(op) if op.is_pointwise and windows.is_reshape(window, base.shape):
                return self._raise_reshape(node)
        reader: Node = node
        while (earlier := self._own(reader, base)) and isinstance(earlier.op, Update):
            if not windows.are_disjoint(window, earlier.op.window):
                break
            reader, base = earlier, earlier.operands[0]
        return None if reader is node else functools.partial(_rebased, [node], base)

    def _overwrite(self, node: Node, op: Update) -> Rewrite | None:
        match earlier := self._own(node, node.operands[0]):
            case Node(Update() as other, [base, _]) if other.window == op.window:
                self._overwritten[node] = self._overwritten.get(earlier, base)
                return functools.partial(_rebased, [node], self._overwritten[node])
        return None

    def _lacks_negative_zero(self, value: Value) -> bool:
        """Whether adding zeros changes nothing. A sum is -0.0 only if all its terms are."""
        if self._fast_math or value.dtype.kind in "iub" or value in self._no_negative_zero:
            return True
        return _is_zero(value)

    def _accumulate(self, node: Node, total: Value, sparse: Value) -> Rewrite | None:
        """`total + zeros.at(w).add(v)` is `total.at(w).add(v)`, which touches far less."""
        if total is sparse or not self._lacks_negative_zero(total):
            return None
        updates: list[Node] = []
        while earlier := self._own(updates[-1] if updates else node, sparse):
            if not earlier.op.updates_base or earlier.op.combiner != "add":
                break
            updates.append(earlier)
            sparse = earlier.operands[0]
        if not updates or not _is_zero(sparse):
            return None
        return functools.partial(_rebased, updates[::-1], total)

    def _raise_reshape(self, node: Node) -> Rewrite | None:
        """A reshape stores its operand, so move it up to where it cancels or costs nothing."""
        (root,) = node.operands
        work: set[Node] = set()
        pending, seen = [(-root.serial, root)], {root}
        while pending and len(work) < LARGEST_REDONE:
            _, value = heapq.heappop(pending)  # The newest first, so its users have been seen.
            producer = value.producer
            is_own = all(user is node or user in work for user in self._users[value])
            if producer and producer.op.is_pointwise:
                if not is_own or value.region is not node.result.region:
                    return None
                work.add(producer)
                for operand in dict.fromkeys(producer.operands):
                    if operand not in seen:
                        seen.add(operand)
                        heapq.heappush(pending, (-operand.serial, operand))
            elif not _reshapes_freely(value, node):
                return None
        return functools.partial(_reshaped_work, node, work) if work and not pending else None


def _is_zero(value: Value) -> bool:
    element = uniform(value)
    return element is not None and not any(element.tobytes())


def _swapping(matrices: Value) -> Window:
    rows, columns = matrices.ndim - 2, matrices.ndim - 1
    return Window.transposing(matrices.shape, [*range(rows), columns, rows])


def _swapped_product(left: Value, right: Value, simplifier: Simplifier) -> Value:
    out = simplifier.out
    operands = (out.view(value, _swapping(value)) for value in simplifier.values([right, left]))
    return out.make(MatMul(), *operands)


def _rebased(updates: Sequence[Node], base: Value, simplifier: Simplifier) -> Value:
    """Emit nodes that each have the one before as their first operand, on another base."""
    result = simplifier.value(base)
    for node in updates:
        op = node.op.map_dims(simplifier.dim)
        result = simplifier.out.make(op, result, *simplifier.values(node.operands[1:]))
    return result


def _reshapes_freely(value: Value, reshape: Node) -> bool:
    if as_view(reshape.result):  # A split is free where it is, so it moves only to cancel.
        return is_fill(value) or unreshaped(value) is not value
    if view := as_view(value):
        base, window = view
        is_affine = windows.reshaped(window, reshape.result.shape) is not None
        return is_affine or windows.is_reshape(window, base.shape)
    # Work on the result of a product or a reduction fuses with it, unless a reshape is between.
    return not (value.producer and value.producer.op.is_reduction)


def _reshaped_work(node: Node, work: set[Node], simplifier: Simplifier) -> Value:
    shape = simplifier.type(node.result.type).shape

    def leaf(value: Value) -> Value:
        # A reshape here may have moved up too.
        return simplifier.out.reshape(simplifier.value(unreshaped(value)), shape)

    return redo(simplifier, node.operands[0], work, leaf)
