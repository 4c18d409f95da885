"""The parts of `np.random` and `random` that are plain Python for capture to trace."""

from __future__ import annotations

import bisect
from typing import Any

import numpy as np


def swap_each(items: list[Any], partners: Any) -> None:
    """From the last item back to the second."""
    here = len(items)
    for partner in partners:
        here -= 1
        there = int(partner)
        items[here], items[there] = items[there], items[here]


def weighted_without_replacement(rng: Any, weights: Any, count: int) -> Any:
    """Each round draws as many as are lacking from those that are left, and drops its repeats."""
    left, found, done = weights.copy(), np.zeros(count, np.int64), 0
    while done < count:
        totals = np.cumsum(left)
        for pick in np.searchsorted(totals / totals[-1], rng.random(count - done), "right"):
            if left[pick] > 0:
                left[pick], found[done] = 0, pick
                done += 1
    return found


def _item(population: Any, position: Any) -> Any:
    if isinstance(population, range):
        return population.start + population.step * int(position)
    return population[int(position)]


def _items(population: Any, positions: Any, count: int | None) -> list[Any]:
    """A few, whose `count` is known, make a list of fixed layout."""
    if count is not None:
        return [_item(population, positions[at]) for at in range(count)]
    items = []
    for position in positions:
        items.append(_item(population, position))
    return items


def choice_in_range(rng: Any, population: range) -> Any:
    if not len(population):
        raise IndexError("Cannot choose from an empty sequence")
    return _item(population, rng._randbelow(len(population)))


def sample(rng: Any, population: Any, count: int, few: int | None) -> list[Any]:
    """CPython takes from a pool where that would be smaller than a set, and else redraws."""
    size = len(population)
    if not 0 <= count <= size:
        raise ValueError("Sample larger than population or is negative")
    table = 1 << ((3 * count).bit_length() + 1) // 2 * 2 if count > 5 else 0
    positions = np.empty(count, np.int64)
    if size <= 21 + table:
        pool = np.arange(size)
        for at in range(len(positions)):
            pick = rng._randbelow(size - at)
            positions[at], pool[pick] = pool[pick], pool[size - at - 1]
        return _items(population, positions, few)
    taken, found = np.full(2 * count + 1, -1), 0  # An open hash table.
    while found < count:
        pick = rng._randbelow(size)
        slot = pick % len(taken)
        while taken[slot] != -1 and taken[slot] != pick:
            slot = (slot + 1) % len(taken)
        if taken[slot] == -1:
            taken[slot] = positions[found] = pick
            found += 1
    return _items(population, positions, few)


def choices(
    rng: Any, population: Any, weights: Any, totals: Any, count: int, few: int | None
) -> list[Any]:
    """`weights` and `totals` are vectors, and one at least is None."""
    size, positions = len(population), np.empty(max(count, 0), np.int64)
    if weights is not None:
        totals = np.add.accumulate(weights, dtype=weights.dtype)
    if totals is None:
        for at in range(len(positions)):
            positions[at] = int(rng.random() * size)
            if not size:
                raise IndexError("list index out of range")
        return _items(population, positions, few)
    if len(totals) != size:
        raise ValueError("The number of weights does not match the population")
    if not size:
        raise IndexError("list index out of range")
    total = totals[-1] + 0.0
    if total <= 0:
        raise ValueError("Total of weights must be greater than zero")
    if not np.isfinite(total):
        raise ValueError("Total of weights must be finite")
    for at in range(len(positions)):
        positions[at] = bisect.bisect(totals, rng.random() * total, 0, size - 1)
    return _items(population, positions, few)
