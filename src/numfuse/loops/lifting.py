"""Turns counted loops whose iterations are independent into kernels, which get vectors and threads.

Each loop becomes an axis. An inner loop that carries scalars, or that revisits elements, becomes a
serial axis, so every element still sees the same operations in the same order.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Shape, Symbol
from numfuse.ir.graph import Value, values_in
from numfuse.ir.types import DType
from numfuse.loops.dependence import are_distinct, is_independent, is_inside
from numfuse.loops.expressions import (
    Apply,
    Expression,
    Load,
    Place,
    Position,
    Rewriter,
    Slot,
    ordered,
    stride,
)
from numfuse.loops.program import (
    Assign,
    Block,
    Branch,
    Kernel,
    Nest,
    Program,
    Repeat,
    Step,
    Store,
    blocks_of,
    is_scalar_code,
    nests_of,
    slot_users,
    walk,
)
from numfuse.ops.elementwise import Select
from numfuse.passes.fusion import LONGEST_UNROLLED, at_most

_FEW_ITERATIONS = 7  # These run faster as scalars, which can stay in registers.
_MOST_STEPS = 300
_MOST_NESTS = 16
_LARGEST_SCRATCH = 1 << 16  # Elements, for one iteration.
# Ctrl-C waits for a kernel, so longer loops stay loops, around kernels.
_MOST_WORK = 1 << 32
_MOST_UNKNOWN_SIZES = 2


def lift(program: Program) -> None:
    users = slot_users(program.body)
    users.update(delivery.slot for delivery in program.deliveries)
    _lift_block(program.body, users)


def _lift_block(block: Block, users: Counter[Slot]) -> None:
    for position, step in enumerate(block.steps):
        if isinstance(step, Repeat) and _is_candidate(step):
            try:
                block.steps[position] = _Lifter(step, users).kernel()
                continue
            except _Unliftable:
                pass
        for inner in blocks_of(step):
            _lift_block(inner, users)


def _is_candidate(loop: Repeat) -> bool:
    is_plain = all(isinstance(step, Assign | Kernel | Branch | Repeat) for step in walk(loop.body))
    return is_plain and not loop.carried and not at_most(loop.count, _FEW_ITERATIONS)


class _Unliftable(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Unliftable


def _loads(expressions: Iterable[Expression]) -> list[Place]:
    return [node.place for node in ordered(expressions) if isinstance(node, Load)]


def _choose(condition: Expression, if_true: Expression, if_false: Expression) -> Expression:
    return Apply(Select(), (condition, if_true, if_false), if_true.dtype)


class _Lifter:
    """Runs a loop's steps symbolically. The scalar code between inner loops makes one nest."""

    def __init__(self, loop: Repeat, users: Counter[Slot]) -> None:
        self._loop = loop
        self._users = users
        self._steps = 0
        self._nests: list[Nest] = []
        self._sizes: Shape = ()  # Of the loops that are open.
        self._indexes: Shape = ()
        self._serial: set[int] = set()  # The axes that are serial in some nest.
        self._scalars: dict[Symbol, Expression] = {}
        self._pending: dict[Place, Expression] = {}  # The stores of the nest in progress.
        self._carried: list[Expression] = []  # Loads of what the innermost loop carries.
        self._scratch: dict[Slot, int] = {}  # How many leading axes each has for the loops.
        self._widened: dict[Slot, Place] = {}  # The scratch that stands for a loop's own slot.
        nests = (nest for step in walk(loop.body) for nest in nests_of(step))
        self._changing = {store.place.slot for nest in nests for store in nest.stores}

    def kernel(self) -> Kernel:
        self._repeat(self._loop)
        nests = self._nests
        _require(0 < len(nests) <= _MOST_NESTS and 0 not in self._serial)
        places = [place for nest in nests for place in nest.places if place.slot in self._scratch]
        depth = int(len(nests) > 1 or bool(places))
        for nest in nests:
            known = [size for size in nest.sizes if isinstance(size, int)]
            _require(math.prod(known) * nest.cost <= _MOST_WORK)
            _require(len(nest.sizes) - len(known) <= _MOST_UNKNOWN_SIZES)
        for place in places:
            known = [size for size in place.shape[1:] if isinstance(size, int)]
            _require(math.prod(known) <= _LARGEST_SCRATCH)
        return Kernel(tuple(nests), depth, tuple(dict.fromkeys(place.slot for place in places)))

    def _rewriter(self, axes: int = 0) -> Rewriter:
        shifted = [dims.axis(len(self._sizes) + axis) for axis in range(axes)]
        return Rewriter(shifted, self._widen, self._forward, self._scalars)

    def _widen(self, place: Place) -> Place:
        _require(self._scalars.keys().isdisjoint(values_in(place.shape)))
        if row := self._widened.get(place.slot):
            return Place(row.slot, row.shape + place.shape, row.index + place.index)
        return place

    def _forward(self, place: Place) -> Expression | None:
        """What the nest in progress has stored here. Nothing else that it stores may be here."""
        others = (other for other in self._pending if other.slot is place.slot and other != place)
        _require(all(are_distinct(other, place) for other in others))
        return self._pending.get(place)

    def _store(self, place: Place, value: Expression) -> None:
        if self._forward(place) or not (isinstance(value, Load) and value.place == place):
            self._pending[place] = value

    def _new_scratch(self, dtype: DType) -> Place:
        """An element for each iteration of the open loops."""
        slot = Slot(dtype, None)
        self._scratch[slot] = len(self._sizes)
        return Place(slot, self._sizes, tuple(map(dims.axis, range(len(self._sizes)))))

    def _flush(self) -> None:
        """End the nest in progress, and save the scalars that later nests could not recompute."""
        for value, expression in self._scalars.items():
            if any(place.slot in self._changing for place in _loads([expression])):
                place = self._new_scratch(expression.dtype)
                self._pending[place], self._scalars[value] = expression, Load(place)
        stores = tuple(Store(place, value) for place, value in self._pending.items())
        self._nests += [Nest(self._sizes, stores)] if stores else []
        self._pending = {}

    def _fixed(self, sizes: Shape) -> Shape:
        """Sizes, which must be the same in every iteration."""
        found = tuple(map(self._rewriter().dim, sizes))
        inner = (symbol for size in found for symbol in dims.symbols(size))
        _require(all(isinstance(symbol, Value) for symbol in inner))
        return found

    def _block(self, block: Block) -> list[Expression]:
        for step in block.steps:
            self._steps += 1
            _require(self._steps <= _MOST_STEPS)
            self._step(step)
        return list(map(self._rewriter().expression, block.scalars))

    def _step(self, step: Step) -> None:
        match step:
            case Assign(value, expression):
                self._scalars[value] = self._rewriter().expression(expression)
            case Kernel((nest,)) if not nest.sizes:
                for store in nest.rewritten(self._rewriter()).stores:
                    self._store(store.place, store.value)
            case Kernel(nests):
                self._flush()
                self._nests += map(self._nested, nests)
            case Branch():
                self._branch(step)
            case Repeat():
                self._repeat(step)

    def _nested(self, nest: Nest) -> Nest:
        stores = nest.rewritten(self._rewriter(len(nest.sizes))).stores
        reduced, serial = (
            frozenset(axis + len(self._sizes) for axis in axes)
            for axes in (nest.reduced, nest.serial)
        )
        return Nest(self._sizes + self._fixed(nest.sizes), stores, reduced, serial)

    def _branch(self, branch: Branch) -> None:
        """Do the work of both sides, and choose between the results."""
        condition, before = self._rewriter().expression(branch.condition), self._pending
        outcomes, written = [], []
        for side in branch.sides:
            _require(_can_speculate(side))
            self._pending = dict(before)
            outcomes.append(self._block(side))
            written.append(self._pending)
        self._pending = dict(before)
        for place in written[0] | written[1]:
            if_true, if_false = (side.get(place) or Load(place) for side in written)
            if if_true is not if_false:
                self._store(place, _choose(condition, if_true, if_false))
        for result, *pair in zip(branch.results, *outcomes, strict=True):
            self._scalars[result] = _choose(condition, *pair)

    def _repeat(self, loop: Repeat) -> None:
        _require(loop.runs_through)
        (count,) = self._fixed((dims.maximum(loop.count, 0),))
        state = list(map(self._rewriter().expression, loop.initial[1:]))
        if isinstance(count, int) and count <= LONGEST_UNROLLED:
            for index in range(count):
                self._scalars[loop.index] = Position(index)
                self._scalars.update(zip(loop.carried, state, strict=True))
                state = self._block(loop.body)[1:]
        else:
            places = self._accumulators(state)
            self._flush()
            first = len(self._nests)
            self._as_axis(loop, count, places)
            self._nests[first:] = self._in_order(self._without_dead_stores(self._nests[first:]))
            state = list(map(Load, places))
        self._scalars.update(zip(loop.results, state, strict=True))

    def _accumulators(self, initial: Sequence[Expression]) -> list[Place]:
        """Where a loop's scalars live. Those that the loop around it carries stay in place."""
        places: list[Place] = []
        for value in initial:
            if isinstance(value, Load) and value in self._carried and value.place not in places:
                places.append(value.place)
                continue
            places.append(self._new_scratch(value.dtype))
            self._changing.add(places[-1].slot)
            self._store(places[-1], value)
        return places

    def _as_axis(self, loop: Repeat, count: dims.Dim, places: Sequence[Place]) -> None:
        outer = self._sizes, self._indexes, self._scalars, self._carried
        self._scalars = self._scalars | {loop.index: Position(dims.axis(len(self._sizes)))}
        self._sizes, self._indexes = (*self._sizes, count), (*self._indexes, loop.index.dim)
        self._carried = list(map(Load, places))
        self._scalars.update(zip(loop.carried, self._carried, strict=True))
        for slot, users in slot_users(loop.body).items():
            if users == self._users[slot] and slot.writable and slot.home is None:
                _require(slot.size is not None)
                row = dataclasses.replace(self._new_scratch(slot.dtype), index=self._indexes)
                self._widened[slot] = row
                self._changing.add(row.slot)
        for place, value in zip(places, self._block(loop.body)[1:], strict=True):
            self._store(place, value)
        self._scalars = {}
        self._flush()
        self._sizes, self._indexes, self._scalars, self._carried = outer

    def _own_scratch(self) -> set[Slot]:
        """The scratch that has an axis for the loop that has just been closed."""
        return {slot for slot, axes in self._scratch.items() if axes > len(self._sizes)}

    def _without_dead_stores(self, nests: Sequence[Nest]) -> list[Nest]:
        unread, kept = self._own_scratch(), []
        for nest in reversed(nests):
            if nest.serial:
                unread.difference_update(place.slot for place in nest.loads)
            stores = [store for store in nest.stores if store.place.slot not in unread]
            if stores:
                reduced = nest.reduced if any(store.combine for store in stores) else frozenset()
                kept.append(Nest(nest.sizes, tuple(stores), reduced, nest.serial))
                unread.difference_update(place.slot for place in kept[-1].loads)
        return kept[::-1]

    def _in_order(self, nests: list[Nest]) -> list[Nest]:
        """The nests of the loop that has just been closed, with its axis serial if it has to be."""
        axis = len(self._sizes)
        if is_independent(nests, axis, axis, self._own_scratch()):
            return nests
        _require(len(nests) == 1 and not nests[0].reduced)
        (nest,) = nests
        free = (inner for inner in range(axis + 1, len(nest.sizes)) if inner not in nest.serial)
        _require(all(is_independent(nests, inner, axis, ()) for inner in free))
        # A loop that runs through no array has no bound on its length.
        is_bounded = any(stride(place.offset, axis) for place in nest.places)
        _require(is_bounded or isinstance(nest.sizes[axis], int))
        self._serial.add(axis)
        return [dataclasses.replace(nest, serial=nest.serial | {axis})]


def _can_speculate(side: Block) -> bool:
    """Whether a branch's side is scalar code that touches only what is there even if not taken."""
    steps = list(walk(side))
    if not all(is_scalar_code(step) or isinstance(step, Branch) for step in steps):
        return False
    assigns = [step for step in steps if isinstance(step, Assign)]
    defined: set[Symbol] = {step.value for step in assigns}
    defined.update(value for step in steps if isinstance(step, Branch) for value in step.results)
    places = _loads(step.expression for step in assigns)
    places += [place for step in steps for nest in nests_of(step) for place in nest.places]
    return all(is_inside(place, defined) for place in places)
