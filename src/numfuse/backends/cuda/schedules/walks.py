"""Deals the points of a nest to threads, so that neighbours touch neighbouring memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from numfuse.backends.codegen.llvm.builder import Index, Value
from numfuse.backends.codegen.llvm.evaluator import Environment, Evaluator
from numfuse.backends.codegen.nests import emit_nest
from numfuse.backends.cuda.thread import WIDEST, Row, coordinates, with_symbols
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.shapes import at_most, ceiling
from numfuse.loops.ir.expressions import (
    Place,
    Rewriter,
    Slot,
    axes_in,
    axis_symbol,
    is_stretch,
    stride,
)
from numfuse.loops.ir.program import Nest

_LIKELY_SIZE = 1024
_REPEATS = 4  # A thread needs several loads under way to keep the memory busy.
_MOST_REPEATED_COST = 768
_MOST_WIDTH = 8
_SHORTEST_SHIFTED = 256  # The two ends of a row are slow, and hold up their warps.


def likely(size: Dim) -> int:
    """A stand-in for a size, for choices that only affect speed."""
    guess = dims.substitute(size, lambda symbol: _LIKELY_SIZE)
    assert isinstance(guess, int)
    return max(guess, 1)


def volume(nest: Nest, axes: Iterable[int]) -> int:
    return math.prod(likely(nest.sizes[axis]) for axis in axes)


def power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


def lengths(nest: Nest, axes: Iterable[int]) -> list[Dim]:
    return [dims.maximum(nest.sizes[axis], 0) for axis in axes]


def is_contiguous(place: Place, axis: int) -> bool:
    step = stride(place.offset, axis)
    return step in (1, -1) or is_stretch(step)


def streamed(nest: Nest) -> list[Place]:
    """The places that are touched at every point."""
    stored = [store.place for store in nest.stores if not store.combine and not store.is_alarm]
    return [*nest.loads, *stored]


def by_speed(nest: Nest, axes: Iterable[int]) -> list[int]:
    """The axes, ending in the one along which the most memory is contiguous."""

    def traffic(axis: int) -> tuple[int, int]:
        along = (place for place in streamed(nest) if is_contiguous(place, axis))
        return sum(volume(nest, axes_in(place.offset)) for place in along), axis

    axes = list(axes)
    fastest = max(axes, key=traffic, default=None)
    return sorted(axes, key=lambda axis: axis == fastest)


def with_fixed(nest: Nest, fixed: dict[int, Symbol]) -> Nest:
    """What is left of a nest when these axes have the values of symbols."""
    kept = [axis for axis in range(len(nest.sizes)) if axis not in fixed]
    values = {axis: dims.of(symbol) for axis, symbol in fixed.items()}
    return nest.renumbered(kept, tuple(nest.sizes[axis] for axis in kept), values)


def _is_multiple(dim: Dim, count: int) -> bool:
    return all(factor % count == 0 for _, factor in dims.terms(dim))


def _is_aligned(place: Place, axis: int, width: int) -> bool:
    return _is_multiple(place.offset - dims.axis(axis), width)


def widest(nest: Nest, axis: int) -> int:
    """How many neighbours along an axis one aligned store can move, or else one aligned load."""
    places = streamed(nest)
    runs = [place for place in places if stride(place.offset, axis) == 1]
    stored = places[len(nest.loads) :]
    if not runs or any(is_stretch(stride(place.offset, axis)) for place in places):
        return 1
    if any(place not in runs for place in stored):
        return 1
    width = min(WIDEST // max(place.slot.dtype.itemsize for place in runs), _MOST_WIDTH)
    while width > 1:
        aligned = [_is_aligned(place, axis, width) for place in stored or runs]
        is_affordable = width * nest.cost <= _MOST_REPEATED_COST
        if is_affordable and (all(aligned) if stored else any(aligned)):
            break
        width //= 2
    return 1 if at_most(nest.sizes[axis], width - 1) else width


def _from_boundary(nest: Nest, axis: int) -> tuple[Nest, int]:
    """The nest with idle points before it, if that aligns its stores, and how many those are."""
    place = nest.stores[0].place
    start = sum(factor for monomial, factor in dims.terms(place.offset) if not monomial)
    idle = start % min(WIDEST // place.slot.dtype.itemsize, _MOST_WIDTH)
    if idle and not nest.reduced and at_most(_SHORTEST_SHIFTED, nest.sizes[axis]):
        moves = [idle * (at == axis) for at in range(len(nest.sizes))]
        axes = [dims.axis(at) - move for at, move in enumerate(moves)]
        sizes = tuple(size + move for size, move in zip(nest.sizes, moves, strict=True))
        longer = nest.rewritten(Rewriter(axes), sizes)
        if widest(longer, axis) > widest(nest, axis):
            return longer, idle
    return nest, 0


def load_neighbours(points: Sequence[Evaluator], places: Iterable[Place], axis: int) -> None:
    """Give neighbouring points their elements by wide loads, where those are aligned.

    The shifted places of a stencil get what they can from the same loads.
    """
    first, width = points[0], len(points)
    runs = [place for place in dict.fromkeys(places) if stride(place.offset, axis) == 1]
    loaded: dict[tuple[Slot, Dim], Value] = {}
    for place in runs:
        if width > 1 and _is_aligned(place, axis, width):
            values = _row(first, place).load_run(first.dim(place.offset), width)
            loaded.update({(place.slot, place.offset + at): x for at, x in enumerate(values)})
    for place, (lane, point) in itertools.product(runs, enumerate(points)):
        if (place.slot, place.offset + lane) in loaded:
            point.assume_loaded(place, loaded[place.slot, place.offset + lane])


def _row(point: Evaluator, place: Place) -> Row:
    return Row(point.builder, point.frame.pointer(place.slot), place.slot.dtype)


class Walk:
    """The points along some axes of a nest, as `count` steps of `width` neighbours each.

    The nest's other axes are serial, or have their values in the frame.
    """

    def __init__(self, nest: Nest, axes: Iterable[int]) -> None:
        self.nest, self.axes = nest, by_speed(nest, axes)
        self.width, self.idle = 1, 0
        if self.axes and not nest.serial:
            self.nest, self.idle = _from_boundary(nest, self.axes[-1])
            self.width = widest(self.nest, self.axes[-1])
        self.sizes = lengths(self.nest, self.axes)
        if self.width > 1:
            self.sizes[-1] = ceiling(self.sizes[-1], self.width)
        self.count = dims.product(self.sizes)
        # Wide steps that store keep the memory busy as they are.
        is_light = _REPEATS * self.width * nest.cost <= _MOST_REPEATED_COST // 2
        is_worthwhile = not nest.serial and (self.width == 1 or bool(nest.reduced))
        self.repeats = _REPEATS if is_light and is_worthwhile else 1

    @staticmethod
    def across(nest: Nest) -> Walk:
        """Along all axes that are not serial."""
        return Walk(nest, (axis for axis in range(len(nest.sizes)) if axis not in nest.serial))

    def run(
        self,
        frame: Environment,
        start: Index,
        stop: Value | int,
        step: Value | int,
        take: Callable[[Evaluator], None] = lambda point: None,
    ) -> None:
        """Do the steps in a range, several at once if they are light.

        `take` adds a point to the reductions.
        """
        builder, repeats = frame.builder, self.repeats
        if isinstance(self.count, int):
            repeats = min(repeats, self.count // step if isinstance(step, int) else self.count)
        if repeats > 1:
            gaps = [builder.index(step) * turn for turn in range(repeats + 1)]
            with builder.loop(start, builder.index(stop) - gaps[-2], gaps[-1]) as loop:
                self._steps(frame, [loop.index + gap for gap in gaps[:-1]], take)
            start = loop.index
        with builder.loop(start, stop, step) as loop:
            self._steps(frame, [loop.index], take)

    def _steps(
        self, frame: Environment, numbers: list[Index], take: Callable[[Evaluator], None]
    ) -> None:
        corners = [coordinates(frame, number, self.sizes) for number in numbers]
        if self.nest.serial:
            fixed = {axis: Symbol(0) for axis in self.axes}
            inner = with_symbols(frame, dict(zip(fixed.values(), *corners, strict=True)))
            emit_nest(inner, with_fixed(self.nest, fixed))
        elif self.width > 1:
            for *outer, last in corners:
                self._wide_step(frame, outer, last * self.width, take)
        else:
            finish_points(self.nest, [self._point(frame, corner) for corner in corners], take)

    def _point(self, frame: Environment, corner: Sequence[Index]) -> Evaluator:
        symbols = dict(zip(map(axis_symbol, self.axes), corner, strict=True))
        return Evaluator(with_symbols(frame, symbols))

    def _wide_step(
        self,
        frame: Environment,
        outer: list[Index],
        first: Index,
        take: Callable[[Evaluator], None],
    ) -> None:
        def whole() -> None:
            points = [self._point(frame, [*outer, first + lane]) for lane in range(self.width)]
            load_neighbours(points, self.nest.loads, self.axes[-1])
            finish_points(self.nest, points, take, is_wide=True)

        builder, size = frame.builder, self.nest.sizes[self.axes[-1]]
        if not self.idle and _is_multiple(size, self.width):
            whole()
            return
        stop = frame.dim(size)
        is_inside = builder.and_(first >= self.idle, first + self.width <= stop)
        with builder.if_else(is_inside, likely=True) as (inside, at_an_end):
            with inside:
                whole()
            with at_an_end:
                start = builder.maximum(first, self.idle)
                with builder.loop(start, builder.minimum(first + self.width, stop)) as loop:
                    finish_points(self.nest, [self._point(frame, [*outer, loop.index])], take)


def finish_points(
    nest: Nest,
    points: list[Evaluator],
    take: Callable[[Evaluator], None] = lambda point: None,
    is_wide: bool = False,
) -> None:
    """All loads of all the points come before any store, so that their waits overlap."""
    plain = [store for store in nest.stores if not store.combine]
    for point in points:
        for store in plain:
            point.value(store.value)
            point.prepare(store.place)
        take(point)
    for store in plain:
        values = [point.value(store.value) for point in points]
        if is_wide and not store.is_alarm:
            _row(points[0], store.place).store_run(points[0].dim(store.place.offset), values)
            continue
        for point, value in zip(points, values, strict=True):
            if store.is_alarm:
                point.raise_alarm(store.place.slot, value)
            else:
                point.store(store.place, value)
