"""Loop distribution: takes out of a recurrence the work that waits for no earlier iteration.

In `y[i] = y[i - 1] + exp(x[i])`, all the exponentials are computed first, by a kernel with vectors.
The loop that is left only adds.
"""

from __future__ import annotations

from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.shapes import static_size
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Kept,
    Load,
    Place,
    Position,
    Rewriter,
    Slot,
    cost,
    dims_in,
    ordered,
)
from numfuse.loops.ir.program import Kernel, Nest, Repeat, Reserve, Step, Store

_SHORTEST = 32
_LONGEST = 1 << 14  # What is computed ahead should stay in the cache.
_LEAST_SAVING = 4  # In additions for each iteration.


def distribute(loop: Repeat, nest: Nest, is_inner: bool) -> tuple[list[Step], Nest]:
    """The steps to run before the loop, and what is left of `nest`, its body.

    A loop of run-time length is taken to be a short one if it `is_inner`.
    """
    count = loop.count
    if not (_SHORTEST <= count <= _LONGEST if isinstance(count, int) else is_inner):
        return [], nest
    late: set[Expression] = set()
    for node in nest.expressions:
        is_read_late = isinstance(node, Load) and not _can_read_ahead(node.place, loop, nest)
        if is_read_late or isinstance(node, Kept) or not late.isdisjoint(node.operands):
            late.add(node)
    needed = [operand for node in nest.expressions if node in late for operand in node.operands]
    early = [
        node
        for node in dict.fromkeys(needed)
        if isinstance(node, Apply) and node not in late
        if any(loop.index in dims.symbols(dim) for dim in dims_in(ordered([node])))
    ]
    if sum(map(cost, ordered(early))) - len(early) < _LEAST_SAVING:
        return [], nest
    shape = (dims.maximum(count, 0),)
    slots = {node: Slot(node.dtype, static_size(shape)) for node in early}
    along = Rewriter(scalars={loop.index: Position(dims.axis(0))})
    ahead = (
        Store(Place(slot, shape, (dims.axis(0),)), along.expression(node))
        for node, slot in slots.items()
    )
    copies: dict[Expression, Expression] = {
        node: Load(Place(slot, shape, (loop.index.dim,))) for node, slot in slots.items()
    }
    for node in nest.expressions:
        if node in late and isinstance(node, Apply):
            operands = [copies.get(operand, operand) for operand in node.operands]
            copies[node] = Apply(node.op, operands, node.dtype).made_by(node.origin)
    left = [replace(store, value=copies.get(store.value, store.value)) for store in nest.stores]
    room = [Reserve(slot, shape) for slot in slots.values() if slot.size is None]
    return [*room, Kernel((Nest(shape, tuple(ahead)),), origin=loop.origin)], nest.with_stores(left)


def _can_read_ahead(place: Place, loop: Repeat, nest: Nest) -> bool:
    """Whether this runs through memory in order, and no earlier iteration writes it."""
    step = dims.coefficient(place.offset, loop.index)
    if place.indirections or step not in (-1, 0, 1):
        return False
    for written in (store.place for store in nest.stores if store.place.slot is place.slot):
        if written.indirections or not step or dims.coefficient(written.offset, loop.index) != step:
            return False
        age = (written.offset - place.offset) * step  # How many iterations ago it was written.
        if not dims.nonnegative(-age) and not dims.nonnegative(age - loop.count):
            return False
    return True
