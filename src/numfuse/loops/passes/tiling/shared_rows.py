"""Runs the steps that read the rows of one large matrix in a single pass over it.

`a.T @ (a @ x - b)` reads `a` twice, though the second product only sums over the rows that the
first has just used. So each tile takes a block of rows at a time, which stays in the cache:

    tiles, reducing total by add:
      for each block of rows:
        r[rows] = a[rows] @ x - b[rows]
        total += a[rows].T @ r[rows]

Tiles and blocks follow from the shapes alone, so the sums do not depend on the number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from numfuse.ir import dims
from numfuse.ir.dims import Dim, Shape
from numfuse.ir.shapes import at_most, ceiling, static_size
from numfuse.ir.sizes import follow_inputs, guess
from numfuse.loops.ir.bookkeeping import can_lead
from numfuse.loops.ir.expressions import Literal, Load, Place, Rewriter, Slot, combined, stride
from numfuse.loops.ir.printer import Printer
from numfuse.loops.ir.program import (
    Assign,
    Block,
    Branch,
    Kernel,
    Nest,
    Product,
    Program,
    Reduction,
    Reserve,
    Step,
    Store,
    is_scalar_code,
    nests_of,
    slots_of,
    written_slots,
)
from numfuse.loops.ir.tiles import counter, cut, is_less, named, plain_loop, tile_step
from numfuse.loops.passes.rewriting import rewrite_blocks
from numfuse.ops.reductions import identity

_SMALLEST_MATRIX = 2 << 20  # In bytes. A smaller one stays in the cache anyway.
_BLOCK_BYTES = 256 << 10
_FEWEST_ROWS = 8  # Of a block.
_FEWEST_TILES, _MOST_TILES = 8, 32
_MOST_VECTORS = 8  # A product with more is bound by arithmetic, and not by memory.
_MOST_STEPS = 16
_ROW, _COLUMN, _DEPTH = range(3)


@dataclass(frozen=True)
class _Access:
    """A place over a box, of which one axis may be the rows'."""

    place: Place
    sizes: Shape
    axis: int | None

    @property
    def pitch(self) -> Dim | None:
        """The length of the runs of memory, if each row of the box has one to itself."""
        offset = self.place.offset
        steps = [stride(offset, axis) for axis in range(len(self.sizes))]
        if self.axis is None or self.place.indirections or None in steps:
            return None
        pitch, steps[self.axis] = steps[self.axis] or 0, 0
        first = dims.fill(offset, "i", (0,) * len(steps))
        last = first + sum(
            (at or 0) * (size - 1) for at, size in zip(steps, self.sizes, strict=True)
        )
        is_rising = all(dims.nonnegative(at or 0) for at in (first, *steps))
        return pitch if is_rising and at_most(last + 1, pitch) else None


@dataclass(frozen=True)
class _Member:
    """A step, and the axis along which it goes through the rows."""

    step: Kernel | Product
    axis: int

    @property
    def is_total(self) -> bool:
        """Whether it reduces the rows."""
        if isinstance(self.step, Product):
            return self.axis == _DEPTH
        return self.axis in self.step.nests[0].reduced

    @property
    def total_size(self) -> Dim:
        """Each tile has a partial of so many elements."""
        if isinstance(self.step, Product):
            return dims.product(self.step.shape) if self.is_total else 0
        nest = self.step.nests[0]
        free = (size for axis, size in enumerate(nest.sizes) if axis not in nest.reduced)
        return dims.product(free) if self.is_total else 0

    @property
    def totals(self) -> set[Slot]:
        if not self.is_total:
            return set()
        if isinstance(self.step, Product):
            return written_slots(self.step)
        return {store.place.slot for store in self.step.nests[0].stores if store.combine}

    @functools.cached_property
    def accesses(self) -> list[_Access]:
        step, found = self.step, []
        if isinstance(step, Product):
            sizes = _sizes(step)
            for place, axes in _operands(step):
                own = axes.index(self.axis) if self.axis in axes else None
                found.append(_Access(place, tuple(sizes[axis] for axis in axes), own))
        scratch = step.scratch if isinstance(step, Kernel) else ()
        for nest in nests_of(step):
            axis = self.axis if self.axis < len(nest.sizes) else None
            found += (_Access(at, nest.sizes, axis) for at in nest.places if at.slot not in scratch)
        return found


def _sizes(step: Kernel | Product) -> Shape:
    if isinstance(step, Product):
        return (*step.shape, step.depth) if len(step.shape) == 2 else ()
    nest = step.nests[0]
    return nest.sizes[: step.depth] if step.depth else nest.sizes


def _operands(step: Product) -> list[tuple[Place, tuple[int, int]]]:
    return [
        (step.left, (_ROW, _DEPTH)),
        (step.right, (_DEPTH, _COLUMN)),
        (step.output, (_ROW, _COLUMN)),
    ]


def _members(step: Step) -> Iterator[_Member]:
    """The ways in which a step can be cut."""
    if isinstance(step, Product) and at_most(dims.minimum(*step.shape[-2:]), _MOST_VECTORS):
        yield from (_Member(step, axis) for axis in range(len(_sizes(step))))
    elif isinstance(step, Kernel) and _sizes(step):
        stores = (store for nest in step.nests for store in nest.stores)
        is_plain = not any(at.is_alarm or at.label or at.value.dtype.char == "e" for at in stores)
        if is_plain and 0 not in step.nests[0].serial:
            yield _Member(step, 0)


class _Group:
    """The steps from one on that can run on a block of a matrix's rows at a time."""

    def __init__(self, matrix: Slot, rows: Dim, pitch: Dim) -> None:
        self.matrix, self.rows, self.pitch = matrix, rows, pitch
        self.members: list[_Member] = []
        self.ahead: list[Step] = []
        self.after: list[Step] = []

    def add(self, step: Step) -> bool:
        work = [member.step for member in self.members]
        if work and is_scalar_code(step) and not can_lead(step, work):
            self.after.append(step)
        elif not self._can_pass(step):
            if not isinstance(step, Assign):
                return False
            self.after.append(step)
        elif can_lead(step, work) and (not self.after or isinstance(step, Assign | Reserve)):
            self.ahead.append(step)
        elif member := next(filter(self._fits, _members(step)), None):
            self.members.append(member)
        else:
            return False
        return True

    def _can_pass(self, step: Step) -> bool:
        """Whether it can run ahead of the steps that wait for the totals."""
        if not self.after:
            return True
        (printer := Printer()).step(step)
        return not any(
            (isinstance(late, Assign) and late.value in printer.symbols)
            or not written_slots(late).isdisjoint(slots_of(step))
            or not written_slots(step).isdisjoint(slots_of(late))
            for late in self.after
        )

    def _fits(self, member: _Member) -> bool:
        is_modest = guess(member.total_size) <= _MOST_VECTORS * guess(self.pitch)
        has_rows = _sizes(member.step)[member.axis] == self.rows
        return is_modest and has_rows and _agree([*self.members, member])

    def _reads(self, member: _Member) -> bool:
        return any(
            at.place.slot is self.matrix and at.pitch == self.pitch for at in member.accesses
        )

    @property
    def pays(self) -> bool:
        readers = list(filter(self._reads, self.members))
        is_product = any(isinstance(member.step, Product) for member in readers)
        has_total = any(member.is_total for member in readers)
        return len(readers) > 1 and readers[-1] is self.members[-1] and (is_product or has_total)

    @property
    def _row_bytes(self) -> Dim:
        return dims.maximum(self.pitch * self.matrix.dtype.itemsize, 1)

    @property
    def spare(self) -> Dim:
        """Negative if the matrix is small, or has too few rows for threads to share."""
        large = self.rows * self._row_bytes - _SMALLEST_MATRIX
        return dims.minimum(large, self.rows - 4 * _FEWEST_ROWS * _FEWEST_TILES)

    def steps(self) -> list[Step]:
        tiled = _Tiling(self.members, self.rows, self._row_bytes).steps
        if not isinstance(self.spare, int):
            plain = Block([member.step for member in self.members])
            tiled = [Branch(is_less(self.spare, 0), (plain, Block(tiled)))]
        return [*self.ahead, *tiled, *self.after]


def _agree(members: Sequence[_Member]) -> bool:
    """Whether each row has its own part of all that is written, and totals wait for the end."""
    for slot in set().union(*(written_slots(member.step) for member in members)):
        users = [at for at in members if slot in slots_of(at.step)]
        own = [at for member in users for at in member.accesses if at.place.slot is slot]
        if any(slot in member.totals for member in users):
            is_product = isinstance(users[0].step, Product)
            if len(users) > 1 or not (is_product or len(own) == 1):
                return False
        elif len(own) > 1 and (own[0].pitch is None or len({at.pitch for at in own}) > 1):
            return False
    return True


class _Tiling:
    def __init__(self, members: Sequence[_Member], rows: Dim, row_bytes: Dim) -> None:
        self.steps: list[Step] = []
        self._last: list[Step] = []
        self._reductions: list[Reduction] = []
        self._private: list[Slot] = []
        self._reserves: list[Step] = []
        fitting = dims.minimum(_BLOCK_BYTES // row_bytes, rows // _FEWEST_TILES) // _FEWEST_ROWS
        height = named(_FEWEST_ROWS * dims.maximum(fitting, 1), 1, None, self.steps)
        blocks = named(ceiling(rows, height), 1, None, self.steps)
        most = dims.minimum(rows // (4 * _FEWEST_ROWS), _MOST_TILES)
        count = named(dims.minimum(blocks, most), 1, _MOST_TILES, self.steps)
        tile, body, inner = counter(count), list[Step](), list[Step]()
        first, stop = (named(at * rows // count, 0, rows, body) for at in (tile.dim, tile.dim + 1))
        block = counter(trips := ceiling(stop - first, height))
        self._start = named(first + block.dim * height, 0, rows, inner)
        self._length = named(dims.minimum(height, stop - self._start), 1, height, inner)
        for member in members:
            step = member.step
            inner += (
                self._product(step, member)
                if isinstance(step, Product)
                else self._kernel(step, member)
            )
        body += [*self._reserves, plain_loop(block, trips, inner)]
        work = rows * row_bytes
        self.steps.append(tile_step(tile, count, body, work, self._private, self._reductions))
        self.steps += self._last

    def _total(self, result: Store, sizes: Shape, combine: str) -> tuple[Place, list[Step]]:
        """Where a block leaves its terms of a result, and what then adds those to the total."""
        index, dtype = tuple(map(dims.axis, range(len(sizes)))), result.place.slot.dtype
        own, total = (Place(Slot(dtype, static_size(sizes)), sizes, index) for _ in range(2))

        def everywhere(store: Store) -> Kernel:
            return Kernel((Nest(sizes, (replace(store, origin=result.origin),)),))

        self.steps += _room(total)
        self.steps.append(everywhere(Store(total, Literal(identity(combine, dtype)[()], dtype))))
        self._last.append(everywhere(Store(result.place, Load(total))))
        self._private.append(own.slot)
        self._reserves += _room(own)
        self._reductions.append(Reduction(total.slot, sizes, combine))
        return own, [everywhere(Store(total, combined(combine, Load(total), Load(own))))]

    def _kernel(self, kernel: Kernel, member: _Member) -> list[Step]:
        part = cut(kernel, {member.axis: (self._start, self._length)})
        if not member.is_total:
            return [part]
        (nest,), stores, after = part.nests, list[Store](), list[Step]()
        free = [axis for axis in range(len(nest.sizes)) if axis not in nest.reduced]
        axes = [dims.axis(free.index(at)) if at in free else 0 for at in range(len(nest.sizes))]
        for store in nest.stores:
            if store.combine:
                result = replace(store, place=Rewriter(axes).place(store.place))
                own, adding = self._total(
                    result, tuple(nest.sizes[at] for at in free), store.combine
                )
                store = replace(store, place=replace(own, index=tuple(map(dims.axis, free))))
                after += adding
            stores.append(store)
        return [replace(part, nests=(nest.with_stores(stores),)), *after]

    def _product(self, step: Product, member: _Member) -> list[Step]:
        def shifted(axes: Iterable[int]) -> Rewriter:
            starts = (self._start if axis == member.axis else 0 for axis in axes)
            return Rewriter([dims.axis(at) + start for at, start in enumerate(starts)])

        left, right, output = (shifted(axes).place(place) for place, axes in _operands(step))
        rows, columns, depth = (
            self._length if axis == member.axis else size for axis, size in enumerate(_sizes(step))
        )
        part = replace(step, shape=(rows, columns), depth=depth, left=left, right=right)
        if not member.is_total:
            epilogue = step.epilogue and step.epilogue.rewritten(shifted(range(2)), part.shape)
            return [replace(part, layout=output.offset, epilogue=epilogue)]
        own, adding = self._total(Store(output, Load(output)), step.shape, "add")
        self._last += [Kernel((step.epilogue,))] if step.epilogue else []
        return [replace(part, result=own.slot, layout=None, epilogue=None), *adding]


def _room(place: Place) -> list[Step]:
    return [Reserve(place.slot, place.shape)] if place.slot.size is None else []


def _matrices(step: Step) -> Iterator[tuple[Slot, Dim, Dim]]:
    """Those that a step reads by rows and that may be large, with their rows and pitches."""
    for member in _members(step):
        for access in member.accesses:
            if (pitch := access.pitch) is not None and not at_most(pitch, _MOST_VECTORS):
                found = access.place.slot, _sizes(member.step)[member.axis], pitch
                spare = _Group(*found).spare
                if spare >= 0 if isinstance(spare, int) else follow_inputs([spare]):
                    yield found


def _longest_group(steps: Sequence[Step]) -> tuple[int, _Group] | None:
    """The group that starts with the first step, and how many of the steps it stands for."""
    first, *rest = steps
    if not isinstance(first, Kernel | Product):
        return None
    large = {at for at in slots_of(first) if at.size is None or at.nbytes >= _SMALLEST_MATRIX}
    shared = large and large.intersection(at for step in rest for at in slots_of(step))
    for matrix in dict.fromkeys(_matrices(first)) if shared else ():
        group, length = _Group(*matrix), 0
        for count, step in enumerate(steps if matrix[0] in shared else (), 1):
            if not group.add(step):
                break
            length = count if group.members[-1].step is step and group.pays else length
        if length:
            group = _Group(*matrix)
            for step in steps[:length]:
                group.add(step)
            return length, group
    return None


def share_rows(program: Program) -> Program:
    def rule(steps: list[Step]) -> Iterator[Step]:
        position = 0
        while position < len(steps):
            if found := _longest_group(steps[position : position + _MOST_STEPS]):
                yield from found[1].steps()
                position += found[0]
            else:
                yield steps[position]
                position += 1

    return rewrite_blocks(program, rule, enters_tiles=False)
