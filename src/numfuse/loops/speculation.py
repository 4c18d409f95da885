"""Replaces a branch between a few scalar steps with both sides and a selection.

LLVM cannot do this where a side loads an element, since only we know that it is in bounds.
"""

from __future__ import annotations

from numfuse.ir import dims
from numfuse.ir.graph import Value
from numfuse.loops.expressions import Apply, Expression, Load, Place, cost, ordered
from numfuse.loops.program import Assign, Block, Branch, Kernel, Nest, Step, Store, is_scalar_code
from numfuse.ops.elementwise import Select

_MOST_COST = 12


def without_branch(branch: Branch) -> list[Step] | None:
    """Steps that do the same, if both sides are cheap, safe to run and store to the same place."""
    (steps, store), (other_steps, other_store) = map(_parts, branch.sides)
    assignments = [step for step in (*steps, *other_steps) if isinstance(step, Assign)]
    if len(assignments) < len(steps) + len(other_steps):
        return None
    stores = [item for item in (store, other_store) if item]
    if stores and not (store and other_store and store.place == other_store.place):
        return None
    nodes = ordered([*(step.expression for step in assignments), *(item.value for item in stores)])
    places = [node.place for node in nodes if isinstance(node, Load)]
    local = {step.value for step in assignments}
    if sum(map(cost, nodes)) > _MOST_COST or not all(_is_inside(item, local) for item in places):
        return None

    def select(if_true: Expression, if_false: Expression) -> Expression:
        return Apply(Select(), [branch.condition, if_true, if_false], if_true.dtype)

    chosen = map(select, branch.sides[0].scalars, branch.sides[1].scalars)
    merged: list[Step] = [*assignments, *map(Assign, branch.results, chosen)]
    if store and other_store:
        both = Store(store.place, select(store.value, other_store.value))
        merged.append(Kernel((Nest((), (both,)),)))
    return merged


def _parts(side: Block) -> tuple[list[Step], Store | None]:
    """A side's steps, without the store of one element that it may end with."""
    if side.steps and isinstance(last := side.steps[-1], Kernel) and is_scalar_code(last):
        return side.steps[:-1], last.nests[0].stores[0]
    return side.steps, None


def _is_inside(place: Place, local: set[Value]) -> bool:
    """What is known of an index that a side computes may hold only on that side."""
    return all(
        local.isdisjoint(dims.symbols(entry))
        and dims.nonnegative(entry)
        and dims.nonnegative(size - 1 - entry)
        for entry, size in zip(place.index, place.shape, strict=True)
    )
