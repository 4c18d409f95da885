"""Estimates what a loop costs as it is, and with its iterations side by side.

The unit is one addition, of scalars or of vectors. In lanes, both sides of a divergent branch
count, a divergent loop waits for its slowest lane, and elements that lie apart load one by one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.graph import Value, values_in
from numfuse.ir.sizes import guess, is_input_size
from numfuse.loops.ir.expressions import Place, Position, Slot, cost, ordered, stride
from numfuse.loops.ir.lanes import Divergence
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Nest,
    Repeat,
    Step,
    blocks_of,
    nests_of,
    places_of,
    walk,
)
from numfuse.loops.passes.dependence import defined_in

_USUAL_TRIPS = 24  # Of a loop whose length depends on data.
_LOOP = 2  # For each iteration.
_BRANCH = 4  # With its share of mispredictions.
_KERNEL = 16  # To start and end a vector loop.
_WAITING = 1.5  # For the slowest lane of a divergent loop.
_SHORT_ROW = 4


def operations(step: Step) -> int:
    """Those of a step itself, at one of its points."""
    if isinstance(step, Assign):
        return sum(map(cost, ordered([step.expression])))
    return sum(nest.cost for nest in nests_of(step))


def is_foreseen(size: Dim) -> bool:
    """Whether a size is bounded by those of the inputs, and so takes no cue from data."""
    return all(
        is_input_size(at) or (at.low is not None and at.high is not None and is_foreseen(at.high))
        for at in dims.symbols(size)
    ) and not (isinstance(size, int) and size >= 1 << 62)


def likely(size: Dim) -> int:
    """A stand-in for a size, with the index of each loop around it at its middle."""

    def usual(symbol: Symbol) -> int:
        if isinstance(symbol, Value) and symbol.expression is not None:
            return likely(symbol.expression)
        if symbol.high is None or is_input_size(symbol) or not is_foreseen(symbol.high):
            return guess(dims.of(symbol))
        return likely(symbol.high) // 2

    found = dims.substitute(size, usual)
    assert isinstance(found, int)
    return max(found, 1)


def trips(loop: Repeat) -> int:
    if not is_foreseen(loop.count):
        return _USUAL_TRIPS
    return likely(loop.count) if loop.runs_through else min(likely(loop.count), _USUAL_TRIPS)


def _points(nest: Nest) -> int:
    return math.prod(map(likely, nest.sizes))


def _nest_cost(nest: Nest, lanes: int) -> float:
    """With vectors along its best axis."""
    each = float(nest.cost)
    for axis, size in enumerate(map(likely, nest.sizes)):
        if axis not in nest.serial:
            apart = sum(stride(place.offset, axis) not in (0, 1) for place in nest.places)
            each = min(each, (nest.cost + apart * lanes) * math.ceil(size / lanes) / size)
    return each * _points(nest) + _KERNEL * bool(nest.sizes) * (1 + bool(nest.reduced))


def plain_cost(block: Block, lanes: int) -> float:
    """Of a block as it is, where a register has so many lanes."""
    total = 0.0
    for step in block.steps:
        if isinstance(step, Repeat):
            total += trips(step) * (plain_cost(step.body, lanes) + _LOOP)
        elif isinstance(step, Branch):
            total += _BRANCH + sum(plain_cost(side, lanes) for side in step.sides) / 2
        elif isinstance(step, Assign):
            total += operations(step)
        else:
            total += sum(_nest_cost(nest, lanes) for nest in nests_of(step))
    return total


def work(
    block: Block, inner: Collection[Symbol], bound: Callable[[Dim], Dim] = lambda size: size
) -> Dim | None:
    """Roughly, as `Nest.work`. None if that depends on the `inner` scalars, or on data."""
    total: Dim = 0
    for step in block.steps:
        parts = [work(own, inner, bound) for own in blocks_of(step)]
        own = bound(sum(nest.work for nest in nests_of(step)))
        count = dims.maximum(bound(step.count), 0) if isinstance(step, Repeat) else 1
        if None in parts or any(at in inner for at in values_in([own, count])):
            return None
        if isinstance(step, Repeat) and not step.runs_through:
            return None
        total += (own or operations(step)) + count * sum(filter(None, parts))
    return total


def most_work(loop: Repeat) -> Dim | None:
    """As `work`, of a whole loop in which sizes may rise or fall with the indexes."""
    indexes = [loop.index, *(at.index for at in walk(loop.body) if isinstance(at, Repeat))]

    def bound(size: Dim) -> Dim:
        for index in reversed(indexes):
            slope = dims.coefficient(size, index)
            if slope is not None and index.high is not None:
                last = index.high if dims.nonnegative(slope) else 0
                size = dims.split(size, index)[1] + slope * last
        return size

    return work(Block([loop]), defined_in(loop), bound)


class LaneCost:
    """Of a block of `loop`, for one register of iterations. `dense` slots will have a lane axis."""

    def __init__(self, loop: Repeat, dense: Collection[Slot], lanes: int, is_reread: bool) -> None:
        self._index, self._divergence = loop.index, Divergence(loop, dense)
        self._dense, self._lanes, self._is_reread = dense, lanes, is_reread

    def _surcharge(self, place: Place) -> float:
        offset, varies = place.offset, self._divergence.varies
        if not varies(Position(offset)):
            return 0
        step = dims.coefficient(offset, self._index)
        if step is None or varies(Position(dims.split(offset, self._index)[1])):
            return 3 * self._lanes
        if isinstance(step, int) and abs(step) <= _SHORT_ROW:
            return 0 if step == 1 or self._is_reread else abs(step)
        return 1.5 * self._lanes

    def of(self, block: Block) -> float:
        total = 0.0
        for step in block.steps:
            if isinstance(step, Repeat):
                waiting = _WAITING if self._divergence.is_divergent(step) else 1
                total += trips(step) * (self.of(step.body) + _LOOP) * waiting
            elif isinstance(step, Branch):
                sides = sum(map(self.of, step.sides))
                total += _BRANCH + (sides if self._divergence.is_divergent(step) else sides / 2)
            elif isinstance(step, Assign):
                total += operations(step) + sum(map(self._surcharge, places_of(step)))
            for nest in nests_of(step):
                each = nest.cost + sum(map(self._surcharge, set(nest.places)))
                total += _points(nest) * (each + bool(nest.sizes))
        return total
