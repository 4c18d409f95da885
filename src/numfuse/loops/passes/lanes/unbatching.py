"""Turns kernels that all run over one batch into a loop over its items.

`vmap`, or a user who writes `cost[:, i, j]`, leaves loops around kernels that take one element from
each item's table. Those lie far apart, and all the tables are in memory at once:

    for i, j: kernel over b: cost[b, i, j] = ...        for b: for i, j: cost[i, j] = ...

In the loop on the right a table is a temporary, to which `vectorisation` gives the layout it needs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.shapes import static_size
from numfuse.loops.ir.expressions import Place, Rewriter, Slot
from numfuse.loops.ir.program import (
    Block,
    Callback,
    Kernel,
    Nest,
    Repeat,
    Reserve,
    Step,
    Swap,
    defined_by,
    exit_of,
    nests_of,
    places_of,
    slot_users,
    slots_of,
    walk,
)
from numfuse.loops.ir.tiles import counter, plain_loop
from numfuse.loops.passes.copying import Copier
from numfuse.loops.passes.lanes.fission import changed_slots, is_watched
from numfuse.loops.passes.rewriting import require


def _is_by_item(place: Place, size: Dim) -> bool:
    return place.shape[:1] == (size,) and place.index[0] == dims.axis(0)


def _is_batched(nest: Nest, size: Dim) -> bool:
    is_free = nest.sizes[:1] == (size,) and 0 not in nest.reduced | nest.serial
    return is_free and all(_is_by_item(store.place, size) for store in nest.stores)


def batch_around(steps: Sequence[Step], at: int) -> tuple[int, int, Dim] | None:
    """The start and stop of a run of steps over one batch, and its size, if this one recurs."""
    inner = list(walk(Block([steps[at]])))
    nests = [nest for step in inner for nest in nests_of(step) if nest.sizes]
    if not isinstance(steps[at], Repeat):
        nests = [nest for nest in nests if nest.serial and isinstance(steps[at], Kernel)]
    nests = [nest for nest in nests if any(len(store.place.shape) > 1 for store in nest.stores)]
    if not nests or not _is_batched(nests[0], size := nests[0].sizes[0]):
        return None

    def belongs(step: Step) -> bool:
        own = [nest for inner in walk(Block([step])) for nest in nests_of(inner)]
        is_batched = any(_is_batched(nest, size) for nest in own)
        is_plain = isinstance(step, Kernel | Repeat) and not defined_by(step)
        return (is_plain and is_batched) or (isinstance(step, Reserve) and step.kept == 0)

    start, stop = at, at + 1
    while start and belongs(steps[start - 1]):
        start -= 1
    while stop < len(steps) and belongs(steps[stop]):
        stop += 1
    return (start, stop, size) if belongs(steps[at]) else None


class _Unbatching(Copier):
    def __init__(self, size: Dim, item: Dim, own: dict[Slot, Slot]) -> None:
        super().__init__(Rewriter(), own)
        self._size, self._item = size, item

    def _moved(self, place: Place) -> Place:
        if own := self.slots.get(place.slot):
            return Place(own, place.shape[1:], place.index[1:])
        return place

    def _nest(self, nest: Nest) -> Nest:
        if not _is_batched(nest, self._size):
            return nest
        nest = nest.rewritten(Rewriter(move=self._moved))
        return nest.renumbered(range(1, len(nest.sizes)), nest.sizes[1:], {0: self._item})

    def steps(self, step: Step) -> list[Step]:
        if isinstance(step, Kernel):
            return [Kernel((self._nest(nest),), origin=step.origin) for nest in step.nests]
        return [] if isinstance(step, Reserve) and step.slot in self.slots else super().steps(step)


def unbatched(
    run: Sequence[Step], size: Dim, users: Counter[Slot]
) -> tuple[list[Step], Repeat, list[Slot]]:
    """Some steps and then a loop, which do what the run does, and the loop's temporaries."""
    block = Block(list(run))
    steps, uses = list(walk(block)), slot_users(block)
    local = {slot for slot in uses if uses[slot] == users[slot] and slot.home is None}
    batched = [nest for step in steps for nest in nests_of(step) if _is_batched(nest, size)]
    shapes = {store.place.slot: store.place.shape for nest in batched for store in nest.stores}
    for step in steps:
        own = [nest for nest in nests_of(step) if _is_batched(nest, size)]
        seen = [at for nest in own for at in nest.places if at.slot in shapes]
        require(len(seen) == sum(at.slot in shapes for at in places_of(step)), "items are mixed")
        is_even = all(_is_by_item(at, size) and at.shape == shapes[at.slot] for at in seen)
        require(is_even, "items are mixed")
        if isinstance(step, Swap):
            are_alike = shapes.get(step.first) == shapes.get(step.second)
            require(are_alike and local.issuperset(slots_of(step)), "it swaps a lasting array")
        if isinstance(step, Reserve):
            require(step.kept == 0, "an array grows")
        require(not isinstance(step, Callback) or not step.fallback, "it has a fallback")
    ahead = [step for step in run if isinstance(step, Reserve) and step.slot not in local]
    rest = Block([step for step in run if not any(step is other for other in ahead)])
    # What all items have in common is worked out again for each.
    common = [at for at in uses if at in changed_slots(rest) and at not in shapes]
    require(local.issuperset(common), "it changes more than the batch")
    reserved = (step.slot for step in walk(rest) if isinstance(step, Reserve))
    require(local.issuperset(reserved), "it replaces a lasting array")
    own_slots = {
        slot: Slot(slot.dtype, static_size(shape[1:]))
        for slot, shape in shapes.items()
        if slot in local
    }
    has_tables = any(len(shapes[slot]) > 1 for slot in own_slots)
    require(has_tables, "it has no temporary whose layout could be better")
    item = counter(size)
    body = _Unbatching(size, item.dim, own_slots).block(rest).steps
    sized = [Reserve(new, shapes[old][1:]) for old, new in own_slots.items() if new.size is None]
    private = [*own_slots.values(), *common]
    loop = plain_loop(item, size, [*sized, *body])
    origin = next(filter(None, (getattr(step, "origin", None) for step in run)), None)
    exit = next(filter(None, map(exit_of, steps)), None)
    lasting = tuple(slot for slot in loop.slots if slot not in private)
    loop = replace(loop, slots=lasting, origin=origin, exit=exit, is_indivisible=False)
    require(not is_watched(loop), "a call that ends in it would show how far it had got")
    return list(ahead), loop, private
