"""Stores in the caller's lists the items that differ between their columns before and after a call.

Nothing else is touched, since another thread may be storing there, and no other item is built. For

    before   [5, 6, 7]
    after    [5, 9, 7, 8]

the edits are `items[1] = 9` and `items[3:3] = [8]`. All the lists of a pool are compared at once.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numfuse.frontend.heap.lists import pieces_of, places_of
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.reconstruction import Rebuild, Run
from numfuse.ir.graph import Value
from numfuse.ir.types import BOOL, Array


class Stretches(NamedTuple):
    """Where some lists lie in these columns. For one list, the first two may have no axis."""

    starts: Value
    lengths: Value
    columns: Sequence[Value]

    def operands(self, deconstructor: Deconstructor) -> list[Rebuild]:
        return list(map(deconstructor.operand, (self.starts, self.lengths, *self.columns)))


@dataclass(eq=False)
class ListEdits:
    """`items` builds those in some rows of the columns as they are `after` the call."""

    lists: Rebuild
    before: Sequence[Rebuild]
    after: Sequence[Rebuild]
    items: Callable[[Run, Array], list[Any]]

    def __call__(self, run: Run) -> None:
        lists = self.lists(run)
        old_starts, old_lengths, *old = (np.atleast_1d(part(run)) for part in self.before)
        starts, lengths, *new = (np.atleast_1d(part(run)) for part in self.after)
        starts, lengths = starts[: len(lists)], lengths[: len(lists)]
        kept = np.minimum(old_lengths, lengths)
        old_places, places = places_of(old_starts, kept), places_of(starts, kept)
        differs = np.zeros(len(places), BOOL)
        for one, other in zip(old, new, strict=True) if len(places) else ():
            differs |= _differ(one[old_places], other[places])
        changed = np.flatnonzero(differs)
        owners = np.searchsorted(np.cumsum(kept), changed, "right")
        resized = np.flatnonzero(old_lengths != lengths)
        added = (lengths - kept)[resized]
        tails = self.items(run, places_of((starts + kept)[resized], added))
        targets = map(lists.__getitem__, [*owners.tolist(), *resized.tolist()])
        ends = map(slice, kept[resized].tolist(), old_lengths[resized].tolist())
        keys = itertools.chain((places[changed] - starts[owners]).tolist(), ends)
        values = itertools.chain(self.items(run, places[changed]), pieces_of(tails, added))
        collections.deque(map(operator.setitem, targets, keys, values), maxlen=0)


def _differ(one: Array, other: Array) -> Any:
    """For each row, whether any bit does."""
    word = f"u{min(one.itemsize, 8)}"
    one, other = (rows.reshape(len(rows), -1).view(word) for rows in (one, other))
    return (one != other).any(axis=1)
