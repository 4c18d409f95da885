"""Loop interchange: moves a short loop that keeps updating one large array inside its kernel.

    for k in range(9):
        y += taps[k] * x[k : k + n]

passes over `y` nine times. It becomes `for i0 < n, serial i1 < 9`, one pass with the running values
in registers. Each element still sees the same operations in the same order. If the number of
passes is the length of an argument, the loop is kept too, for when that turns out to be long.
"""

from __future__ import annotations

import functools

from numfuse.ir import dims
from numfuse.ir.dims import Symbol
from numfuse.ir.graph import values_in
from numfuse.ir.shapes import at_most
from numfuse.ir.sizes import follow_inputs
from numfuse.ir.types import BOOL
from numfuse.loops.ir.expressions import Apply, Expression, Position, Rewriter, axes_in, loads_in
from numfuse.loops.ir.program import Assign, Block, Branch, Kernel, Nest, Program, Repeat, Step
from numfuse.loops.passes.dependence import defined_in
from numfuse.loops.passes.rewriting import Unsuitable, attempt, require, rewrite_blocks
from numfuse.ops.elementwise import Elementwise

_MOST_PASSES = 128  # Each may read another stream of memory.
_MOST_COST = 16  # A long chain of costly steps would leave the processor waiting.
_SMALL_ARRAY = 1024
_MOVES = "its iterations touch different elements of what it writes"


def interchange(program: Program, may_version: bool = False) -> Program:
    """With `may_version`, a loop may become a branch, which no later pass looks through."""
    moved = functools.partial(_as_serial_axis, may_version=may_version)

    def rule(steps: list[Step]) -> list[Step]:
        return [new for at in steps for new in attempt("interchange", at, moved) or [at]]

    return rewrite_blocks(program, rule)


def _as_serial_axis(loop: Repeat, may_version: bool) -> list[Step]:
    require(loop.runs_through and not loop.carried, "it may end early, or carries scalars")
    match loop.body.steps:
        case [*before, Kernel((nest,), scratch=())] if not nest.reduced:
            axis = len(nest.sizes) - len(nest.serial)
        case _:
            raise Unsuitable("its body is not one plain kernel")
    require(all(inner >= axis for inner in nest.serial), "a serial axis is not innermost")
    require(not at_most(dims.product(nest.sizes[:axis]), _SMALL_ARRAY), "the array is small")
    passes = dims.product((loop.count, *nest.sizes[axis:]))
    if isinstance(passes, int):
        require(0 < passes <= _MOST_PASSES, "it is long")
    else:
        require(may_version and follow_inputs([passes]), "it may be long")

    varying = defined_in(loop)
    written = {store.place.slot: store.place for store in nest.stores}
    require(not any(store.is_alarm for store in nest.stores), "it has checks")
    for shape in (nest.sizes, *(place.shape for place in nest.places)):
        require(varying.isdisjoint(values_in(shape)), "a size changes between iterations")
    # Every pass touches the same element, and no other, of each array that it writes.
    require(all(written.get(place.slot, place) == place for place in nest.places), _MOVES)
    for place in written.values():
        require(not place.indirections and axes_in(place.offset) == set(range(axis)), _MOVES)
        require(varying.isdisjoint(values_in([place.offset])), _MOVES)

    scalars: dict[Symbol, Expression] = {loop.index: Position(dims.axis(axis))}
    for step in before:
        if not isinstance(step, Assign):
            raise Unsuitable("its body is not one plain kernel")
        require(not any(place.slot in written for place in loads_in([step.expression])), _MOVES)
        scalars[step.value] = Rewriter(scalars=scalars).expression(step.expression)
    axes = [dims.axis(at + (at >= axis)) for at in range(len(nest.sizes))]
    sizes = (*nest.sizes[:axis], loop.count, *nest.sizes[axis:])
    stores = nest.rewritten(Rewriter(axes, scalars=scalars)).stores
    nest = Nest(sizes, stores, serial=frozenset(range(axis, len(sizes))))
    require(nest.cost <= _MOST_COST, "its body is costly")
    kernel = Kernel((nest,), origin=loop.origin)
    if isinstance(passes, int):
        return [kernel]
    is_long = Apply(Elementwise("less"), (Position(_MOST_PASSES), Position(passes)), BOOL)
    return [Branch(is_long, (Block([loop]), Block([kernel])))]
