"""Removes the nodes, branch results and carried values that nothing needs.

Liveness is marked backwards from the results and the effects, along operands and along the `flows`
across regions. In

    for i in range(n):
        total += x[i]
        count += 1
    return total

`count` feeds only itself, so it is never marked, and the loop stops carrying it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Graph, Node, Region, Value, building, emit, values_in
from numfuse.ir.rewrite import Cloner, declared_types
from numfuse.ops.control import FOREVER
from numfuse.ops.effects import Safepoint


def remove_dead_code(graph: Graph) -> Graph:
    """Keep only what the results, the checks, the host calls and endless loops depend on.

    A graph with nothing dead is returned as it is.
    """
    live = _Liveness(graph)
    if all(node in live.nodes and live.values.issuperset(node.results) for node in graph.walk()):
        return graph
    return _Pruner(live).graph(graph)


def may_never_end(node: Node) -> bool:
    trips = node.op.trips(node)
    return trips is not None and trips.limit.expression == FOREVER


def safepoint_of(body: Region) -> Node | None:
    """Any others are left from inner loops that have been inlined."""
    return next((node for node in body.nodes if isinstance(node.op, Safepoint)), None)


class _Liveness:
    """Marks from the roots, so a cycle of carried values that only feeds itself stays unmarked."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: set[Node] = set()
        self.values: set[Value] = set()
        self._sources: dict[Value, list[Value]] = {}
        self._pending = [*graph.parameters, *graph.results]
        self._find_roots(graph)
        while self._pending:
            value = self._pending.pop()
            if value in self.values:
                continue
            self.values.add(value)
            self._pending += values_in(value.shape)
            self._pending += self._sources.get(value, ())
            if value.producer:
                self._keep(value.producer)

    def _find_roots(self, region: Region) -> bool:
        """Keep the nodes that must run even if unused, and say whether there are any."""
        found = False
        for node in region.nodes:
            inner = [self._find_roots(inner) for inner in node.regions]
            if node.regions:
                self._sources.update(node.sources())
                for carry in node.op.carries(node):  # A loop returns whatever it carries.
                    self._sources[carry.parameter].append(carry.result)
            if node.op.effect or any(inner) or may_never_end(node):
                self._keep(node)
                found = True
        return found

    def _keep(self, node: Node) -> None:
        if node in self.nodes:
            return
        self.nodes.add(node)
        if trips := node.op.trips(node):
            self._pending.append(trips.index)
            if safepoint := safepoint_of(node.regions[0]):
                self._keep(safepoint)
        if controls := node.op.controls(node):
            self._pending += controls
        else:
            self._pending += (*node.operands, *node.op.dim_values, *node.results)
            for region in node.regions:  # A call keeps its whole signature.
                self._pending += (*region.parameters, *region.results)


def _kept(values: Sequence[Value], flags: Sequence[bool]) -> list[Value]:
    """The flags are for the last values. Those before them, such as a loop's index, all stay."""
    return list(itertools.compress(values, [True] * (len(values) - len(flags)) + list(flags)))


class _Pruner(Cloner):
    def __init__(self, live: _Liveness) -> None:
        super().__init__()
        self.live = live

    def run(self, nodes: Sequence[Node]) -> None:
        super().run([node for node in nodes if node in self.live.nodes])

    def keep_bounds(self, old: Value, new: Value) -> None:
        new.low, new.high = self._bound(old.low), self._bound(old.high)

    def _bound(self, old: Dim | None) -> Dim | None:
        """A bound keeps nothing alive: it goes with the values that it mentions."""
        if old is None or not self.live.values.issuperset(values_in([old])):
            return None
        return self.dim(old)

    def visit(self, node: Node) -> Sequence[Value]:
        flags = [result in self.live.values for result in node.results]
        if all(flags):
            return self.copy(node).results
        carried = flags if node.op.carries(node) else []
        regions = [
            self._region(old, _kept(old.parameters, carried), _kept(old.results, flags))
            for old in node.regions
        ]
        survivors = _kept(node.results, flags)
        op = node.op.with_types(declared_types(survivors, self.dim))
        self.adopt(survivors, emit(op, self.values(_kept(node.operands, carried)), regions).results)
        return self.values(node.results)

    def _region(self, old: Region, parameters: list[Value], results: list[Value]) -> Region:
        with building(Region()) as region:
            for parameter in parameters:
                self.parameter(parameter, region)
            self.run(old.nodes)
            region.results = self.values(results)
        return region
