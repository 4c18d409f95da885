"""Finds room for each size that is known only at run time: StableHLO's arrays cannot change size.

A size's capacity is its upper bound. If it has none, or an extravagant one, a back end guesses, the
program checks the guess, and the back end runs it again with more room if it was too small.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from numfuse.errors import Unsupported
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Expr, Shape
from numfuse.ir.graph import Graph, Node, Region, Value, values_in
from numfuse.ops.control import If, Loop
from numfuse.ops.elementwise import Select
from numfuse.ops.views import Concatenate, Reshape, View
from numfuse.stablehlo.exporting.bounds import Bounds

Guess: TypeAlias = tuple[Node, Dim]

_AMPLE = 2**16  # Elements that any array may be padded to, without a guess.
_FIRST_GUESS = 2**10  # Elements.
_MOST_EXPORTED = 2**31 - 1  # StableHLO's sizes have 32 bits.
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
        self._axes = set(dynamic_axes(graph))
        self._bounds = Bounds()
        self._carried: list[Value] = []
        self._is_trial = False
        values = [*graph.parameters, *(value for node in graph.walk() for value in node.results)]
        self._relevant = _relevant(graph) - self._axes
        sizes = dict.fromkeys(value.type.size for value in values)
        self._ample = max([_AMPLE, *(4 * size for size in sizes if isinstance(size, int))])
        shapes = (size for value in values for size in (*value.shape, value.type.size))
        self._dynamic = [
            n for n in dict.fromkeys(shapes) if isinstance(n, Expr) and self.is_exact(n)
        ]
        if self._relevant:
            self._region(graph)

    def is_exact(self, size: Dim) -> bool:
        """Whether an axis of this size has no padding."""
        return isinstance(size, int) or self._axes.issuperset(values_in([size]))

    def _region(self, region: Region) -> None:
        for value in region.parameters:
            self._bounds.ranges.define(value)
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
                    moving = [axis for axis, step in enumerate(own) if step != 0]
                    if len(moving) == 1 and isinstance(step := own[moving[0]], int):
                        if (most := bounds.upper(whole)) < math.inf:
                            bounds.limit(view.shape[moving[0]], -(-most // abs(step)))
            case Concatenate(axis):
                parts = [bounds.upper(operand.shape[axis]) for operand in node.operands]
                bounds.limit(node.result.shape[axis], sum(parts))
            case Reshape((size,)):
                parts = [max(bounds.upper(size), 1) for size in node.operands[0].shape]
                bounds.limit(size, math.prod(parts))

    def _choice(self, node: Node, regions: Sequence[Region]) -> None:
        bounds, bases = self._bounds, [0, *(value.dim for value in self._carried)]
        gaps: dict[tuple[Value, Dim], float] = defaultdict(lambda: -math.inf)
        for region in regions:
            with bounds.scopes.nested():
                self._region(region)
                for result, value in zip(node.results, region.results, strict=True):
                    for base in bases if result in self._relevant else ():
                        gaps[result, base] = max(gaps[result, base], bounds.upper(value.dim - base))
        self._define(node.results)
        for (result, base), gap in gaps.items():
            bounds.relate(result, base, gap)

    def _loop(self, node: Node) -> None:
        bounds, (body,) = self._bounds, node.regions
        trips = max(bounds.upper(node.operands[0].dim), 0)
        edges = zip(body.parameters[1:], node.operands[2:], body.results[1:], strict=True)
        sizes = {own: (first.dim, last.dim) for own, first, last in edges if own in self._relevant}
        growth, most = dict.fromkeys(sizes, math.inf), dict.fromkeys(sizes, math.inf)

        def run_body() -> None:
            self._define(body.parameters)
            bounds.limit(body.parameters[0].dim, trips - 1)
            for own, (first, _) in sizes.items():
                bounds.relate(own, first, _times(trips - 1, growth[own]))
                bounds.limit(own.dim, most[own])
            for own in body.parameters:
                self._settle(node, own.shape)
            self._region(body)

        self._carried += sizes
        was_trial, self._is_trial = self._is_trial, True
        for _ in range(_ROUNDS if sizes else 0):
            unbounded = list(growth.values()).count(math.inf)
            with bounds.scopes.nested():
                run_body()
                for own, (first, last) in sizes.items():
                    growth[own] = min(growth[own], bounds.upper(last - own.dim))
                    most[own] = min(most[own], max(bounds.upper(first), bounds.upper(last)))
            if list(growth.values()).count(math.inf) in (0, unbounded):
                break
        self._is_trial = was_trial
        if not was_trial:
            with bounds.scopes.nested():
                run_body()
                for value in body.results:
                    self._settle(node, value.shape, may_guess=False)
                for own, (first, last) in sizes.items():
                    most[own] = min(most[own], max(bounds.upper(first), bounds.upper(last)))
        del self._carried[len(self._carried) - len(sizes) :]
        self._define(node.results)
        for own, result in zip(body.parameters[1:], node.results, strict=True):
            if own in sizes:
                bounds.relate(result, sizes[own][0], _times(trips, growth[own]))
                bounds.limit(result.dim, most[own])

    def _settle(self, node: Node, shape: Shape, may_guess: bool = True) -> None:
        """Give each of these sizes a capacity at this node."""
        if self._is_trial or all(map(self.is_exact, shape)):
            return
        uppers = {size: max(self._bounds.upper(size), 0) for size in shape}
        padded = [size for size in shape if not self.is_exact(size)]
        elements = math.prod(max(uppers[size], 1) for size in shape)
        # An operand has its room already, and so has a view of the start of one.
        is_new = may_guess and not any(value.shape == shape for value in node.operands)
        for size in padded:
            if size in self.at[node]:
                continue
            upper = uppers[size]
            if self._guesses is not None and (
                upper == math.inf or (is_new and elements > self._ample)
            ):
                fixed = math.prod(n for n in shape if isinstance(n, int) and n > 0)
                first = max(16, round((_FIRST_GUESS / fixed) ** (1 / len(padded))))
                if (guess := self._guesses.get((node, size), first)) < upper:
                    upper = self.guessed[node][size] = guess
            self._bounds.limit(size, upper)
            self.at[node][size] = (
                int(upper) if upper <= _MOST_EXPORTED else self._beyond(node, size)
            )

    def _beyond(self, node: Node, size: Dim) -> Dim:
        for candidate in self._dynamic:
            if dims.nonnegative(candidate - size):
                return candidate
        if self._guesses is not None:
            raise MemoryError("an array's size is too large for a device")
        raise Unsupported(
            "StableHLO needs a bound on the size of this array, which depends on the data",
            node.location,
            "bound it, as `for _ in range(1000)` bounds a loop and `min(n, 1000)` a size",
        )


def _times(trips: float, growth: float) -> float:
    return 0 if trips <= 0 or growth <= 0 else trips * growth


def _relevant(graph: Graph) -> set[Value]:
    """The integers that sizes depend on."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    pending: list[Value] = []
    for node in graph.walk():
        edges = [*node.results, *(value for region in node.regions for value in region.parameters)]
        pending += (size for value in edges for size in values_in(value.shape))
        if isinstance(node.op, Loop):
            (index, *carried), (_, *following) = node.regions[0].parameters, node.regions[0].results
            sources[index].append(node.operands[0])
            for result, own, *ends in zip(
                node.results, carried, node.operands[2:], following, strict=True
            ):
                sources[result].append(own)
                sources[own] += [index, *ends]
        elif isinstance(node.op, Select):
            sources[node.result] += node.operands[1:]
        elif isinstance(node.op, If):
            for position, result in enumerate(node.results):
                sources[result] += [region.results[position] for region in node.regions]
    found: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += values_in([source.dim for source in sources[value]])
            pending += values_in([value.low or 0, value.high or 0])
    return found
