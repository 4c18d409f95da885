"""Array contraction: keeps only those rows of a temporary table that its recurrence still needs.

    cost[:] = inf                           cost[0] = inf
    for i in range(n):                      for i in range(n):
                                                cost[(i + 1) % 2] = inf
        cost[i + 1] = f(cost[i])                cost[(i + 1) % 2] = f(cost[i % 2])
    result = cost[n]                        result = cost[n % 2]

Each row gets its first contents just before the loop reaches it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import values_in
from numfuse.ir.shapes import at_most, static_size
from numfuse.loops.ir.expressions import Place, Rewriter, Slot, axes_in
from numfuse.loops.ir.program import (
    Block,
    Kernel,
    Nest,
    Repeat,
    Reserve,
    Step,
    Swap,
    places_of,
    slots_of,
    walk,
)
from numfuse.loops.passes.copying import Copier
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.lanes.fission import changed_slots, stores_in
from numfuse.loops.passes.rewriting import Unsuitable, require

_MOST_ROWS = 4
_NO_WINDOW = "its rows are not used in turn"


def contracted(block: Block, private: Collection[Slot]) -> tuple[Block, list[Slot]]:
    """The block and its temporaries, with each table among those cut down if it can be."""
    slots = list(private)
    for at, slot in enumerate(slots):
        try:
            block, slots[at] = _contract(block, slot)
        except Unsuitable:
            continue
    return block, slots


def _places(steps: Sequence[Step], slot: Slot) -> list[Place]:
    return [at for step in walk(Block(list(steps))) for at in places_of(step) if at.slot is slot]


def _contract(block: Block, slot: Slot) -> tuple[Block, Slot]:
    steps = [step for step in block.steps if not (isinstance(step, Reserve) and step.slot is slot)]
    shapes = {place.shape for place in _places(steps, slot)}
    require(len(shapes) == 1 and len(shape := shapes.pop()) > 1, "it is no table")
    moves = (step for step in walk(Block(steps)) if isinstance(step, Swap | Reserve))
    require(not any(slot in slots_of(step) for step in moves), "it is replaced")
    loops = [
        at for at, step in enumerate(steps) if isinstance(step, Repeat) and _places([step], slot)
    ]
    require(loops, _NO_WINDOW)
    before, loop, after = steps[: loops[0]], steps[loops[0]], steps[loops[0] + 1 :]
    assert isinstance(loop, Repeat)
    gaps = {place.index[0] - loop.index.dim for place in _places([loop], slot)}
    offsets = [gap for gap in gaps if isinstance(gap, int)]
    require(loop.runs_through and len(offsets) == len(gaps), _NO_WINDOW)
    low, high, count = min(offsets), max(offsets), dims.maximum(loop.count, 0)
    rows = high - low + 1
    require(rows <= _MOST_ROWS and not at_most(shape[0], 2 * rows), "it would save little")
    # A row that the loop uses only on some paths may lie outside the table.
    require(low >= 0 and at_most(count + high, shape[0]), _NO_WINDOW)
    require(not any(at.place.slot is slot for at in stores_in(walk(Block(after)))), _NO_WINDOW)
    for place in _places(after, slot):
        row = place.index[0]
        is_fixed = not axes_in(row) and defined_in(*after).isdisjoint(values_in([row]))
        least = count + low - at_most(1, count)
        require(is_fixed and at_most(least, row) and at_most(row, count + high - 1), _NO_WINDOW)

    small = Slot(slot.dtype, static_size((rows, *shape[1:])))

    def wrapped(place: Place) -> Place:
        if place.slot is not slot:
            return place
        row = place.index[0] - rows * dims.floordiv(place.index[0], rows)
        return Place(small, (rows, *shape[1:]), (row, *place.index[1:]))

    changed, others = changed_slots(block), [at for at in before if not _places([at], slot)]
    first: list[Step] = []
    each: list[Step] = []
    for step in (step for step in before if _places([step], slot)):
        require(isinstance(step, Kernel) and not step.scratch, _NO_WINDOW)
        assert isinstance(step, Kernel)
        for nest in step.nests:
            (row, *more) = {store.place.index[0] for store in nest.stores if store.place.index} or {
                0
            }
            is_own = all(store.place.slot is slot for store in nest.stores) and not more
            is_plain = is_own and not (nest.reduced or nest.serial)
            require(is_plain and changed.isdisjoint(at.slot for at in nest.loads), _NO_WINDOW)
            if row == dims.axis(0) and nest.sizes[0] == shape[0]:
                first += (_one_row(nest, at) for at in range(low, high))
                each.append(_one_row(nest, loop.index.dim + high))
            else:
                require(isinstance(row, int) and low <= row < high, _NO_WINDOW)
                first.append(Kernel((nest,)))
    loop = replace(loop, body=Block([*each, *loop.body.steps], loop.body.scalars))
    room = [Reserve(small, (rows, *shape[1:]))] if small.size is None else []
    whole = Block([*others, *room, *first, loop, *after], block.scalars)
    return Copier(Rewriter(move=wrapped), {slot: small}).block(whole), small


def _one_row(nest: Nest, row: Dim) -> Kernel:
    return Kernel((nest.renumbered(range(1, len(nest.sizes)), nest.sizes[1:], {0: row}),))
