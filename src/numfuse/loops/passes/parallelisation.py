"""Auto-parallelisation: turns counted loops whose iterations are independent into kernels.

Each loop becomes an axis, which gets vectors and threads. An inner loop that carries scalars, or
that revisits elements, becomes a serial axis, so every element still sees the same operations in
the same order. So

    for i in range(n):
        for j in range(m):
            y[i] += a[i, j]

becomes the nest `for i0 < n, serial i1 < m: y[i0] = add(y[i0], a[i0, i1])`.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Shape
from numfuse.ir.graph import Value, values_in
from numfuse.ir.shapes import LONGEST_UNROLLED, at_most
from numfuse.ir.sizes import follow_inputs
from numfuse.ir.types import BOOL, DType
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Load,
    Place,
    Position,
    Rewriter,
    Slot,
    loads_in,
    negated,
    ordered,
    stride,
)
from numfuse.loops.ir.program import (
    Block,
    Branch,
    Callback,
    Kernel,
    Nest,
    Program,
    Repeat,
    Reserve,
    Step,
    Store,
    is_scalar_code,
    nests_of,
    places_of,
    private_slots,
    program_users,
    walk,
)
from numfuse.loops.passes.alarms import with_checks
from numfuse.loops.passes.dependence import is_independent
from numfuse.loops.passes.rewriting import attempt, require, rewrite_steps
from numfuse.loops.passes.straight_line import StraightLine
from numfuse.ops.elementwise import Elementwise

_FEW_ITERATIONS = 7  # These run faster as scalars, which can stay in registers.
_MOST_NESTS = 16
_LARGEST_SCRATCH = 1 << 16  # Elements, for one iteration.
# Ctrl-C waits for a kernel, so longer loops stay loops, around kernels.
_MOST_WORK = 1 << 32
_MOST_UNKNOWN_SIZES = 2
_DEPENDENT = "its iterations may depend on each other"
_RAGGED = "a size changes between iterations"


def parallelise(program: Program) -> Program:
    users = program_users(program)

    def as_kernel(loop: Repeat) -> list[Step]:
        require(not loop.carried, "it carries scalars from one iteration to the next")
        require(not at_most(loop.count, _FEW_ITERATIONS), "it is short")
        return _unless_short(loop, _Paralleliser(loop, users).steps())

    return rewrite_steps(program, lambda step, _: attempt("parallelisation", step, as_kernel))


def _unless_short(loop: Repeat, parallel: list[Step]) -> list[Step]:
    """Keep a loop over elements too, for when it turns out to have few iterations."""
    if isinstance(loop.count, int) or any(
        isinstance(step, Kernel | Repeat) and not is_scalar_code(step) for step in walk(loop.body)
    ):
        return parallel
    operands = Position(loop.count), Position(_FEW_ITERATIONS)
    is_short = Apply(Elementwise("less_equal"), operands, BOOL)
    return [Branch(is_short, (Block([loop]), Block(parallel)))]


def _has_one_size(slot: Slot, loop: Repeat) -> bool:
    """Whether a temporary of run-time size is always used whole, in a size that the call fixes."""
    steps = list(walk(loop.body))
    shapes = [step.shape for step in steps if isinstance(step, Reserve) and step.slot is slot]
    shapes += [place.shape for step in steps for place in places_of(step) if place.slot is slot]
    return len(sizes := set(map(dims.product, shapes))) == 1 and follow_inputs(sizes)


def _is_about_floats(condition: Expression) -> bool:
    """Whether no index can rely on this condition, so that work may go on where it fails."""
    tests = (
        node for node in ordered([condition]) if isinstance(node, Apply) and node.dtype == BOOL
    )
    return all(node.operands[-1].dtype.kind in "bfc" for node in tests)


class _Paralleliser(StraightLine):
    """Runs a loop's steps symbolically. The scalar code between inner loops makes one nest."""

    def __init__(self, loop: Repeat, users: Counter[Slot]) -> None:
        super().__init__()
        self._loop = loop
        self._users = users
        self._nests: list[Nest] = []
        self._sizes: Shape = ()  # Of the loops that are open.
        self._indexes: Shape = ()
        self._serial: set[int] = set()  # The axes that are serial in some nest.
        self._carried: list[Expression] = []  # Loads of what the innermost loop carries.
        self._scratch: dict[Slot, int] = {}  # How many leading axes each has for the loops.
        self._widened: dict[Slot, Place] = {}  # The scratch that stands for a loop's own slot.
        self._alarms: dict[Place, Callback] = {}
        nests = (nest for step in walk(loop.body) for nest in nests_of(step))
        self._changing = {store.place.slot for nest in nests for store in nest.stores}

    def steps(self) -> list[Step]:
        """The kernel, and what raises the errors of the loop's checks."""
        kernel, private = self._kernel(), self._widened
        return with_checks(self._loop, kernel, self._alarms, private) if self._alarms else [kernel]

    def _kernel(self) -> Kernel:
        self._repeat(self._loop)
        nests = self._nests
        require(0 not in self._serial, _DEPENDENT)
        require(0 < len(nests) <= _MOST_NESTS, "it makes no nest, or too many")
        places = [place for nest in nests for place in nest.places if place.slot in self._scratch]
        depth = int(len(nests) > 1 or bool(places))
        for nest in nests:
            known = [size for size in nest.sizes if isinstance(size, int)]
            require(math.prod(known) * nest.cost <= _MOST_WORK, "Ctrl-C would wait too long")
            require(len(nest.sizes) - len(known) <= _MOST_UNKNOWN_SIZES, "Ctrl-C might wait")
        for place in places:
            known = [size for size in place.shape[1:] if isinstance(size, int)]
            require(math.prod(known) <= _LARGEST_SCRATCH, "its temporaries are large")
        scratch = tuple(dict.fromkeys(place.slot for place in places))
        return Kernel(tuple(nests), depth, scratch, self._loop.origin)

    def _rewriter(self, axes: int = 0) -> Rewriter:
        shifted = [dims.axis(len(self._sizes) + axis) for axis in range(axes)]
        return Rewriter(shifted, self._widen, self._forward, self._scalars)

    def _widen(self, place: Place) -> Place:
        require(self._scalars.keys().isdisjoint(values_in(place.shape)), _RAGGED)
        if row := self._widened.get(place.slot):
            return Place(row.slot, row.shape + place.shape, row.index + place.index)
        return place

    def _new_scratch(self, dtype: DType) -> Place:
        """An element for each iteration of the open loops."""
        slot = Slot(dtype, None)
        self._scratch[slot] = len(self._sizes)
        return Place(slot, self._sizes, tuple(map(dims.axis, range(len(self._sizes)))))

    def _flush(self) -> None:
        """End the nest in progress, and save the scalars that later nests could not recompute."""
        for value, expression in self._scalars.items():
            if any(place.slot in self._changing for place in loads_in([expression])):
                place = self._new_scratch(expression.dtype)
                self._pending[place], self._scalars[value] = expression, Load(place)
        stores = tuple(
            Store(place, value, is_alarm=place in self._alarms, origin=self._origins.get(place))
            for place, value in self._pending.items()
        )
        self._nests += [Nest(self._sizes, stores)] if stores else []
        self._pending = {}

    def _fixed(self, sizes: Shape) -> Shape:
        """Sizes, which must be the same in every iteration."""
        found = tuple(map(self._rewriter().dim, sizes))
        inner = (symbol for size in found for symbol in dims.symbols(size))
        require(all(isinstance(symbol, Value) for symbol in inner), _RAGGED)
        return found

    def _step(self, step: Step) -> None:
        match step:
            case Kernel(nests) if not is_scalar_code(step):
                self._flush()
                self._nests += map(self._nested, nests)
            case Repeat():
                self._repeat(step)
            case Reserve(slot) if slot in self._widened:
                pass  # Scratch has room already.
            case Callback(fallback=Block()):
                pass  # Its guards follow.
            case Callback(unless=Expression() as holds):
                holds, alarm = self._rewriter().expression(holds), Place(Slot(BOOL, 1), (), ())
                require(_is_about_floats(holds), "an index may rely on one of its checks")
                self._alarms[alarm], self._pending[alarm] = step, negated(holds)
            case _:
                super()._step(step)

    def _nested(self, nest: Nest) -> Nest:
        stores = nest.rewritten(self._rewriter(len(nest.sizes))).stores
        reduced, serial = (
            frozenset(axis + len(self._sizes) for axis in axes)
            for axes in (nest.reduced, nest.serial)
        )
        return Nest(self._sizes + self._fixed(nest.sizes), stores, reduced, serial)

    def _repeat(self, loop: Repeat) -> None:
        require(loop.runs_through, "it, or a loop in it, may end early")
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
        for slot in private_slots(loop, self._users):
            require(slot.size is not None or _has_one_size(slot, loop), _RAGGED)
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
                kept.append(nest.keeping(stores))
                unread.difference_update(place.slot for place in kept[-1].loads)
        return kept[::-1]

    def _in_order(self, nests: list[Nest]) -> list[Nest]:
        """The nests of the loop that has just been closed, with its axis serial if it has to be."""
        axis, alarms = len(self._sizes), {place.slot for place in self._alarms}
        if is_independent(nests, axis, axis, self._own_scratch() | alarms):
            return nests
        require(len(nests) == 1 and not nests[0].reduced, _DEPENDENT)
        (nest,) = nests
        free = (inner for inner in range(axis + 1, len(nest.sizes)) if inner not in nest.serial)
        require(all(is_independent(nests, inner, axis, alarms) for inner in free), _DEPENDENT)
        # A loop that runs through no array has no bound on its length.
        is_bounded = any(stride(place.offset, axis) for place in nest.places)
        require(is_bounded or isinstance(nest.sizes[axis], int), "Ctrl-C might wait")
        self._serial.add(axis)
        return [dataclasses.replace(nest, serial=nest.serial | {axis})]
