"""Rows that stay in registers from one nest to the next, so memory is read and written just once.

Each thread has the same elements of the row in every nest, and its own copy of the row's totals.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from numfuse.backends.codegen.llvm import types
from numfuse.backends.codegen.llvm.builder import Value, Variable
from numfuse.backends.codegen.llvm.evaluator import Evaluator
from numfuse.backends.cuda.schedules.reductions import Total, fold, team_for
from numfuse.backends.cuda.schedules.rows import Teams
from numfuse.backends.cuda.schedules.walks import finish_points, load_neighbours, widest
from numfuse.backends.cuda.steps import HostStep, launch
from numfuse.backends.cuda.thread import THREADS, Thread, with_symbols
from numfuse.ir.dims import Dim
from numfuse.ir.shapes import ceiling
from numfuse.loops.ir.expressions import Load, Place, Slot, axes_in, axis_symbol, stride
from numfuse.loops.ir.program import Kernel, Nest

_MOST_HELD_BYTES = 256  # For a thread. That is 64 registers, and leaves room for several blocks.
_MOST_COST = 4096  # All of a thread's elements are in straight-line code.


def _key(place: Place) -> tuple[Slot, Dim]:
    return place.slot, place.offset


def _is_run(place: Place) -> bool:
    return not place.indirections and stride(place.offset, 0) == 1


def _needs_no_exchange(nests: Sequence[Nest]) -> bool:
    """Whether all that is written is an element for each point, or one for the whole row."""
    written = {store.place.slot: store.place.offset for nest in nests for store in nest.stores}
    known: set[Slot] = set()
    for nest in nests:
        own = [place for place in nest.places if place.slot in written]
        if any(place.indirections or place.offset != written[place.slot] for place in own):
            return False
        if any(at.slot in written.keys() - known and not _is_run(at) for at in nest.loads):
            return False
        for store in (store for store in nest.stores if not store.is_alarm):
            is_each = nest.sizes and not store.combine
            if not _is_run(store.place) if is_each else axes_in(store.place.offset):
                return False
            known.add(store.place.slot)
    return True


def _held_bytes(nests: Sequence[Nest]) -> int:
    """The most that is held for one point at any time."""
    wanted: set[tuple[Slot, Dim]] = set()
    most = 0
    for position, nest in reversed(list(enumerate(nests))):
        wanted -= {_key(store.place) for store in nest.stores}
        wanted |= {_key(place) for place in nest.loads if _is_run(place)}
        most = max(most, sum(slot.dtype.itemsize for slot, _ in wanted))
        wanted &= {_key(place) for earlier in nests[:position] for place in earlier.places}
    return most


def held_rows(kernel: Kernel) -> list[HostStep] | None:
    """None unless the rows have one axis, of a static length that fits."""
    teams = Teams(kernel)
    nests = [teams.within(nest) for nest in kernel.nests]
    long = [nest for nest in nests if nest.sizes]
    sizes = [size for shape in {nest.sizes for nest in long} for size in shape]
    if len(sizes) != 1 or not isinstance(length := sizes[0], int) or length < 1:
        return None
    if any(nest.serial for nest in nests) or not _needs_no_exchange(nests):
        return None
    width = math.gcd(length, *(widest(nest, 0) for nest in long))
    steps = length // width
    team = team_for(steps)
    points = -(-steps // team) * width
    cost = sum(nest.cost for nest in long)
    if points * _held_bytes(nests) > _MOST_HELD_BYTES or points * cost > _MOST_COST:
        return None

    def emit(thread: Thread) -> None:
        with teams.each_row(thread, team) as is_active:
            _Row(thread, is_active, team, steps, width).emit(nests, kernel.scratch)

    blocks = ceiling(teams.count, THREADS // team)
    return [launch("held_rows", blocks, emit, [kernel], own=kernel.scratch)]


class _Row:
    """A thread's part of a row of `steps` steps, each of `width` neighbours. It takes turns."""

    def __init__(self, thread: Thread, is_active: Value, team: int, steps: int, width: int) -> None:
        self.thread, self.builder, self.is_active = thread, thread.builder, is_active
        self.team, self.steps, self.width, self.rank = team, steps, width, thread.rank % team
        self.held: dict[tuple[Slot, Dim], list[Variable]] = {}  # For each point, or one for all.

    def emit(self, nests: Sequence[Nest], scratch: Sequence[Slot]) -> None:
        last = {store.place.slot: store for nest in nests for store in nest.stores}
        final = [store for slot, store in last.items() if slot not in scratch]
        for nest in nests:
            kept = [
                store
                for store in nest.stores
                if store.is_alarm or (_is_run(store.place) and any(store is x for x in final))
            ]
            self._fetch(nest)
            self._compute(nest, nest.with_stores(kept))
        with self.builder.if_then(self.builder.and_(self.is_active, self.rank.equals(0))):
            for store in final:
                if not (store.is_alarm or _is_run(store.place)):
                    (variable,) = self.held[_key(store.place)]
                    Evaluator(self.thread.frame).store(store.place, variable.get())

    def _variables(self, place: Place) -> list[Variable]:
        if _key(place) not in self.held:
            count = -(-self.steps // self.team) * self.width if _is_run(place) else 1
            zero = types.constant(0, place.slot.dtype, 1)
            self.held[_key(place)] = [self.builder.variable(zero) for _ in range(count)]
        return self.held[_key(place)]

    def _turns(self, nest: Nest) -> Iterator[dict[int, Evaluator]]:
        """This thread's points in each turn, by their number, in code that runs if they exist."""
        builder, frame = self.builder, self.thread.frame
        whole, rest = divmod(self.steps, self.team)

        def points(turn: int) -> dict[int, Evaluator]:
            first = (self.rank + turn * self.team) * self.width
            frames = (with_symbols(frame, {axis_symbol(0): first + at}) for at in range(self.width))
            return dict(enumerate(map(Evaluator, frames), turn * self.width))

        with builder.if_then(self.is_active, likely=True):
            yield from map(points, range(whole)) if nest.sizes else [{0: Evaluator(frame)}]
            if nest.sizes and rest:
                with builder.if_then(self.rank < rest, likely=True):
                    yield points(whole)

    def _fetch(self, nest: Nest) -> None:
        """Start all the loads of a nest before anything waits for one."""
        fresh = [place for place in nest.loads if _is_run(place) and _key(place) not in self.held]
        rows = list(map(self._variables, fresh))
        for points in self._turns(nest) if fresh else ():
            load_neighbours(list(points.values()), fresh, 0)
            for place, variables in zip(fresh, rows, strict=True):
                for number, point in points.items():
                    variables[number].set(point.value(Load(place)))

    def _compute(self, nest: Nest, to_memory: Nest) -> None:
        stores = {
            store: self._variables(store.place) for store in nest.stores if not store.is_alarm
        }
        totals = [Total(self.thread.frame, store) for store in stores if store.combine]
        apart = [place for place in nest.loads if _key(place) not in self.held]
        for points in self._turns(nest):
            neighbours = list(points.values())
            for number, point in points.items():
                for place in nest.loads:
                    if variables := self.held.get(_key(place)):
                        point.assume_loaded(place, variables[number % len(variables)].get())
            load_neighbours(neighbours, apart, 0)
            for number, point in points.items():
                for total in totals:
                    total.take(point)
                for store, variables in stores.items():
                    if not store.combine:
                        variables[number].set(point.value(store.value))
            finish_points(to_memory, neighbours, is_wide=len(points) > 1)
        if totals:
            fold(self.thread, totals, self.team, for_all=True)
        for total in totals:
            stores[total.store][0].set(total.result(total.get()))
