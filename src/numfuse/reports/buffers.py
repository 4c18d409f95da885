"""A program's temporary arrays: how large each is, where it lies and when it is in use."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from numfuse.ir import dims
from numfuse.loops.ir.expressions import Slot
from numfuse.loops.ir.program import Kernel, Program, Reserve, Tiles, walk
from numfuse.loops.passes.buffers import Lifetime
from numfuse.loops.passes.memory import Timeline
from numfuse.reports.inventory import Entry, Inventory


@dataclass(frozen=True)
class Buffer:
    offset: int
    size: int  # In bytes.
    first: int  # Positions among the entries, inclusive.
    last: int
    maker: Entry
    is_borrowed: bool  # Whether it lies in a result that is written later, and so takes no memory.


@dataclass(frozen=True)
class Buffers:
    """The arena comes first, then blocks of run-time size, tiles' arrays and what is borrowed."""

    buffers: list[Buffer]
    total_bytes: int
    is_exact: bool
    in_use: dict[Entry, int]


def _moments(program: Program, entries: Sequence[Entry], timeline: Timeline) -> Iterator[int]:
    """The kernels of a loop that has been reordered all run in its tiles."""
    tiles = [timeline.moments[id(step)] for step in walk(program.body) if isinstance(step, Tiles)]
    moment = 0
    for entry in entries:
        own = timeline.moments.get(id(entry.step))
        moment = tiles[bisect.bisect_left(tiles, moment)] if own is None else own
        yield moment


def _private(program: Program) -> Iterator[tuple[int, list[Slot]]]:
    """The id of each tile step, and its private arrays. One thread's copies are counted."""
    for step in walk(program.body):
        if isinstance(step, Tiles):
            kernels = (inner for inner in walk(step.body) if isinstance(inner, Kernel))
            scratch = {slot for kernel in kernels for slot in kernel.scratch}
            yield id(step), [at for at in step.private if at.size != 1 and at not in scratch]


def plan_buffers(inventory: Inventory) -> Buffers:
    program, known = inventory.program, inventory.known
    memory, timeline = program.memory, Timeline(program)
    sizes = {slot: slot.size or 0 for slot in (*memory.offsets, *memory.blocks, *memory.overlays)}
    private = {
        step: [slot for slot in slots if slot not in sizes] for step, slots in _private(program)
    }
    sizes |= {slot: slot.size or 0 for slots in private.values() for slot in slots}
    is_exact = True
    for step in walk(program.body):
        if isinstance(step, Reserve) and step.slot in sizes:
            count = known.count(dims.product(step.shape))
            sizes[step.slot] = max(sizes[step.slot], count.value)
            is_exact &= count.is_exact
    sizes = {slot: size * slot.dtype.itemsize for slot, size in sizes.items() if size}
    blocks = [0] * memory.block_count
    for slot, block in memory.blocks.items():
        blocks[block] = max(blocks[block], sizes.get(slot, 0))
    *starts, total = itertools.accumulate(blocks, initial=memory.arena_bytes)
    offsets = memory.offsets | {slot: starts[block] for slot, block in memory.blocks.items()}
    lifetimes, scratch = timeline.lifetimes(), total
    for key, slots in private.items():
        end = scratch
        for slot in slots:
            offsets[slot], end = end, end + sizes.get(slot, 0)
            lifetimes[slot] = Lifetime(timeline.moments[key], timeline.ends[key])
        total = max(total, end)
    end = total
    for slot in memory.overlays:
        offsets[slot], end = end, end + sizes.get(slot, 0)

    entries = [entry for entry in inventory.entries if entry.step]
    moments = list(_moments(program, entries, timeline))
    makers: dict[Slot, Entry] = {slot: at for at in entries[::-1] for slot in at.work.writes}
    changes = [0] * (len(entries) + 1)
    buffers = []
    for slot, size in sizes.items():
        first = bisect.bisect_left(moments, lifetimes[slot].first)
        last = bisect.bisect_right(moments, lifetimes[slot].last) - 1
        if first <= last:
            maker, is_borrowed = makers.get(slot, entries[first]), slot in memory.overlays
            buffers.append(Buffer(offsets[slot], size, first, last, maker, is_borrowed))
            changes[first] += size * (not is_borrowed)
            changes[last + 1] -= size * (not is_borrowed)
    in_use = dict(zip(entries, itertools.accumulate(changes), strict=False))
    return Buffers(buffers, total, is_exact, in_use)
