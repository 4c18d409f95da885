"""A list that is passed in as a dynamic list, since the function resizes it or indexes it by data.

Its columns are parameters: see `columns.py`. The lists inside it are the first rows of a pool. When
the call ends, what has changed is stored in the real lists: see `list_edits.py`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.boundary.columns import (
    Column,
    ColumnLength,
    Fields,
    Mixture,
    Rows,
    Schema,
)
from numfuse.frontend.boundary.fetchers import Fetch, Length
from numfuse.frontend.boundary.list_edits import ListEdits, Stretches
from numfuse.frontend.containers.dynamic_lists import ListStorage
from numfuse.frontend.heap.lists import ListPool, PooledList
from numfuse.frontend.polyfills import loops
from numfuse.frontend.polyfills.lists import GrowingList
from numfuse.frontend.trace import current
from numfuse.frontend.values import structures
from numfuse.frontend.values.abstract_values import AbstractValue, Tree, storing
from numfuse.frontend.values.convert import value_of
from numfuse.frontend.values.deconstruction import Deconstructor
from numfuse.frontend.values.mixed import Number, Numbers, picked
from numfuse.frontend.values.reconstruction import Applied, Constant, Input, Rebuild
from numfuse.frontend.values.representations import Form, InputSite, Pooled, Representation
from numfuse.frontend.values.texts import CODES, Letters
from numfuse.frontend.values.tracers import fresh, python_int
from numfuse.ir.dims import Dim
from numfuse.ir.graph import Value
from numfuse.ir.types import INDEX, INDEX_SCALAR, TAG, ArrayType, DType
from numfuse.ops import build
from numfuse.ops.reductions import Accumulate


def site_of(site: InputSite) -> tuple[Any, ...]:
    """That of its dynamic list, which can meet others as any that is made inside can."""
    return (*site, "passed")


class PassedList:
    """`position` is that of the real list, and `source` that of its conversion."""

    def __init__(
        self,
        position: int,
        source: int,
        site: InputSite,
        need: CaptureError,
        parameter: Callable[[ArrayType, Fetch], Value],
    ) -> None:
        self.position, self.source, self.site = position, source, site
        self.pools: list[ListPool] = []
        # Real lists, what holds them, and its first state.
        self._lists: list[tuple[Rebuild, ListStorage | ListPool, list[Any], Stretches]] = []
        self._site, self._need, self._parameter = site_of(site), need, parameter
        self._flats: dict[Value, Value] = {}  # By a column of texts' sizes, their codes.
        self._numbers, self._levels = itertools.count(), itertools.count()

    def load(self, schema: Schema) -> GrowingList:
        """Its stand-in."""
        trace = current()
        with trace.at_root():
            count = self._size(Length(self.position))
            abstract, columns = self._read(schema, count)
            new = Representation(Form.DYNAMIC, self._need, abstract)
            representation = trace.decisions.representations.setdefault(self._site, new)
            self.stand_in = GrowingList(representation, list)
            self._fill(self.stand_in, abstract, columns, count)
            self._note(Applied(_alone, [Input(self.position)]), self.stand_in)
        trace.born(self.stand_in, is_input=True)
        trace.origins[id(self.stand_in)] = frozenset([self._site])
        return self.stand_in

    def _note(self, real: Rebuild, holder: ListStorage | ListPool) -> None:
        self._lists.append((real, holder, _state(holder), _stretches(holder)))

    def _size(self, fetch: Fetch) -> Dim:
        size = self._parameter(INDEX_SCALAR, fetch)
        size.low, size.high = 0, 2**62
        return size.dim

    def _column(self, count: Dim, dtype: DType) -> Value:
        return self._parameter(ArrayType((count,), dtype), Column(self.source, next(self._numbers)))

    def _read(self, schema: Schema, count: Dim) -> tuple[AbstractValue, list[Value]]:
        """The abstract value of so many items, and a column for each of its phis."""
        match schema:
            case type() if schema is str or schema is bytes:
                sizes = self._column(count, INDEX)
                total = self._size(ColumnLength(self.source, at := next(self._numbers)))
                flat = ArrayType((total,), CODES[schema])
                self._flats[sizes] = self._parameter(flat, Column(self.source, at))
                current().decisions.has_texts = True
                return Letters(schema, False), [sizes, _starts(sizes)]
            case type():
                number = _number(schema)
                return number, [self._column(count, number.dtype)]
            case Mixture(classes):
                return self._mixture(classes, count)
            case Fields(parts):
                children = [self._read(part, count) for part in parts]
                layout = structures.Layout(tuple, len(parts), ())
                columns = [column for _, own in children for column in own]
                return Tree(layout, tuple(child for child, _ in children)), columns
            case Rows(item):
                pool = self._pool(item, count)
                return storing(None, [PooledList(pool, 0)]), [build.iota((count,), 0)]
        return None, []

    def _mixture(self, classes: Sequence[type], count: Dim) -> tuple[AbstractValue, list[Value]]:
        given, types = self._column(count, INDEX), list(map(_number, classes))
        own = [self._column(count, one.dtype) for one in types]
        joined: Any = Numbers.of(types)
        choices = [[build.full((count,), joined.types.index(one), TAG) for one in types]]
        for dtype in joined.dtypes:
            is_held = [dtype in (joined.dtypes[0], one.dtype) for one in own]
            choices.append(
                [
                    build.cast(one if held else own[is_held.index(True)], dtype)
                    for one, held in zip(own, is_held, strict=True)
                ]
            )
        return joined, [picked(given, values) or values[0] for values in choices]

    def _pool(self, item: Schema, count: Dim) -> Pooled:
        trace, level, number = current(), next(self._levels), next(self._numbers)
        lengths = self._parameter(ArrayType((count,), INDEX), Column(self.source, number))
        total = self._size(ColumnLength(self.source, number + 1)) if item else 0
        abstract, columns = self._read(item, total)
        new = Pooled(Form.POOLED, self._need, is_passed=True)
        new.part(None).item = abstract
        pooled: Pooled = trace.decisions.representations.setdefault((level, self._site), new)
        if pooled in trace.pools:  # Its first rows are taken.
            raise pooled.give_up(self._need)
        pool = ListPool.of(pooled)
        starts = _starts(lengths)
        for part, column in ((pool.starts, starts), (pool.lengths, lengths), (pool.rooms, lengths)):
            self._fill(part, part.representation.item, [column], count)
        self._fill(pool.cells, abstract, columns, total)
        pool.real = Applied(_rows_of, [Input(self.source), Constant(level)])
        self._note(pool.real, pool)
        self.pools.append(pool)
        return pooled

    def _fill(
        self, target: ListStorage, abstract: AbstractValue, columns: Sequence[Value], count: Dim
    ) -> None:
        """If the function stores other kinds of item too, these are laid out anew, one by one."""
        if abstract is None:
            return
        given = GrowingList(Representation(Form.DYNAMIC, self._need, abstract), list)
        given.replace_columns(columns)
        given.flats = tuple(fresh(self._flats[one]) for one in columns if one in self._flats)
        given.length = python_int(count)
        if target.representation.item != abstract:
            given = current().call(loops.extend, GrowingList(target.representation, list), given)
        target.become(given)

    def changes(self, deconstructor: Deconstructor) -> Iterator[Rebuild]:
        for real, holder, state, before in self._lists:
            if not all(map(operator.is_, _state(holder), state)):
                cells = holder.cells if isinstance(holder, ListPool) else holder
                parts = (one.operands(deconstructor) for one in (before, _stretches(holder)))
                yield ListEdits(
                    real, next(parts), next(parts), cells.deconstruct_rows(deconstructor)
                )


def _number(cls: type) -> Number:
    return Number(np.dtype(cls), cls in (int, float, bool))


def _starts(lengths: Value) -> Value:
    return build.apply("subtract", Accumulate("add", 0)(lengths), lengths)


def _state(holder: ListStorage | ListPool) -> list[Any]:
    parts = (holder.lengths, holder.cells) if isinstance(holder, ListPool) else (holder,)
    return [one for part in parts for one in part.state()]


def _stretches(holder: ListStorage | ListPool) -> Stretches:
    if isinstance(holder, ListPool):
        return Stretches(
            holder.starts.values()[0], holder.lengths.values()[0], holder.cells.values()
        )
    return Stretches(value_of(holder.first, INDEX), value_of(holder.length, INDEX), holder.values())


def _alone(item: Any) -> list[Any]:
    return [item]


def _rows_of(conversion: Any, level: int) -> list[Any]:
    found: list[Any] = conversion.rows[level]
    return found
