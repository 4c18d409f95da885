"""Makes a product's operand as the product needs it, and halves the work of `a.T @ a`.

A convolution is lowered as a copy of every window, and a product of those *patches* with the
filters. The patches are many times the size of the image. With only a few filters, a nest sums over
the windows where they lie. Otherwise each tile copies its own patches, which stay in the cache:

    tiles s0 < 64, private m2:
      kernel: m2[...] = m0[...]
      m3[16384*s0 + ...] = matmul[256, 64](m2, m1, depth 288)

Tiles cut the operand's longest axis. For the filters' gradient, or a covariance of centred data,
that is the depth, so the tiles add up their products. A symmetric product needs only its lower
triangle, which is then mirrored.
"""

from __future__ import annotations

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.shapes import at_most, ceiling, offset_of, static_size, unravel
from numfuse.ir.sizes import guess
from numfuse.ir.types import BOOL, DType
from numfuse.loops.ir import kept, tiles
from numfuse.loops.ir.expressions import (
    Apply,
    Expression,
    Literal,
    Load,
    Place,
    Position,
    Rewriter,
    Slot,
    axes_in,
    combined,
    stride,
)
from numfuse.loops.ir.program import (
    Kernel,
    Nest,
    Product,
    Program,
    Reduction,
    Reserve,
    Step,
    Store,
    program_users,
    slots_of,
    walk,
    written_slots,
)
from numfuse.loops.passes.rewriting import Unsuitable, require, rewrite_blocks
from numfuse.loops.passes.tiling.products import Contraction, axes_of, dense, moved
from numfuse.ops.elementwise import Cast, Elementwise

_log = logging.getLogger(__name__)
_TILE_BYTES = 256 << 10
_SHORTEST_TILE = 256  # Less would not repay packing the other operand again.
_FEWEST_TILES = 4
_FEW_FILTERS = 16
_SMALL_RESULT = 512  # So few elements would leave most of the routine's registers idle.
_MOST_PARTS = 8
_LARGEST_PARTIAL = 1 << 17
_SHALLOWEST_HALVED = 160  # Mirroring an element costs as much as half so many terms.
_NARROWEST_HALVED = 64
_TOTAL = np.dtype(np.float64)


def fuse_operands(program: Program) -> Program:
    if not any(isinstance(step, Product) for step in walk(program.body)):
        return program
    users = program_users(program)

    def rule(steps: list[Step]) -> Iterable[Step]:
        changes: dict[int, list[Step]] = {}
        gone: set[Slot] = set()
        for position, step in enumerate(steps):
            for nest in reversed(step.nests) if isinstance(step, Kernel) else ():
                if position not in changes and (found := _fused(steps, position, nest, users)):
                    if changes.keys().isdisjoint(found):
                        changes |= found
                        gone.add(nest.stores[0].place.slot)
            if isinstance(step, Product) and position not in changes:
                changes[position] = _halved(Contraction.of(step)) or [step]
        new = (item for at, step in enumerate(steps) for item in changes.get(at, [step]))
        return (step for step in new if not (isinstance(step, Reserve) and step.slot in gone))

    return rewrite_blocks(program, rule)


def _fused(
    steps: Sequence[Step], position: int, maker: Nest, users: Counter[Slot]
) -> dict[int, list[Step]]:
    """What replaces a nest's kernel and the products that read its array, if only those do."""
    kernel, store = steps[position], maker.stores[0]
    assert isinstance(kernel, Kernel)
    slot, sources = store.place.slot, {place.slot for place in maker.loads}
    is_plain = len(maker.stores) == 1 and not (maker.reduced or maker.serial or store.is_alarm)
    if not is_plain or slot.home is not None or slot in sources or users[slot] < 2:
        return {}
    if len(maker.sizes) < 2 or store.place.offset != dense(maker.sizes):
        return {}
    index = next(at for at, nest in enumerate(kernel.nests) if nest is maker)
    others = kernel.nests[:index] + kernel.nests[index + 1 :]
    if any(place.slot is slot for nest in others for place in nest.places):
        return {}
    changes = {position: _without(kernel, others, sources)}
    written = {item.place.slot for nest in others[index:] for item in nest.stores}
    for at, step in itertools.islice(enumerate(steps), position + 1, None):
        written |= written_slots(step)
        if slot in written or not written.isdisjoint(sources):
            break
        if slot in slots_of(step):
            try:
                changes[at] = _reading(step, maker)
            except Unsuitable as reason:
                _log.debug("an operand over %s is stored: %s", maker.sizes, reason)
                break
            if len(changes) == users[slot]:
                return changes
    return {}


def _without(kernel: Kernel, nests: tuple[Nest, ...], sources: set[Slot]) -> list[Step]:
    """The rest of a kernel. What it passed to the missing nest can no longer be scratch."""
    shapes = {store.place.slot: store.place.shape for nest in nests for store in nest.stores}
    whole = [slot for slot in kernel.scratch if slot in sources]
    steps: list[Step] = [Reserve(slot, shapes[slot]) for slot in whole if slot.size is None]
    scratch = tuple(slot for slot in kernel.scratch if slot not in sources)
    depth = kernel.depth if len(nests) > 1 or scratch else 0
    return [*steps, replace(kernel, nests=nests, depth=depth, scratch=scratch)] if nests else steps


def _has_windows(maker: Nest) -> bool:
    """Whether it is a copy that takes elements several times."""
    value = maker.stores[0].value
    while isinstance(value, Apply) and isinstance(value.op, Cast):
        (value,) = value.operands
    if not isinstance(value, Load) or value.operands:
        return False
    steps = [stride(value.place.offset, axis) for axis in range(len(maker.sizes))]
    has_sum = any(len(axes_in(entry)) > 1 for entry in value.place.index)
    return None not in steps and (has_sum or len(set(steps)) < len(steps))


def _spans(maker: Nest, place: Place, sizes: Shape) -> dict[int, range]:
    """For each axis of a product that moves through the array, the nest's axes that it joins."""
    spans, count, offset = {}, len(maker.sizes), place.offset
    for axis, size in enumerate(sizes):
        if size == 1 or (step := stride(place.offset, axis)) == 0:
            continue
        stops = (at for at in range(count, 0, -1) if dims.product(maker.sizes[at:]) == step)
        stop = next(stops, 0)
        starts = (at for at in range(stop) if dims.product(maker.sizes[at:stop]) == size)
        spans[axis] = range(next(starts, stop), stop)
        require(spans[axis], "the product splits one of its axes")
        offset -= dims.product(maker.sizes[stop:]) * dims.axis(axis)
    is_all = sorted(itertools.chain(*spans.values())) == list(range(count))
    require(is_all and offset == 0, "the product reads only some of it")
    return spans


def _reading(step: Step, maker: Nest) -> list[Step]:
    if not isinstance(step, Product):
        raise Unsuitable("something else reads it")
    whole, slot = Contraction.of(step), maker.stores[0].place.slot
    require(not step.epilogue or all(at.slot is not slot for at in step.epilogue.places), "reread")
    sides = [side for side, place in enumerate(whole.operands) if place.slot is slot]
    require(whole.is_symmetric or (len(sides) == 1 and _has_windows(maker)), "it has no windows")
    spans = _spans(maker, whole.operands[sides[0]], whole.sizes)
    *_, rows, columns, depth = range(len(whole.sizes))
    own, other = (columns, rows) if sides[0] else (rows, columns)
    is_deep = guess(whole.sizes[depth]) > guess(whole.sizes[own]) or whole.is_symmetric
    if not is_deep and at_most(whole.sizes[other], _FEW_FILTERS) and depth in spans:
        return [Kernel((_direct(whole, maker, sides[0], spans),)), *whole.finish()]
    order = [axis for axis in spans if axis < rows]
    if is_deep and depth in spans and _has_small_result(whole):
        return _by_depth(whole, _Operand(maker, spans, [depth], whole))
    require(not whole.is_symmetric, "the result is large")
    order += [own] if own in spans and not (is_deep and order) else []
    operand = _Operand(maker, spans, order, whole)
    index = tiles.counter(operand.trips)
    body, part = operand.tile(index.dim)
    work = dims.product(whole.sizes)
    return [tiles.tile_step(index, operand.trips, [*body, part.product()], work, operand.private)]


def _has_small_result(whole: Contraction) -> bool:
    size = static_size(whole.sizes[:-1])
    return len(whole.sizes) == 3 and size is not None and 0 < size <= _LARGEST_PARTIAL


def _direct(whole: Contraction, maker: Nest, side: int, spans: dict[int, range]) -> Nest:
    """The product as a nest, in which the operand's own axes are apart again."""
    sizes: list[Dim] = []
    positions: list[Dim] = []
    own: list[Dim] = [0] * len(maker.sizes)
    for axis, size in enumerate(whole.sizes):
        parts = tuple(maker.sizes[at] for at in spans[axis]) if axis in spans else (size,)
        first = len(sizes)
        sizes += parts
        positions.append(offset_of(parts, axes_of(sizes)[first:]))
        for new, old in enumerate(spans.get(axis, ()), first):
            own[old] = dims.axis(new)
    window = Rewriter(own).expression(maker.stores[0].value)
    other = Load(moved(whole.operands[1 - side], positions))
    store = whole.store(window, other, moved(whole.output, positions))
    return Nest(tuple(sizes), (store,), frozenset(range(first, len(sizes))))


def _block(size: Dim, wanted: int) -> int:
    """About so many. A divisor is best, since all tiles are then alike."""
    if not isinstance(size, int):
        return wanted
    near = sorted(range((wanted + 1) // 2, 2 * wanted), key=lambda block: abs(block - wanted))
    return next((block for block in near if size % block == 0), wanted)


class _Cut(NamedTuple):
    start: Dim
    length: Dim


def _cut(size: Dim, block: int, number: Dim) -> _Cut:
    is_even = dims.exact_quotient(size, block) is not None
    return _Cut(number * block, block if is_even else dims.minimum(block, size - number * block))


class _Operand:
    """An operand that is made a tile at a time. Some of the product's axes are cut, in `order`."""

    def __init__(
        self, maker: Nest, spans: dict[int, range], order: Sequence[int], whole: Contraction
    ) -> None:
        self.maker, self.spans, self.whole = maker, spans, whole
        self.slot = maker.stores[0].place.slot
        self.blocks: dict[int, int] = {}
        likely = list(map(guess, maker.sizes))
        cuttable = [at for axis in order for at in spans[axis]]
        require(cuttable, "no axis can be cut")
        size = self.slot.dtype.itemsize * math.prod(likely)
        budget = _TILE_BYTES
        if order[-1] >= len(whole.sizes) - 3:
            points = math.prod(likely[at] for at in cuttable)
            budget = max(budget, _SHORTEST_TILE * size // max(points, 1))
        is_open = static_size(maker.sizes) is None
        require(size and (is_open or size >= _FEWEST_TILES * budget), "it is small")
        for axis in cuttable:
            size //= likely[axis]
            self.blocks[axis] = _block(maker.sizes[axis], max(budget // size, 1))
            if size <= budget:
                break
        self.counts = tuple(ceiling(maker.sizes[at], block) for at, block in self.blocks.items())
        self.trips = dims.product(self.counts)
        require(not at_most(self.trips, _FEWEST_TILES - 1), "it has few tiles")
        self.shape = tuple(self.blocks.get(at, size) for at, size in enumerate(maker.sizes))
        self.private = [Slot(self.slot.dtype, static_size(self.shape))]

    def tile(self, number: Dim) -> tuple[list[Step], Contraction]:
        """The steps that make one tile, and the part of the product that reads it."""
        maker, whole, (buffer,) = self.maker, self.whole, self.private
        steps: list[Step] = [Reserve(buffer, self.shape)] if buffer.size is None else []
        cuts = [_Cut(0, size) for size in maker.sizes]
        numbers = unravel(number, self.counts)
        for (axis, block), count, at in zip(self.blocks.items(), self.counts, numbers, strict=True):
            cuts[axis] = _cut(maker.sizes[axis], block, tiles.named(at, 0, count - 1, steps))
        axes = [axis + cut.start for axis, cut in zip(axes_of(maker.sizes), cuts, strict=True)]
        value = Rewriter(axes).expression(maker.stores[0].value)
        store = replace(maker.stores[0], place=Place.flat(buffer, dense(self.shape)), value=value)
        steps.append(Kernel((Nest(tuple(cut.length for cut in cuts), (store,)),)))
        starts: list[Dim] = [0] * len(whole.sizes)
        sizes = list(whole.sizes)
        for axis, span in self.spans.items():
            joined = tuple(maker.sizes[at] for at in span)
            starts[axis] = offset_of(joined, [cuts[at].start for at in span])
            sizes[axis] = dims.product(cuts[at].length for at in span)
        part = whole.part(tuple(starts), tuple(sizes))
        left, right = (
            self._within(old) if old.slot is self.slot else new
            for old, new in zip(whole.operands, part.operands, strict=True)
        )
        return steps, replace(part, operands=(left, right))

    def _within(self, place: Place) -> Place:
        spans = _spans(self.maker, place, self.whole.sizes).items()
        steps = (dims.axis(axis) * dims.product(self.shape[span.stop :]) for axis, span in spans)
        return Place.flat(self.private[0], sum(steps))


class _Stored:
    """Operands that are in memory already, cut along the depth."""

    def __init__(self, whole: Contraction) -> None:
        self.whole, self.private = whole, list[Slot]()
        row = guess(whole.sizes[0]) * whole.output.slot.dtype.itemsize
        self.block = max(_TILE_BYTES // row // _SHORTEST_TILE, 2) * _SHORTEST_TILE
        self.trips = ceiling(whole.sizes[-1], self.block)

    def tile(self, number: Dim) -> tuple[list[Step], Contraction]:
        rows, columns, depth = self.whole.sizes
        start, length = _cut(depth, self.block, number)
        return [], self.whole.part((0, 0, start), (rows, columns, length))


def _by_depth(whole: Contraction, operand: _Operand | _Stored) -> list[Step]:
    """A few parts, each the sum of some tiles' products. The sums are in double precision."""
    shape, dtype, trips = whole.sizes[:-1], whole.output.slot.dtype, operand.trips
    term, total = (Place.flat(Slot(at, static_size(shape)), dense(shape)) for at in (dtype, _TOTAL))
    count = dims.minimum(trips, _MOST_PARTS)
    outer, inner = tiles.counter(count), tiles.counter(trips)
    ahead: list[Step] = []
    first, stop = ((outer.dim + at) * trips // dims.maximum(count, 1) for at in (0, 1))
    own = tiles.named(stop - first, 0, trips, ahead)
    body: list[Step] = []
    made, part = operand.tile(tiles.named(first + inner.dim, 0, trips - 1, body))
    part = replace(part, output=term, epilogue=None)
    has_dots = stride(part.operands[1].offset, 1) != 1  # Each of which has its lanes to add up.
    if at_most(dims.product(shape) * (4 if has_dots else 1), _SMALL_RESULT):
        body += [*made, Kernel((part.nest(),))]
    elif guess(part.transposed().packing()) < guess(part.packing()):
        term = Place.flat(term.slot, dims.axis(0) + shape[0] * dims.axis(1))
        body += [*made, replace(part, output=term).transposed().product()]
    else:
        body += [*made, part.product(whole.is_symmetric)]
    added = combined("add", Load(total), _cast(Load(term), _TOTAL))
    body.append(Kernel((Nest(shape, (Store(total, added),)),)))
    steps = [*ahead, tiles.plain_loop(inner, own, body)]
    private, reduction = [*operand.private, term.slot], Reduction(total.slot, shape, "add")
    parts = tiles.tile_step(outer, count, steps, dims.product(whole.sizes), private, [reduction])
    found: Expression = Load(total)
    if whole.is_symmetric:
        found = kept.choose(_is_upper(2), Load(_mirrored(total, 2)), found)
    clear, deliver = Store(total, Literal(0, _TOTAL)), Store(whole.output, _cast(found, dtype))
    last = Nest(shape, (deliver,), serial=frozenset([0, 1]))  # It is not worth the code of vectors.
    return [Kernel((Nest(shape, (clear,)),)), parts, Kernel((last,)), *whole.finish()]


def _cast(value: Expression, dtype: DType) -> Expression:
    return value if value.dtype == dtype else Apply(Cast(dtype), [value], dtype)


def _is_upper(rank: int) -> Expression:
    row, column = (Position(dims.axis(rank - back)) for back in (2, 1))
    return Apply(Elementwise("less"), [row, column], BOOL)


def _mirrored(place: Place, rank: int) -> Place:
    *batch, row, column = map(dims.axis, range(rank))
    return moved(place, [*batch, column, row])


def _halved(whole: Contraction) -> list[Step]:
    """The steps for a symmetric product, if it is one and large enough."""
    shape, depth = whole.sizes[:-1], whole.sizes[-1]
    if not whole.is_symmetric or at_most(depth, _SHALLOWEST_HALVED) or at_most(shape[-1], 4):
        return []
    if _has_small_result(whole) and not at_most(
        (stored := _Stored(whole)).trips, _FEWEST_TILES - 1
    ):
        return _by_depth(whole, stored)
    if at_most(shape[-1], _NARROWEST_HALVED):
        return []
    rank, output = len(shape), whole.output
    mirror = kept.masked(output, Load(_mirrored(output, rank)), [_is_upper(rank)])
    lower = replace(whole, epilogue=None).product(is_triangle=True)
    return [lower, Kernel((Nest(shape, (mirror,)),)), *whole.finish()]
