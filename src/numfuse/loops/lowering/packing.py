"""Decides which strided arguments are better *packed*: copied once, and then used as dense arrays.

Reading a column takes a load for each element, and brings in a cache line for each, where a dense
array is read in whole vectors. So `column.sum()` and `column[i] += 1` use the column where it lies,
but `for _ in range(100): y += column` works from a copy. The choice rests on a count of *passes*
over the array, in steps that have been lowered without a copy, and the graph is then lowered again.

An argument that is only read is packed at the start of the branch that rereads it. One that is
written is isolated: see `arguments.py`. So is one that a step needs to be dense.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.loops.ir.expressions import Place, Slot, axes_in, stride
from numfuse.loops.ir.layouts import Layout
from numfuse.loops.ir.program import (
    Block,
    Branch,
    Product,
    Repeat,
    Reserve,
    Step,
    Swap,
    bound_by,
    defined_by,
    is_scalar_code,
    nests_of,
    places_of,
    walk,
    walk_with_cold,
)
from numfuse.ops.control import FOREVER

# What stands in for a size of the argument itself, and for any other run-time number.
_USUAL_SIZE, _USUAL_COUNT = 1 << 12, 1 << 6
# How many passes repay a copy. An isolated argument is copied twice, and stored back.
_PASSES_IF_READ, _PASSES_IF_WRITTEN = 1.9, 4.0
_SLIGHT, _DEAR = 1 / 4, 4.0  # Weights of an access, beside a plain strided one.
_LONG_ROW, _SLICES = 32, 4
_MOST_REPEATED = 1 << 19  # Elements. A larger window or broadcast view is not expanded for speed.


def needing_dense(block: Block) -> set[Slot]:
    """The strided slots that these steps would point elsewhere."""
    found: set[Slot] = set()
    for step in walk_with_cold(block):
        if isinstance(step, Swap):
            found.update((step.first, step.second))
        elif isinstance(step, Reserve):
            found.add(step.slot)
    return {slot for slot in found if slot.layout}


def reread(block: Block, slots: Sequence[Slot]) -> list[Slot]:
    """Those of the strided slots that these steps go over often enough to repay a copy."""
    if not slots:
        return []
    passes = _Counter(slots).block(block, None)
    return [
        slot
        for slot in slots
        if passes[slot] >= (_PASSES_IF_WRITTEN if slot.writable else _PASSES_IF_READ)
    ]


def _layout(slot: Slot) -> Layout:
    assert slot.layout
    return slot.layout


class _Counter:
    """Counts passes over each slot, weighted by how much a copy would speed them up."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        sizes = (size for slot in slots for size in _layout(slot).shape)
        symbols = (symbol for size in sizes for symbol in dims.symbols(size))
        self._usual: dict[Symbol, int] = dict.fromkeys(symbols, _USUAL_SIZE)
        self._defined: dict[Symbol, set[Symbol]] = {}  # By a loop's index.
        self._sizes = {slot: self._volume(_layout(slot).shape) for slot in slots}
        self._weights = {slot: self._weight(slot) for slot in slots}

    def _guess(self, dim: Dim, unknown: int = _USUAL_COUNT) -> int:
        def usual(symbol: Symbol) -> int:
            bound = symbol.high if isinstance(symbol.high, int) else unknown
            return self._usual.get(symbol, min(unknown, bound))

        found = dims.substitute(dim, usual)
        assert isinstance(found, int)
        return found

    def _volume(self, sizes: Iterable[Dim]) -> int:
        return math.prod(max(self._guess(size), 1) for size in sizes)

    def _share(self, slot: Slot, sizes: Shape, loop: Repeat | None) -> float:
        """How many passes these accesses make, inside this innermost loop.

        A loop can make a wrong guess dear, so there an unknown bound of a slice is taken to be far
        off. Two such bounds are taken to be close only if they move with the loop.
        """
        if not loop:
            return self._volume(sizes) / self._sizes[slot]
        far = max(max(map(self._guess, _layout(slot).shape)) // _SLICES, _USUAL_COUNT)
        points = 1
        for size in sizes:
            length = self._guess(size, far)
            if length <= 0 and self._defined_in(loop).isdisjoint(dims.symbols(size)):
                length = far
            points *= max(length, 1)
        return points / self._sizes[slot]

    def _defined_in(self, loop: Repeat) -> set[Symbol]:
        if loop.index not in self._defined:
            steps = (loop, *walk(loop.body))
            self._defined[loop.index] = {x for s in steps for x in (*defined_by(s), *bound_by(s))}
        return self._defined[loop.index]

    def _weight(self, slot: Slot) -> float:
        layout = _layout(slot)
        pairs = zip(layout.shape, layout.strides, strict=True)
        moving = [(size, step) for size, step in pairs if size != 1 and step != 0]
        repeats = layout.repeats(self._guess)
        if not moving or (repeats and self._sizes[slot] > _MOST_REPEATED):
            return 0
        size, step = moving[-1]
        if step == 1 and self._guess(size) >= _LONG_ROW:
            return 0
        return _SLIGHT if repeats or step in (1, -1) else 1

    def block(self, block: Block, loop: Repeat | None) -> dict[Slot, float]:
        total: dict[Slot, float] = defaultdict(float)
        scalars = [at for step in block.steps if is_scalar_code(step) for at in places_of(step)]
        others = (self._step(step, loop) for step in block.steps if not is_scalar_code(step))
        for slot, passes in itertools.chain(self._nest(scalars, (), loop), *others):
            total[slot] += passes
        return total

    def _step(self, step: Step, loop: Repeat | None) -> Iterator[tuple[Slot, float]]:
        if isinstance(step, Repeat):
            trips = _USUAL_COUNT if step.count == FOREVER else max(self._guess(step.count), 0)
            self._usual[step.index] = trips // 2
            yield from ((slot, trips * n) for slot, n in self.block(step.body, step).items())
        elif isinstance(step, Branch):
            sides = [self.block(side, loop) for side in step.sides]
            for slot in sides[0].keys() | sides[1].keys():
                # Outside loops, a side packs for itself what it only reads.
                share = 1 if loop else _SLIGHT if slot.writable else 0
                yield slot, share * max(side[slot] for side in sides)
        elif isinstance(step, Product):
            yield from self._product(step, loop)
        for nest in nests_of(step):
            yield from self._nest(nest.places, nest.sizes, loop)

    def _nest(
        self, places: Sequence[Place], sizes: Shape, loop: Repeat | None
    ) -> Iterator[tuple[Slot, float]]:
        """After a slot's first place, the others are likely to be in the cache."""
        counts: dict[Slot, dict[Dim, float]] = defaultdict(dict)
        for place in places:
            if (slot := place.slot) in self._sizes:
                axes = axes_in(place.offset)
                divides = axes and _layout(slot).strides_as(place.shape) is None
                weight = _DEAR if divides else self._weights[slot]
                moving = sizes[: max(axes, default=-1) + 1]
                counts[slot][place.offset] = weight * self._share(slot, moving, loop)
        for slot, own in counts.items():
            most = max(own.values())
            yield slot, most + _SLIGHT * (sum(own.values()) - most)

    def _product(self, step: Product, loop: Repeat | None) -> Iterator[tuple[Slot, float]]:
        """The routines are fast for any matrix whose rows or columns are contiguous."""
        *batch, rows, columns = step.shape
        for place, sizes in ((step.left, (rows, step.depth)), (step.right, (step.depth, columns))):
            steps = [stride(place.offset, len(batch) + at) for at in (0, 1)]
            if (slot := place.slot) in self._sizes and 1 not in steps and self._weights[slot]:
                yield slot, _DEAR * self._share(slot, (*batch, *sizes), loop)
