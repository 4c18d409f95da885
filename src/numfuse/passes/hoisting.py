"""Moves invariant work and checks out of loops.

A check that has moved fails too early: before the iterations that Python would have run, and before
their own checks. Where that matters the loop is *versioned*, and the check becomes a *guard*:

    for i in range(n):              if not n <= len(x):
        check(i < len(x))               the loop as it was, which is sure to raise (the fallback)
        x[i] += 1                   guard(n <= len(x))
                                    for i in range(n):
                                        x[i] += 1

A guard cannot fail. It is there for what later passes learn from it, and to move out of the next
loop, whose own fallback then replaces this one.
"""

from __future__ import annotations

import logging
from collections import ChainMap
from collections.abc import Callable, Sequence

from numfuse.ir.dims import Symbol
from numfuse.ir.graph import Effect, Graph, Node, Region, Value, building, current_region, emit
from numfuse.ir.rewrite import Cloner, declared_types
from numfuse.ops import build
from numfuse.ops.control import If
from numfuse.ops.effects import UNREACHABLE
from numfuse.passes.dead_code import remove_dead_code
from numfuse.passes.invariants import Invariants, is_safe
from numfuse.passes.laziness import defer

_log = logging.getLogger(__name__)


def hoist(graph: Graph) -> Graph:
    """The same graph if nothing moves. Otherwise the new one is left to be simplified."""
    if not any(node.op.trips(node) for node in graph.walk()):
        return graph
    hoister = _Hoister()
    hoisted = hoister.graph(graph)
    return defer(remove_dead_code(hoisted) if hoister.has_moved else graph)


class _Hoister(Cloner):
    """Works from the inside out, so that what leaves one loop may leave the next as well."""

    def __init__(self) -> None:
        super().__init__()
        self.has_moved = False
        self._nest_start: int | None = None  # The serial number at which the outermost loop began.
        self._guards: dict[Node, Sequence[Node]] = {}  # By the fallback that they follow.

    def visit(self, node: Node) -> Sequence[Value]:
        if not node.op.trips(node):
            return self.copy(node).results
        start = self._nest_start
        self._nest_start = Symbol().serial if start is None else start
        loop = self.copy(node)
        self._nest_start = start
        invariants = Invariants(loop, start, self._guards)
        if not invariants.moved:
            return loop.results
        _log.debug("hoisting %d nodes out of the loop at %s", len(invariants.moved), node.location)
        self.has_moved = True
        current_region().nodes.pop()
        return _move_out(loop, invariants, lambda start: self._version(node, start))

    def _version(self, original: Node, start: int) -> None:
        """Put a fallback ahead of the nodes from `start` on, which are what has left the loop."""
        nodes = current_region().nodes
        ahead = nodes[start:]
        del nodes[start:]
        holds = _all_hold(_needed_by_guards(ahead), Cloner())
        with building(Region()) as cold:
            cloner = Cloner()
            cloner.copies = ChainMap({}, self.copies)
            cloner.copy(original)
            emit(UNREACHABLE, [build.constant(False)])
        fallback = emit(If(()), [holds], [Region(), cold])
        self._guards[fallback] = [node for node in ahead if node.op == UNREACHABLE]
        nodes += ahead


def _needed_by_guards(nodes: Sequence[Node]) -> list[Node]:
    used: set[Value] = set()
    needed: list[Node] = []
    for node in reversed(nodes):
        if node.op == UNREACHABLE or (needed and node.effect) or not used.isdisjoint(node.results):
            needed.append(node)
            used.update(node.uses)
    return needed[::-1]


def _all_hold(nodes: Sequence[Node], cloner: Cloner) -> Value:
    """Whether the guards among these nodes hold. What relies on a guard runs only if it does."""
    conditions: list[Value] = []
    for position, node in enumerate(nodes):
        if node.op == UNREACHABLE:
            conditions.append(cloner.value(node.operands[0]))
        elif conditions and not is_safe(node):
            rest = nodes[position:]
            return build.branch(
                build.all_of(*conditions),
                lambda: [_all_hold(rest, cloner)],  # noqa: B023
                lambda: [build.constant(False)],
            )[0]
        else:
            cloner.run([node])
    return build.all_of(*conditions)


def _move_out(
    loop: Node, invariants: Invariants, version: Callable[[int], None]
) -> Sequence[Value]:
    count, proceed, *initial = loop.operands
    runs = build.all_of(proceed, _is_positive(count))
    if build.known(runs):
        return _Mover(invariants, build.constant(False)).move(loop, version)
    others = (node for node in invariants.ahead if node.op.effect is not Effect.CHECK)
    if all(is_safe(node) and invariants.may_waste(node) for node in others):
        return _Mover(invariants, build.apply("invert", runs)).move(loop, version)
    mover = _Mover(invariants, build.constant(False))
    with building(Region()) as taken:
        taken.results = list(mover.move(loop, version))
    guard = emit(If(declared_types(loop.results)), [runs], [taken, Region(results=initial)])
    return mover.adopt(loop.results, guard.results)


def may_wrap(value: Value) -> bool:
    """Whether an integer may differ from its dimension. Only such are left as arithmetic."""
    return bool(value.producer and value.producer.op.is_pointwise and value.expression is not None)


def _is_positive(count: Value) -> Value:
    return build.apply("less", 0, count) if may_wrap(count) else build.at_most(1, count.dim)


class _Mover(Cloner):
    """Copies one loop, with its invariants ahead of it. A check there passes if `skipped`."""

    def __init__(self, invariants: Invariants, skipped: Value) -> None:
        super().__init__()
        self._invariants = invariants
        self._skipped = skipped
        self._is_ahead = True

    def move(self, loop: Node, version: Callable[[int], None]) -> Sequence[Value]:
        start = len(current_region().nodes)
        invariants, index = self._invariants, loop.regions[0].parameters[0]
        # The last iteration shares the invariants of the first, and has its own indexed values.
        last = _Mover(invariants, self._skipped)
        self.copies[index] = build.dim_value(0)
        last.copies[index] = build.dim_value(loop.operands[0].dim - 1)
        for node in invariants.ahead:
            self.run([node])
            if node in invariants.at_ends or invariants.indexed.intersection(node.results):
                last.run([node])
            else:
                last.bind(node.results, self.values(node.results))
        if invariants.needs_fallback:
            version(start)
        self._is_ahead = False
        return self.copy(loop).results

    def visit(self, node: Node) -> Sequence[Value]:
        if not self._is_ahead and node in self._invariants.moved:
            return self.values(node.results)
        if self._is_ahead and node.op.effect is Effect.CHECK and node in self._invariants.moved:
            holds, *details = self.values(node.operands)
            holds = build.any_of(holds, self._skipped)
            if self._invariants.needs_fallback:
                return emit(UNREACHABLE, [holds]).results
            return emit(node.op, [holds, *details]).results
        return self.copy(node).results
