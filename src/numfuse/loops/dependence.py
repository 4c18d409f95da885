"""Proves that accesses to memory do not meet."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Symbol
from numfuse.loops.expressions import Indirect, Place, Slot, axes_in, stride
from numfuse.loops.program import Nest


def are_distinct(first: Place, second: Place) -> bool:
    """Whether two places in one slot are different elements, at any one point of a nest."""
    if first.shape != second.shape:
        return False
    gaps = (a - b for a, b in zip(first.index, second.index, strict=True))
    return any(isinstance(gap, int) and gap != 0 for gap in gaps)


def is_inside(place: Place, doubtful: Collection[Symbol]) -> bool:
    """Whether the bounds of its symbols, of which none is `doubtful`, keep a place in its array."""
    if any(symbol in doubtful for entry in place.index for symbol in dims.symbols(entry)):
        return False
    pairs = zip(place.index, place.shape, strict=True)
    return all(dims.nonnegative(at) and dims.nonnegative(size - 1 - at) for at, size in pairs)


def is_independent(nests: Sequence[Nest], axis: int, fixed: int, exempt: Iterable[Slot]) -> bool:
    """Whether points that differ along `axis` but not along the first `fixed` never conflict."""
    written = {store.place.slot for nest in nests for store in nest.stores}.difference(exempt)
    places: dict[Slot, list[Place]] = {slot: [] for slot in written}
    for nest in nests:
        for place in nest.places:
            places.get(place.slot, []).append(place)
    return all(_keep_to_their_own(group, axis, fixed) for group in places.values())


def _keep_to_their_own(places: Sequence[Place], axis: int, fixed: int) -> bool:
    """Whether the places share an entry that is different at every step along the axis."""
    first = places[0]
    if any(place.shape != first.shape for place in places):
        return False
    for position, entry in enumerate(first.index):
        step = stride(entry, axis)
        if not isinstance(step, int) or not step or not axes_in(entry) <= {axis, *range(fixed)}:
            continue
        if not any(isinstance(symbol, Indirect) for symbol in dims.symbols(entry)):
            if all(place.index[position] == entry for place in places):
                return True
    return False
