"""Copy propagation: drops a temporary whose elements are stored in another array as well.

After `b[1:-1] = f(a)`, the graph reads `b[1:-1]` from the value that was assigned, which is then
stored twice. Its readers take it from `b` instead, as long as nothing overwrites that.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from numfuse.ir import dims
from numfuse.loops.ir import kept
from numfuse.loops.ir.expressions import Place, Rewriter, Slot
from numfuse.loops.ir.program import (
    Kernel,
    Program,
    Reserve,
    Step,
    Store,
    program_users,
    slots_of,
    written_slots,
)
from numfuse.loops.passes.rewriting import rewrite_blocks


def propagate_copies(program: Program) -> Program:
    users = program_users(program)

    def rule(steps: list[Step]) -> list[Step]:
        gone: set[Slot] = set()
        for position, step in enumerate(steps):
            for spare, other in _twins(step):
                if _redirect(steps, position, spare, other.place, users):
                    gone.add(spare.place.slot)
        return [step for step in steps if not (isinstance(step, Reserve) and step.slot in gone)]

    return rewrite_blocks(program, rule)


def _twins(step: Step) -> list[tuple[Store, Store]]:
    """Each store that fills a temporary, with a store of the same values to part of an array."""
    if not isinstance(step, Kernel) or len(step.nests) > 1:
        return []
    (nest,) = step.nests
    whole = nest.sizes, tuple(map(dims.axis, range(len(nest.sizes))))
    counts = Counter(store.place.slot for store in nest.stores)
    plain = [
        store
        for store in nest.stores
        if not (store.combine or store.is_alarm or store.place.indirections or nest.serial)
        if counts[store.place.slot] == 1 and not store.place.slot.layout
    ]
    parts = {s.value: s for s in plain if s.place.shape != nest.sizes and not kept.masks(s)}
    return [
        (store, parts[store.value])
        for store in plain
        if (store.place.shape, store.place.index) == whole and store.place.slot.home is None
        if store.value in parts
    ]


def _redirect(
    steps: list[Step], position: int, spare: Store, source: Place, users: Counter[Slot]
) -> bool:
    """Have the later kernels read `source`, and drop the spare store, if that is safe."""
    slot, writer = spare.place.slot, steps[position]
    assert isinstance(writer, Kernel)
    later = enumerate(steps[position + 1 :], position + 1)
    readers = {
        at: step for at, step in later if isinstance(step, Kernel) and slot in slots_of(step)
    }
    if len(readers) + 1 != users[slot] or any(at.slot is slot for at in writer.nests[0].loads):
        return False
    between = steps[position + 1 : max(readers, default=0) + 1]
    if any(not written_slots(step).isdisjoint((slot, source.slot)) for step in between):
        return False
    nests = (nest for step in readers.values() for nest in step.nests)
    if any(at.slot is slot and at.shape != spare.place.shape for n in nests for at in n.loads):
        return False

    def move(place: Place) -> Place:
        if place.slot is not slot:
            return place
        index = tuple(dims.fill(entry, "i", place.index) for entry in source.index)
        return Place(source.slot, source.shape, index)

    for at, step in readers.items():
        moved = tuple(nest.rewritten(Rewriter(move=move)) for nest in step.nests)
        steps[at] = replace(step, nests=moved)
    (nest,) = writer.nests
    stores = [store for store in nest.stores if store.place.slot is not slot]
    steps[position] = replace(writer, nests=(nest.keeping(stores),))
    return True
