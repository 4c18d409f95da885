"""Moves a short loop that keeps updating one large array inside that array's kernel.

The many passes over memory become one, with the running values in registers. Each element still
sees the same operations in the same order.
"""

from __future__ import annotations

import contextlib

from numfuse.ir import dims
from numfuse.ir.dims import Symbol
from numfuse.ir.graph import values_in
from numfuse.ir.shapes import at_most, static_size
from numfuse.loops.ir.expressions import Expression, Position, Rewriter, axes_in, loads_in
from numfuse.loops.ir.program import Assign, Block, Kernel, Nest, Repeat, blocks_of
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.straight_line import Unsuitable, require

_MOST_PASSES = 128  # Each may read another stream of memory.
_MOST_COST = 16  # A long chain of costly steps would leave the processor waiting.
_SMALL_ARRAY = 1024


def interchange(block: Block) -> None:
    for position, step in enumerate(block.steps):
        for inner in blocks_of(step):
            interchange(inner)
        if isinstance(step, Repeat):
            with contextlib.suppress(Unsuitable):
                block.steps[position] = Kernel((_as_serial_axis(step),), origin=step.origin)


def _as_serial_axis(loop: Repeat) -> Nest:
    require(loop.runs_through and not loop.carried)
    match loop.body.steps:
        case [*before, Kernel((nest,), scratch=())] if not nest.reduced:
            axis = len(nest.sizes) - len(nest.serial)
        case _:
            raise Unsuitable
    require(all(inner >= axis for inner in nest.serial))
    require(not at_most(dims.product(nest.sizes[:axis]), _SMALL_ARRAY))
    require(0 < (static_size((loop.count, *nest.sizes[axis:])) or 0) <= _MOST_PASSES)

    varying = defined_in(loop)
    written = {store.place.slot: store.place for store in nest.stores}
    require(not any(store.is_alarm for store in nest.stores))
    require(varying.isdisjoint(values_in(nest.sizes)))
    require(all(varying.isdisjoint(values_in(place.shape)) for place in nest.places))
    # Every pass touches the same element, and no other, of each array that it writes.
    require(all(written.get(place.slot, place) == place for place in nest.places))
    for place in written.values():
        require(not place.indirections and axes_in(place.offset) == set(range(axis)))
        require(varying.isdisjoint(values_in([place.offset])))

    scalars: dict[Symbol, Expression] = {loop.index: Position(dims.axis(axis))}
    for step in before:
        if not isinstance(step, Assign):
            raise Unsuitable
        require(not any(place.slot in written for place in loads_in([step.expression])))
        scalars[step.value] = Rewriter(scalars=scalars).expression(step.expression)
    axes = [dims.axis(at + (at >= axis)) for at in range(len(nest.sizes))]
    sizes = (*nest.sizes[:axis], loop.count, *nest.sizes[axis:])
    stores = nest.rewritten(Rewriter(axes, scalars=scalars)).stores
    nest = Nest(sizes, stores, serial=frozenset(range(axis, len(sizes))))
    require(nest.cost <= _MOST_COST)
    return nest
