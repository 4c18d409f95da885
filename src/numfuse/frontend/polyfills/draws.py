"""The parts of `np.random` that are plain Python for capture to trace."""

from __future__ import annotations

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
