"""Kernels that work by rows, such as softmax. A team of threads takes a row through every nest."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

from numfuse.backends.codegen.llvm.builder import I8, Value
from numfuse.backends.codegen.schedule import collapse
from numfuse.backends.cuda.schedules.reductions import (
    ENOUGH_BLOCKS,
    ENOUGH_THREADS,
    ReductionSchedule,
    team_for,
)
from numfuse.backends.cuda.schedules.walks import (
    Walk,
    by_speed,
    lengths,
    likely,
    power_of_two,
    volume,
    with_fixed,
)
from numfuse.backends.cuda.steps import HostStep, launch, with_temporaries
from numfuse.backends.cuda.thread import THREADS, WARP, WIDEST, Row, Thread, coordinates
from numfuse.ir import dims
from numfuse.ir.dims import Dim, Symbol
from numfuse.ir.shapes import ceiling
from numfuse.loops.ir.expressions import Place, Rewriter, Slot, axes_in
from numfuse.loops.ir.program import Kernel, Nest
from numfuse.loops.passes.grouping import long_axes

SHARED_BYTES = 40 << 10  # Of the 48 KiB that a block has. Reductions need the rest.
LONG_ROW = 1 << 14
_CACHE_LINE = 128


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


def _suits_one_thread(nests: Sequence[Nest], scratch: Collection[Slot]) -> bool:
    """Whether a row does much work on few elements, so that a team would repeat their loads."""
    own = [
        volume(nest, axes_in(place.offset)) * place.slot.dtype.itemsize
        for nest in nests
        for place in nest.places
        if place.slot not in scratch and _moves_with_row(place)
    ]
    heaviest = _heaviest(nests)
    return max(own, default=0) <= min(_CACHE_LINE, volume(heaviest, range(len(heaviest.sizes))))


def _moves_with_row(place: Place) -> bool:
    return any(not isinstance(symbol, dims.Placeholder) for symbol in dims.symbols(place.offset))


class Teams:
    """Deals a kernel's rows to teams of neighbouring threads. A symbol stands for each axis."""

    def __init__(self, kernel: Kernel) -> None:
        self.fixed = {axis: Symbol(0) for axis in range(kernel.depth)}
        self.shape = lengths(kernel.nests[0], self.fixed)
        self.count = dims.product(self.shape)

    def within(self, nest: Nest) -> Nest:
        return collapse(with_fixed(nest, self.fixed))

    @contextlib.contextmanager
    def each_row(self, thread: Thread, team: int) -> Iterator[Value]:
        """Gives whether this thread's team has a row. If not, it must still wait and shuffle."""
        frame, teams, count = thread.frame, THREADS // team, thread.frame.dim(self.count)
        with thread.builder.loop(thread.block * teams, count, thread.blocks * teams) as loop:
            row = loop.index + thread.rank // team
            corner = coordinates(frame, row, self.shape)
            frame.symbols.update(zip(self.fixed.values(), corner, strict=True))
            yield row < count


class Rows:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.teams, depth = kernel, Teams(kernel), kernel.depth
        local = Rewriter(move=lambda at: _in_row(at, depth) if at.slot in kernel.scratch else at)
        self.nests = [self.teams.within(nest.rewritten(local)) for nest in kernel.nests]
        # Each row of scratch starts where a wide load may.
        self.pitches = {
            slot: ceiling(size * slot.dtype.itemsize, WIDEST) * (WIDEST // slot.dtype.itemsize)
            for slot, size in scratch_sizes(kernel, depth).items()
        }
        self.team = team_for(likely(Walk.across(_heaviest(self.nests)).count))
        needed = sum(likely(pitch) * slot.dtype.itemsize for slot, pitch in self.pitches.items())
        if likely(self.teams.count) >= ENOUGH_THREADS and needed <= SHARED_BYTES // THREADS:
            self.team = 1 if _suits_one_thread(self.nests, kernel.scratch) else self.team
        self.nearby: dict[Slot, int] = {}  # The scratch that is in shared memory, or in registers.
        room = SHARED_BYTES * self.team // THREADS
        for slot in sorted(self.pitches, key=lambda slot: likely(self.pitches[slot])):
            pitch = self.pitches[slot]
            if isinstance(pitch, int) and pitch * slot.dtype.itemsize <= room:
                self.nearby[slot] = pitch
                room -= pitch * slot.dtype.itemsize

    def steps(self) -> list[HostStep]:
        teams = THREADS // self.team
        blocks = ceiling(self.teams.count, teams)
        spilled = {slot: at for slot, at in self.pitches.items() if slot not in self.nearby}
        if spilled:
            blocks = dims.minimum(blocks, ENOUGH_BLOCKS)
        sizes = (self.team, *self.pitches.values())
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
        self._place_scratch(thread)
        with self.teams.each_row(thread, self.team) as is_active, contextlib.ExitStack() as stack:
            if self.team == 1:  # It waits for nobody, and LLVM then knows the lengths of its loops.
                stack.enter_context(thread.builder.if_then(is_active, likely=True))
            for nest in self.nests:
                self._nest(thread, nest, is_active)
                thread.wait(self.team)

    def _nest(self, thread: Thread, nest: Nest, is_active: Value) -> None:
        builder, frame, rank = thread.builder, thread.frame, thread.rank % self.team
        if not nest.reduced:
            walk = Walk.across(nest)
            with builder.if_then(is_active, likely=True):
                walk.run(frame, rank, frame.size(walk.count), self.team)
            return
        plan = ReductionSchedule(nest)
        plan.lanes = max(self.team // power_of_two(likely(plan.results)), 1)
        together, results = self.team // plan.lanes, frame.dim(plan.results)
        with contextlib.ExitStack() as stack:
            result = rank // plan.lanes
            if plan.results != 1:
                result += stack.enter_context(builder.loop(0, results, together)).index
            plan.emit(thread, result, builder.and_(is_active, result < results), 0, 1)
