"""Moves to the start of a graph the refusals that depend on widened sizes and numbers alone.

With a fixed size, Python computes `len(x) ** 5` while capturing, however large it is. Once the size
is a symbol, that is a 64-bit product with a check for overflow. So is the question whether
`np.squeeze` meets a size of 1. Widening must not make such a call fail, so these checks come before
all else and raise `Unforeseen`. Nothing has happened by then, and the call gets static code.

So does a call for whose sizes a result such as `a[:, :k].ravel()` is a view, and not a copy.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from numfuse.errors import CaptureError
from numfuse.frontend.values.convert import BEYOND_64_BITS
from numfuse.ir.graph import Graph, Node, Value, building, emit
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.effects import Check


class Unforeseen(Exception):
    """This call's sizes need code of their own."""


def _require(condition: Value) -> None:
    emit(Check(Unforeseen, "these sizes"), [condition])


def _is_refusal(node: Node) -> bool:
    op = node.op
    return isinstance(op, Check) and (
        issubclass(op.kind, CaptureError) or BEYOND_64_BITS in op.message
    )


def _can_run_first(node: Node) -> bool:
    is_scalar = not any(value.ndim for value in node.results)
    return is_scalar and not any(
        one.effect or one.op.trips(one) or (not one.regions and one.op.may_fail(one))
        for one in (node, *node.nested)
    )


class Preconditions(Cloner):
    """Copies a graph that has these symbols among its parameters.

    Each of `doubts` is true in the runs for which static code may give a more exact result.
    """

    def __init__(self, symbols: Collection[Value], doubts: Collection[Value]) -> None:
        super().__init__()
        self._symbols, self._doubts = symbols, doubts
        self._moved: set[Node] = set()

    def graph(self, old: Graph) -> Graph:
        with building(new := old.blank()):
            arguments = [self.parameter(value, new) for value in old.parameters]
            ahead = Cloner()
            ahead.bind(old.parameters, arguments)
            for node in self._first(old) if self._symbols else ():
                if node in self._moved:
                    _require(ahead.value(node.operands[0]))
                else:
                    ahead.run([node])
            for doubt in self._doubts if self._symbols else ():
                _require(build.apply("invert", ahead.value(doubt)))
            new.results = self.inline(old, arguments)
        return new

    def visit(self, node: Node) -> Sequence[Value]:
        return () if node in self._moved else super().visit(node)

    def _first(self, graph: Graph) -> list[Node]:
        """Those checks and all that they need, in order."""
        has_symbol = dict.fromkeys(self._symbols, True)  # Of each value that needs nothing else.
        nodes = []
        for node in graph.walk():
            if _is_refusal(node) and has_symbol.get(node.operands[0]):
                self._moved.add(node)
                nodes.append(node)
            elif all(value in has_symbol for value in node.uses) and _can_run_first(node):
                has_symbol |= dict.fromkeys(node.results, any(map(has_symbol.get, node.uses)))
                nodes.append(node)
        self._doubts = [doubt for doubt in self._doubts if has_symbol.get(doubt)]
        needed, first = set(self._doubts), []
        for node in reversed(nodes):
            if node in self._moved or not needed.isdisjoint(node.results):
                needed.update(node.operands[:1] if node in self._moved else node.uses)
                first.append(node)
        return first[::-1]
