"""Runs a sort or a selection, with the steps around it, on a tile of rows at a time.

In `np.sort(distances(x, y), axis=1)[:, :5]` each row of distances is then made, searched and
forgotten while it is in the cache, and the whole matrix never exists:

    tiles s0 < 1500, private m3, m4:
      kernel:  m3[i1] = distance(x[s0], y[i1])
      extremes for 1 items: m3[4000], m4[5]
      kernel:  result[5*s0 + i1] = m4[i1]
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.shapes import at_most, ceiling, static_size
from numfuse.loops.ir.bookkeeping import can_lead
from numfuse.loops.ir.expressions import Load, Place, Rewriter, Slot
from numfuse.loops.ir.program import (
    Block,
    Kernel,
    Nest,
    Product,
    Program,
    Reserve,
    RoutineCall,
    Step,
    Store,
    nests_of,
    program_users,
    slot_users,
    slots_of,
    written_slots,
)
from numfuse.loops.ir.tiles import counter, named, tile_step
from numfuse.loops.passes.rewriting import rewrite_blocks
from numfuse.ops.reductions import ArgSort, Extremes, Partition, Sort

_Link: TypeAlias = Kernel | Product | RoutineCall

_TILE, _TILE_OF_PRODUCT = 1 << 12, 1 << 16  # Elements.
_ROWS_OF_PRODUCT = 96  # Fewer would not repay packing the right operand again.
_FEWEST_TILES = 4
_FARTHEST = 8  # Steps on either side of the sort.


def tile_sorts(program: Program) -> Program:
    users = program_users(program)

    def rule(steps: list[Step]) -> list[Step]:
        for sort in [step for step in steps if _is_sort(step)]:
            if found := [at for at, step in enumerate(steps) if step is sort]:
                steps = _tiled_around(steps, found[0], users) or steps
        return steps

    return rewrite_blocks(program, rule)


def _is_sort(step: Step) -> bool:
    return isinstance(step, RoutineCall) and isinstance(
        step.op, Sort | ArgSort | Partition | Extremes
    )


def _tiled_around(steps: list[Step], middle: int, users: Counter[Slot]) -> list[Step] | None:
    """Tile the shortest run of steps around the sort that keeps the most arrays to itself."""
    sort = steps[middle]
    assert isinstance(sort, RoutineCall)
    if not sort.origin or sort.origin.operands[0].ndim < 2:
        return None
    rows, options = sort.origin.operands[0].shape[0], []
    for first in range(middle - 1, max(middle - _FARTHEST, 0) - 1, -1):
        ahead, links = list[Step](), list[_Link]()
        for at, step in enumerate(steps[first : middle + _FARTHEST], first):
            if not (isinstance(step, _Link) and _has_rows(step, rows)):
                if not (can_lead(step, links) or _is_apart(step, links)):
                    break
                ahead.append(step)
                continue
            links.append(step)
            if at >= middle and (chain := _Chain(links[:], rows, users)).holds(sort.slots[0]):
                options.append((len(chain.private), -len(links), first, at, ahead[:], chain))
    if not options:
        return None
    _, _, first, last, ahead, chain = max(options, key=lambda option: option[:2])
    if not (tiled := chain.tiled()):
        return None
    steps = [*steps[:first], *ahead, *tiled, *steps[last + 1 :]]
    return [
        step for step in steps if not (isinstance(step, Reserve) and step.slot in chain.private)
    ]


def _is_apart(step: Step, links: Sequence[_Link]) -> bool:
    """Whether this is a kernel that may run first, such as one that transposes an operand."""
    if not isinstance(step, Kernel):
        return False
    pairs = [pair for link in links for pair in ((step, link), (link, step))]
    return all(_written(one).isdisjoint(slots_of(other)) for one, other in pairs)


def _has_rows(step: _Link, rows: Dim) -> bool:
    """Whether its first axis is one of so many independent rows."""
    if isinstance(step, RoutineCall):
        stack = step.origin.operands[0].shape[:-1] if step.origin else ()
        return _is_sort(step) and stack[:1] == (rows,) and step.count == dims.product(stack)
    if isinstance(step, Product):
        return step.shape[0] == rows != 1
    nest = step.nests[0]
    scratch = (at for each in step.nests for at in each.places if at.slot in step.scratch)
    if any(place.index[:1] != (dims.axis(0),) for place in scratch):
        return False
    return nest.sizes[:1] == (rows,) and (bool(step.depth) or 0 not in nest.reduced | nest.serial)


def _arrays(step: RoutineCall) -> list[Place]:
    """Each operand and result, as a matrix with the chain's rows."""
    assert step.origin
    shapes = (value.shape for value in (*step.origin.operands, *step.origin.results))
    matrices = ((shape[0], dims.product(shape[1:])) for shape in shapes)
    index = dims.axis(0), dims.axis(1)
    return [Place(slot, shape, index) for slot, shape in zip(step.slots, matrices, strict=True)]


def _places(step: _Link) -> Iterator[Place]:
    if isinstance(step, RoutineCall):
        yield from _arrays(step)
    if isinstance(step, Product):
        right = step.right if len(step.shape) > 2 else Place.flat(step.right.slot, 0)
        yield from (step.left, right, step.output)
    scratch = step.scratch if isinstance(step, Kernel) else ()
    yield from (at for nest in nests_of(step) for at in nest.places if at.slot not in scratch)


def _written(step: _Link) -> set[Slot]:
    if isinstance(step, RoutineCall):
        return {step.slots[-1]}
    return written_slots(step).difference(step.scratch if isinstance(step, Kernel) else ())


class _Chain:
    def __init__(self, links: Sequence[_Link], rows: Dim, users: Counter[Slot]) -> None:
        self._links, self._rows = links, rows
        written = set().union(*map(_written, links))
        own = [place for link in links for place in _places(link) if place.slot in written]
        self._lengths = {place.slot: dims.product(place.shape[1:]) for place in own}  # Of a row.
        self._is_by_rows = all(
            (place.shape[:1], place.index[:1]) == ((rows,), (dims.axis(0),))
            and dims.product(place.shape[1:]) == self._lengths[place.slot]
            for place in own
        )
        used = slot_users(Block(list(links)))
        self.private = [at for at in self._lengths if used[at] == users[at] and at.home is None]
        # What a row starts with may be left from an earlier run of these steps, in a loop.
        self.private = [at for at in self.private if self._is_made_first(at)]

    def _is_made_first(self, slot: Slot) -> bool:
        first = next(link for link in self._links if slot in slots_of(link))
        if isinstance(first, Kernel):
            nest = next(at for at in first.nests if any(place.slot is slot for place in at.places))
            return all(place.slot is not slot for place in nest.loads)
        return slot in _written(first)

    def holds(self, slot: Slot) -> bool:
        return self._is_by_rows and slot in self.private

    def tiled(self) -> list[Step]:
        """Nothing if there would be too few tiles."""
        has_product = any(isinstance(link, Product) for link in self._links)
        room, least = (_TILE_OF_PRODUCT, _ROWS_OF_PRODUCT) if has_product else (_TILE, 1)
        longest = dims.maximum(sum(self._lengths[slot] for slot in self.private), 1)
        ahead, steps = list[Step](), list[Step]()
        self._height = named(dims.maximum(room // longest, least), least, max(room, least), ahead)
        if at_most(count := ceiling(self._rows, self._height), _FEWEST_TILES - 1):
            return []
        tile = counter(count)
        self._start = tile.dim * self._height
        is_even = isinstance(self._height, int) and dims.exact_quotient(self._rows, self._height)
        own = self._height if is_even else dims.minimum(self._height, self._rows - self._start)
        self._own = named(own, 1, max(room, least), steps)
        self._room, self._least, self._reserves = room, least, list[Reserve]()
        self._tiles = {slot: self._new_tile(slot, self._lengths[slot]) for slot in self.private}
        self._all = list(self._tiles.values())
        body = [step for link in self._links for step in self._on_tile(link)]
        work = sum(map(_work, self._links))
        return [*ahead, tile_step(tile, count, [*steps, *self._reserves, *body], work, self._all)]

    def _new_tile(self, slot: Slot, length: Dim) -> Slot:
        tile = Slot(slot.dtype, static_size((self._height, length)))
        if tile.size is None:
            self._reserves.append(Reserve(tile, (dims.maximum(self._room, self._least * length),)))
        return tile

    def _rewriter(self, rank: int, scratch: Sequence[Slot] = ()) -> Rewriter:
        def move(place: Place) -> Place:
            """What holds only one tile is indexed from the start of that tile."""
            if place.slot not in self._tiles and place.slot not in scratch:
                return place
            index = (place.index[0] - self._start, *place.index[1:])
            if place.slot in scratch:
                return Place(place.slot, place.shape, index)
            return Place(self._tiles[place.slot], (self._height, *place.shape[1:]), index)

        return Rewriter([dims.axis(at) + (0 if at else self._start) for at in range(rank)], move)

    def _nest(self, nest: Nest, scratch: Sequence[Slot] = ()) -> Nest:
        return nest.rewritten(
            self._rewriter(len(nest.sizes), scratch), (self._own, *nest.sizes[1:])
        )

    def _on_tile(self, link: _Link) -> list[Step]:
        if isinstance(link, Kernel):
            return [replace(link, nests=tuple(self._nest(at, link.scratch) for at in link.nests))]
        if isinstance(link, Product):
            move = self._rewriter(len(link.shape)).place
            right, output = (
                move(link.right) if len(link.shape) > 2 else link.right,
                move(link.output),
            )
            target = output.slot, link.epilogue and self._nest(link.epilogue), output.offset
            shape = (self._own, *link.shape[1:])
            return [Product(shape, link.depth, move(link.left), right, *target, link.origin)]
        before, after, slots = list[Step](), list[Step](), list[Slot]()
        for whole in _arrays(link):
            if whole.slot in self._tiles:
                slots.append(self._tiles[whole.slot])
                continue
            slots.append(self._new_tile(whole.slot, whole.shape[1]))
            self._all.append(slots[-1])
            own = Place(slots[-1], (self._height, whole.shape[1]), whole.index)
            there = self._rewriter(2).place(whole)
            is_result = whole.slot is link.slots[-1]
            copy = Store(there, Load(own)) if is_result else Store(own, Load(there))
            (after if is_result else before).append(
                Kernel((Nest((self._own, whole.shape[1]), (copy,)),))
            )
        assert link.origin
        count = self._own * dims.product(link.origin.operands[0].shape[1:-1])
        return [*before, replace(link, count=count, slots=tuple(slots)), *after]


def _work(link: _Link) -> Dim:
    if isinstance(link, Product):
        return dims.product(link.shape) * link.depth
    return link.work if isinstance(link, RoutineCall) else sum(nest.work for nest in link.nests)
