"""Emits the loops of a scheduled nest.

The vector axis is strip-mined. With steps of 16 lanes, 100 elements take a main loop of six steps
and one narrower step. With a size known only at run time, the last steps are masked instead.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from numfuse.backends.codegen.accumulators import Accumulator
from numfuse.backends.codegen.llvm.builder import I64, Value, Variable
from numfuse.backends.codegen.llvm.evaluator import Environment, Evaluator, Write
from numfuse.backends.codegen.llvm.vectors import ONE_LANE, Lanes
from numfuse.backends.codegen.schedule import Schedule, free_axes, schedules, volume
from numfuse.ir import dims
from numfuse.ir.shapes import at_most
from numfuse.ir.sizes import guess
from numfuse.loops.ir import kept
from numfuse.loops.ir.expressions import Load, Place, axes_in, axis_symbol, stride
from numfuse.loops.ir.program import Nest, Store
from numfuse.loops.passes.dependence import may_meet
from numfuse.loops.passes.searches import is_a_search

_BLOCK_STEPS = 32  # A sum starts afresh this often, so that rounding errors cannot pile up.
_LONG_ROW = 128
_MANY_POINTS = 1500


def emit_nest(frame: Environment, nest: Nest, is_minor: bool = False) -> None:
    for plan in schedules(nest, frame.options.target, is_minor):
        _Loops(frame, plan).emit()


@dataclass(frozen=True)
class _Section:
    """A stretch of an axis that runs in steps of one width."""

    start: Value | int
    stop: Value | int
    width: int
    is_ragged: bool = False  # Its last step may have idle lanes.
    head: Value | None = None  # It takes one more step, for so many points at the axis's start.


def _reduce_alike(first: Store, second: Store) -> bool:
    a, b = first.value, second.value
    is_same = a is b or (isinstance(a, Load) and isinstance(b, Load) and a.place == b.place)
    return is_same and first.combine == second.combine


class _Loops:
    def __init__(self, frame: Environment, plan: Schedule) -> None:
        self.frame = frame
        self.builder = frame.builder
        self.plan = plan
        self.nest = plan.nest
        reductions = [store for store in self.nest.stores if store.combine]
        # The search for where an extreme is finds its value too.
        self._found_by = {
            store: search
            for search in reductions
            if search.label
            for store in reductions
            if not store.label and _reduce_alike(store, search)
        }
        self.reductions = [store for store in reductions if store not in self._found_by]
        self._held: dict[Place, Variable] = {}
        self._dirty: dict[Place, list[Variable]] = {}  # Where masked stores have changed those.
        self._latest: dict[Store, tuple[Place, Variable]] = {}  # What a scan's next step loads.

    def emit(self) -> None:
        self._free_loops(free_axes(self.nest), ONE_LANE)

    def _sections(self, axis: int) -> list[_Section]:
        size = self.frame.size(self.nest.sizes[axis])
        if axis != self.plan.axis:
            return [_Section(0, size, 1)]
        width, lanes = self.plan.width, self.plan.lanes
        if not isinstance(size, int) and self.plan.is_compact:
            return [_Section(0, size, lanes, True)]
        if (head := self._unaligned(axis, size)) is not None:
            whole = head + (self.builder.maximum(size - head, 0) & -width)
            return [_Section(head, whole, width), _Section(whole, size, lanes, True, head)]
        if not isinstance(size, int):
            whole = self.builder.maximum(size, 0) & -width
            return [_Section(0, whole, width), _Section(whole, size, lanes, True)]
        rest = size % width
        sections = [_Section(0, size - rest, width)] if size >= width else []
        if rest:
            narrow = 1 << (rest - 1).bit_length()
            narrow = max(narrow, lanes) if axis in self.nest.reduced else narrow
            sections.append(_Section(size - rest, size, narrow, narrow > rest))
        return sections

    def _unaligned(self, axis: int, size: Value | int) -> Value | None:
        """In a long row of a stencil, the points ahead of the first store that is aligned."""
        nest, lanes, builder = self.nest, self.plan.lanes, self.builder
        place = nest.stores[0].place
        if nest.reduced or nest.serial or axis != len(nest.sizes) - 1 or self.plan.is_compact:
            return None
        rows = {(at.slot, at.offset) for at in nest.loads if stride(at.offset, axis) == 1}
        is_stencil = len(rows) > len({slot for slot, _ in rows})
        if not is_stencil or stride(place.offset, axis) != 1 or guess(nest.sizes[axis]) < _LONG_ROW:
            return None
        if volume(nest, range(len(nest.sizes))) < _MANY_POINTS:
            return None  # The next pass would wait for the masked stores.
        self.frame.symbols[axis_symbol(axis)] = builder.index(0)
        address = builder.index(builder.ptrtoint(self.frame.pointer(place.slot), I64))
        first = address // place.slot.dtype.itemsize + self.frame.dim(place.offset)
        return builder.minimum((0 - first) & (lanes - 1), builder.maximum(size, 0))

    @contextlib.contextmanager
    def _steps(self, axis: int, section: _Section, outer: Lanes) -> Iterator[Lanes]:
        """Loop over a section, and give the lanes that are in force inside it."""
        start, stop, width = section.start, section.stop, section.width
        with contextlib.ExitStack() as stack:
            if isinstance(start, int) and isinstance(stop, int) and 0 < stop - start <= width:
                index, lanes = self.builder.index(start), Lanes(width, stop - start)
            elif section.head is not None:
                # No step may be empty, since a strided access takes its first lane to be in use.
                first = start - self.builder.choose(section.head > 0, width, 0)
                step = stack.enter_context(self.builder.loop(first, stop, width)).index
                index = self.builder.choose(step < start, 0, step)
                rest = self.builder.minimum(stop - step, width)
                lanes = Lanes(width, self.builder.choose(step < start, section.head, rest))
            else:
                index = stack.enter_context(self.builder.loop(start, stop, width)).index
                active = self.builder.minimum(stop - index, width) if section.is_ragged else width
                lanes = Lanes(width, active)
            self.frame.symbols[axis_symbol(axis)] = index
            yield lanes if axis == self.plan.axis else outer

    def _free_loops(self, axes: Sequence[int], outer: Lanes) -> None:
        if axes and not self._held and self.nest.serial.issuperset(axes) and self._steady(axes):
            self._hold(axes, outer)
        elif len(axes) == 1 and self.plan.is_scan:
            self._scan(*axes)
        elif axes:
            for section in self._sections(axes[0]):
                with self._steps(axes[0], section, outer) as lanes:
                    self._free_loops(axes[1:], lanes)
        elif self.reductions:
            self._reduce(outer)
        else:
            self._point(outer, [])

    def _scan(self, axis: int) -> None:
        """Keep each row's last element in a register. LLVM cannot tell run-time rows apart."""
        builder, nest, (section,) = self.builder, self.nest, self._sections(axis)
        loads = {(place.slot, place.offset): place for place in nest.loads}
        with builder.if_then(builder.index(section.stop) > 0):
            self.frame.symbols[axis_symbol(axis)] = builder.index(0)
            for store in nest.stores:
                before = store.place.offset - (stride(store.place.offset, axis) or 0)
                if place := loads.get((store.place.slot, before)):
                    first = Evaluator(self.frame).value(Load(place))
                    self._latest[store] = place, builder.variable(first)
            with self._steps(axis, section, ONE_LANE):
                self._point(ONE_LANE, [])
        self._latest = {}

    def _steady(self, axes: Sequence[int]) -> list[Place]:
        """The places that are stored to all along these axes, and that nothing else can meet."""
        nest = self.nest
        return [
            place
            for place in dict.fromkeys(store.place for store in nest.stores if not store.is_alarm)
            if axes_in(place.offset).isdisjoint(axes)
            and not place.indirections
            and all(other == place or not may_meet(other, place) for other in nest.places)
        ]

    def _hold(self, axes: Sequence[int], lanes: Lanes) -> None:
        """Run serial loops with what they accumulate in registers."""
        builder = self.builder
        sizes = (self.frame.dim(self.nest.sizes[axis]) for axis in axes)
        with builder.if_then(functools.reduce(builder.minimum, sizes) > 0):
            point = Evaluator(self.frame, self.plan.axis, lanes)
            for place in self._steady(axes):
                self._held[place] = builder.variable(point.vector(Load(place)))
            for store in self.nest.stores:
                if store.place in self._held and (masks := kept.masks(store)):
                    nowhere = point.vector(kept.NEVER)
                    self._dirty[store.place] = [builder.variable(nowhere) for _ in masks]
            self._free_loops(axes, lanes)
            point.store_all(list(map(self._held_write, self._held)))
        self._held, self._dirty = {}, {}

    def _held_write(self, place: Place) -> Write:
        masks = [dirty.get() for dirty in self._dirty.get(place, ())]
        return Write(place, self._held[place].get(), masks)

    def _point(self, lanes: Lanes, accumulators: Sequence[Accumulator]) -> None:
        point = Evaluator(self.frame, self.plan.axis, lanes)
        for place, variable in (*self._held.items(), *self._latest.values()):
            point.assume_loaded(place, variable.get())
        point.load_squares(self.nest.loads)
        plain = [store for store in self.nest.stores if not store.combine]
        values = [point.value(store.value) for store in plain]
        for store in plain:
            point.prepare(store.place)
        for accumulator in accumulators:
            accumulator.take(point)
        stored = []
        for store, value in zip(plain, values, strict=True):
            if store.is_alarm:
                point.raise_alarm(store.place.slot, value)
            elif store.place in self._held:
                self._held[store.place].set(point.vector(store.value))
                masks = kept.masks(store) or itertools.repeat(kept.ALWAYS)
                for dirty, mask in zip(self._dirty.get(store.place, ()), masks, strict=False):
                    dirty.set(self.builder.or_(dirty.get(), point.vector(mask)))
            elif store.skips_zeros and store not in self._latest:
                point.store_unless_zero(store.place, value)
            else:
                stored.append(Write(store.place, value, point.masks(store)))
                if store in self._latest:
                    self._latest[store][1].set(value)
        point.store_all(stored)

    def _reduce(self, outer: Lanes) -> None:
        nest, vector = self.nest, self.plan.axis
        *others, innermost = sorted(nest.reduced, key=lambda axis: (axis == vector, axis))
        is_across_lanes = vector in nest.reduced
        block = _BLOCK_STEPS * (self.plan.width if is_across_lanes else 1)
        is_long = not at_most(dims.product(nest.sizes[axis] for axis in nest.reduced), block)
        totals = []
        for store in self.reductions:
            dtype = store.value.dtype
            if is_long and store.is_rounded_sum:
                dtype = np.promote_types(dtype, np.float64)
            width = self.plan.lanes if is_across_lanes else outer.width
            totals.append(Accumulator(self.frame, store, width, dtype))
        is_search = is_across_lanes and len(totals) == 1 and is_a_search(nest)
        needs_blocks = is_search or any(store.is_rounded_sum for store in self.reductions)
        needs_blocks = needs_blocks and not at_most(nest.sizes[innermost], block)
        with contextlib.ExitStack() as stack:
            for axis in others:
                stack.enter_context(self._steps(axis, self._sections(axis)[0], outer))
            main, *tail = self._sections(innermost) or [_Section(0, 0, self.plan.lanes)]
            if needs_blocks:
                with self.builder.loop(main.start, main.stop, block) as blocks:
                    if is_search:
                        blocks.require(totals[0].is_undecided())
                    stop = self.builder.minimum(blocks.index + block, main.stop)
                    part = replace(main, start=blocks.index, stop=stop)
                    with self._if_it_matters(innermost, part, outer, is_search):
                        self._accumulate(innermost, part, outer, totals)
            for section in tail if needs_blocks else [main, *tail]:
                self._accumulate(innermost, section, outer, totals, section is main and not others)
        point = Evaluator(self.frame, vector, outer)
        for total in totals:
            state = total.folded(outer.width, total.store.value.dtype)
            point.store(total.store.place, total.result(state))
            for store, search in self._found_by.items():
                if search is total.store:
                    point.store(store.place, state[0])

    @contextlib.contextmanager
    def _if_it_matters(
        self, axis: int, block: _Section, outer: Lanes, is_search: bool
    ) -> Iterator[None]:
        """Finding out whether a block has a hit is much quicker than finding where."""
        store = self.reductions[0]
        if not (is_search and store.label):
            yield
            return
        probe = Accumulator(self.frame, replace(store, label=None), block.width, store.value.dtype)
        with self._steps(axis, block, outer) as lanes:
            self._point(lanes, [probe])
        with self.builder.if_then(self.builder.not_(probe.is_undecided()), likely=False):
            yield

    def _accumulate(
        self,
        axis: int,
        section: _Section,
        outer: Lanes,
        totals: Sequence[Accumulator],
        is_first: bool = False,
    ) -> None:
        width = section.width if axis == self.plan.axis else outer.width
        parts = [
            Accumulator(self.frame, store, width, store.value.dtype) for store in self.reductions
        ]
        with self._steps(axis, section, outer) as lanes:
            self._point(lanes, parts)
        for total, part in zip(totals, parts, strict=True):
            total.absorb(part, is_first)
