"""Finds how far each part of a stencil's pass must lag behind, if passes are to advance together.

Every array that the loop writes has a *row axis*, and every nest works on one row of each at a
time, give or take a few. Where two accesses to one array are `d` rows apart, and either is a
store, the later must lag by at least `d` rows. So in

    for t in range(steps):
        e[1:] -= h[1:] - h[:-1]
        h[:-1] -= e[1:] - e[:-1]

the second nest lags one row behind the first, and each pass two rows behind the last. That is the
*skew*. Rows wrap around if an access reaches from one end to the other, as `np.roll` does.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Value, values_in
from numfuse.ir.sizes import guess
from numfuse.loops.ir.expressions import (
    Expression,
    Place,
    Rewriter,
    Slot,
    axes_in,
    loads_in,
    ordered,
    stride,
    symbols_in,
)
from numfuse.loops.ir.program import (
    Assign,
    Kernel,
    Nest,
    Repeat,
    Reserve,
    Step,
    Swap,
    is_scalar_code,
    nests_of,
    slots_of,
    written_slots,
)
from numfuse.loops.passes.dependence import defined_in, may_meet
from numfuse.loops.passes.rewriting import Unsuitable, require
from numfuse.loops.passes.tiling.rounds import after_swaps

_FARTHEST = 16  # In rows.
_MOST_PARTS = 64
_MOST_TURNS = 12
_LONG_AXIS = 32
_LOADED = "a scalar depends on the arrays"
_NO_ROWS = "it does not work on rows that are near each other"


@dataclass(eq=False)
class Part:
    """A kernel that works on the rows from `start` on along an axis, or without one on that row."""

    kernel: Kernel
    axis: int | None = None
    start: Dim = 0
    lag: int = 0
    # For each access to what the loop writes: the slot, its least and greatest offset in rows,
    # and whether it is a store.
    accesses: set[tuple[Slot, int, int, bool]] = field(default_factory=set)

    @property
    def places(self) -> list[Place]:
        """Those that are stored to come first."""
        nests, scratch = self.kernel.nests, self.kernel.scratch
        stored = (store.place for nest in nests for store in nest.stores)
        found = (*stored, *(place for nest in nests for place in nest.loads))
        return [place for place in found if place.slot not in scratch]


def _pieces(nest: Nest) -> Iterator[Nest]:
    """Stores to several rows of one array, such as those of its rim, each get a nest."""
    stored = [store.place for store in nest.stores]
    is_repeated = len({place.slot for place in stored}) < len(stored)
    has_fixed_rows = not all(axes_in(place.index[0]) for place in stored if place.index)
    pairs = itertools.chain(
        itertools.product(stored, nest.loads), itertools.combinations(stored, 2)
    )
    if is_repeated and has_fixed_rows and not any(itertools.starmap(may_meet, pairs)):
        yield from (nest.keeping([store]) for store in nest.stores)
    else:
        yield nest


def _parts(step: Step) -> list[Step | Part]:
    if not isinstance(step, Kernel):
        return [] if isinstance(step, Reserve) else [step]
    if step.scratch:
        return [Part(step)]
    pieces = (piece for nest in step.nests for piece in _pieces(nest))
    return [Part(replace(step, nests=(piece,), depth=0)) for piece in pieces]


def _without_loaded_scalars(loop: Repeat, written: set[Slot]) -> list[Step]:
    """The body, with each scalar that follows from what it writes computed where it is stored."""
    loaded: dict[Symbol, Expression] = {}
    stale: set[Symbol] = set()
    steps: list[Step] = []
    for step in loop.body.steps:
        used = {symbol for nest in nests_of(step) for symbol in nest.inputs}
        if isinstance(step, Assign):
            used.update(symbols_in(ordered([step.expression])))
        require(stale.isdisjoint(used), _LOADED)
        is_loaded = not used.isdisjoint(loaded)
        if isinstance(step, Assign) and (is_loaded or not written.isdisjoint(slots_of(step))):
            loaded[step.value] = Rewriter(scalars=loaded).expression(step.expression)
            continue
        if is_loaded and isinstance(step, Kernel):
            require(is_scalar_code(step), _LOADED)
            rewriter = Rewriter(scalars=loaded)
            step = replace(step, nests=tuple(nest.rewritten(rewriter) for nest in step.nests))
        changed = written_slots(step)
        stale.update(
            value
            for value, expression in loaded.items()
            if any(place.slot in changed for place in loads_in([expression]))
        )
        steps.append(step)
    require(loaded.keys().isdisjoint(symbols_in(ordered(loop.body.scalars))), _LOADED)
    require(written.isdisjoint(place.slot for place in loads_in(loop.body.scalars)), _LOADED)
    return steps


class Skewing:
    def __init__(self, loop: Repeat) -> None:
        steps = loop.body.steps
        is_plain = all(isinstance(step, Assign | Kernel | Reserve | Swap) for step in steps)
        require(is_plain, "its body is not just kernels")
        self.varying = defined_in(loop)
        scratch = {slot for step in steps if isinstance(step, Kernel) for slot in step.scratch}
        changing = (step for step in steps if not isinstance(step, Assign))
        self.written = set().union(*map(written_slots, changing)) - scratch
        steps = _without_loaded_scalars(loop, self.written)
        self.steps = [item for step in steps for item in _parts(step)]
        self.parts = [item for item in self.steps if isinstance(item, Part)]
        require(0 < len(self.parts) <= _MOST_PARTS, "it has no kernel, or too many")
        self.turns = self._turns()  # After so many passes, each slot has its own memory again.
        self._family = self._families(steps)
        self._shapes: dict[Slot, Shape] = {}
        for step in steps:
            if isinstance(step, Reserve):
                self._note_shape(step.slot, step.shape)
        for part in self.parts:
            self._check(part)
        self._axes: dict[Slot, int] = {}
        self._find_rows()
        sizes = {self._shapes[family][axis] for family, axis in self._axes.items()}
        self.rows = functools.reduce(dims.maximum, sorted(sizes, key=repr))
        self.wraps = False
        for part in self.parts:
            self._find_accesses(part)
        require(not self.wraps or len(sizes) == 1, _NO_ROWS)
        self.skew = self._find_lags()

    def row_axis(self, slot: Slot) -> int | None:
        return self._axes.get(self._family[slot])

    def _turns(self) -> int:
        swaps, held = [step for step in self.steps if isinstance(step, Swap)], dict[Slot, Slot]()
        for turns in range(1, _MOST_TURNS + 1):
            held = after_swaps(swaps, held)
            if all(slot is memory for slot, memory in held.items()):
                return turns
        raise Unsuitable("its arrays change places in too many ways")

    def _families(self, steps: Sequence[Step]) -> dict[Slot, Slot]:
        found = {slot: slot for slot in self.written}
        for step in steps:
            if isinstance(step, Swap):
                old, new = found[step.first], found[step.second]
                found = {slot: new if own is old else own for slot, own in found.items()}
        return found

    def _note_shape(self, slot: Slot, shape: Shape) -> None:
        if slot in self.written:
            known = self._shapes.setdefault(self._family[slot], shape)
            is_steady = shape != (0,) and self.varying.isdisjoint(values_in(shape))
            require(shape == known and is_steady, "an array is seen in several shapes")

    def _check(self, part: Part) -> None:
        for nest in part.kernel.nests:
            require(self.varying.isdisjoint(values_in(nest.sizes)), "a size changes")
            # The order of a sum may depend on the number of rows.
            is_exact = not any(store.is_alarm or store.is_rounded_sum for store in nest.stores)
            require(is_exact, "it has checks or sums")
        for place in part.places:
            self._note_shape(place.slot, place.shape)

    def _own(self, part: Part) -> list[Place]:
        return [place for place in part.places if place.slot in self.written]

    def _find_rows(self) -> None:
        """Take a long axis of the largest nest, and follow it through the arrays to the others."""
        main = max(self.parts, key=lambda part: guess(part.kernel.nests[0].work))
        nest = main.kernel.nests[0]
        axes = (axis for axis, size in enumerate(nest.sizes) if guess(size) >= _LONG_AXIS)
        self._adopt(main, next((axis for axis in axes if _is_free(main, axis)), None))
        waiting = list(self.parts)
        while waiting:
            before = len(waiting)
            waiting = [part for part in waiting if not self._anchor(part)]
            require(len(waiting) < before, _NO_ROWS)
        # An array with no rows, such as a probe's record, must belong to one row of the others.
        for family in self._shapes.keys() - self._axes.keys():
            users = {
                (part.axis, part.start, self._family[place.slot] is family)
                for part in self.parts
                for place in self._own(part)
            }
            rows = [(axis, start) for axis, start, is_user in users if is_user]
            require(len(rows) == 1 and rows[0][0] is None, _NO_ROWS)

    def _adopt(self, part: Part, axis: int | None) -> None:
        """The arrays that move along this axis of a part have their rows there."""
        for place in self._own(part) if axis is not None else ():
            for position, entry in enumerate(place.index):
                if axes_in(entry) == {axis}:
                    self._axes.setdefault(self._family[place.slot], position)

    def _anchor(self, part: Part) -> bool:
        place = next((at for at in self._own(part) if self._family[at.slot] in self._axes), None)
        if place is None:
            return False
        part.start = place.index[self._axes[self._family[place.slot]]]
        if axes := axes_in(part.start):
            part.axis = min(axes)
            require(_is_free(part, part.axis) and stride(part.start, part.axis) == 1, _NO_ROWS)
            part.start -= dims.axis(part.axis)
            self._adopt(part, part.axis)
        require(self._is_steady(part.start), _NO_ROWS)
        return True

    def _is_steady(self, dim: Dim) -> bool:
        return all(isinstance(at, Value) and at not in self.varying for at in dims.symbols(dim))

    def _find_accesses(self, part: Part) -> None:
        row = part.start + (0 if part.axis is None else dims.axis(part.axis))
        stored = {store.place for nest in part.kernel.nests for store in nest.stores}
        for place in self._own(part):
            axis = self.row_axis(place.slot)
            offset = 0 if axis is None else place.index[axis] - row
            require(self._is_steady(offset), _NO_ROWS)
            if not (span := _span(offset)):
                self.wraps = True
                span = _span(offset - self.rows) or _span(offset + self.rows)
            if not span:
                raise Unsuitable(_NO_ROWS)
            part.accesses.add((place.slot, *span, place in stored))

    def _find_lags(self) -> int:
        """Set each part's lag, and give the skew."""
        history: dict[Slot, set[tuple[int, int, int, bool]]] = {}  # Of the first pass, by memory.
        held: dict[Slot, Slot] = {}
        skew = 0
        for later in range(self.turns + 1):
            for part in self.steps:
                if not isinstance(part, Part):
                    held = after_swaps([part], held)
                    continue
                needed = [
                    lag + max(high - least, most - low)
                    for slot, low, high, is_store in part.accesses
                    for lag, least, most, was_store in history.get(held.get(slot, slot), ())
                    if is_store or was_store
                ]
                if later:
                    skew = max(skew, -((part.lag - max(needed, default=0)) // later))
                    continue
                part.lag = max(needed, default=0)
                for slot, *access in part.accesses:
                    history.setdefault(held.get(slot, slot), set()).add((part.lag, *access))  # type: ignore[arg-type]
        return skew


def _is_free(part: Part, axis: int) -> bool:
    kernel, nest = part.kernel, part.kernel.nests[0]
    return axis < kernel.depth if kernel.depth else axis not in nest.reduced | nest.serial


def _span(offset: Dim) -> tuple[int, int] | None:
    """Bounds on an offset, if it is sure to be small."""
    if isinstance(offset, int):
        return (offset, offset) if abs(offset) <= _FARTHEST else None
    if not (dims.nonnegative(_FARTHEST - offset) and dims.nonnegative(_FARTHEST + offset)):
        return None
    near = range(-_FARTHEST, _FARTHEST + 1)
    low = next((at for at in reversed(near) if dims.nonnegative(offset - at)), -_FARTHEST)
    return low, next((at for at in near if dims.nonnegative(at - offset)), _FARTHEST)
