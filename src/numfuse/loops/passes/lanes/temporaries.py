"""Finds the arrays of which each iteration of a loop may have its own.

Those that the body makes are such. So is one that is made ahead of the loop and reused, if every
iteration writes each element before it reads it:

    d = np.empty(3)
    for j in range(n):
        for k in range(3):
            d[k] = x[j, k] - centre[k]
        far[j] = d @ d

The proof follows how many leading elements of the array have been written so far, its *prefix*.
"""

from __future__ import annotations

import functools
from typing import TypeAlias

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import values_in
from numfuse.ir.shapes import at_most, domain, offset_of
from numfuse.loops.ir import kept
from numfuse.loops.ir.expressions import Place, Slot, axes_in, loads_in, stride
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
    Swap,
    blocks_of,
    cold_blocks_of,
    exit_of,
    private_slots,
    program_users,
    slots_of,
    walk,
    walk_with_cold,
)
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.lanes.fission import stores_in
from numfuse.loops.passes.rewriting import Unsuitable, require

_Prefixes: TypeAlias = dict[Slot, Dim]
_UNWRITTEN = "it may read what an earlier iteration wrote"


class Temporaries:
    def __init__(self, program: Program) -> None:
        self._program, self._users = program, program_users(program)

    def of(self, loop: Repeat) -> list[Slot]:
        found = private_slots(loop, self._users)
        for slot in loop.slots:
            if slot.home is None and slot not in found:
                family = self._family(slot)
                if _writes_first(loop, family) and self._never_passes(loop, family):
                    found += (member for member in loop.slots if member in family)
        return found

    @functools.cached_property
    def _swaps(self) -> list[Swap]:
        return [step for step in walk_with_cold(self._program.body) if isinstance(step, Swap)]

    def _family(self, slot: Slot) -> frozenset[Slot]:
        """The slots that can come to hold its array."""
        found, known = {slot}, 0
        while known < len(found):
            known = len(found)
            found.update(*(pair for pair in map(slots_of, self._swaps) if found.intersection(pair)))
        return frozenset(found)

    def _never_passes(self, loop: Repeat, family: frozenset[Slot]) -> bool:
        """Whether nothing reads these slots but loops whose iterations write them first.

        A loop around `loop` does not count, since it may read what `loop` has written.
        """

        def is_clear(step: Step) -> bool:
            if (exit := exit_of(step)) and not family.isdisjoint(exit.reads):
                return False
            if isinstance(step, Repeat) and loop.index not in defined_in(*step.body.steps):
                if _writes_first(step, family):
                    return True
            if isinstance(step, Kernel):
                return family.isdisjoint(at.slot for nest in step.nests for at in nest.loads)
            inner = [
                at for block in (*blocks_of(step), *cold_blocks_of(step)) for at in block.steps
            ]
            has_blocks = isinstance(step, Repeat | Branch) or getattr(step, "fallback", None)
            is_fresh = isinstance(step, Reserve) and step.kept == 0
            is_used = not (has_blocks or is_fresh or family.isdisjoint(slots_of(step)))
            return not is_used and all(map(is_clear, inner))

        delivered = (item.slot for item in self._program.deliveries)
        is_own = family.isdisjoint(delivered) and all(slot.home is None for slot in family)
        return is_own and all(map(is_clear, self._program.body.steps))


def _writes_first(loop: Repeat, slots: frozenset[Slot]) -> bool:
    try:
        _follow(loop.body, dict.fromkeys(slots, 0))
    except Unsuitable:
        return False
    exits = filter(None, map(exit_of, walk_with_cold(Block([loop]))))
    return all(slots.isdisjoint(exit.reads) for exit in exits)


def _follow(block: Block, prefixes: _Prefixes) -> _Prefixes:
    """Those after a block. Raises `Unsuitable` unless all its loads lie inside them."""
    prefixes = dict(prefixes)
    for step in block.steps:
        match step:
            case Assign(_, expression):
                for place in loads_in([expression]):
                    _read(place, Nest((), ()), prefixes)
            case Kernel(nests):
                for nest in nests:
                    _run(nest, prefixes)
            case Swap(first, second) if first in prefixes:
                prefixes[first], prefixes[second] = prefixes[second], prefixes[first]
            case Branch(_, sides):
                one, other = (_follow(side, prefixes) for side in sides)
                prefixes = {slot: dims.minimum(one[slot], other[slot]) for slot in prefixes}
            case Repeat():
                prefixes = _through(step, prefixes)
            case Callback(fallback=Block() as fallback):
                _follow(fallback, prefixes)
            case _:
                require(prefixes.keys().isdisjoint(slots_of(step)), _UNWRITTEN)
    return prefixes


def _read(place: Place, nest: Nest, prefixes: _Prefixes) -> None:
    if place.slot not in prefixes:
        return
    prefix, offset = prefixes[place.slot], place.offset
    if place.shape != (0,) and at_most(dims.product(place.shape), prefix):
        return
    require(all(dims.nonnegative(stride(offset, at) or -1) for at in axes_in(offset)), _UNWRITTEN)
    last = dims.fill(offset, "i", tuple(size - 1 for size in nest.sizes))
    require(not place.indirections and at_most(last + 1, prefix), _UNWRITTEN)


def _run(nest: Nest, prefixes: _Prefixes) -> None:
    for place in nest.loads:
        _read(place, nest, prefixes)
    count = dims.product(nest.sizes)
    for store in nest.stores:
        slot = store.place.slot
        if slot in prefixes and not (nest.reduced or store.is_alarm or kept.masks(store)):
            start = store.place.offset - offset_of(nest.sizes, domain(nest.sizes)[1])
            is_run = not axes_in(start) and not store.place.indirections
            if is_run and all(map(dims.nonnegative, nest.sizes)) and at_most(start, prefixes[slot]):
                prefixes[slot] = dims.maximum(prefixes[slot], start + count)


def _through(loop: Repeat, prefixes: _Prefixes) -> _Prefixes:
    """Guess from its stores how much each iteration adds, and prove that by induction."""
    inner = defined_in(loop)
    growth: _Prefixes = dict.fromkeys(prefixes, 0)
    for store in stores_in(walk(loop.body)):
        slot, offset = store.place.slot, store.place.offset
        if slot in prefixes and (step := dims.coefficient(offset, loop.index)):
            first = dims.substitute(
                offset, lambda at: 0 if at in inner or axes_in(dims.of(at)) else None
            )
            if first == prefixes[slot] and inner.isdisjoint(values_in([step])):
                growth[slot] = step

    def after(count: Dim) -> _Prefixes:
        return {slot: prefix + growth[slot] * count for slot, prefix in prefixes.items()}

    reached, wanted = _follow(loop.body, after(loop.index.dim)), after(loop.index.dim + 1)
    require(all(at_most(wanted[slot], reached[slot]) for slot in prefixes), _UNWRITTEN)
    require(all(map(dims.nonnegative, growth.values())), _UNWRITTEN)
    return after(dims.maximum(loop.count, 0) if loop.runs_through else 0)
