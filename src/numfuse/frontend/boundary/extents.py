"""The guard on sizes: which are fixed, and what holds of those that are run-time values.

An array's *extents* are its sizes and, unless it is contiguous, then its strides in bytes. A Python
int may be an extent too. Each is fixed, or has a *label*. For `f(edges, counts)` they might be

    edges     (n + 1,)      3 <= n + 1 <= 2**31
    counts    (n, 4)

Extents with one symbol keep their distance, so capture knows that `np.diff(edges)` is as long as
`counts`, and emits no check of that.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

LARGEST = 2**62
NUMBER = -1  # The index of the one extent that an int has.
Place: TypeAlias = tuple[int, int]  # An input's position, and an index into its extents.


class Label(NamedTuple):
    """An extent that is `symbol + offset`, from `low` to `high`."""

    symbol: str
    offset: int = 0
    low: int = 0
    high: int = LARGEST
    is_automatic: bool = False  # Or else the user gave it, in `dynamic_axes`.


@dataclass
class Widening:
    """What a capture is to take as run-time values, because it has changed between calls."""

    arrays: dict[int, dict[int, Label]] = field(default_factory=dict)  # By id, then by index.
    # By a number's name and its bits. One that is no extent has no label.
    numbers: dict[tuple[str, Hashable], Label | None] = field(default_factory=dict)
    held: list[object] = field(default_factory=list)  # The arrays, so that their ids stay theirs.


def extents_of(array: Any) -> tuple[int, ...]:
    is_strided = isinstance(array, np.ndarray) and not array.flags.forc
    found: tuple[int, ...] = array.shape + array.strides if is_strided else tuple(array.shape)
    return found


def extent_at(items: Sequence[Any], place: Place) -> int:
    item, index = items[place[0]], place[1]
    found: int = item if index == NUMBER else extents_of(item)[index]
    return found


class Bound(NamedTuple):
    """`low <= a * first + b * second <= high`, and that sum has none of the `mask`'s bits."""

    first: Place
    low: int
    high: int
    second: Place | None = None
    a: int = 1
    b: int = 0
    mask: int = 0

    def holds(self, items: Sequence[Any]) -> bool:
        total = self.a * extent_at(items, self.first)
        total += self.b * extent_at(items, self.second) if self.second else 0
        return self.low <= total <= self.high and not total & self.mask


@dataclass(frozen=True)
class Extents:
    arrays: Mapping[int, tuple[int | Label, ...]] = field(default_factory=dict)  # By position.
    numbers: Mapping[int, Label | None] = field(default_factory=dict)  # Those that were widened.
    bounds: Sequence[Bound] = ()

    @staticmethod
    def of(
        items: Sequence[Any],
        arrays: Mapping[int, tuple[int | Label, ...]],
        numbers: Mapping[int, Label | None],
    ) -> Extents:
        """With the bounds that the labels state, and that keep these items' layouts."""
        bounds: list[Bound] = []
        first: dict[str, tuple[Place, int]] = {}
        for place, label in Extents(arrays, numbers).labels:
            item = items[place[0]]
            is_stride = place[1] >= len(getattr(item, "shape", ()))
            mask = item.itemsize - 1 if is_stride else 0
            bounds.append(Bound(place, label.low, label.high, mask=mask))
            other, offset = first.setdefault(label.symbol, (place, label.offset))
            if other != place:
                distance = label.offset - offset
                bounds.append(Bound(place, distance, distance, other, b=-1))
        for position, extents in arrays.items():
            if any(type(one) is Label for one in extents[len(items[position].shape) :]):
                bounds += _stride_order(position, items[position].strides)
        return Extents(arrays, numbers, tuple(bounds))

    @functools.cached_property
    def labels(self) -> list[tuple[Place, Label]]:
        found = [((at, NUMBER), label) for at, label in self.numbers.items() if label]
        for position, extents in self.arrays.items():
            found += [((position, at), one) for at, one in enumerate(extents) if type(one) is Label]
        return found

    @functools.cached_property
    def width(self) -> int:
        """How many of its extents and numbers are run-time values that the user did not ask for."""
        plain = sum(label is None for label in self.numbers.values())
        return plain + sum(label.is_automatic for _, label in self.labels)

    def fixed_ones_fit(self, items: Sequence[Any]) -> bool:
        """Among the arrays that have been read so far."""
        for position, wanted in self.arrays.items():
            if position < len(items) and (found := extents_of(items[position])) != wanted:
                pairs = zip(wanted, found, strict=True)
                if any(one != actual and type(one) is not Label for one, actual in pairs):
                    return False
        return True

    def fit(self, items: Sequence[Any]) -> bool:
        return self.fixed_ones_fit(items) and all(bound.holds(items) for bound in self.bounds)

    def pinned(self, items: Sequence[Any]) -> Extents:
        """One that accepts the arrays' extents in this call, and no others."""
        return Extents({at: extents_of(items[at]) for at in self.arrays})


def _stride_order(position: int, strides: Sequence[int]) -> Iterator[Bound]:
    """The order of an array's axes in memory decides the layout of what NumPy makes from it."""
    rank = len(strides)
    axes = sorted(range(rank), key=lambda axis: abs(strides[axis]))
    for inner, outer in itertools.pairwise(axes):
        low, high = (0, 0) if abs(strides[inner]) == abs(strides[outer]) else (1, LARGEST)
        a, b = (-1 if strides[outer] < 0 else 1), (1 if strides[inner] < 0 else -1)
        yield Bound((position, rank + outer), low, high, (position, rank + inner), a, b)
