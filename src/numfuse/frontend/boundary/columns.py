"""Converts a list that is passed in to arrays, one for each part that its items have.

    [[(1, 0.5), (2, 1.5)], [], [(0, 2.5)]]

    schema     Rows(Fields(int, float))
    columns    [2, 0, 1] for the lengths, [1, 2, 0] for the ints, [0.5, 1.5, 2.5] for the floats

Only the schema is guarded, so other lengths and other numbers are no new compile.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numfuse.frontend.values.texts import encoded
from numfuse.ir.types import INDEX, Array

_NUMBERS = frozenset({int, float, bool, *(np.dtype(code).type for code in "?bhilBHILfd")})
_DEEPEST = 4  # A list may contain itself.
_SHORT = 64


@dataclass(frozen=True)
class Rows:
    item: Schema


@dataclass(frozen=True)
class Fields:
    parts: tuple[Schema, ...]


@dataclass(frozen=True)
class Mixture:
    """Numbers of several classes. A column says which each has, and each class has a column."""

    classes: tuple[type, ...]


Schema = type | Rows | Fields | Mixture | None  # None where there are no items.


class Conversion:
    """`rows` has the real lists of each `Rows` in the schema, outermost first."""

    def __init__(self, items: list[Any]) -> None:
        self.columns: list[Array] = []
        self.rows: list[list[Any]] = []
        self.schema: Schema = None
        self.text_count = 0
        try:
            self.schema, self.is_done = self._add(items, 0), True
        except (_Unconvertible, OverflowError):
            self.is_done = False

    def _add(self, items: list[Any], depth: int) -> Schema:
        kinds, count = set(map(type, items)), len(items)
        if not kinds:
            return None
        if len(kinds) > 1 and kinds <= _NUMBERS:
            classes = tuple(sorted(kinds, key=repr))
            tags = np.fromiter(map(classes.index, map(type, items)), INDEX, count)
            self.columns.append(tags)
            for tag, one in enumerate(classes):
                self.columns.append(np.zeros(count, one))
                self.columns[-1][tags == tag] = list(itertools.compress(items, tags == tag))
            return Mixture(classes)
        cls = kinds.pop()
        if not kinds and (cls is str or cls is bytes):  # Their lengths, then all their codes.
            self.columns += np.fromiter(map(len, items), INDEX, count), encoded(cls().join(items))
            self.text_count += count
            return cls
        if kinds or depth > _DEEPEST or not (cls in _NUMBERS or cls is list or cls is tuple):
            raise _Unconvertible
        if cls in _NUMBERS:
            self.columns.append(np.fromiter(items, cls, count))
            return cls
        if cls is list:
            self.columns.append(np.fromiter(map(len, items), INDEX, count))
            self.rows.append(items[:])
            return Rows(self._add(list(itertools.chain.from_iterable(items)), depth + 1))
        if len(widths := set(map(len, items))) > 1:
            raise _Unconvertible
        parts = (list(map(operator.itemgetter(at), items)) for at in range(widths.pop()))
        return Fields(tuple(self._add(part, depth + 1) for part in parts))


class _Unconvertible(Exception):
    pass


def converted(items: list[Any]) -> Conversion:
    return Conversion(items)


def schema_of(conversion: Conversion) -> Hashable:
    return conversion.is_done, conversion.schema


def cell_count(conversion: Conversion) -> int:
    return sum(map(len, conversion.columns))


def magnitude(items: list[Any]) -> int:
    """Whether converting pays is weighed again each time a list has grown sixteen times over."""
    return ((len(items) // _SHORT).bit_length() + 3) // 4


def are_apart(*items: Any) -> str | None:
    """Given conversions and lists, what is wrong if any list is met twice."""
    rows = [
        part for item in items for part in (item.rows if type(item) is Conversion else [[item]])
    ]
    distinct = set(map(id, itertools.chain.from_iterable(rows)))
    return None if len(distinct) == sum(map(len, rows)) else "shared"


@dataclass(frozen=True)
class Column:
    """Fetches a column of the conversion at this position."""

    position: int
    number: int

    def __call__(self, items: Sequence[Any]) -> Array:
        found: Array = items[self.position].columns[self.number]
        return found


class ColumnLength(Column):
    def __call__(self, items: Sequence[Any]) -> Array:
        return np.array(len(items[self.position].columns[self.number]), INDEX)
