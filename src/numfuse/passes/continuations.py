"""The places at which a recursive function's body is resumed, and the values that each needs.

A body is a region in which `Recur` nodes stand for its calls of itself. In

    def size(node):
        if node < 0:
            return 0
        return 1 + size(left[node]) + size(right[node])

the *continuation* of the first call is all that follows it. It needs `node`, and that of the second
needs the sum so far. Those are the values that a call has to save. Whatever is cheap to make again,
such as a constant or a view on an outer array, is *rematerialised* instead.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from numfuse.ir.dims import Dim
from numfuse.ir.graph import Effect, Node, Primitive, Region, Value, primitive, reachable, values_in
from numfuse.ir.types import ArrayType
from numfuse.ops.sources import Constant
from numfuse.ops.views import Concatenate, View


@primitive
class Recur(Primitive):
    """A call of the body that `callee` names. `passes.call_stack` leaves none of them."""

    effect: ClassVar[Effect] = Effect.ORDERED

    callee: object = field(repr=False)
    types: tuple[ArrayType, ...] = field(repr=False)

    def infer(self, *operands: ArrayType) -> tuple[ArrayType, ...]:
        return self.types


@dataclass(frozen=True)
class Point:
    """The place ahead of one node of a region, or its end. `owner` is that of its own node."""

    region: Region
    position: int = 0
    owner: Point | None = None

    @property
    def node(self) -> Node:
        return self.region.nodes[self.position]

    @property
    def rest(self) -> Sequence[Node]:
        return self.region.nodes[self.position :]

    @property
    def following(self) -> Point:
        return Point(self.region, self.position + 1, self.owner)

    def inside(self) -> list[Point]:
        return [Point(region, 0, self) for region in self.node.regions]


class Needs(NamedTuple):
    """Of a continuation, each in the order in which they were made."""

    kept: list[Value]
    remade: list[Value]


class Continuations:
    """The first parameter of `body` is the depth of the recursion, which is always at hand."""

    def __init__(self, body: Region, callee: object) -> None:
        self.body, self._callee = body, callee
        self.regions = {body, *(region for node in body.walk() for region in node.regions)}
        self._live: dict[Point, set[Value]] = {}

    def is_call(self, node: Node) -> bool:
        return isinstance(node.op, Recur) and node.op.callee is self._callee

    def suspends(self, node: Node) -> bool:
        """Whether it is a call, or has one inside."""
        return self.is_call(node) or any(map(self.is_call, node.nested))

    def suspensions(self, start: Point) -> Iterator[Point]:
        for position, node in enumerate(start.rest, start.position):
            if self.suspends(node):
                yield Point(start.region, position, start.owner)

    def calls(self, start: Point) -> Iterator[Point]:
        for point in self.suspensions(start):
            if self.is_call(point.node):
                yield point
            for inner in point.inside():
                yield from self.calls(inner)

    def is_inner(self, value: Value) -> bool:
        return value.region in self.regions

    def needs(self, point: Point) -> Needs:
        found = self._inner(reachable(self._inner(self._live_at(point)), self._made_from))
        found.sort(key=lambda value: value.serial)
        remade = list(filter(self._is_remade, found))
        return Needs([value for value in found if not self._is_remade(value)], remade)

    def _inner(self, values: Iterable[Value]) -> list[Value]:
        return [one for one in values if self.is_inner(one) and one is not self.body.parameters[0]]

    def _live_at(self, point: Point) -> set[Value]:
        if point not in self._live:
            live = {*point.region.results, *(value for node in point.rest for value in node.uses)}
            live.update(values_in(size for value in point.region.results for size in value.shape))
            if owner := point.owner:
                live |= self._live_at(owner.following) - set(owner.node.results)
                if trips := owner.node.op.trips(owner.node):
                    live.update((trips.index, trips.limit, *point.region.free_values()))
            self._live[point] = live - {value for node in point.rest for value in node.results}
        return self._live[point]

    def _made_from(self, value: Value) -> list[Value]:
        if value.expression is not None:
            return self._inner(values_in([value.expression]))
        if value.producer and self._is_remade(value):
            return self._inner(value.producer.uses)
        return self._inner(values_in(value.shape))

    def _is_remade(self, value: Value) -> bool:
        if value.expression is not None:
            return True
        if not (node := value.producer):
            return False
        if isinstance(node.op, View) and value.ndim:
            (base,) = node.operands
            return not base.ndim or not self.is_inner(base) or self._is_remade(base)
        return isinstance(node.op, Constant) or node.op.is_generated

    def versions(self, returned: Sequence[Value]) -> dict[Value, Value]:
        """For each array that is a version of one of these parameters, that parameter."""
        pairs = list(zip(returned, self.body.results, strict=False))
        for node in self.body.walk():
            if self.is_call(node):
                given = dict(zip(self.body.parameters[1:], node.operands, strict=True))
                pairs += ((parameter, given[parameter]) for parameter in returned)
                pairs += zip(returned, node.results, strict=False)
            elif node.op.updates_base or isinstance(node.op, Concatenate):
                pairs.append((node.operands[0], node.result))
            pairs += node.op.flows(node)
        neighbours = collections.defaultdict(list)
        for one, other in pairs:
            if one.ndim and self.is_inner(one) and self.is_inner(other):
                neighbours[one].append(other)
                neighbours[other].append(one)
        found = {parameter: parameter for parameter in returned}

        def unclaimed(parameter: Value, value: Value) -> list[Value]:
            fitting = (one for one in neighbours[value] if self._fits(one, parameter))
            return [one for one in fitting if one not in found]

        for parameter in returned:
            met = reachable([parameter], functools.partial(unclaimed, parameter))
            found |= dict.fromkeys(met, parameter)
        return found

    def form(self, value: Value) -> tuple[Dim | None, ...]:
        """Its shape, with None for each size that may differ from call to call."""
        return tuple(None if any(map(self.is_inner, values_in([n]))) else n for n in value.shape)

    def _fits(self, value: Value, parameter: Value) -> bool:
        pairs = zip(value.shape, self.form(parameter), strict=True)
        return all(fixed in (None, size) for size, fixed in pairs)
