"""The run-time half of garbage collection: mark and compact, in NumPy. See `collection.py`.

All that it works on are the operands of one host call, which the plan names by their positions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from numfuse.frontend.control import pool_limits
from numfuse.frontend.heap.lists import places_of
from numfuse.ir.types import BOOL, INDEX, Array

_NARROW = 32  # Fewer rows than this are followed one by one.
_NOWHERE = -1


@dataclass(frozen=True)
class Link:
    """A handle, or a column of them. It counts only where each of the tags has the given value."""

    handles: int
    pool: int
    tags: tuple[tuple[int, int], ...] = ()
    is_doubtful: bool = False  # Whether Python may have let go of the object that holds it.


@dataclass(frozen=True)
class Flat:
    """Arrays that lie end to end. The size of each is `scale` times its entries in `sizes`."""

    elements: int
    starts: int
    sizes: tuple[int, ...]
    scale: int


@dataclass(frozen=True)
class Rows:
    """A dynamic list. Unless it `may_shrink`, only its handles and its flats may change."""

    first: int
    length: int
    columns: tuple[int, ...]
    links: tuple[Link, ...]
    flats: tuple[Flat, ...]
    may_shrink: bool


@dataclass(frozen=True)
class Space:
    """A pool. Its first `old` rows are older than the loop. Lists have `cells`, and their parts are
    the starts, the lengths and the rooms."""

    old: int
    parts: tuple[Rows, ...]
    cells: Rows | None

    @property
    def holders(self) -> tuple[Rows, ...]:
        return (self.cells,) if self.cells else self.parts


@dataclass(frozen=True)
class Collector:
    """Returns whether it is stuck, the next limit, and the operands that are `changed`.

    Each of those that is `resized` comes after its new length.
    """

    spaces: tuple[Space, ...]
    handles: tuple[Link, ...]
    lists: tuple[Rows, ...]
    changed: tuple[int, ...]
    resized: tuple[int, ...]
    may_be_stuck: bool

    def __call__(self, *operands: Array) -> list[Array]:
        heap, slack, growth = _Heap(self, list(operands)), pool_limits.SLACK, pool_limits.GROWTH
        heap.mark(heap.roots(with_doubtful=False))
        olds = [int(operands[space.old]) for space in self.spaces]
        needed = heap.marked_size([0] * len(olds))
        roots = zip(olds, heap.roots(with_doubtful=True), strict=True)
        heap.mark([np.arange(old), *others] for old, others in roots)
        is_stuck = self.may_be_stuck and heap.marked_size(olds) > slack + 2 * growth * needed
        heap.compact()
        size = sum(array.size for array in heap.arrays) + sum(map(np.sum, heap.marks))
        results = [np.array(is_stuck, BOOL), np.array(slack + growth * size, INDEX)]
        for at in self.changed:
            array = heap.arrays[at]
            results += [np.array(len(array), INDEX)] if at in self.resized else []
            is_lent = np.may_share_memory(array, operands[at])
            results.append(array.copy() if is_lent else np.asarray(array, operands[at].dtype))
        return results


class _Heap:
    """One collection. Each array of marks ends with a set one, which stands for no row."""

    def __init__(self, plan: Collector, arrays: list[Array]) -> None:
        self._plan, self.arrays = plan, arrays
        self._counts = [int(arrays[space.parts[0].length]) for space in plan.spaces]
        self.marks = [np.append(np.zeros(count, BOOL), True) for count in self._counts]
        self._edges = [
            [(link.pool, self._targets(link)) for part in space.holders for link in part.links]
            for space in plan.spaces
        ]

    def _targets(self, link: Link) -> Array:
        handles = self.arrays[link.handles]
        is_real = (handles >= 0) & (handles < self._counts[link.pool])
        for tags, wanted in link.tags:
            is_real &= self.arrays[tags] == wanted
        return np.where(is_real, handles, _NOWHERE)

    def _live(self, rows: Rows) -> slice:
        first = int(self.arrays[rows.first])
        return slice(first, first + int(self.arrays[rows.length]))

    def _spans(self, space: Space) -> list[Array]:
        """The starts and the lengths of its lists."""
        return [self.arrays[part.columns[0]] for part in space.parts[:2]]

    def roots(self, with_doubtful: bool) -> Iterator[list[Array]]:
        found: list[list[Array]] = [[] for _ in self.marks]
        for link in self._plan.handles:
            if with_doubtful or not link.is_doubtful:
                found[link.pool].append(self._targets(link).reshape(1))
        for rows in self._plan.lists:
            for link in rows.links:
                found[link.pool].append(self._targets(link)[self._live(rows)])
        return iter(found)

    def marked_size(self, firsts: Sequence[int]) -> int:
        """The elements that the marked rows take, from these on."""
        size = 0
        for space, marks, first in zip(self._plan.spaces, self.marks, firsts, strict=True):
            columns = (self.arrays[at] for part in space.parts for at in part.columns)
            width = 1 + sum(math.prod(column.shape[1:]) for column in columns)
            size += width * int(marks[first:].sum())
            size += int(self._spans(space)[1][first:][marks[first:-1]].sum()) if space.cells else 0
        return size

    def mark(self, roots: Iterator[list[Array]]) -> None:
        """Breadth first. `pending` has, for each pool, marked rows that are yet to be followed."""
        pending: list[list[Array]] = [[] for _ in self.marks]
        for pool, batches in enumerate(roots):
            for batch in batches:
                pending[pool].append(self._newly_marked(pool, batch))
        while width := sum(len(batch) for batches in pending for batch in batches):
            if width < _NARROW:
                pending = self._walk(pending)
            frontier, pending = pending, [[] for _ in self.marks]
            for pool, batches in enumerate(frontier):
                if batches and self._edges[pool]:
                    places = np.concatenate(batches)
                    if (space := self._plan.spaces[pool]).cells:
                        places = places_of(*(part[places] for part in self._spans(space)))
                    for target, handles in self._edges[pool]:
                        pending[target].append(self._newly_marked(target, handles[places]))

    def _newly_marked(self, pool: int, handles: Array) -> Array:
        marks = self.marks[pool]
        new: Array = handles[~marks[handles]]
        if len(new) > len(marks) // 16:
            before = marks.copy()
            marks[new] = True
            return np.flatnonzero(marks != before)
        new = np.sort(new)
        marks[new] = True
        return new[np.diff(new, prepend=_NOWHERE) > 0]

    def _walk(self, pending: list[list[Array]]) -> list[list[Array]]:
        """Depth first, while the frontier is narrow. If that lasts, it may be a long chain."""
        spaces, marks = self._plan.spaces, [one.data for one in self.marks]
        edges = [[(to, marks[to], handles.data) for to, handles in own] for own in self._edges]
        spans = [space.cells and [part.data for part in self._spans(space)] for space in spaces]
        stack = [(at, row) for at, own in enumerate(pending) for one in own for row in one.tolist()]
        steps = _NARROW + sum(self._counts) // 64
        while steps and 0 < len(stack) < 4 * _NARROW:
            steps -= 1
            pool, row = stack.pop()
            span = spans[pool]
            places = range(span[0][row], span[0][row] + span[1][row]) if span else (row,)
            for target, is_marked, handles in edges[pool]:
                for place in places:
                    if not is_marked[handle := handles[place]]:
                        is_marked[handle] = True
                        stack.append((target, handle))
        left: list[list[Array]] = []
        for pool, space in enumerate(spaces):
            rows = np.array([row for at, row in stack if at == pool], INDEX)
            own = [handles for target, handles in self._edges[pool] if target == pool]
            chains = own if len(rows) and not (steps or space.cells) else []
            left.append([rows, *(self._chain(pool, handles, rows) for handles in chains)])
        return left

    def _chain(self, pool: int, handles: Array, rows: Array) -> Array:
        """Mark what follows these rows along one field, by pointer doubling."""
        jumps, found = np.append(handles, _NOWHERE), rows
        while len(new := self._newly_marked(pool, jumps[found])):
            jumps, found = jumps[jumps], np.concatenate([found, new])
        return found[len(rows) :]

    def compact(self) -> None:
        plan, arrays = self._plan, self.arrays
        for space, marks in zip(plan.spaces, self.marks, strict=True):
            kept = np.flatnonzero(marks[:-1])
            for part in space.parts:
                self._keep(part, kept)
            if space.cells and space.cells.may_shrink:
                starts, lengths = self._spans(space)
                self._keep(space.cells, places_of(starts, lengths))
                arrays[space.parts[0].columns[0]] = np.cumsum(lengths) - lengths
                arrays[space.parts[2].columns[0]] = lengths.copy()
            elif space.cells:
                self._keep(space.cells, slice(None))
        for rows in plan.lists:
            self._keep(rows, self._live(rows))
        # What leads nowhere gets the handle 0, as an option that is not taken does.
        ranks = [np.append((np.cumsum(marks) - 1)[:-1] * marks[:-1], 0) for marks in self.marks]
        holders = [*plan.lists, *(part for space in plan.spaces for part in space.holders)]
        for link in (*plan.handles, *(link for rows in holders for link in rows.links)):
            if link.handles in plan.changed:
                arrays[link.handles] = ranks[link.pool][self._targets(link)]

    def _keep(self, rows: Rows, kept: Array | slice) -> None:
        arrays = self.arrays
        if rows.may_shrink:
            length = kept.stop - kept.start if isinstance(kept, slice) else len(kept)
            arrays[rows.first], arrays[rows.length] = np.array(0), np.array(length)
            for at in rows.columns:
                arrays[at] = arrays[at][kept]
        for flat in rows.flats:
            starts = arrays[flat.starts]
            sizes = _product([arrays[at] for at in flat.sizes]) * flat.scale
            if sizes.sum() < len(arrays[flat.elements]):  # Several rows may share one array.
                arrays[flat.elements] = arrays[flat.elements][places_of(starts, sizes)]
                arrays[flat.starts] = np.cumsum(sizes) - sizes


def _product(arrays: Sequence[Array]) -> Array:
    found: Array = np.prod(arrays, axis=0)
    return found
