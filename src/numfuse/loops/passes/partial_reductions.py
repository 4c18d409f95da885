"""Splits a reduction in two, so that several threads can each reduce a part of its terms.

    for reduced i0 < 1000: total[0] = reduce_add(x[i0])

becomes, with the terms dealt out to ten parts by the back end,

    for reduced i0 < 100: partial[part] = reduce_add(x[100*part + i0])
    for reduced i0 < 10:  total[0] = reduce_add(partial[i0])
"""

from __future__ import annotations

from dataclasses import replace

from numfuse.ir.dims import Dim
from numfuse.ir.types import INDEX, DType
from numfuse.loops.ir.expressions import Load, Place, Rewriter, Slot
from numfuse.loops.ir.program import Nest, Store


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
