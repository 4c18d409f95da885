"""Deals the points of a nest to threads, so that neighbours touch neighbouring memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from llvmlite import ir

from numfuse.backends.cpu.nests import emit_nest
from numfuse.backends.cuda.steps import ceiling
from numfuse.backends.cuda.thread import WIDEST, coordinates, with_symbols
from numfuse.backends.llvm import types
from numfuse.backends.llvm.builder import I8, I32, Index, Value
from numfuse.backends.llvm.evaluator import Evaluator, Frame
from numfuse.backends.llvm.vectors import element_pointer
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.loops.expressions import Place, Rewriter, axes_in, axis_symbol, is_stretch, stride
from numfuse.loops.program import Nest
from numfuse.passes.fusion import at_most

_LIKELY_SIZE = 1024
_REPEATS = 4  # A thread needs several loads under way to keep the memory busy.
_MOST_REPEATED_COST = 768
_MOST_WIDTH = 8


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
    kept = {axis: at for at, axis in enumerate(a for a in range(len(nest.sizes)) if a not in fixed)}
    axes = [
        dims.axis(kept[axis]) if axis in kept else dims.of(fixed[axis])
        for axis in range(len(nest.sizes))
    ]
    reduced, serial = (
        frozenset(kept[axis] for axis in marked if axis in kept)
        for marked in (nest.reduced, nest.serial)
    )
    sizes = tuple(nest.sizes[axis] for axis in kept)
    return Nest(sizes, nest.rewritten(Rewriter(axes)).stores, reduced, serial)


def _width(nest: Nest, axis: int) -> int:
    """How many neighbours along an axis one aligned load or store can move."""
    places = streamed(nest)
    runs = [place for place in places if stride(place.offset, axis) == 1]
    if not runs or any(is_stretch(stride(place.offset, axis)) for place in places):
        return 1
    width = min(WIDEST // max(place.slot.dtype.itemsize for place in runs), _MOST_WIDTH)
    factors = [factor for at in runs for _, factor in dims.terms(at.offset - dims.axis(axis))]
    width = math.gcd(width, *factors)
    while width > 1 and width * nest.cost > _MOST_REPEATED_COST:
        width //= 2
    is_scattered = any(place not in runs for place in places[len(nest.loads) :])
    return 1 if is_scattered or at_most(nest.sizes[axis], width - 1) else width


class Walk:
    """The points along some axes of a nest, as `count` steps of `width` neighbours each.

    The nest's other axes are serial, or have their values in the frame.
    """

    def __init__(self, nest: Nest, axes: Iterable[int]) -> None:
        self.nest, self.axes = nest, by_speed(nest, axes)
        self.width = _width(nest, self.axes[-1]) if self.axes and not nest.serial else 1
        self.sizes = lengths(nest, self.axes)
        if self.width > 1:
            self.sizes[-1] = ceiling(self.sizes[-1], self.width)
        self.count = dims.product(self.sizes)
        # Wide steps that store keep the memory busy as they are.
        is_light = _REPEATS * self.width * nest.cost <= _MOST_REPEATED_COST // 2
        is_worthwhile = not nest.serial and (self.width == 1 or bool(nest.reduced))
        self.repeats = _REPEATS if is_light and is_worthwhile else 1

    def run(
        self,
        frame: Frame,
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

    def _steps(self, frame: Frame, numbers: list[Index], take: Callable[[Evaluator], None]) -> None:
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

    def _point(self, frame: Frame, corner: Sequence[Index]) -> Evaluator:
        symbols = dict(zip(map(axis_symbol, self.axes), corner, strict=True))
        return Evaluator(with_symbols(frame, symbols))

    def _wide_step(
        self, frame: Frame, outer: list[Index], first: Index, take: Callable[[Evaluator], None]
    ) -> None:
        def whole() -> None:
            points = [self._point(frame, [*outer, first + lane]) for lane in range(self.width)]
            for place in dict.fromkeys(filter(self._is_run, self.nest.loads)):
                for point, value in zip(points, _load_run(points, place), strict=True):
                    point.assume_loaded(place, value)
            finish_points(self.nest, points, take, is_wide=True)

        builder, size = frame.builder, self.nest.sizes[self.axes[-1]]
        if all(factor % self.width == 0 for _, factor in dims.terms(size)):
            whole()
            return
        stop = frame.dim(size)
        with builder.if_else(first + self.width <= stop, likely=True) as (inside, at_the_end):
            with inside:
                whole()
            with at_the_end, builder.loop(first, stop) as loop:
                finish_points(self.nest, [self._point(frame, [*outer, loop.index])], take)

    def _is_run(self, place: Place) -> bool:
        return stride(place.offset, self.axes[-1]) == 1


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
            _store_run(points[0], store.place, values)
            continue
        for point, value in zip(points, values, strict=True):
            if store.is_alarm:
                point.raise_alarm(store.place.slot, value)
            else:
                point.store(store.place, value)


def _run(first: Evaluator, place: Place, width: int) -> tuple[Value, ir.VectorType, int]:
    """The address, type and alignment of neighbouring elements."""
    dtype, base = place.slot.dtype, first.frame.pointer(place.slot)
    vector = ir.VectorType(types.memory_type(dtype), width * (2 if dtype.kind == "c" else 1))
    address = element_pointer(first.builder, base, first.dim(place.offset), dtype)
    return address, vector, width * dtype.itemsize


def _load_run(points: Sequence[Evaluator], place: Place) -> list[Value]:
    builder, kind = points[0].builder, place.slot.dtype.kind
    address, vector, align = _run(points[0], place, len(points))
    run = builder.load(address, typ=vector, align=align)
    parts = [builder.extract_element(run, I32(at)) for at in range(vector.count)]
    if kind == "c":
        return [types.pair(builder, *parts[at : at + 2]) for at in range(0, len(parts), 2)]
    return [builder.icmp_unsigned("!=", part, I8(0)) for part in parts] if kind == "b" else parts


def _store_run(first: Evaluator, place: Place, values: Sequence[Value]) -> None:
    builder, kind = first.builder, place.slot.dtype.kind
    address, vector, align = _run(first, place, len(values))
    if kind == "c":
        values = [builder.extract_value(value, part) for value in values for part in (0, 1)]
    run = vector(ir.Undefined)
    for at, part in enumerate(values):
        run = builder.insert_element(run, builder.zext(part, I8) if kind == "b" else part, I32(at))
    builder.store(run, address, align=align)
