"""Dependence analysis: proves that accesses to memory do not meet.

The iterations of `a[i, j] = a[i, j - 1]` are independent along `i`, since every access to `a` has
the same first index, and that differs at each step. Along `j` they are not. What cannot be proved
counts as a dependence.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Value
from numfuse.loops.ir.expressions import Indirect, Place, Slot, are_apart, axes_in, stride
from numfuse.loops.ir.program import (
    Block,
    Nest,
    Repeat,
    Step,
    bound_by,
    defined_by,
    nests_of,
    places_of,
    walk,
    walk_with_cold,
)


def are_distinct(first: Place, second: Place) -> bool:
    """Whether two places in one slot are different elements, at any one point of a nest."""
    if first.shape != second.shape:
        return False
    gaps = (a - b for a, b in zip(first.index, second.index, strict=True))
    return any(isinstance(gap, int) and gap != 0 for gap in gaps)


def may_meet(first: Place, second: Place) -> bool:
    """False if two places are different elements, whichever points of a nest they are taken at."""
    if first.slot is not second.slot:
        return False
    if first.shape != second.shape:
        return True
    pairs = zip(first.index, second.index, strict=True)
    gaps = (a - b for a, b in pairs if all(isinstance(item, Value) for item in dims.symbols(a)))
    return not any(isinstance(gap, int) and gap != 0 for gap in gaps)


def is_inside(place: Place, doubtful: Collection[Symbol]) -> bool:
    """Whether the bounds of its symbols, of which none is `doubtful`, keep a place in its array."""
    if any(symbol in doubtful for entry in place.index for symbol in dims.symbols(entry)):
        return False
    pairs = zip(place.index, place.shape, strict=True)
    return all(dims.nonnegative(at) and dims.nonnegative(size - 1 - at) for at, size in pairs)


def is_independent(nests: Sequence[Nest], axis: int, fixed: int, exempt: Iterable[Slot]) -> bool:
    """Whether points that differ along `axis` but not along the first `fixed` never conflict."""
    stored = [(store.place, nest.sizes) for nest in nests for store in nest.stores]
    written = {place.slot: place for place, _ in stored}
    for slot in written.keys() - exempt:
        stores = [(place, sizes) for place, sizes in stored if place.slot is slot]
        loads = [(at, nest.sizes) for nest in nests for at in nest.loads if at.slot is slot]
        if any(place.shape != written[slot].shape for place, _ in (*stores, *loads)):
            return False
        if not any(
            all(place.index[at] == entry for place, _ in stores)
            and all(load[0].index[at] == entry or _is_unwritten(*load, stores) for load in loads)
            for at, entry in enumerate(written[slot].index)
            if _differs_at_every_step(entry, axis, fixed)
        ):
            return False
    return True


def defined_in(*steps: Step) -> set[Symbol]:
    """The scalars that these steps define, at any depth."""
    inner = walk_with_cold(Block(list(steps)))
    return {value for step in inner for value in (*defined_by(step), *bound_by(step))}


def has_independent_iterations(loop: Repeat, private: Collection[Slot]) -> bool:
    """Whether each array that a loop writes has an axis along which only its index moves."""
    steps = list(walk(loop.body))
    nests = [nest for step in steps for nest in nests_of(step)]
    places = [place for step in steps for place in places_of(step)]
    varying = defined_in(loop) - {loop.index}

    def follows_index(entry: Dim) -> bool:
        step, symbols = dims.coefficient(entry, loop.index), list(dims.symbols(entry))
        is_steady = all(isinstance(item, Value) and item not in varying for item in symbols)
        return is_steady and isinstance(step, int) and step != 0

    written = {store.place.slot: store.place for nest in nests for store in nest.stores}
    for slot in written.keys() - private:
        first, own = written[slot], [place for place in places if place.slot is slot]
        if any(place.shape != first.shape for place in own) or not any(
            follows_index(entry) and all(place.index[at] == entry for place in own)
            for at, entry in enumerate(first.index)
        ):
            return False
    return loop.runs_through and not loop.carried


def _differs_at_every_step(entry: Dim, axis: int, fixed: int) -> bool:
    if any(isinstance(symbol, Indirect) for symbol in dims.symbols(entry)):
        return False
    step = stride(entry, axis)
    return isinstance(step, int) and step != 0 and axes_in(entry) <= {axis, *range(fixed)}


def _is_unwritten(load: Place, box: Shape, stores: Sequence[tuple[Place, Shape]]) -> bool:
    """Whether a load stays clear of all these stores, as a pivot's row does of those below it."""
    return all(
        not (load.indirections and place.indirections) and are_apart(load, box, place, sizes)
        for place, sizes in stores
    )
