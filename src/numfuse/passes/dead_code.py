"""Removes the nodes, branch results and carried values that nothing needs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Graph, Node, Region, Value, building, emit, values_in
from numfuse.ir.rewrite import Cloner
from numfuse.ops.control import FOREVER, If, Loop
from numfuse.ops.effects import Safepoint

_Item = TypeVar("_Item")


def remove_dead_code(graph: Graph) -> Graph:
    """Keep only what the results, the checks, the host calls and endless loops depend on.

    A graph with nothing dead is returned as it is.
    """
    live = _Liveness(graph)
    if all(node in live.nodes and live.values.issuperset(node.results) for node in graph.walk()):
        return graph
    return _Pruner(live).graph(graph)


def may_never_end(node: Node) -> bool:
    return isinstance(node.op, Loop) and node.operands[0].expression == FOREVER


def safepoint_of(body: Region) -> Node | None:
    """Any others are left from inner loops that have been inlined."""
    return next((node for node in body.nodes if isinstance(node.op, Safepoint)), None)


class _Liveness:
    """Marks from the roots, so a cycle of carried values that only feeds itself stays unmarked."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: set[Node] = set()
        self.values: set[Value] = set()
        self._sources: dict[Value, Sequence[Value]] = {}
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
            if isinstance(node.op, If | Loop):
                self._link(node)
            if node.op.effect or any(inner) or may_never_end(node):
                self._keep(node)
                found = True
        return found

    def _link(self, node: Node) -> None:
        if isinstance(node.op, If):
            for result, *sides in zip(
                node.results, *(r.results for r in node.regions), strict=True
            ):
                self._sources[result] = sides
            return
        (body,) = node.regions
        columns = node.results, body.parameters[1:], node.operands[2:], body.results[1:]
        for result, parameter, initial, following in zip(*columns, strict=True):
            self._sources[result] = [parameter]
            self._sources[parameter] = [result, initial, following]

    def _keep(self, node: Node) -> None:
        if node in self.nodes:
            return
        self.nodes.add(node)
        if isinstance(node.op, Loop):
            (body,) = node.regions
            self._pending += (*node.operands[:2], body.parameters[0], body.results[0])
            if safepoint := safepoint_of(body):
                self._keep(safepoint)
        elif isinstance(node.op, If):
            self._pending += node.operands
        else:
            self._pending += (*node.operands, *node.op.dim_values, *node.results)
            for region in node.regions:  # A call keeps its whole signature.
                self._pending += (*region.parameters, *region.results)


def _kept(items: Iterable[_Item], flags: Iterable[bool]) -> list[_Item]:
    return list(itertools.compress(items, flags))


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
        prune = self._branch if isinstance(node.op, If) else self._loop
        survivors = _kept(node.results, flags)
        self.bind(survivors, prune(node, flags).results)
        for old in survivors:
            self.keep_bounds(old, self.value(old))
        return self.values(node.results)

    def _branch(self, node: Node, flags: list[bool]) -> Node:
        assert isinstance(node.op, If)
        positions = {old: dims.result(k) for k, old in enumerate(_kept(range(len(flags)), flags))}
        types = tuple(
            self.type(type).map_dims(lambda dim: dims.fill(dim, "r", positions))
            for type in _kept(node.op.types, flags)
        )
        sides = [self._region(side, [], _kept(side.results, flags)) for side in node.regions]
        return emit(If(types), self.values(node.operands), sides)

    def _loop(self, node: Node, flags: list[bool]) -> Node:
        (old,) = node.regions
        flags = [True, *flags]
        body = self._region(old, _kept(old.parameters, flags), _kept(old.results, flags))
        return emit(node.op, self.values(_kept(node.operands, [True, *flags])), [body])

    def _region(self, old: Region, parameters: list[Value], results: list[Value]) -> Region:
        with building(Region()) as region:
            for parameter in parameters:
                self.parameter(parameter, region)
            self.run(old.nodes)
            region.results = self.values(results)
        return region
