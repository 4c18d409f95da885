"""Finds the values through which a written argument may keep some of its elements.

A graph has no stores. After

    a[1:] = x
    a[mask] = 0

it says that `a` ends as `select(mask, 0, update(a, x))`, though NumPy may never touch `a[0]`. The
parameter, the update and the select are the argument's *versions*: the values on a path from the
parameter to its result, along which an element can pass unchanged. An argument that has none is
written whole. Otherwise another thread may own the elements that pass, and nothing may store them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from numfuse.ir.graph import Effect, Graph, Node, Value, reachable
from numfuse.ops.collectives import Constrain
from numfuse.ops.effects import HostCall
from numfuse.ops.elementwise import Bitcast, Cast, Elementwise
from numfuse.ops.views import Concatenate, Reshape, View

_BIT_FIELDS = ("left_shift", "right_shift", "bitwise_and", "bitwise_or")


def _passed_on(node: Node) -> Sequence[Value]:
    """The operands whose elements, or their real or imaginary parts, may be in the result."""
    match node.op:
        case op if op.updates_base:
            return node.operands[:1]
        case View() as view:
            return () if view.window.repeats else node.operands
        case Reshape() | Bitcast() | Constrain() | HostCall():
            return node.operands
        case Elementwise("complex" | "real" | "imag"):
            return node.operands
    return node.op.choices(node)


def _repacked(node: Node) -> Sequence[Value]:
    """The operands of what may be a step of a view under another item size."""
    match node.op:
        case Elementwise(name) if name in _BIT_FIELDS and node.result.dtype.kind == "u":
            return node.operands
        case Cast() if {node.result.dtype.kind, node.operands[0].dtype.kind} <= {"u", "b"}:
            return node.operands
        case View() if node.result.dtype.kind == "u":
            return node.operands
        case Concatenate() if node.result.dtype.kind == "f":
            return node.operands
    return ()


def is_partial(value: Value) -> bool:
    """Whether the value may have new contents for some elements, and old ones for others."""
    if not (node := value.producer):
        return False
    is_choice = node.op.updates_base or node.op.choices(node) or node.op.controls(node)
    return bool(is_choice) or node.op.effect is Effect.ORDERED or node.op == Elementwise("complex")


class ElementFlow:
    """Which arrays may hold elements of which others. With `through_bits`, also their bytes."""

    def __init__(self, graph: Graph, through_bits: bool) -> None:
        self.sources: dict[Value, list[Value]] = defaultdict(list)
        self.heirs: dict[Value, list[Value]] = defaultdict(list)
        for node in graph.walk():
            if node.op.controls(node):
                self._link(node.op.flows(node))
            else:
                operands = _passed_on(node) or (_repacked(node) if through_bits else ())
                self._link((old, new) for old in operands for new in node.results)

    def _link(self, pairs: Iterable[tuple[Value, Value]]) -> None:
        for source, heir in pairs:
            if source.ndim and heir.ndim:
                self.sources[heir].append(source)
                self.heirs[source].append(heir)

    def descendants(self, value: Value) -> set[Value]:
        return set(reachable([value], self.heirs.__getitem__))

    def ancestors(self, value: Value, among: Collection[Value]) -> list[Value]:
        """The value and its sources, as far as they are `among` these."""
        starts = [value] if value in among else []
        return reachable(starts, lambda heir: (x for x in self.sources[heir] if x in among))

    def versions(self, parameter: Value, result: Value) -> list[Value]:
        found = self.ancestors(result, self.descendants(parameter))
        return found if any(map(is_partial, found)) else []


def partly_written(graph: Graph) -> frozenset[int]:
    """The positions of the written parameters of which NumPy may leave some element alone."""
    if not graph.writes:
        return frozenset()
    flow = ElementFlow(graph, through_bits=True)
    return frozenset(
        at
        for result, at in graph.writes.items()
        if not graph.parameters[at].ndim
        or flow.versions(graph.parameters[at], graph.results[result])
    )
