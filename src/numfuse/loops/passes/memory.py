"""Plans a program's memory: an arena for slots of static size, and shared blocks for the rest.

A slot is live from the first step that uses it to the last, and slots that are never live together
may share memory. In `((a @ b) @ c) @ d @ e`, the third product lies where the first did. A
temporary may also *overlay* a result that is first written after the temporary has died.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from numfuse.loops.ir.expressions import Slot
from numfuse.loops.ir.program import (
    Allocate,
    Block,
    Kernel,
    Memory,
    Program,
    Repeat,
    Reserve,
    Step,
    Swap,
    Tiles,
    blocks_of,
    cold_blocks_of,
    exit_of,
    is_scalar_code,
    slots_of,
    walk,
    walk_with_cold,
)
from numfuse.loops.passes.buffers import Lifetime, overlay, pack, share
from numfuse.loops.passes.rewriting import rewrite_blocks

_SMALLEST_HOST = 1 << 16  # In bytes. Smaller results may not be aligned.


class _Partition:
    """Disjoint sets of slots. `parents` lists every slot that has been joined to another."""

    def __init__(self) -> None:
        self.parents: dict[Slot, Slot] = {}

    def find(self, slot: Slot) -> Slot:
        while (parent := self.parents.get(slot, slot)) is not slot:
            self.parents[slot] = self.parents[parent]
            slot = parent
        return slot

    def join(self, first: Slot, second: Slot) -> None:
        self.parents.setdefault(first, first)
        self.parents.setdefault(second, second)
        self.parents[self.find(second)] = self.find(first)


class Timeline:
    """Numbers the steps in order, and finds when each slot is in use."""

    def __init__(self, program: Program) -> None:
        self.clock = itertools.count()
        self.moments: dict[int, int] = {}  # By a step's id.
        self.ends: dict[int, int] = {}  # The last moment that belongs to a step or its blocks.
        self.first: dict[Slot, int] = {}
        self.last: dict[Slot, int] = {}
        self.families = _Partition()
        self.allocated: set[Slot] = set()
        self._visit(program.body)
        end = next(self.clock)
        for delivery in program.deliveries:
            self.first.setdefault(delivery.slot, end)
            self.last[delivery.slot] = end

    def _visit(self, block: Block, private: Collection[Slot] = ()) -> set[Slot]:
        """The private slots of tiles lie in scratch, as those of kernels do."""
        touched: set[Slot] = set()
        for step in block.steps:
            start = self.moments[id(step)] = next(self.clock)
            scratch = step.scratch if isinstance(step, Kernel) else ()
            own = [slot for slot in slots_of(step) if slot not in scratch and slot not in private]
            for slot in own:
                self.first.setdefault(slot, start)
                self.last[slot] = start
            inner = {*private, *step.private} if isinstance(step, Tiles) else private
            inside = set(own).union(
                *(self._visit(cold, private) for cold in cold_blocks_of(step)),
                *(self._visit(body, inner) for body in blocks_of(step)),
            )
            if exit := exit_of(step):
                self._hold(exit.operands, start)
            touched |= inside
            if isinstance(step, Repeat):
                # What comes from before a loop is needed again by the next iteration.
                end = next(self.clock)
                self.last.update((slot, end) for slot in inside if self.first[slot] <= start)
            elif isinstance(step, Swap) and own:
                self.families.join(step.first, step.second)
            elif isinstance(step, Allocate):
                self.allocated.add(step.slot)
            self.ends[id(step)] = next(self.clock)
        return touched

    def _hold(self, operands: Iterable[object], start: int) -> None:
        """The host reads all the arrays of a frame state at once."""
        end = next(self.clock)
        for slot in operands:
            if isinstance(slot, Slot):
                self.first.setdefault(slot, start)
                self.last[slot] = end

    def lifetimes(self) -> dict[Slot, Lifetime]:
        """Memory that changes hands is in use for as long as any slot of the family is."""
        spans: dict[Slot, Lifetime] = {}
        for slot, first in self.first.items():
            first = first if slot.home is None else -1
            span = spans.get(self.families.find(slot), Lifetime(first, self.last[slot]))
            last = max(span.last, self.last[slot])
            spans[self.families.find(slot)] = Lifetime(min(span.first, first), last)
        return {slot: spans[self.families.find(slot)] for slot in self.first}


def _overlays(
    program: Program, timeline: Timeline, static: list[Slot], large: Collection[Slot]
) -> dict[Slot, tuple[Slot, int]]:
    """Lend temporaries the memory of results that are written only after they have died."""
    first, swapped = timeline.first, timeline.families.parents
    hosts = [
        item.slot
        for item in program.deliveries
        if item.slot.home == item.home >= program.argument_count
        and item.slot not in swapped
        and item.slot not in large
        and item.slot.nbytes >= _SMALLEST_HOST
    ]
    guests = [slot for slot in static if slot not in swapped]
    spans = [Lifetime(first[slot], timeline.last[slot]) for slot in guests]
    places = overlay(spans, [at.nbytes for at in guests], [(first[at], at.nbytes) for at in hosts])
    return {guests[guest]: (hosts[host], offset) for guest, (host, offset) in places.items()}


def sink_reserves(program: Program) -> Program:
    """Make room just ahead of its first use. Grouping delays a kernel, but not its `Reserve`."""

    def sunk(steps: list[Step]) -> Iterator[Step]:
        waiting: dict[Slot, Reserve | Allocate] = {}
        for step in steps:
            if waiting:
                used = (slot for inner in walk_with_cold(Block([step])) for slot in slots_of(inner))
                yield from (waiting.pop(slot) for slot in used if slot in waiting)
            if isinstance(step, Reserve | Allocate):
                waiting[step.slot] = step
            else:
                yield step
        yield from waiting.values()

    has_any = any(isinstance(step, Reserve | Allocate) for step in walk(program.body))
    return rewrite_blocks(program, sunk) if has_any else program


def plan_memory(
    program: Program, large: Collection[Slot] = (), homeless: Collection[Slot] = ()
) -> Program:
    """Each `large` slot gets a block of its own, which starts empty if it is `homeless`."""
    timeline = Timeline(program)
    lifetimes, families = timeline.lifetimes(), timeline.families
    owned = [slot for slot in lifetimes if slot.writable and slot not in timeline.allocated]
    static = [slot for slot in owned if slot.size is not None and slot.home is None]
    static = [slot for slot in static if slot.size != 1 or slot in families.parents]
    static = [slot for slot in static if slot not in large]
    overlays = _overlays(program, timeline, static, large)
    static = [slot for slot in static if slot not in overlays]
    offsets, arena_bytes = pack([lifetimes[slot] for slot in static], [at.nbytes for at in static])
    # A block that has held one of the caller's arrays is never passed on.
    homes = {families.find(slot) for slot in owned if slot.home is not None}
    growing = [slot for slot in owned if slot.size is None]
    alone = [slot for slot in owned if slot in large]
    forever = Lifetime(-1, next(timeline.clock))
    spans = [forever if families.find(slot) in homes else lifetimes[slot] for slot in growing]
    blocks, block_count = share(spans)
    memory = Memory(
        list(lifetimes),
        dict(zip(static, offsets, strict=True)),
        arena_bytes,
        overlays,
        dict(
            zip(
                [*growing, *alone],
                itertools.chain(blocks, itertools.count(block_count)),
                strict=False,
            )
        ),
        block_count + len(alone),
        {slot: families.find(slot) for slot in families.parents},
        frozenset(homeless),
    )
    return replace(program, memory=memory)


def alias_classes(program: Program, memory: Memory) -> dict[Slot, int]:
    """Numbers the slots of scalar code, so that those with different numbers never share memory."""
    steps = filter(is_scalar_code, walk(program.body))
    slots = list(dict.fromkeys(slot for step in steps for slot in slots_of(step)))
    groups = _Partition()
    for slot, family in memory.families.items():
        groups.join(slot, family)
    for slot, (host, _) in memory.overlays.items():
        groups.join(slot, host)
    # Memory that was freed can come back in any other block.
    unsized = [slot for slot in slots if slot.size is None and (slot.writable or slot.home is None)]
    for slot, other in itertools.pairwise(unsized):
        groups.join(slot, other)
    relevant = {groups.find(slot) for slot in slots}
    in_arena = [slot for slot in memory.offsets if groups.find(slot) in relevant]
    end, previous = 0, None
    for slot in sorted(in_arena, key=memory.offsets.__getitem__):
        if previous and memory.offsets[slot] < end:
            groups.join(slot, previous)
        end, previous = max(end, memory.offsets[slot] + slot.nbytes), slot
    numbers: dict[Slot, int] = {}
    return {slot: numbers.setdefault(groups.find(slot), len(numbers)) for slot in slots}
