"""The operators and syntax that loop over an iterable, for one that is too long to unroll."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from numfuse.frontend.values.tracers import NOTHING

Items = Iterable[Any]


def collect(items: Items) -> list[Any]:
    found = []
    for item in items:
        found.append(item)
    return found


def extend(target: Any, items: Items) -> Any:
    for item in items:
        target.append(item)
    return target


def up_to_its_end(items: Sequence[Any]) -> Iterator[Any]:
    position = 0
    while position < len(items):
        yield items[position]
        position += 1


def to_arrays(rows: Items) -> list[Any]:
    return [np.array(row) for row in rows]


def transposed(rows: Any, width: int) -> tuple[Any, ...]:
    """`zip(*rows)`."""
    if not rows:
        return ()
    return tuple([tuple([row[column] for row in rows]) for column in range(width)])


def columns(rows: Any) -> Iterator[Any]:
    """`zip(*rows)`, where their lengths are known only at run time."""
    column = 0
    while rows and all(column < len(row) for row in rows):
        yield tuple([row[column] for row in rows])
        column += 1


def _matches(item: Any, wanted: Any) -> Any:
    if type(wanted) is float and type(item) is float:
        return (item,) == (wanted,)  # A NaN is found by its identity.
    return item == wanted


def contains(items: Items, wanted: Any) -> bool:
    return any(_matches(item, wanted) for item in items)


def count(items: Items, wanted: Any) -> int:
    return sum(1 for item in items if _matches(item, wanted))


def index(items: Any, wanted: Any, start: int = 0, stop: int | None = None) -> int:
    items = list(items)  # A deque takes no slices.
    for position, item in enumerate(items[start:stop], len(items[:start])):
        if _matches(item, wanted):
            return position
    raise ValueError("the item is not in the sequence")


def first(items: Items, default: Any = NOTHING) -> Any:
    for item in items:
        return item
    if default is NOTHING:
        raise StopIteration
    return default


def starred(items: Any, before: int, after: int) -> tuple[Any, Any, Any]:
    """The first items, a list of those between, and the last, as for `a, *b, c = items`."""
    if (count := len(items)) < before + after:
        raise ValueError(
            f"not enough values to unpack (expected at least {before + after}, got {count})"
        )
    firsts, lasts = tuple(range(before)), tuple(range(-after, 0))
    return [items[at] for at in firsts], items[before : count - after], [items[at] for at in lasts]


def precedes(left: Sequence[Any], right: Sequence[Any], compare: Callable[..., Any]) -> Any:
    """`compare(left, right)` for two tuples or lists, which their first unequal items decide."""
    for a, b in zip(left, right, strict=False):
        if a != b:
            return compare(a, b)
    return compare(len(left), len(right))


def merged_order(keys: Any, reverse: bool) -> Any:
    """The indexes that sort keys which have a total order, by a stable merge sort."""
    count, width = len(keys), 1
    order = np.arange(count)
    while width < count:
        runs = order.copy()
        for start in range(0, count, 2 * width):
            left, middle = start, min(start + width, count)
            right, stop = middle, min(middle + width, count)
            for at in range(start, stop):
                is_right = left == middle
                if left < middle and right < stop:
                    early, late = keys[runs[left]], keys[runs[right]]
                    is_right = early < late if reverse else late < early
                order[at] = runs[right if is_right else left]
                left, right = left + (not is_right), right + is_right
        width *= 2
    return order


def repeated(items: Items, times: int) -> Iterator[Any]:
    for _ in range(times):
        yield from items
