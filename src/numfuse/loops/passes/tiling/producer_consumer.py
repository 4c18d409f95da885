"""Producer-consumer tiling: runs the steps from one product to another a tile of rows at a time.

What passes between them then needs memory for one tile only, and stays in the cache. Attention,
`softmax(q @ k.T) @ v`, becomes

    tiles of rows, with private scores:
        scores = q[rows] @ k.T
        result[rows] = softmax(scores) @ v

and never holds all of its scores. Each thread takes whole tiles. With run-time sizes, the
tiles are sized as the program runs.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape, Symbol
from numfuse.ir.graph import Value
from numfuse.ir.shapes import ceiling, static_size, unravel
from numfuse.ir.sizes import guess
from numfuse.loops.ir.bookkeeping import can_lead
from numfuse.loops.ir.expressions import Place, Rewriter, Slot, axes_in, stride
from numfuse.loops.ir.program import (
    Allocate,
    Block,
    Kernel,
    Nest,
    Product,
    Program,
    Reserve,
    Step,
    Swap,
    nests_of,
    program_users,
    slot_users,
    walk,
    written_slots,
)
from numfuse.loops.ir.tiles import counter, named, tile_step
from numfuse.loops.passes.rewriting import rewrite_blocks

_log = logging.getLogger(__name__)
_TILE_BYTES = 1 << 20
_SMALLEST_SHARE = 16  # A tile may be so many times smaller, to give each thread some.
_TILE_ROWS = 256  # Fewer would not repay packing the right operands again.
_FEWEST_TILES = 3  # For each thread.
_MOST_STEPS = 6
_PRODUCT_SPEED = 4  # The multiply-adds that a product does in the time of a kernel's addition.
_SHORTEST_SUM = 64


def tile_products(program: Program, threads: int) -> Program:
    """No element's sum changes its order, so results still do not depend on the threads."""
    users, shapes = program_users(program), _fixed_shapes(program)

    def rule(steps: list[Step]) -> Iterable[Step]:
        done: list[Step] = []
        gone: set[Slot] = set()
        position = 0
        while position < len(steps):
            ahead, group = _fusion_group(steps, position, users)
            tiler = _Tiler(group, users, shapes)
            if group and (loop := tiler.tiled(threads)):
                done += [*ahead, *loop]
                gone.update(tiler.private)
                position += len(ahead) + len(group)
            else:
                done.append(steps[position])
                position += 1
        return (step for step in done if not (isinstance(step, Reserve) and step.slot in gone))

    return rewrite_blocks(program, rule)


def _fixed_shapes(program: Program) -> dict[Slot, Shape]:
    """For the slots of run-time size that are given room once, the shape of that."""
    found: dict[Slot, Shape | None] = {}
    for step in walk(program.body):
        if isinstance(step, Reserve | Allocate):
            is_first = step.slot not in found and step.slot.home is None
            found[step.slot] = step.shape if is_first else None
        elif isinstance(step, Swap):
            found[step.first] = found[step.second] = None
    return {slot: shape for slot, shape in found.items() if shape is not None}


def _fusion_group(
    steps: Sequence[Step], start: int, users: Counter[Slot]
) -> tuple[list[Step], list[Kernel | Product]]:
    """From a product to the first other one after which its result is not used.

    Also gives the steps among those that have to run ahead of them.
    """
    first = steps[start]
    if not isinstance(first, Product):
        return [], []
    ahead: list[Step] = []
    group: list[Kernel | Product] = [first]
    for step in itertools.islice(steps, start + 1, None):
        if can_lead(step, group):
            ahead.append(step)
            continue
        if not isinstance(step, Kernel | Product) or len(group) == _MOST_STEPS:
            break
        group.append(step)
        if isinstance(step, Product) and first.result in _private(group, users):
            return ahead, group
    return [], []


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
    if any(item.reduced and guess(item.sizes[-1]) < _SHORTEST_SUM for item in step.nests):
        return []
    return list(enumerate(nest.sizes[:depth]))


def _may_sum_unevenly(nest: Nest) -> bool:
    """Whether rows that share a load may be summed four at a time, and the rest another way."""
    if len(nest.stores) > 1 or not nest.stores[0].is_rounded_sum or not (row := min(nest.reduced)):
        return False
    moving = (axes_in(place.offset) for place in nest.loads)
    return any(row - 1 not in axes and not axes.isdisjoint(nest.reduced) for axes in moving)


def _places(step: Kernel | Product) -> Iterator[tuple[Place, int | None]]:
    """Each access. A right operand comes with the axis of rows, which is its own depth."""
    scratch = step.scratch if isinstance(step, Kernel) else ()
    for nest in nests_of(step):
        yield from ((place, None) for place in nest.places if place.slot not in scratch)
    if isinstance(step, Product):
        yield from ((step.left, None), (step.right, len(step.shape) - 2), (step.output, None))


class _Level(NamedTuple):
    """How one axis is cut: into `trips` tiles, of which the first `spare` have one more item."""

    trips: Dim
    length: Dim
    longest: Dim
    spare: Dim = 0


def _spelt_out(dim: Dim) -> Dim:
    def meaning(symbol: Symbol) -> Dim | None:
        if isinstance(symbol, Value) and not symbol.producer and symbol.expression is not None:
            return _spelt_out(symbol.expression)
        return None

    return dims.substitute(dim, meaning)


def _balanced_level(size: Dim, fewest: Dim, ahead: list[Step]) -> _Level:
    """Tiles of at least so many items, or one of all. Their lengths differ by at most one."""
    if fewest == 1:
        return _Level(size, 1, 1)
    trips = named(dims.maximum(size // fewest, 1), 1, size + 1, ahead)
    shorter = named(size // trips, 0, size, ahead)
    longest = _spelt_out(ceiling(size, trips))  # An export plans its memory by the inputs' sizes.
    return _Level(trips, shorter, longest, size - trips * shorter)


class _Tiler:
    def __init__(
        self, steps: Sequence[Kernel | Product], users: Counter[Slot], shapes: Mapping[Slot, Shape]
    ) -> None:
        self.steps = steps
        self.shapes = shapes
        self.private = _private(steps, users) if steps else []
        self.written = _written(steps) if steps else {}
        self.accesses = Counter(place.slot for step in steps for place, _ in _places(step))

    def tiled(self, threads: int) -> list[Step]:
        """The loop over tiles, after the scalars that it needs. Nothing if it would not pay."""
        if all(slot.size is not None for slot in self.private):
            return self._static(threads)
        return self._dynamic(threads)

    def _static(self, threads: int) -> list[Step]:
        """Single items of the outer axes, and a block of the next one that divides it."""
        total = sum(slot.nbytes for slot in self.private)
        if total < _FEWEST_TILES * threads * _TILE_BYTES:
            return []
        sizes: list[int] = []
        for _, size in _row_axes(self.steps[0]):
            if not isinstance(size, int) or not self._is_shared([*sizes, size]):
                break
            sizes.append(size)
            items = math.prod(sizes)
            fitting = _TILE_BYTES * items // total
            if self._is_rows(len(sizes) - 1):
                fitting = max(fitting, _TILE_ROWS)
            blocks = [at for at in range(fitting, fitting // 2, -1) if size % at == 0]
            # The last tiles should leave few threads idle.
            if blocks := [at for at in blocks if -(items // at) % threads * 4 <= items // at]:
                _log.debug("tiling %d steps: %d of %s at a time", len(self.steps), blocks[0], sizes)
                levels = [_Level(outer, 1, 1) for outer in sizes[:-1]]
                return self._tiles(
                    [*levels, _Level(size // blocks[0], blocks[0], blocks[0])], sizes
                )
            if fitting:
                break
        return []

    def _dynamic(self, threads: int) -> list[Step]:
        """As many items of each axis as fit. With two or more, the axes inside it are whole."""
        sizes: list[Dim] = []
        for _, size in _row_axes(self.steps[0]):
            if not self._is_shared([*sizes, size]):
                break
            sizes.append(size)
            if self._is_rows(len(sizes) - 1):
                break
        if not sizes or any(_may_sum_unevenly(nest) for at in self.steps for nest in nests_of(at)):
            return []
        _log.debug("tiling %d steps along %s", len(self.steps), sizes)
        item = sum(dims.product(self._item(at, sizes)) * at.dtype.itemsize for at in self.private)
        ahead, levels = list[Step](), list[_Level]()
        share = dims.product(sizes) // (_FEWEST_TILES * threads)
        fitting = _TILE_BYTES // dims.maximum(item, 1)
        fitting = dims.maximum(dims.minimum(fitting, share), fitting // _SMALLEST_SHARE)
        fitting = named(fitting, 0, _TILE_BYTES, ahead)
        for level, size in reversed(list(enumerate(sizes))):
            fewest = _TILE_ROWS if self._is_rows(level) else 1
            levels.insert(0, _balanced_level(size, dims.maximum(fitting, fewest), ahead))
            if level:
                fitting = named(fitting // dims.maximum(size, 1), 0, _TILE_BYTES, ahead)
        return [*ahead, *self._tiles(levels, sizes)]

    def _size(self, slot: Slot) -> Dim | None:
        return dims.product(self.shapes[slot]) if slot in self.shapes else slot.size

    def _item(self, slot: Slot, sizes: Sequence[Dim]) -> Shape:
        """The shape of what a private slot holds for one item of the last of these axes."""
        size = dims.exact_quotient(self._size(slot) or 0, dims.product(sizes))
        assert size is not None
        shape = self.shapes.get(slot, ())
        tails = (shape[axis:] for axis in range(len(shape)))
        return next((tail for tail in tails if dims.product(tail) == size), (size,))

    def _is_rows(self, level: int) -> bool:
        products = (step for step in self.steps if isinstance(step, Product))
        return any(_row_axes(step)[level][0] == len(step.shape) - 2 for step in products)

    def _is_shared(self, sizes: Sequence[Dim]) -> bool:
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
                if run is None or slot.layout or run * dims.product(sizes) != self._size(slot):
                    return False
        return True

    def _tiles(self, levels: Sequence[_Level], sizes: Sequence[Dim]) -> list[Step]:
        trips = tuple(level.trips for level in levels)
        tile, steps = counter(dims.product(trips)), list[Step]()
        starts, lengths = [], []
        for level, size, number in zip(levels, sizes, unravel(tile.dim, trips), strict=True):
            number = named(number, 0, level.trips - 1, steps)
            before, after = (dims.minimum(number + at, level.spare) for at in (0, 1))
            starts.append(named(number * level.length + before, 0, size, steps))
            lengths.append(
                named(level.length + after - before, 0, size, steps)
                if level.spare != 0
                else level.length
            )
        longest = tuple(level.longest for level in levels)
        shapes = {slot: longest + self._item(slot, sizes) for slot in self.private}
        own = {slot: Slot(slot.dtype, static_size(shape)) for slot, shape in shapes.items()}
        steps += [Reserve(to, shapes[at]) for at, to in own.items() if to.size is None]
        steps += [_Tile(step, starts, lengths, own).step() for step in self.steps]
        products = (step for step in self.steps if isinstance(step, Product))
        work = sum(dims.product(step.shape) * step.depth for step in products) // _PRODUCT_SPEED
        work += sum(nest.work for step in self.steps for nest in nests_of(step))
        return [tile_step(tile, dims.product(trips), steps, work, list(own.values()))]


class _Tile:
    """One step, on the tile of its leading axes that has these starts and lengths."""

    def __init__(
        self,
        whole: Kernel | Product,
        starts: Sequence[Dim],
        lengths: Sequence[Dim],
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
