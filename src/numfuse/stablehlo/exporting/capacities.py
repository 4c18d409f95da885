"""Finds room for each size that is known only at run time: StableHLO's arrays cannot change size.

A size's capacity is its upper bound. If it has none, or an extravagant one, a back end guesses, the
program checks the guess, and the back end runs it again with more room if it was too small.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from numfuse.errors import Unsupported
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Graph, Node, Region, Value, reachable, values_in
from numfuse.ir.location import blame
from numfuse.ops.control import If, Loop
from numfuse.ops.elementwise import Select
from numfuse.ops.indexing import Nonzero
from numfuse.ops.views import Concatenate, Reshape, View
from numfuse.stablehlo.exporting.bounds import (
    LARGEST_SIZE,
    Bound,
    Bounds,
    greatest,
    least,
    plus,
    times,
)

Guess: TypeAlias = tuple[Node, Dim]

_AMPLE = 2**16  # Elements that any array may be padded to, without a guess.
_FIRST_GUESS = 2**10  # Elements.
_SMALLEST_GUESS = 16
_ROUNDS = 3  # A carried size may grow by another, which must be bounded first.


def dynamic_axes(graph: Graph) -> list[Value]:
    """The parameters that are sizes of the others."""
    found = {size for value in graph.parameters for size in values_in(value.shape)}
    return [value for value in graph.parameters if value in found]


class Capacities:
    """With no `guesses` to go by, not even an empty table, a size with no bound is refused."""

    def __init__(self, graph: Graph, guesses: Mapping[Guess, int] | None) -> None:
        # For the sizes of a node's operands, its results, and its regions' edges.
        self.at: dict[Node, dict[Dim, Dim]] = defaultdict(dict)
        self.guessed: dict[Node, dict[Dim, int]] = defaultdict(dict)
        self._guesses = guesses
        self._bounds = Bounds(dynamic_axes(graph))
        self.is_exact = self._bounds.is_exact
        self._carried: list[Value] = []
        self._is_trial = False  # A loop's body is first tried, to see how its sizes grow.
        self._relevant = _relevant(graph) - set(dynamic_axes(graph))
        values = [*graph.parameters, *(value for node in graph.walk() for value in node.results)]
        sizes = (value.type.size for value in values)
        self._ample = max([_AMPLE, *(4 * size for size in sizes if isinstance(size, int))])
        if self._relevant:
            self._define(graph.parameters)
            self._region(graph)

    def _region(self, region: Region) -> None:
        for node in region.nodes:
            match node.op:
                case If():
                    self._choice(node, node.regions)
                case Loop():
                    self._loop(node)
                case Select():
                    self._choice(node, [Region(results=[side]) for side in node.operands[1:]])
                case _:
                    self._plain(node)
            for value in (*node.operands, *node.results):
                self._settle(node, value.shape)

    def _define(self, values: Sequence[Value]) -> None:
        for value in values:
            self._bounds.ranges.define(value)

    def _plain(self, node: Node) -> None:
        bounds = self._bounds
        self._define(node.results)
        if all(self.is_exact(size) for value in node.results for size in value.shape):
            return
        match node.op:
            case View() as view:  # It lies inside its operand.
                steps = [view.window.steps(axis) for axis in range(len(view.shape))]
                for whole, *own in zip(node.operands[0].shape, *steps, strict=True):
                    moving = [(axis, step) for axis, step in enumerate(own) if step != 0]
                    if len(moving) == 1 and (stride := _shortest(bounds, moving[0][1])):
                        size = view.shape[moving[0][0]]
                        bounds.fit(size, whole)
                        if (most := bounds.upper(whole)) is not None:
                            bounds.limit(size, (most + stride - 1) // stride)
            case Concatenate(axis):
                parts = [bounds.upper(operand.shape[axis]) for operand in node.operands]
                bounds.limit(node.result.shape[axis], plus(*parts))
            case Reshape((size,)):
                parts = list(map(bounds.upper, node.operands[0].shape))
                bounds.limit(size, times(1, *parts))
            case Nonzero(count):
                bounds.limit(count, bounds.upper(node.operands[0].shape[0]))

    def _choice(self, node: Node, regions: Sequence[Region]) -> None:
        bounds, bases = self._bounds, [0, *map(_as_size, self._carried)]
        gaps: dict[tuple[Value, Dim], list[Bound]] = defaultdict(list)
        for region in regions:
            with bounds.scopes.nested():
                self._region(region)
                for result, value in zip(node.results, region.results, strict=True):
                    for base in bases if result in self._relevant else ():
                        gaps[result, base].append(bounds.upper(value.dim - base))
        self._define(node.results)
        for (result, base), sides in gaps.items():
            bounds.relate(result, base, greatest(*sides))

    def _loop(self, node: Node) -> None:
        """A carried size is bounded by how much it can grow on a trip, or whatever it was."""
        bounds, (body,) = self._bounds, node.regions
        trips = bounds.upper(node.operands[0].dim)
        edges = zip(body.parameters[1:], node.operands[2:], body.results[1:], strict=True)
        sizes = {own: (_as_size(a), b.dim) for own, a, b in edges if own in self._relevant}
        growth: dict[Value, Bound] = dict.fromkeys(sizes)
        most: dict[Value, Bound] = dict.fromkeys(sizes)

        def run_body() -> None:
            with bounds.scopes.nested():
                self._define(body.parameters)
                bounds.limit(body.parameters[0].dim, plus(trips, -1))
                for own, (first, _) in sizes.items():
                    bounds.relate(own, first, times(plus(trips, -1), growth[own]))
                    bounds.limit(own.dim, most[own])
                for own in body.parameters:
                    self._settle(node, own.shape)
                self._region(body)
                for value in body.results:
                    self._settle(node, value.shape, may_guess=False)
                lasts = {own: bounds.upper(last) for own, (_, last) in sizes.items()}
                for own, (_, last) in sizes.items():
                    growth[own] = least(growth[own], bounds.upper(last - _as_size(own)))
            for own, (first, _) in sizes.items():
                most[own] = least(most[own], greatest(bounds.upper(first), lasts[own]))

        self._carried += sizes
        was_trial, self._is_trial = self._is_trial, True
        for _ in range(_ROUNDS if sizes else 0):
            unbounded = list(growth.values()).count(None)
            run_body()
            if list(growth.values()).count(None) in (0, unbounded):
                break
        self._is_trial = was_trial
        if not was_trial:
            run_body()
        del self._carried[len(self._carried) - len(sizes) :]
        self._define(node.results)
        for own, result in zip(body.parameters[1:], node.results, strict=True):
            if own in sizes:
                bounds.relate(result, sizes[own][0], times(trips, growth[own]))
                bounds.limit(result.dim, most[own])

    def _settle(self, node: Node, shape: Shape, may_guess: bool = True) -> None:
        """Give each of these sizes a capacity at this node."""
        padded = [size for size in shape if not self.is_exact(size)]
        if self._is_trial or all(size in self.at[node] for size in padded):
            return
        uppers = {size: greatest(self._bounds.upper(size), 0) for size in shape}
        elements = times(*(greatest(uppers[size], 1) for size in shape))
        is_old = not may_guess or any(value.shape == shape for value in node.operands)
        is_modest = is_old or (isinstance(elements, int) and elements <= self._ample)
        for size in padded:
            if size in self.at[node]:
                continue
            upper = uppers[size]
            if self._guesses is not None and (upper is None or not is_modest):
                fixed = math.prod(n for n in shape if isinstance(n, int) and n > 0)
                first = max(_SMALLEST_GUESS, round((_FIRST_GUESS / fixed) ** (1 / len(padded))))
                if len(padded) == fixed == 1 and not self._carried:  # Often a list's length.
                    first = max([first, *self._guesses.values()])
                guess = self._guesses.get((node, size), first)
                if least(upper, guess) != upper:
                    upper = self.guessed[node][size] = guess
            if upper is None or (isinstance(upper, int) and upper > LARGEST_SIZE):
                raise self._too_large(node)
            self._bounds.limit(size, upper)
            self.at[node][size] = upper

    def _too_large(self, node: Node) -> Exception:
        if self._guesses is not None:
            return blame(MemoryError("an array is too large for a device"), node.location)
        return Unsupported(
            "StableHLO needs a bound on the size of this array, which depends on the data",
            node.location,
            "bound it, as `for _ in range(1000)` bounds a loop and `min(n, 1000)` a size",
        )


def _as_size(value: Value) -> Dim:
    return dims.maximum(value.dim, 0)


def _shortest(bounds: Bounds, step: Dim) -> int:
    low, high = bounds.ranges.interval(step)
    return max(low, -high, 0)


def _relevant(graph: Graph) -> set[Value]:
    """The integers that sizes depend on."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    pending: list[Value] = []
    for node in graph.walk():
        edges = [*node.results, *(value for region in node.regions for value in region.parameters)]
        pending += (size for value in edges for size in values_in(value.shape))
        for source, target in node.op.flows(node):
            sources[target].append(source)
        for choice in node.op.choices(node):
            sources[node.result].append(choice)
        if trips := node.op.trips(node):
            sources[trips.index].append(trips.limit)
            for carry in node.op.carries(node):
                sources[carry.parameter].append(trips.index)

    def mentioned(value: Value) -> Iterable[Value]:
        return values_in([*(item.dim for item in sources[value]), value.low or 0, value.high or 0])

    return set(reachable(pending, mentioned))
