"""Packs buffers into shared memory, so that those which live at the same time never overlap."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

ALIGNMENT = 64


@dataclass(frozen=True)
class Lifetime:
    """The first and last moments, inclusive, at which a buffer matters."""

    first: int
    last: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> tuple[list[int], int]:
    """An aligned offset for each buffer, and the size of the arena that holds them all."""
    offsets = [0] * len(sizes)
    total = 0
    occupied: list[tuple[int, int, int]] = []  # Start, stop and last moment, by address.
    for buffer in sorted(range(len(sizes)), key=lambda at: (lifetimes[at].first, -sizes[at])):
        occupied = [entry for entry in occupied if entry[2] >= lifetimes[buffer].first]
        size = aligned(sizes[buffer])
        gaps, end = [], 0
        for start, stop, _ in occupied:
            if start - end >= size:
                gaps.append((start - end, end))
            end = max(end, stop)
        offset = offsets[buffer] = min(gaps)[1] if gaps else end
        bisect.insort(occupied, (offset, offset + size, lifetimes[buffer].last))
        total = max(total, offset + size)
    return offsets, total


def overlay(
    lifetimes: Sequence[Lifetime], sizes: Sequence[int], rooms: Sequence[tuple[int, int]]
) -> dict[int, tuple[int, int]]:
    """A room and an offset in it, for those buffers alive at the peak that fit in one.

    A room is memory that is idle until some moment, given as that moment and its size.
    """
    changes = [(span.first, size) for span, size in zip(lifetimes, sizes, strict=True)]
    changes += [(span.last + 1, -size) for span, size in zip(lifetimes, sizes, strict=True)]
    changes.sort()
    totals = itertools.accumulate(change for _, change in changes)
    _, (peak, _) = max(zip(totals, changes, strict=True), default=(0, (0, 0)))
    alive = (at for at, span in enumerate(lifetimes) if span.first <= peak <= span.last)
    waiting = sorted(range(len(rooms)), key=rooms.__getitem__)
    vacant: list[tuple[int, int]] = []  # The bytes left in a room, and its number.
    places = {}
    for buffer in sorted(alive, key=lambda at: -lifetimes[at].last):
        while waiting and rooms[waiting[-1]][0] > lifetimes[buffer].last:
            bisect.insort(vacant, (rooms[waiting[-1]][1], waiting.pop()))
        size = aligned(sizes[buffer])
        if (best := bisect.bisect_left(vacant, (size, 0))) < len(vacant):
            left, room = vacant.pop(best)
            places[buffer] = room, rooms[room][1] - left
            bisect.insort(vacant, (left - size, room))
    return places


def share(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """For buffers of unknown size: which block each one uses, and how many blocks there are."""
    blocks = [0] * len(lifetimes)
    busy: list[tuple[int, int]] = []
    for buffer in sorted(range(len(lifetimes)), key=lambda at: lifetimes[at].first):
        is_free = bool(busy) and busy[0][0] < lifetimes[buffer].first
        blocks[buffer] = heapq.heappop(busy)[1] if is_free else len(busy)
        heapq.heappush(busy, (lifetimes[buffer].last, blocks[buffer]))
    return blocks, len(busy)
