"""Kernels that work by rows, such as softmax. A team of threads takes a row through every nest."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from numfuse.backends.cpu.schedule import collapse
from numfuse.backends.cuda.schedules.reductions import ENOUGH_BLOCKS, Reduction, team_for
from numfuse.backends.cuda.schedules.walks import (
    Walk,
    by_speed,
    lengths,
    likely,
    power_of_two,
    volume,
    with_fixed,
)
from numfuse.backends.cuda.steps import HostStep, ceiling, launch, with_temporaries
from numfuse.backends.cuda.thread import THREADS, WARP, WIDEST, Row, Thread, coordinates
from numfuse.backends.llvm.builder import I8, Value
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.loops.expressions import Load, Place, Rewriter, Slot
from numfuse.loops.grouping import long_axes
from numfuse.loops.program import Kernel, Nest, Store
from numfuse.passes.fusion import at_most

SHARED_BYTES = 40 << 10  # Of the 48 KiB that a block has. Reductions need the rest.
LONG_ROW = 1 << 14


def _heaviest(nests: Sequence[Nest]) -> Nest:
    return max(nests, key=lambda nest: volume(nest, range(len(nest.sizes))) * nest.cost)


def suits_rows(kernel: Kernel) -> bool:
    """Whether teams would do better than one kernel for each nest."""
    nest, depth = _heaviest(kernel.nests), kernel.depth
    if not depth:
        return False
    rows, length = volume(nest, range(depth)), volume(nest, range(depth, len(nest.sizes)))
    if rows < ENOUGH_BLOCKS:
        is_scatter = any(item.serial and item.stores[0].place.indirections for item in kernel.nests)
        return length <= (WARP if is_scatter else LONG_ROW)
    is_across = by_speed(nest, range(len(nest.sizes)))[-1] < depth
    return bool(kernel.scratch) or not (length > LONG_ROW or is_across)


def _in_row(place: Place, depth: int) -> Place:
    """A place in scratch that holds one row."""
    start = long_axes(place)[depth - 1] + 1
    return Place(place.slot, place.shape[start:], place.index[start:])


def scratch_sizes(kernel: Kernel, depth: int = 0) -> dict[Slot, Dim]:
    """The elements of each scratch slot, without its leading `depth` axes."""
    sizes: dict[Slot, Dim] = dict.fromkeys(kernel.scratch, 1)
    for place in (place for nest in kernel.nests for place in nest.places if place.slot in sizes):
        shape = (_in_row(place, depth) if depth else place).shape
        sizes[place.slot] = dims.maximum(sizes[place.slot], dims.product(shape))
    return sizes


def _covers(nest: Nest, store: Store) -> bool:
    """Whether a store writes each element of a row once, with its axes in the nest's order."""
    place, axes = store.place, long_axes(store.place)
    own = [(size, dims.axis(axis)) for axis, size in enumerate(nest.sizes)]
    is_plain = not (store.combine or nest.serial)
    return is_plain and [(place.shape[at], place.index[at]) for at in axes] == own


def _with_drafts_in_scratch(kernel: Kernel) -> Kernel:
    """Keep off global memory what a later nest overwrites, as softmax does its exponentials."""
    nests, scratch = list(kernel.nests), list(kernel.scratch)
    writers: dict[Slot, list[tuple[int, Store]]] = {}
    for position, nest in enumerate(nests):
        for store in nest.stores:
            writers.setdefault(store.place.slot, []).append((position, store))
    for slot, stores in writers.items():
        (first, draft), (last, final) = stores[0], stores[-1]
        is_pair = len(stores) == 2 and first < last and draft.place == final.place
        if slot in scratch or not (is_pair and all(_covers(nests[at], x) for at, x in stores)):
            continue
        shape, leading = draft.place.shape, long_axes(draft.place)[: kernel.depth]
        reads = [at for nest in nests[first + 1 : last + 1] for at in nest.loads if at.slot is slot]
        if not at_most(dims.product(nests[first].sizes[kernel.depth :]), LONG_ROW) or any(
            at.shape != shape or any(at.index[k] != draft.place.index[k] for k in leading)
            for at in reads
        ):
            continue
        scratch.append(Slot(slot.dtype, None))
        for position in range(first, last + 1):
            nests[position] = _moved(nests[position], slot, scratch[-1], position == first)
    return Kernel(tuple(nests), kernel.depth, tuple(scratch))


def _moved(nest: Nest, old: Slot, new: Slot, in_stores: bool) -> Nest:
    """The nest with another slot in either its stores or its loads."""

    def move(place: Place) -> Place:
        return dataclasses.replace(place, slot=new) if place.slot is old else place

    if in_stores:
        return nest.with_stores(dataclasses.replace(x, place=move(x.place)) for x in nest.stores)
    return nest.rewritten(Rewriter(forward=lambda at: Load(move(at)) if at.slot is old else None))


class Rows:
    def __init__(self, kernel: Kernel) -> None:
        kernel = self.kernel = _with_drafts_in_scratch(kernel)
        depth = kernel.depth
        self.fixed = {axis: Symbol(0) for axis in range(depth)}
        self.shape = lengths(kernel.nests[0], range(depth))
        local = Rewriter(move=lambda at: _in_row(at, depth) if at.slot in kernel.scratch else at)
        self.nests = [
            collapse(with_fixed(nest.rewritten(local), self.fixed)) for nest in kernel.nests
        ]
        self.team = team_for(likely(_walk(_heaviest(self.nests)).count))
        # Each row of scratch starts where a wide load may.
        self.pitches = {
            slot: ceiling(size * slot.dtype.itemsize, WIDEST) * (WIDEST // slot.dtype.itemsize)
            for slot, size in scratch_sizes(kernel, depth).items()
        }
        self.nearby: dict[Slot, int] = {}  # The scratch that is in shared memory, or in registers.
        room = SHARED_BYTES * self.team // THREADS
        for slot in sorted(self.pitches, key=lambda slot: likely(self.pitches[slot])):
            pitch = self.pitches[slot]
            if isinstance(pitch, int) and pitch * slot.dtype.itemsize <= room:
                self.nearby[slot] = pitch
                room -= pitch * slot.dtype.itemsize

    def steps(self) -> list[HostStep]:
        teams = THREADS // self.team
        blocks = ceiling(dims.product(self.shape), teams)
        spilled = {slot: at for slot, at in self.pitches.items() if slot not in self.nearby}
        if spilled:
            blocks = dims.minimum(blocks, ENOUGH_BLOCKS)
        sizes = tuple(self.pitches.values())
        step = launch("rows", blocks, self._emit, [self.kernel], sizes=sizes, own=self.nearby)
        return with_temporaries({slot: at * teams * blocks for slot, at in spilled.items()}, [step])

    def _place_scratch(self, thread: Thread) -> None:
        builder, teams, own = thread.builder, THREADS // self.team, thread.rank // self.team
        for slot, pitch in self.pitches.items():
            if slot not in self.nearby:
                row = thread.row(slot).after((thread.block * teams + own) * thread.frame.dim(pitch))
            elif self.team == 1:
                size = self.nearby[slot] * slot.dtype.itemsize
                row = Row(builder, builder.stack(I8, size, WIDEST), slot.dtype)
            else:
                row = thread.shared(slot.dtype, teams * self.nearby[slot])
                row = row.after(own * self.nearby[slot])
            thread.pointers[slot] = row.pointer

    def _emit(self, thread: Thread) -> None:
        builder, frame, teams = thread.builder, thread.frame, THREADS // self.team
        self._place_scratch(thread)
        count = frame.dim(dims.product(self.shape))
        with builder.loop(thread.block * teams, count, thread.blocks * teams) as loop:
            row = loop.index + thread.rank // self.team
            corner = coordinates(frame, row, self.shape)
            frame.symbols.update(zip(self.fixed.values(), corner, strict=True))
            for nest in self.nests:
                self._nest(thread, nest, row < count)
                thread.wait(self.team)

    def _nest(self, thread: Thread, nest: Nest, is_active: Value) -> None:
        builder, frame, rank = thread.builder, thread.frame, thread.rank % self.team
        if not nest.reduced:
            walk = _walk(nest)
            with builder.if_then(is_active, likely=True):
                walk.run(frame, rank, frame.size(walk.count), self.team)
            return
        plan = Reduction(nest)
        plan.lanes = max(self.team // power_of_two(likely(plan.results)), 1)
        together, results = self.team // plan.lanes, frame.dim(plan.results)
        with contextlib.ExitStack() as stack:
            result = rank // plan.lanes
            if plan.results != 1:
                result += stack.enter_context(builder.loop(0, results, together)).index
            plan.emit(thread, result, builder.and_(is_active, result < results), 0, 1)


def _walk(nest: Nest) -> Walk:
    return Walk(nest, (axis for axis in range(len(nest.sizes)) if axis not in nest.serial))
