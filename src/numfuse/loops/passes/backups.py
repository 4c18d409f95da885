"""Keeps what a loop is about to overwrite, so that iterations which ran too early can be undone.

Vectors and threads run ahead of an iteration that fails. For

    for i in range(n):
        rows[k, i + 1] = math.exp(rows[k, i + 1])

the box `rows[k, 1 : n + 1]` is copied first. After a failure it is put back, and the loop runs
again in order, so that it stops where Python would.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Placeholder, Shape, Symbol
from numfuse.ir.graph import Value
from numfuse.ir.shapes import domain, static_size
from numfuse.loops.ir.expressions import Load, Place, Slot
from numfuse.loops.ir.program import Assign, Nest, Repeat, Store, exit_of, nests_of, slots_of, walk
from numfuse.loops.passes.dependence import defined_in


@dataclass(frozen=True)
class Backup:
    """A copy of the box of one slot that a loop may store to."""

    loop: Repeat
    stores: Sequence[tuple[Place, Shape]]  # Each with the sizes of its nest.
    copy: Slot

    @functools.cached_property
    def shape(self) -> Shape:
        return _box(self.loop, self.stores, 0)[2]

    def save(self) -> Nest:
        sizes, original, kept = self._places(0)
        return Nest(sizes, (Store(kept, Load(original)),))

    def restore(self, first: Dim = 0) -> Nest:
        """Undoes the iterations from `first` on."""
        sizes, original, kept = self._places(first)
        return Nest(sizes, (Store(original, Load(kept)),))

    def _places(self, first: Dim) -> tuple[Shape, Place, Place]:
        (whole, start, box), corner = (_box(self.loop, self.stores, at) for at in (first, 0))
        sizes, axes = domain(box)
        index = tuple(a + b for a, b in zip(start, axes, strict=True))
        inside = tuple(a - b for a, b in zip(index, corner[1], strict=True))
        slot = self.stores[0][0].slot
        return sizes, Place(slot, whole, index), Place(self.copy, self.shape, inside)


def backups(loop: Repeat, private: Collection[Slot], is_rerun: bool = True) -> list[Backup]:
    """For the slots that the caller can see, and those that a second run of the loop would read."""
    steps = list(walk(loop.body))
    nests = [nest for step in steps for nest in nests_of(step)]
    exits = filter(None, map(exit_of, (loop, *steps)))
    needed = {slot for exit in exits for slot in exit.reads}
    if is_rerun:
        needed.update(place.slot for nest in nests for place in nest.loads)
        needed.update(slot for s in steps if isinstance(s, Assign) for slot in slots_of(s))
    stores: dict[Slot, list[tuple[Place, Shape]]] = {}
    for nest in nests:
        for store in nest.stores:
            if store.place.slot in needed and store.place.slot not in private:
                stores.setdefault(store.place.slot, []).append((store.place, nest.sizes))
    sizes = {slot: static_size(_box(loop, own, 0)[2]) for slot, own in stores.items()}
    return [Backup(loop, stores[s], Slot(s.dtype, size)) for s, size in sizes.items() if size != 0]


def _box(
    loop: Repeat, stores: Sequence[tuple[Place, Shape]], first: Dim
) -> tuple[Shape, Shape, Shape]:
    """The array's shape, and the start and sizes of what iterations from `first` on store to."""
    shape = stores[0][0].shape
    if any(place.shape != shape for place, _ in stores):
        return (dims.product(shape),), (0,), (dims.product(shape),)
    varying = defined_in(loop)
    starts, sizes = [], []
    for axis, size in enumerate(shape):
        spans = [_span(place.index[axis], nest, loop, first, varying) for place, nest in stores]
        low = functools.reduce(dims.minimum, (span[0] if span else 0 for span in spans))
        high = functools.reduce(dims.maximum, (span[1] + 1 if span else size for span in spans))
        # An index that the loop checks may lie outside the array.
        start = dims.minimum(dims.maximum(low, 0), size)
        starts.append(start)
        sizes.append(dims.maximum(dims.minimum(high, size) - start, 0))
    return shape, tuple(starts), tuple(sizes)


def _span(
    entry: Dim, nest: Shape, loop: Repeat, first: Dim, varying: Collection[Symbol]
) -> tuple[Dim, Dim] | None:
    """The least and greatest values of an index, if the bounds of its symbols give them."""

    def is_steady(symbol: Symbol) -> bool:
        return isinstance(symbol, Value) and symbol not in varying

    low = high = entry
    for symbol in dict.fromkeys(dims.symbols(entry)):
        if is_steady(symbol):
            continue
        least, most = symbol.low, symbol.high
        if isinstance(symbol, Placeholder):
            least, most = 0, nest[symbol.position] - 1
        elif symbol is loop.index:
            least, most = 0, loop.count - 1
        step = dims.coefficient(entry, symbol)
        if least is None or most is None or not isinstance(step, int):
            return None
        if not all(map(is_steady, (*dims.symbols(least), *dims.symbols(most)))):
            return None
        ends = [first if symbol is loop.index else least, most]
        lowest, highest = ends if step > 0 else ends[::-1]
        low += step * (lowest - dims.of(symbol))
        high += step * (highest - dims.of(symbol))
    return low, high
