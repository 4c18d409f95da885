"""`sorted`, `heapq` and `bisect`, for lists that change at run time."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterable
from typing import Any

from numfuse.frontend.containers.lists import sorting_order
from numfuse.frontend.control.indivisible import indivisible
from numfuse.frontend.polyfills import loops


def keys_after(first: Any, items: Any, key: Callable[[Any], Any]) -> list[Any]:
    keys = [first]
    for item in items:
        keys.append(key(item))
    return keys


def in_order(items: Any, keys: Any, reverse: bool) -> list[Any]:
    """`sorted`, for items that a run-time index can pick."""
    ordered = []
    for index in sorting_order(keys, reverse):  # A comprehension would be unrolled.
        ordered.append(items[index])
    return ordered


def bounded(items: Iterable[Any], maxlen: int | None = None) -> Any:
    return loops.extend(collections.deque(maxlen=maxlen), items)


def bisected(
    is_right: bool, a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None
) -> int:
    """It looks at the same items as CPython, so it agrees even on a list that is out of order."""
    if lo < 0:
        raise ValueError("lo must be non-negative")
    end = len(a) if hi is None else operator.index(hi)
    low, high = operator.index(lo), len(a) if end == -1 else end
    while low < high:
        middle = (low + high) // 2
        item = a[middle] if key is None else key(a[middle])
        if not x < item if is_right else item < x:
            low = middle + 1
        else:
            high = middle
    return low


def insorted(
    is_right: bool, a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None
) -> None:
    a.insert(bisected(is_right, a, x if key is None else key(x), lo, hi, key=key), x)


# The heaps end up in the same order as CPython's, because programs return them.


def _rise(heap: list[Any], top: int, hole: int, item: Any) -> None:
    while hole > top and item < heap[(hole - 1) // 2]:
        heap[hole] = heap[(hole - 1) // 2]
        hole = (hole - 1) // 2
    heap[hole] = item


def _replace_root(heap: list[Any], root: int, item: Any) -> None:
    """Pull the smaller child up all the way to a leaf, from where `item` rises."""
    hole = root
    while (child := 2 * hole + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[hole] = heap[child]
        hole = child
    _rise(heap, root, hole, item)


@indivisible
def heappush(heap: list[Any], item: Any, /) -> None:
    heap.append(item)
    _rise(heap, 0, len(heap) - 1, item)


@indivisible
def heapreplace(heap: list[Any], item: Any, /) -> Any:
    least = heap[0]
    _replace_root(heap, 0, item)
    return least


@indivisible
def heappop(heap: list[Any], /) -> Any:
    last = heap.pop()
    return heapreplace(heap, last) if heap else last


@indivisible
def heappushpop(heap: list[Any], item: Any, /) -> Any:
    return heapreplace(heap, item) if heap and heap[0] < item else item


@indivisible
def heapify(heap: list[Any], /) -> None:
    for root in reversed(range(len(heap) // 2)):
        _replace_root(heap, root, heap[root])
