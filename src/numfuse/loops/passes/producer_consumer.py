"""Producer-consumer tiling: runs the steps from one product to another a tile of rows at a time.

What passes between them then needs memory for one tile only, and stays in the cache. Attention,
`softmax(q @ k.T) @ v`, becomes

    for each tile of rows:
        scores = q[rows] @ k.T
        result[rows] = softmax(scores) @ v

and never holds all of its scores.
"""

from __future__ import annotations

import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.graph import Region, Value
from numfuse.ir.shapes import at_most
from numfuse.ir.types import INDEX_SCALAR
from numfuse.loops.ir.expressions import Place, Rewriter, Slot, stride
from numfuse.loops.ir.kept import ALWAYS
from numfuse.loops.ir.program import (
    Block,
    Kernel,
    Product,
    Program,
    Repeat,
    Step,
    nests_of,
    program_users,
    slot_users,
    written_slots,
)
from numfuse.loops.passes.rewriting import rewrite_blocks

_log = logging.getLogger(__name__)
_THREAD_BYTES = 1 << 20  # Each thread's share of a tile.
_THREAD_ROWS = 256  # Fewer would not repay packing the right operands again.
_FEWEST_TILES = 3
_MOST_STEPS = 6
_SHORTEST_SUM = 64


def tile_products(program: Program, threads: int) -> Program:
    """No element's sum changes its order, so results still do not depend on the threads."""
    users = program_users(program)

    def rule(steps: list[Step]) -> Iterator[Step]:
        position = 0
        while position < len(steps):
            group = _fusion_group(steps[position : position + _MOST_STEPS], users)
            loop = _Tiler(group, users).tiled(threads) if group else None
            yield loop or steps[position]
            position += len(group) if loop else 1

    return rewrite_blocks(program, rule)


def _fusion_group(steps: Sequence[Step], users: Counter[Slot]) -> list[Kernel | Product]:
    """From a product to the first other one after which its result is not used."""
    first = steps[0]
    if not isinstance(first, Product):
        return []
    group: list[Kernel | Product] = [first]
    for step in steps[1:]:
        if not isinstance(step, Kernel | Product):
            break
        group.append(step)
        if isinstance(step, Product) and first.result in _private(group, users):
            return group
    return []


def _written(steps: Sequence[Step]) -> dict[Slot, int]:
    """The slots that the steps write, other than scratch, and how many of the steps use each."""
    scratch = {slot for step in steps if isinstance(step, Kernel) for slot in step.scratch}
    written = set().union(*map(written_slots, steps)) - scratch
    return {slot: n for slot, n in slot_users(Block(list(steps))).items() if slot in written}


def _private(steps: Sequence[Step], users: Counter[Slot]) -> list[Slot]:
    return [slot for slot, n in _written(steps).items() if n == users[slot] and slot.home is None]


def _row_axes(step: Kernel | Product) -> list[tuple[int, Dim]]:
    """The leading axes whose points are independent, with their sizes."""
    if isinstance(step, Product):
        return [(axis, size) for axis, size in enumerate(step.shape[:-1]) if size != 1]
    nest = step.nests[0]
    depth = step.depth or (0 if nest.reduced or nest.serial else len(nest.sizes))
    # The order in which a lone or a short reduction is summed depends on the number of rows.
    if any(item.reduced and not at_most(_SHORTEST_SUM, item.sizes[-1]) for item in step.nests):
        return []
    return list(enumerate(nest.sizes[:depth]))


def _places(step: Kernel | Product) -> Iterator[tuple[Place, int | None]]:
    """Each access. A right operand comes with the axis of rows, which is its own depth."""
    scratch = step.scratch if isinstance(step, Kernel) else ()
    for nest in nests_of(step):
        yield from ((place, None) for place in nest.places if place.slot not in scratch)
    if isinstance(step, Product):
        yield from ((step.left, None), (step.right, len(step.shape) - 2), (step.output, None))


class _Tiler:
    def __init__(self, steps: Sequence[Kernel | Product], users: Counter[Slot]) -> None:
        self.steps = steps
        self.private = _private(steps, users)
        self.written = _written(steps)
        self.accesses = Counter(place.slot for step in steps for place, _ in _places(step))

    def tiled(self, threads: int) -> Repeat | None:
        """The loop over tiles: single items of the outer axes, and a block of the next one."""
        total = sum(slot.nbytes for slot in self.private)
        budget = threads * _THREAD_BYTES
        if total < _FEWEST_TILES * budget:
            return None
        sizes: list[int] = []
        for _, size in _row_axes(self.steps[0]):
            if not isinstance(size, int) or not self._is_shared([*sizes, size]):
                break
            sizes.append(size)
            fitting = budget * math.prod(sizes) // total
            if self._is_rows(len(sizes) - 1):
                fitting = max(fitting, threads * _THREAD_ROWS)
            blocks = (block for block in range(fitting, fitting // 2, -1) if size % block == 0)
            if block := next(blocks, None):
                _log.debug("tiling %d steps: %d of %s at a time", len(self.steps), block, sizes)
                return self._loop(sizes, block)
            if fitting:
                return None
        return None

    def _is_rows(self, level: int) -> bool:
        products = (step for step in self.steps if isinstance(step, Product))
        return any(_row_axes(step)[level][0] == len(step.shape) - 2 for step in products)

    def _is_shared(self, sizes: Sequence[int]) -> bool:
        """Whether each item of the last of these axes has its own run of all that is written.

        Accesses stay inside their arrays, so one that moves by a whole run stays inside the run.
        """
        for step in self.steps:
            axes = _row_axes(step)[: len(sizes)]
            if [size for _, size in axes] != sizes:
                return False
            axis = axes[-1][0]
            for place, unmoved in _places(step):
                slot = place.slot
                is_only_stored = self.accesses[slot] == 1 and slot not in self.private
                if slot not in self.written or is_only_stored:
                    continue
                run = None if axis == unmoved else stride(place.offset, axis)
                if run is None or run * math.prod(sizes) != slot.size:
                    return False
        return True

    def _loop(self, sizes: Sequence[int], block: int) -> Repeat:
        blocks = [*[1] * (len(sizes) - 1), block]
        count = math.prod(sizes) // block
        tiles = {slot: Slot(slot.dtype, (slot.size or 0) // count) for slot in self.private}
        counters = [Value(INDEX_SCALAR, Region()) for _ in sizes]
        starts = [counter.dim * length for counter, length in zip(counters, blocks, strict=True)]
        steps: list[Step] = [_Tile(step, starts, blocks, tiles).step() for step in self.steps]
        kept = tuple(slot for slot in self.written if slot not in tiles)
        for counter, size, length in reversed(list(zip(counters, sizes, blocks, strict=True))):
            body = Block(steps, [ALWAYS])
            loop = Repeat(size // length, counter, (ALWAYS,), (), body, (), kept)
            steps = [loop]
        return loop


class _Tile:
    """One step, on the tile of its leading axes that has these starts and lengths."""

    def __init__(
        self,
        whole: Kernel | Product,
        starts: Sequence[Dim],
        lengths: Sequence[int],
        tiles: dict[Slot, Slot],
    ) -> None:
        axes = [axis for axis, _ in _row_axes(whole)]
        self.whole = whole
        self.starts = dict(zip(axes, starts, strict=False))
        self.lengths = dict(zip(axes, lengths, strict=False))
        self.tiles = tiles
        self.scratch = whole.scratch if isinstance(whole, Kernel) else ()

    def step(self) -> Step:
        whole = self.whole
        nests = tuple(
            nest.rewritten(self._rewriter(nest.sizes), self._sizes(nest.sizes))
            for nest in nests_of(whole)
        )
        if isinstance(whole, Kernel):
            return dataclasses.replace(whole, nests=nests)
        rewriter = self._rewriter(whole.shape)
        left, output = rewriter.place(whole.left), rewriter.place(whole.output)
        right = self._rewriter(whole.shape, unmoved=len(whole.shape) - 2).place(whole.right)
        target = output.slot, nests[0] if nests else None, output.offset
        return Product(self._sizes(whole.shape), whole.depth, left, right, *target, whole.origin)

    def _sizes(self, sizes: Shape) -> Shape:
        return tuple(self.lengths.get(axis, size) for axis, size in enumerate(sizes))

    def _rewriter(self, sizes: Shape, unmoved: int | None = None) -> Rewriter:
        starts = [0 if at == unmoved else self.starts.get(at, 0) for at in range(len(sizes))]
        back = tuple(dims.axis(axis) - start for axis, start in enumerate(starts))

        def move(place: Place) -> Place:
            """What holds only one tile is indexed from the start of that tile."""
            if place.slot in self.tiles:
                return Place.flat(self.tiles[place.slot], dims.fill(place.offset, "i", back))
            if place.slot in self.scratch:
                index = tuple(dims.fill(entry, "i", back) for entry in place.index)
                return Place(place.slot, place.shape, index)
            return place

        return Rewriter([dims.axis(axis) + start for axis, start in enumerate(starts)], move)
