"""Transposes an array for the duration of a loop, so that the lanes inside find it contiguous.

A loop over pairs reads `x[j, 0]` for sixteen `j` at once, and adds to `force[j, 0]`. Those elements
lie three apart. In copies of shape `[3, n]` they are one vector. The copy of an array that the loop
changes is written back when the loop ends, and also wherever the call can end inside it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.graph import values_in
from numfuse.ir.shapes import domain, static_size
from numfuse.ir.sizes import guess
from numfuse.loops.ir.expressions import Load, Place, Rewriter, Slot
from numfuse.loops.ir.kept import changes
from numfuse.loops.ir.lanes import SideBySide
from numfuse.loops.ir.program import (
    Assign,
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
    Tiles,
    blocks_of,
    exit_of,
    places_of,
    slots_of,
    walk,
    walk_with_cold,
)
from numfuse.loops.passes.copying import Copier
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.lanes.costs import trips
from numfuse.loops.passes.lanes.fission import changed_slots

_FEWEST_USES = 8  # Of each element.


def transpose_short_rows(program: Program) -> Program:
    """Inner loops come first, since less else there can object to the new order."""

    def visit(block: Block) -> Block:
        steps: list[Step] = []
        for step in block.steps:
            if not any(isinstance(inner, SideBySide) for inner in walk(Block([step]))):
                steps.append(step)
            elif isinstance(step, Branch):
                steps.append(replace(step, sides=(visit(step.sides[0]), visit(step.sides[1]))))
            elif isinstance(step, Tiles | SideBySide):
                steps += _transposed(step)
            elif isinstance(step, Repeat):
                steps += _transposed(replace(step, body=visit(step.body)))
        return Block(steps, block.scalars)

    return replace(program, body=visit(program.body))


def _strided(step: Step, runs: int, lanes: SideBySide | None) -> Iterator[tuple[Place, int, int]]:
    """Each place whose lanes lie apart along one axis, that axis, and how often it is reached."""
    lanes = step if isinstance(step, SideBySide) else lanes
    for place in places_of(step) if lanes else ():
        assert lanes
        slopes = [dims.coefficient(entry, lanes.index) for entry in place.index]
        if dims.coefficient(place.offset, lanes.index) != 1:
            if slopes.count(1) == 1 and slopes.count(0) == len(slopes) - 1:
                yield place, slopes.index(1), runs
    if isinstance(step, Repeat):
        runs *= step.width if isinstance(step, SideBySide) else trips(step)
    for block in blocks_of(step):
        for inner in block.steps:
            yield from _strided(inner, runs, lanes)


def _transposed(loop: Repeat) -> list[Step]:
    uses: Counter[tuple[Place, int]] = Counter()
    for place, axis, runs in _strided(loop, 1, None):
        uses[replace(place, index=()), axis] += runs
    before: list[Step] = []
    after: list[Step] = []
    for (array, axis), count in uses.most_common():
        is_reused = count >= _FEWEST_USES * math.prod(map(guess, array.shape))
        if is_reused and len(array.shape) > 1 and _may_move(array, loop):
            moving = _Transposition(array, axis, array.slot in changed_slots(loop.body))
            (moved,) = moving.steps(loop)
            assert isinstance(moved, Repeat)
            loop, before, after = moved, before + moving.before, after + moving.after
    return [*before, loop, *after]


def _may_move(array: Place, loop: Repeat) -> bool:
    """Whether the loop uses the array only by its elements, and always in this shape."""
    slot, steps = array.slot, list(walk_with_cold(Block([loop])))
    if not defined_in(loop).isdisjoint(values_in(array.shape)):
        return False
    places = [place for step in steps for place in places_of(step) if place.slot is slot]
    if not places or any(place.shape != array.shape for place in places):
        return False
    is_changed = slot in changed_slots(loop.body)
    for step in steps:
        if isinstance(step, Tiles):
            exits = filter(None, map(exit_of, walk_with_cold(Block([step]))))
            if slot in step.private or (is_changed and any(slot in at.reads for at in exits)):
                return False
        elif isinstance(step, Callback):
            if slot in (*step.operands, *step.results):
                return False
        elif isinstance(step, Kernel):
            if slot in step.scratch:
                return False
        elif not isinstance(step, Assign | Branch | Repeat) and slot in slots_of(step):
            return False
    # One that the loop makes for itself has no contents yet.
    return not is_changed or slot in loop.slots


class _Transposition(Copier):
    def __init__(self, array: Place, axis: int, is_changed: bool) -> None:
        slot, self._axis = array.slot, axis
        self._copy = Slot(slot.dtype, static_size(array.shape))
        super().__init__(Rewriter(move=self._moved), {slot: self._copy})
        sizes, index = domain(array.shape)
        original, self._slot = replace(array, index=index), slot
        copy = self._moved(original)

        def everywhere(*stores: Store) -> list[Step]:
            return [Kernel((Nest(sizes, stores),))]

        copies, back = [copy], Store(original, Load(copy))
        if is_changed and slot.is_shared:  # Another thread may own what the loop leaves alone.
            copies.append(replace(copy, slot=replace(self._copy)))
            back = changes(original, Load(copies[1]), Load(copy))
        self.before: list[Step] = [
            Reserve(at.slot, at.shape) for at in copies if at.slot.size is None
        ]
        self.before += everywhere(*(Store(place, Load(original)) for place in copies))
        self.after = everywhere(back) if is_changed else []
        self._kept: Sequence[Slot] = [place.slot for place in copies]

    def _moved(self, place: Place) -> Place:
        if place.slot is not self._slot:
            return place
        at = self._axis
        shape, index = ((*old[:at], *old[at + 1 :], old[at]) for old in (place.shape, place.index))
        return Place(self._copy, shape, index)

    def steps(self, step: Step) -> list[Step]:
        (new,) = super().steps(step)
        if isinstance(new, Tiles):
            moved = (at._replace(slot=self.slots.get(at.slot, at.slot)) for at in new.reductions)
            new = replace(new, reductions=tuple(moved))
        if isinstance(new, Callback | Repeat) and new.exit and self.after:
            if self._slot in new.exit.reads:
                block = Block([*self.after, *new.exit.block.steps])
                exit = replace(new.exit, block=block, reads=(*new.exit.reads, *self._kept))
                new = replace(new, exit=exit)
        return [new]
