"""Prepares the body of a recursion, so that its calls save less and are fewer.

A check that has passed before a call is not made again after it, since its condition would have to
be saved. And a small body has each of its calls inlined once, so that only every other level goes
through the stack, and many leaves need no call at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numfuse.ir.graph import Graph, Node, Region, Value
from numfuse.ir.rewrite import Cloner
from numfuse.ops import build
from numfuse.ops.effects import Check, Snapshot
from numfuse.passes.continuations import Recur
from numfuse.passes.dead_code import remove_dead_code

_MOST_INLINED = 80  # Operations, in all the copies.


@dataclass(frozen=True)
class Recursion:
    """`body` takes the depth, then the operands of a call.

    Its first results are the final values of the operands at the positions `returned`. `head` takes
    the first few operands, which are among those, and has the snapshot for Ctrl-C.
    """

    callee: object
    body: Region
    head: Region
    returned: Sequence[int]
    most_depth: int  # The body has checks that keep it from going deeper.


def prepared(recursion: Recursion) -> Region:
    """A body whose first parameter counts the calls on the stack."""
    _CheckDropper().region(recursion.body, graph := Graph())
    body = remove_dead_code(graph)
    return _Unroller(body).region(body) if _is_small(body, recursion.callee) else body


def _is_small(body: Region, callee: object) -> bool:
    nodes = [node for node in body.walk() if node.operands and not isinstance(node.op, Snapshot)]
    calls = [node.op for node in nodes if isinstance(node.op, Recur)]
    is_simple = not any(node.op.trips(node) for node in nodes)
    is_simple &= all(call.callee is callee for call in calls)
    return is_simple and len(nodes) * len(calls) <= _MOST_INLINED


class _CheckDropper(Cloner):
    def __init__(self) -> None:
        super().__init__()
        self._passed: set[Value] = set()

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        outer, self._passed = self._passed, set(self._passed)
        results = super().inline(region, arguments)
        self._passed = outer
        return results

    def visit(self, node: Node) -> Sequence[Value]:
        if isinstance(node.op, Check):
            if node.operands[0] in self._passed:
                return ()
            self._passed.add(node.operands[0])
        return super().visit(node)


class _Unroller(Cloner):
    def __init__(self, body: Region) -> None:
        super().__init__()
        self._body = body

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        if region is self._body:
            arguments = [build.dim_value(2 * arguments[0].dim), *arguments[1:]]
        return super().inline(region, arguments)

    def visit(self, node: Node) -> Sequence[Value]:
        if not isinstance(node.op, Recur):
            return super().visit(node)
        depth = build.dim_value(self.value(self._body.parameters[0]).dim + 1)
        return Cloner().inline(self._body, [depth, *self.values(node.operands)])
