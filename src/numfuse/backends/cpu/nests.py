"""Emits the loops of a scheduled nest."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from numfuse.backends.cpu.schedule import Schedule, free_axes, schedules
from numfuse.backends.llvm import maths, types
from numfuse.backends.llvm.builder import Builder, Value
from numfuse.backends.llvm.evaluator import Evaluator, Frame, is_product
from numfuse.backends.llvm.vectors import ONE_LANE, Lanes, shuffle
from numfuse.ir import dims
from numfuse.ir.types import BOOL, INDEX, DType
from numfuse.loops.expressions import axis_symbol
from numfuse.loops.program import Nest, Store
from numfuse.ops.reductions import identity
from numfuse.passes.fusion import at_most

_BLOCK_STEPS = 32  # A sum starts afresh this often, so that rounding errors cannot pile up.


def emit_nest(frame: Frame, nest: Nest) -> None:
    for plan in schedules(nest, frame.options.target):
        _Loops(frame, plan).emit()


@dataclass(frozen=True)
class _Section:
    """A stretch of an axis that runs in steps of one width."""

    start: Value | int
    stop: Value | int
    width: int
    is_ragged: bool = False  # Its last step may have idle lanes.


class _Accumulator:
    """A running reduction in vector lanes: the values, and the labels if the store has any."""

    def __init__(self, frame: Frame, store: Store, width: int, dtype: DType) -> None:
        assert store.combine
        self.frame = frame
        self.builder = frame.builder
        self.store = store
        self.combine = store.combine
        self.width = width
        self.dtype = dtype
        initial = [types.constant(identity(store.combine, dtype)[()], dtype, width)]
        initial += [types.constant(0, store.label.dtype, width)] if store.label else []
        self.variables = [self.builder.variable(value) for value in initial]

    def get(self) -> list[Value]:
        return [variable.get() for variable in self.variables]

    def _set(self, state: Sequence[Value]) -> None:
        for variable, value in zip(self.variables, state, strict=True):
            variable.set(value)

    def _apply(self, name: str, dtype: DType, *operands: Value) -> Value:
        return maths.apply(self.builder, self.frame.options.target, name, dtype, operands)

    def _select(self, condition: Value, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        return [maths.select(self.builder, condition, *pair) for pair in zip(a, b, strict=True)]

    def _beats(self, new: Value, old: Value, dtype: DType) -> Value:
        if dtype.kind not in "fc":
            return self._apply("greater" if self.combine == "maximum" else "less", dtype, new, old)
        stays = self._apply(
            "less_equal" if self.combine == "maximum" else "greater_equal", dtype, new, old
        )
        return self._apply(
            "invert", BOOL, self.builder.or_(stays, self._apply("isnan", dtype, old))
        )

    def _combined(self, old: Value, new: Value) -> Value:
        is_extreme = self.combine in ("maximum", "minimum") and self.dtype.char in "fd"
        if not is_extreme or self.frame.options.target.is_arm:
            return self._apply(self.combine, self.dtype, old, new)
        # One instruction, which keeps an old NaN, and a test for a new one that waits on nothing.
        operator = ">" if self.combine == "maximum" else "<"
        extreme = self.builder.select(self.builder.fcmp_ordered(operator, new, old), new, old)
        nan = types.constant(np.nan, self.dtype, types.lane_count(new.type))
        return self.builder.select(self._apply("isnan", self.dtype, new), nan, extreme)

    def take(self, point: Evaluator) -> None:
        """Add the point's value."""
        store, old = self.store, self.get()
        if store.label:
            found = [point.vector(store.value), point.vector(store.label)]
            new = self._select(self._beats(found[0], old[0], self.dtype), found, old)
        elif self.combine == "add" and is_product(store.value) and point.target.has_fma:
            factors = map(point.vector, store.value.operands)
            new = [self._apply("multiply_add", self.dtype, *factors, old[0])]
        else:
            new = [self._combined(old[0], point.vector(store.value))]
        if not point.lanes.is_full:
            new = self._select(point.lanes.mask(self.builder), new, old)
        self._set(new)

    def _joined(self, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        if not self.store.label:
            return [self._combined(a[0], b[0])]
        is_earlier = self.builder.icmp_signed("<", b[1], a[1])
        ties = self.builder.and_(is_earlier, self.builder.not_(self._beats(a[0], b[0], self.dtype)))
        return self._select(self.builder.or_(self._beats(b[0], a[0], self.dtype), ties), b, a)

    def folded(self, width: int, dtype: DType) -> list[Value]:
        """The state, with its lanes combined until `width` are left."""
        state, current = self.get(), self.width
        if self.store.label and width == 1 < current and self.dtype.kind != "c":
            return self._winner(*state)
        while current > width:
            current //= 2
            low, high = (
                [shuffle(self.builder, value, range(start, start + current)) for value in state]
                for start in (0, current)
            )
            state = self._joined(low, high)
        if dtype != self.dtype:
            state = [
                maths.cast(self.builder, self.frame.options.target, state[0], self.dtype, dtype)
            ]
        return state

    def _winner(self, values: Value, labels: Value) -> list[Value]:
        """The extreme lane. Finding its value and then its label is quicker than moving both."""
        assert self.store.label
        builder, kind = self.builder, self.store.label.dtype
        best = _fold(builder, values, self._combined)
        matches = self._apply("equal", self.dtype, values, types.splat(builder, best, self.width))
        if self.dtype.kind == "f":
            matches = builder.or_(matches, self._apply("isnan", self.dtype, values))
        labels = builder.select(
            matches, labels, types.constant(np.iinfo(kind).max, kind, self.width)
        )
        return [best, _fold(builder, labels, functools.partial(self._apply, "minimum", kind))]

    def absorb(self, part: _Accumulator, is_first: bool) -> None:
        state = part.folded(self.width, self.dtype)
        self._set(state if is_first else self._joined(self.get(), state))


def _fold(builder: Builder, vector: Value, join: Callable[[Value, Value], Value]) -> Value:
    while (half := types.lane_count(vector.type) // 2) > 0:
        vector = join(*(shuffle(builder, vector, range(at, at + half)) for at in (0, half)))
    return vector


def _is_rounded_sum(store: Store) -> bool:
    return store.combine == "add" and store.value.dtype.kind in "fc"


class _Loops:
    def __init__(self, frame: Frame, plan: Schedule) -> None:
        self.frame = frame
        self.builder = frame.builder
        self.plan = plan
        self.nest = plan.nest
        self.reductions = [store for store in self.nest.stores if store.combine]

    def emit(self) -> None:
        self._free_loops(free_axes(self.nest), ONE_LANE)

    def _sections(self, axis: int) -> list[_Section]:
        size = self.frame.size(self.nest.sizes[axis])
        if axis != self.plan.axis:
            return [_Section(0, size, 1)]
        width, lanes = self.plan.width, self.plan.lanes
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

    @contextlib.contextmanager
    def _steps(self, axis: int, section: _Section, outer: Lanes) -> Iterator[Lanes]:
        """Loop over a section, and give the lanes that are in force inside it."""
        start, stop, width = section.start, section.stop, section.width
        with contextlib.ExitStack() as stack:
            if isinstance(start, int) and isinstance(stop, int) and 0 < stop - start <= width:
                index, lanes = self.builder.index(start), Lanes(width, stop - start)
            else:
                index = stack.enter_context(self.builder.loop(start, stop, width)).index
                active = self.builder.minimum(stop - index, width) if section.is_ragged else width
                lanes = Lanes(width, active)
            self.frame.symbols[axis_symbol(axis)] = index
            yield lanes if axis == self.plan.axis else outer

    def _free_loops(self, axes: Sequence[int], outer: Lanes) -> None:
        if axes:
            for section in self._sections(axes[0]):
                with self._steps(axes[0], section, outer) as lanes:
                    self._free_loops(axes[1:], lanes)
        elif self.reductions:
            self._reduce(outer)
        else:
            self._point(outer, [])

    def _point(self, lanes: Lanes, accumulators: Sequence[_Accumulator]) -> None:
        point = Evaluator(self.frame, self.plan.axis, lanes)
        point.load_squares(self.nest.loads)
        plain = [store for store in self.nest.stores if not store.combine]
        values = [point.value(store.value) for store in plain]
        for store in plain:
            point.prepare(store.place)
        for accumulator in accumulators:
            accumulator.take(point)
        for store, value in zip(plain, values, strict=True):
            point.store(store.place, value)

    def _reduce(self, outer: Lanes) -> None:
        nest, vector = self.nest, self.plan.axis
        *others, innermost = sorted(nest.reduced, key=lambda axis: (axis == vector, axis))
        is_across_lanes = vector in nest.reduced
        block = _BLOCK_STEPS * (self.plan.width if is_across_lanes else 1)
        is_long = not at_most(dims.product(nest.sizes[axis] for axis in nest.reduced), block)
        totals = []
        for store in self.reductions:
            dtype = store.value.dtype
            if is_long and _is_rounded_sum(store):
                dtype = np.promote_types(dtype, np.float64)
            width = self.plan.lanes if is_across_lanes else outer.width
            totals.append(_Accumulator(self.frame, store, width, dtype))
        needs_blocks = any(map(_is_rounded_sum, self.reductions))
        needs_blocks = needs_blocks and not at_most(nest.sizes[innermost], block)
        with contextlib.ExitStack() as stack:
            for axis in others:
                stack.enter_context(self._steps(axis, self._sections(axis)[0], outer))
            main, *tail = self._sections(innermost) or [_Section(0, 0, self.plan.lanes)]
            if needs_blocks:
                with self.builder.loop(main.start, main.stop, block) as blocks:
                    stop = self.builder.minimum(blocks.index + block, main.stop)
                    self._accumulate(
                        innermost, _Section(blocks.index, stop, main.width), outer, totals
                    )
            for section in tail if needs_blocks else [main, *tail]:
                self._accumulate(innermost, section, outer, totals, section is main and not others)
        point = Evaluator(self.frame, vector, outer)
        for total in totals:
            state = total.folded(outer.width, total.store.value.dtype)
            result = state[-1]
            if label := total.store.label:
                result = maths.cast(self.builder, point.target, result, label.dtype, INDEX)
            point.store(total.store.place, result)

    def _accumulate(
        self,
        axis: int,
        section: _Section,
        outer: Lanes,
        totals: Sequence[_Accumulator],
        is_first: bool = False,
    ) -> None:
        width = section.width if axis == self.plan.axis else outer.width
        parts = [
            _Accumulator(self.frame, store, width, store.value.dtype) for store in self.reductions
        ]
        with self._steps(axis, section, outer) as lanes:
            self._point(lanes, parts)
        for total, part in zip(totals, parts, strict=True):
            total.absorb(part, is_first)
