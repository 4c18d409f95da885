"""Gives each exit the snapshot that is in force there as its frame state: see `ir.exits`.

Capture cannot do that itself, since transforms add checks and loops of their own, and should not
have to carry frame states through their rules.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from numfuse.ir.exits import FrameState
from numfuse.ir.graph import Graph, Node, Region, Value, emit
from numfuse.ir.rewrite import Cloner, by_op, rewrite
from numfuse.ops.effects import Check, HostCall, Safepoint, Snapshot
from numfuse.passes.dead_code import remove_dead_code


def drop_snapshots(graph: Graph) -> Graph:
    """For a back end that cannot stop at an exit."""
    if not any(isinstance(node.op, Snapshot) for node in graph.walk()):
        return graph
    return remove_dead_code(rewrite(graph, lambda n: () if isinstance(n.op, Snapshot) else None))


def attach_frame_states(graph: Graph, polls: bool = True) -> Graph:
    """Leave no snapshot. Every check has a frame state, which makes the passes keep its order."""
    if not any(node.effect for node in graph.nodes):
        return graph
    return _Attacher(polls).graph(graph)


def _starts_iteration(node: Node) -> bool:
    return isinstance(node.op, Snapshot) and node.op.starts_iteration


class _Attacher(Cloner):
    def __init__(self, polls: bool) -> None:
        super().__init__()
        self._polls = polls
        self._state = FrameState(None, 0)
        self._values: Sequence[Value] = ()
        self._is_indivisible = False
        self._bodies: set[Region] = set()

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        outer = self._state, self._values, self._is_indivisible
        if region in self._bodies and not any(map(_starts_iteration, region.nodes)):
            self._safepoint()
        results = super().inline(region, arguments)
        self._state, self._values, self._is_indivisible = outer
        return results

    def _safepoint(self) -> None:
        if self._polls and self._state != FrameState(None, 0):
            emit(Safepoint(self._is_indivisible, state=self._state), self._values)

    @by_op
    def visit(self, node: Node) -> Sequence[Value]:
        if node.op.trips(node):
            self._bodies.update(node.regions)
        return self.copy(node).results

    @visit.register(Snapshot)
    def _snapshot(self, node: Node, op: Snapshot) -> Sequence[Value]:
        self._values = self.values(node.operands)
        self._state = FrameState(op.restore, len(self._values))
        self._is_indivisible = op.is_indivisible
        if op.starts_iteration:
            self._safepoint()
        return ()

    @visit.register(Check, HostCall)
    def _exit(self, node: Node, op: Check | HostCall) -> Sequence[Value]:
        if op.symbol:
            return self.copy(node).results
        op = dataclasses.replace(op.map_dims(self.dim), state=self._state)
        operands = [*self.values(node.operands), *self._values]
        return self.adopt(node.results, emit(op, operands).results)
