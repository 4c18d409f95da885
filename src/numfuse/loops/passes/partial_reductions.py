"""Splits a reduction in two, so that several threads can each reduce a part of its terms.

    for reduced i0 < 1000: total[0] = reduce_add(x[i0])

becomes, with the terms dealt out to ten parts by the back end,

    for reduced i0 < 100: partial[part] = reduce_add(x[100*part + i0])
    for reduced i0 < 10:  total[0] = reduce_add(partial[i0])
"""

from __future__ import annotations

from dataclasses import replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.shapes import at_most
from numfuse.ir.types import BOOL, INDEX, DType
from numfuse.loops.ir.expressions import Load, Place, Rewriter, Slot, axes_in
from numfuse.loops.ir.program import Nest, Store

_UNCACHED = 1 << 13  # Elements.
_FEW_PARTS = 64
_FEW_ROWS, _MANY_ROWS = 4, 1 << 11
_LIGHT = 32  # In additions. A costlier term hides the time that its loads take.


def rereads_long_arrays(nest: Nest) -> bool:
    """Whether each row reduces the same long arrays, so that all should take one part at a time."""
    if len(nest.sizes) < 2 or min(nest.reduced, default=0) != 1 or nest.cost > _LIGHT:
        return False
    rows, length, stores = nest.sizes[0], dims.product(nest.sizes[1:]), nest.stores
    if at_most(rows, _FEW_ROWS - 1) or at_most(_MANY_ROWS, rows) or at_most(length, _UNCACHED - 1):
        return False
    if at_most(nest.sizes[1], _FEW_PARTS - 1):
        return False
    # Rows of run-time count may be far more than their terms, unless they are groups of those.
    is_masked = any(node.dtype == BOOL for node in nest.expressions)
    if not (isinstance(rows, int) or (is_masked and rows != length)):
        return False
    if not at_most(
        dims.product(nest.sizes[at] for at in range(2, len(nest.sizes)) if at not in nest.reduced),
        _FEW_PARTS,
    ):
        return False  # Each part would have many results.
    moving = [axes for place in nest.loads if 1 in (axes := axes_in(place.offset))]
    return (
        bool(moving) and all(0 not in axes for axes in moving) and all(at.combine for at in stores)
    )


def split_reductions(
    nest: Nest, written: Dim, read: Dim, to_second: Rewriter
) -> tuple[Nest, tuple[Store, ...], list[Slot]]:
    """The first nest, the stores of the second, and the slots that pass between them.

    A partial result is stored at the offset `written`, and loaded at `read`. `to_second` gives the
    nest's free axes their numbers in the second one.
    """
    first, second, slots = [], [], []

    def partial(store: Store, dtype: DType) -> Load:
        slots.append(slot := Slot(dtype, None))
        first.append(replace(store, place=Place.flat(slot, written)))
        return Load(Place.flat(slot, read))

    for store in nest.stores:
        if store.combine:
            value = partial(replace(store, label=None), store.value.dtype)
            label = store.label and partial(store, INDEX)
            second.append(Store(to_second.place(store.place), value, store.combine, label))
        else:
            first.append(store)
    return nest.with_stores(first), tuple(second), slots
