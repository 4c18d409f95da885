"""Emits a `SideBySide` loop: its body once, with a vector for each varying scalar.

    if r < h:                 mask = r < h
        rho[j] += w           if any(mask): store(rho[j : j + 8] + w, where=mask)

Lanes past the loop's count are *idle*. They and those that a mask turns off compute like the
others, but touch no memory that is not known to be there, and store nothing that is ever read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from llvmlite import ir

from numfuse.backends.codegen.accumulators import Accumulator
from numfuse.backends.codegen.llvm import maths, types
from numfuse.backends.codegen.llvm.builder import I8, Builder, Value, Variable
from numfuse.backends.codegen.llvm.evaluator import Environment, Evaluator
from numfuse.backends.codegen.llvm.vectors import (
    ONE_LANE,
    Access,
    Lanes,
    element_pointer,
    integers,
    shuffle,
)
from numfuse.ir import dims, graph
from numfuse.ir.dims import Dim
from numfuse.loops.ir import kept
from numfuse.loops.ir.expressions import (
    Expression,
    Place,
    Position,
    Slot,
    axis_symbol,
    dtype_of,
    symbols_in,
)
from numfuse.loops.ir.lanes import SideBySide
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Kernel,
    Nest,
    Repeat,
    Store,
    Swap,
    is_scalar_code,
    nests_of,
    places_of,
    walk,
)
from numfuse.loops.passes.dependence import defined_in, is_inside
from numfuse.loops.passes.lanes.costs import operations
from numfuse.loops.passes.lanes.fission import stores_in

_MOST_STACK_BYTES = 1 << 14
_CHEAP_SIDE = 24  # In additions. Doing this for nothing costs less than a mispredicted branch.


@dataclass(frozen=True)
class _Masked(Lanes):
    """Lanes of which any may be in use: `active` is their mask."""

    def mask(self, builder: Builder, repeat: int = 1) -> Value:
        if repeat == 1:
            return self.active
        return shuffle(builder, self.active, (at // repeat for at in range(self.width * repeat)))


class _Point(Evaluator):
    def __init__(self, group: _Group) -> None:
        super().__init__(group.frame, None, group.everywhere)
        self._group = group

    def _load(self, place: Place) -> Value:
        return self._group.load(self, place)


def emit_side_by_side(frame: Environment, loop: SideBySide, poll: Callable[[int], None]) -> None:
    """`poll` is called in each iteration of an inner loop that Ctrl-C may stop, with its work."""
    _Group(frame, loop, poll).emit()


class _Group:
    def __init__(self, frame: Environment, loop: SideBySide, poll: Callable[[int], None]) -> None:
        builder = self.builder = frame.builder
        self.loop, self.width, self._poll = loop, loop.width, poll
        self.everywhere = Lanes(loop.width, loop.width)
        self._counted = Lanes(loop.width, frame.size(loop.count))
        self._mask: Value | None = None  # The lanes that take the divergent path in progress.
        self._pointers: dict[Slot, Variable] = {}
        room = _MOST_STACK_BYTES
        for slot in sorted(loop.private, key=lambda slot: slot.nbytes):
            # On the stack LLVM sees that nothing else reaches it, and may keep it in registers.
            room -= slot.nbytes
            fits = slot.size is not None and room >= 0
            start = builder.stack(I8, max(slot.nbytes, 1), 64) if fits else frame.pointer(slot)
            self._pointers[slot] = builder.variable(start)

        def pointer(slot: Slot) -> Value:
            return self._pointers[slot].get() if slot in self._pointers else frame.pointer(slot)

        self.frame = replace(frame, pointer=pointer)
        # Idle lanes must leave alone what an earlier run of the loop has accumulated there.
        loads = (at for step in walk(loop.body) for nest in nests_of(step) for at in nest.loads)
        self._totals = {place.slot for place in loads}.intersection(loop.padded)
        self._end = builder.append_basic_block("joined")
        # The bounds of any other scalar hold only in the lanes that are meant to compute it.
        inner = (step for step in walk(loop.body) if isinstance(step, Repeat))
        steady = {step.index for step in inner if not loop.divergence.is_divergent(step)}
        self._doubtful = defined_in(loop) - steady - {loop.index}

    def emit(self) -> None:
        self.frame.symbols[self.loop.index] = integers(range(self.width))
        self._block(self.loop.body)
        self.builder.branch(self._end)
        self.builder.position_at_end(self._end)

    def _in_use(self, *conditions: Value) -> Value:
        """The lanes that are meant to run this code, and in which the conditions hold."""
        mask = self._counted.mask(self.builder) if self._mask is None else self._mask
        for condition in conditions:
            mask = self.builder.and_(mask, condition)
        return mask

    def _any(self, mask: Value) -> Value:
        bits = self.builder.bitcast(mask, ir.IntType(self.width))
        return self.builder.icmp_unsigned("!=", bits, bits.type(0))

    @contextlib.contextmanager
    def _under(self, mask: Value | None) -> Iterator[None]:
        outer, self._mask = self._mask, mask
        yield
        self._mask = outer

    def _stride(self, place: Place) -> Dim | None:
        """How far apart the lanes' elements are, if evenly."""
        lane, divergence = self.loop.index, self.loop.divergence
        others = set(symbols_in([Position(place.offset)])) - {lane}
        computed = (symbol.expression for symbol in place.indirections)
        if not divergence.varying.isdisjoint(others) or divergence.varies(*computed):
            return None
        return dims.coefficient(place.offset, lane)

    def _address(self, point: Evaluator, place: Place, is_first: bool) -> Value:
        """That of the first lane's element, or of each lane's."""
        offset = place.offset
        if is_first:
            offset = dims.substitute(offset, {self.loop.index: 0}.get)  # type: ignore[arg-type]
        position = point.dim(offset) if is_first else point.vector(Position(offset))
        base = self.frame.pointer(place.slot)
        return element_pointer(self.builder, base, position, place.slot.dtype, is_inside=False)

    def _access(self, place: Place, lanes: Lanes) -> Access:
        return Access(self.builder, place.slot.dtype, lanes)

    def _has_all_lanes(self, place: Place) -> bool:
        return place.slot in self._pointers or place.slot in self.loop.padded

    def load(self, point: Evaluator, place: Place) -> Value:
        step = self._stride(place)
        if step == 0:
            return self._access(place, ONE_LANE).load(self._address(point, place, True), 0)
        if step == 1 and self._has_all_lanes(place):
            return self._access(place, self.everywhere).load(self._address(point, place, True), 1)
        if step is not None and (self._mask is None or is_inside(place, self._doubtful)):
            first, spacing = self._address(point, place, True), self.frame.size(step)
            access = self._access(place, self._counted)
            load = access.load if isinstance(step, int) else access.load_apart
            return load(first, spacing)
        access = self._access(place, _Masked(self.width, self._in_use()))
        if step == 1:
            return access.load(self._address(point, place, True), 1)
        return access.gather(self._address(point, place, False))

    def _store(
        self, point: Evaluator, place: Place, value: Value, masks: Sequence[Value | None] | None
    ) -> None:
        step = self._stride(place)
        if step == 1 and self._has_all_lanes(place) and not masks:
            access, first = self._access(place, self.everywhere), self._address(point, place, True)
            if self._mask is not None or (place.slot in self._totals and not self._counted.is_full):
                value = maths.select(self.builder, self._in_use(), value, access.load(first, 1))
            access.store(value, first, 1)
        elif step is not None and self._mask is None and not masks:
            first = self._address(point, place, True)
            self._access(place, self._counted).store(value, first, self.frame.size(step))
        else:
            parts = 2 if place.slot.dtype.kind == "c" else 1
            chosen = [mask and self._in_use(mask) for mask in masks or ()]
            address = self._address(point, place, step == 1)
            self._access(place, self.everywhere).store_where(
                value, address, 1 if step == 1 else None, chosen or [self._in_use()] * parts
            )

    def _value(self, name: graph.Value, expression: Expression) -> Value:
        point = _Point(self)
        is_varying = name in self.loop.divergence.varying
        return point.vector(expression) if is_varying else point.value(expression)

    def _variable(self, name: graph.Value) -> Variable:
        width = self.width if name in self.loop.divergence.varying else 1
        return self.builder.variable(types.constant(0, dtype_of(name), width))

    def _update(self, variable: Variable, value: Value, mask: Value | None) -> None:
        if mask is not None:
            value = maths.select(self.builder, mask, value, variable.get())
        variable.set(value)

    def _block(self, block: Block) -> None:
        for step in block.steps:
            match step:
                case Assign(value, expression):
                    self.frame.symbols[value] = self._value(value, expression)
                case Kernel(nests):
                    for nest in nests:
                        self._nest(nest)
                case Swap(first, second):
                    one, other = self._pointers[first], self._pointers[second]
                    old = one.get()
                    one.set(other.get())
                    other.set(old)
                case Branch():
                    self._branch(step)
                case Repeat():
                    self._repeat(step)

    @contextlib.contextmanager
    def _points(self, nest: Nest, axes: Sequence[int]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for axis in axes:
                loop = stack.enter_context(self.builder.loop(0, self.frame.size(nest.sizes[axis])))
                self.frame.symbols[axis_symbol(axis)] = loop.index
            yield

    def _nest(self, nest: Nest) -> None:
        with self._points(nest, [at for at in range(len(nest.sizes)) if at not in nest.reduced]):
            totals = [
                Accumulator(self.frame, store, self.width, store.value.dtype)
                for store in nest.stores
                if store.combine
            ]
            with self._points(nest, sorted(nest.reduced)):
                point = _Point(self)
                for total in totals:
                    total.take(point)
                self._stores(point, [store for store in nest.stores if not store.combine])
            for total in totals:
                self._store(_Point(self), total.store.place, total.result(total.get()), None)

    def _stores(self, point: Evaluator, stores: Sequence[Store]) -> None:
        values = [(point.vector(store.value), point.masks(store)) for store in stores]
        for store in stores:
            point.prepare(store.place)
        for store, (value, masks) in zip(stores, values, strict=True):
            if not store.is_alarm:
                self._store(point, store.place, value, masks)
                continue
            with self.builder.if_then(self._any(self._in_use(value)), likely=False):
                Evaluator(self.frame).store(store.place, point.value(kept.ALWAYS))
                self.builder.branch(self._end)

    def _is_harmless(self, side: Block) -> bool:
        """Whether a side is cheap, and may run though no lane takes it."""
        steps = list(walk(side))
        if not all(is_scalar_code(step) or isinstance(step, Branch) for step in steps):
            return False
        places = (place for step in steps for place in places_of(step))
        is_safe = all(
            is_inside(place, self._doubtful)
            or (self._has_all_lanes(place) and len(place.index) == 1)
            for place in places
        )
        return is_safe and sum(map(operations, steps)) <= _CHEAP_SIDE

    def _branch(self, branch: Branch) -> None:
        builder, results = self.builder, list(map(self._variable, branch.results))

        def run(side: Block, mask: Value | None) -> None:
            self._block(side)
            for name, result, source in zip(branch.results, results, side.scalars, strict=True):
                self._update(result, self._value(name, source), mask)

        if not self.loop.divergence.is_divergent(branch):
            with builder.if_else(_Point(self).value(branch.condition)) as paths:
                for path, side in zip(paths, branch.sides, strict=True):
                    with path:
                        run(side, None)
        else:
            holds = _Point(self).vector(branch.condition)
            masks = self._in_use(holds), self._in_use(builder.not_(holds))
            for mask, side in zip(masks, branch.sides, strict=True):
                with self._under(mask), contextlib.ExitStack() as stack:
                    if not self._is_harmless(side):
                        stack.enter_context(builder.if_then(self._any(mask)))
                    run(side, mask)
        for name, result in zip(branch.results, results, strict=True):
            self.frame.symbols[name] = result.get()

    def _heed_alarms(self) -> None:
        """Stop if an earlier iteration has failed, on any thread, since this one may never end."""
        builder, stores = self.builder, stores_in(walk(self.loop.body))
        for slot in dict.fromkeys(store.place.slot for store in stores if store.is_alarm):
            flag = builder.load_atomic(self.frame.pointer(slot), "monotonic", 1, typ=I8)
            with builder.if_then(builder.icmp_unsigned("!=", flag, I8(0)), likely=False):
                builder.branch(self._end)

    def _repeat(self, loop: Repeat) -> None:
        builder, symbols = self.builder, self.frame.symbols
        is_divergent = self.loop.divergence.is_divergent(loop)

        def control(expression: Expression) -> Value:
            return (
                _Point(self).vector(expression) if is_divergent else _Point(self).value(expression)
            )

        count, results = control(Position(loop.count)), list(map(self._variable, loop.results))
        for name, result, source in zip(loop.results, results, loop.initial[1:], strict=True):
            result.set(self._value(name, source))
        proceed = control(loop.initial[0])
        proceed = self._in_use(proceed) if is_divergent else proceed
        state = list(map(self._value, loop.carried, loop.initial[1:]))
        with builder.while_loop([0, proceed, *state]) as trips:
            index, proceed, *state = trips.values
            position = types.splat(builder, index, self.width if is_divergent else 1)
            proceed = builder.and_(proceed, builder.icmp_signed("<", position, count))
            trips.require(self._any(proceed) if is_divergent else proceed)
            symbols.update(zip((loop.index, *loop.carried), (index, *state), strict=True))
            if not loop.runs_through:
                self._heed_alarms()
            if not loop.is_indivisible:
                self._poll(sum(map(operations, walk(loop.body))))
            with self._under(proceed if is_divergent else self._mask):
                self._block(loop.body)
                again, *following = loop.body.scalars
                state = list(map(self._value, loop.carried, following))
                for name, result, source in zip(loop.results, results, following, strict=True):
                    self._update(
                        result, self._value(name, source), proceed if is_divergent else None
                    )
                trips.carry(index + 1, builder.and_(proceed, control(again)), *state)
        symbols.update(zip(loop.results, (result.get() for result in results), strict=True))
