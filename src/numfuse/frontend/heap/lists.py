"""Pooled lists. The items of all the lists in a pool lie in one dynamic list, the *cells*.

Each list has a stretch of the cells, with room to grow. For `[[1, 2], [], [3]]` that may be:

    starts   [0, 4, 4]
    lengths  [2, 0, 1]
    rooms    [4, 0, 1]
    cells    [1, 2, _, _, 3]

A list that runs out of room moves to the end, with twice as much, unless it is there already.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.control import regions
from numfuse.frontend.heap.pools import Pool, PoolReference
from numfuse.frontend.heap.things import Filler
from numfuse.frontend.polyfills import loops
from numfuse.frontend.polyfills.lists import GrowingList
from numfuse.frontend.trace import current
from numfuse.frontend.values import representations
from numfuse.frontend.values.convert import as_index
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.mixed import Number
from numfuse.frontend.values.reconstruction import Run
from numfuse.frontend.values.representations import Form, Pooled, Representation
from numfuse.frontend.values.tracers import TracedArray, fresh, python_int
from numfuse.ir import dims
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, Array
from numfuse.ops import build

_LEAST_ROOM = 4  # Of a list that has moved.


class ListPool(Pool):
    def __init__(self, representation: Pooled) -> None:
        super().__init__(representation)
        self.starts, self.lengths, self.rooms = (
            self.part(Representation(Form.DYNAMIC, representation.need, Number(INDEX, True)))
            for _ in range(3)
        )

    @property
    def cells(self) -> ListStorage:
        return self.part(self.representation.part(None))

    def new(self, items: Sequence[Any]) -> PooledList:
        handle, count = self.starts.length, len(items)
        self.starts.push([python_int(self.cells.size)])
        self.lengths.push([count])
        self.rooms.push([count])
        self.cells.push(items)
        return PooledList(self.representation, handle)

    def reserve(self, handle: Dim, wanted: Dim) -> None:
        """Give a list room for so many items."""

        def grow() -> None:
            start, length = (as_index(part.read(handle)) for part in (self.starts, self.lengths))
            end = self.cells.size
            is_last = build.at_most(end, start + room)
            moved = build.select(is_last, start, end).dim
            wider = build.select(is_last, wanted, dims.maximum(2 * wanted, _LEAST_ROOM)).dim
            self.cells.pad(dims.maximum(build.select(is_last, wanted - room, wider).dim, 0))
            count = dims.maximum(build.select(is_last, 0, length).dim, 0)
            self.cells.move_rows(start, moved, count)
            self.starts.write(handle, python_int(moved))
            self.rooms.write(handle, python_int(wider))

        room = as_index(self.rooms.read(handle))
        regions.branch(build.at_most(room + 1, wanted), grow, lambda: None)

    def count(self) -> Any:
        return self.starts.length

    def filler(self, deconstructor: Deconstructor) -> Filler:
        starts, lengths = (deconstructor.operand(*p.values()) for p in (self.starts, self.lengths))
        cls, items = self.representation.cls, self.cells.deconstruct_rows(deconstructor)

        def fill(run: Run, blanks: list[Any], handles: Array) -> None:
            sizes = lengths(run)[handles]
            parts = pieces_of(items(run, places_of(starts(run)[handles], sizes)), sizes)
            collections.deque(map(cls.extend, blanks, parts), maxlen=0)

        return fill


def places_of(starts: Array, lengths: Array) -> Array:
    """Of the cells that are in use, list by list."""
    found: Array = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    found += np.arange(len(found))
    return found


def pieces_of(items: list[Any], lengths: Array) -> Iterator[list[Any]]:
    ends = np.cumsum(lengths).tolist()
    return map(items.__getitem__, map(slice, [0, *ends], ends))


class _ListReference(PoolReference, ListStorage):
    """A dynamic list that finds its state in a pool."""

    limit = None

    @classmethod
    def pool_of(cls, representation: Pooled) -> ListPool:
        return ListPool.of(representation)

    @property
    def _pool(self) -> ListPool:
        return self.pool_of(self.pool)

    @property
    def _handle(self) -> Dim:
        return as_index(self.handle)

    @property
    def representation(self) -> Representation:  # type: ignore[override]
        return self.pool.part(None)

    @property
    def first(self) -> Any:
        return self._pool.starts.read(self._handle)

    @property
    def length(self) -> Any:
        return self._pool.lengths.read(self._handle)

    @property
    def columns(self) -> tuple[TracedArray, ...]:  # type: ignore[override]
        return self._pool.cells.columns

    @property
    def flats(self) -> tuple[TracedArray, ...]:  # type: ignore[override]
        return self._pool.cells.flats

    @property
    def revision(self) -> object:
        return self._pool.lengths.columns

    def _resize(self, length: Dim) -> None:
        self._pool.lengths.write(self._handle, python_int(length))

    def push(self, items: Sequence[Any]) -> None:
        self.representation.admit(items)
        size = self.size
        self._pool.reserve(self._handle, size + len(items))
        for at, item in enumerate(items):
            self.write(size + at, item)
        self._resize(size + len(items))

    def drop(self, from_start: bool) -> None:
        self._resize(self.size - 1)
        for part, step in ((self._pool.starts, 1), (self._pool.rooms, -1)) if from_start else ():
            part.write(self._handle, python_int(as_index(part.read(self._handle)) + step))

    def write(self, index: Dim, item: Any) -> None:
        self._pool.cells.write(as_index(self.first) + index, item)

    def replace_columns(self, columns: Sequence[Value]) -> None:
        self._pool.cells.replace_columns(columns)

    def become(self, other: ListStorage) -> None:
        if other.representation is not self.representation:
            raise self.unsupported("this rearrangement")
        self._pool.reserve(self._handle, size := other.size)
        self.write_rows(as_index(self.first), list(map(other._live, other.columns)))
        self._resize(size)

    def _derived(
        self, length: Dim, select: Callable[[Value], Value], python_type: type
    ) -> ListStorage:
        """A copy has a site of its own, so that it takes up no room in a pool unless it must."""
        trace, site = current(), representations.birth_site("copy")
        planned = trace.decisions.representations.setdefault(site, self.representation)
        made: Any = GrowingList(self.representation, python_type)
        made.length, made.flats = python_int(length), self.flats
        made.columns = tuple(fresh(select(self._live(column))) for column in self.columns)
        if planned is not self.representation:
            items, made = made, new_list(planned, python_type(), site)
            trace.call(loops.extend, made, items)
        else:
            trace.origins[id(made)] = frozenset([site])
        found: ListStorage = made
        return found

    def note_source(self, array: Value) -> None:
        pass


class PooledList(_ListReference, GrowingList):
    pass


def new_list(representation: Representation, items: Any, site: Any) -> GrowingList:
    """What takes the place of a list or a deque."""
    limit = getattr(items, "maxlen", None)
    if isinstance(representation, Pooled):
        if type(items) is not representation.cls or limit is not None:
            raise representation.give_up(representation.need)
        return ListPool.of(representation).new(list(items))
    dynamic = GrowingList(representation, type(items), limit)
    current().origins[id(dynamic)] = frozenset([site])
    dynamic.push(list(items))
    return dynamic
