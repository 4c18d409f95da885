"""The methods of a list that changes at run time, `heapq` and `bisect`, in simpler terms."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from numfuse.frontend.containers.lists import Listed, sorting_order
from numfuse.libraries.stdlib import iterators


def _as_list(items: Listed) -> Any:
    """A deque takes no slices."""
    return list(items)


class GrowingList(Listed):
    def extend(self, items: Iterable[Any]) -> None:
        iterators.extend(self, self.copy() if items is self else items)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, self.python_type):
            return NotImplemented
        if self.limit is not None:
            raise self.unsupported("adding to a bounded deque")
        return self.python_type(iterators.extend(list(self), other))

    def __radd__(self, other: Any) -> Any:
        if not isinstance(other, self.python_type):
            return NotImplemented
        return self.python_type(iterators.extend(iterators.extend(list(self)[:0], other), self))

    def __iadd__(self, items: Any) -> Any:
        if self.python_type is tuple:
            return self + items
        self.extend(items)
        return self

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, self.python_type) or len(self) != len(other):
            return False
        for position, item in enumerate(other):  # noqa: SIM110
            if self[position] != item:
                return False
        return True

    def __ne__(self, other: Any) -> bool:
        return not self == other

    __contains__, count, index = iterators.contains, iterators.count, iterators.index

    def remove(self, wanted: Any) -> None:
        del self[iterators.index(self, wanted)]

    def pop(self, index: int = -1) -> Any:
        item = self[index]
        if not self.drops_end(index):
            del self[index]
        return item

    def popleft(self) -> Any:
        if self.python_type is not collections.deque:
            raise AttributeError("only a deque has `popleft`")
        return self.pop(0)

    def __delitem__(self, key: Any) -> None:
        self.is_slice(key)  # A deque takes none.
        kept = np.ones(len(self), bool)
        kept[key] = False
        self.become(self.taken(np.flatnonzero(kept)))

    def insert(self, index: int, item: Any) -> None:
        if self.limit is not None:
            raise self.unsupported("inserting into a bounded deque")
        place, last = len(list(self)[:index]), len(self)
        self.append(item)
        order = np.arange(last + 1)
        self.become(self.taken(np.where(order == place, last, order - (order > place))))

    def appendleft(self, item: Any) -> None:
        self.insert(0, item)

    def reverse(self) -> None:
        self.become(_as_list(self)[::-1])

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        keys = [key(item) for item in self] if key else self
        self.become(self.taken(sorting_order(keys, reverse)))

    def clear(self) -> None:
        self.become(_as_list(self)[:0])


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
    return iterators.extend(collections.deque(maxlen=maxlen), items)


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


def heappush(heap: list[Any], item: Any, /) -> None:
    heap.append(item)
    _rise(heap, 0, len(heap) - 1, item)


def heapreplace(heap: list[Any], item: Any, /) -> Any:
    least = heap[0]
    _replace_root(heap, 0, item)
    return least


def heappop(heap: list[Any], /) -> Any:
    last = heap.pop()
    return heapreplace(heap, last) if heap else last


def heappushpop(heap: list[Any], item: Any, /) -> Any:
    return heapreplace(heap, item) if heap and heap[0] < item else item


def heapify(heap: list[Any], /) -> None:
    for root in reversed(range(len(heap) // 2)):
        _replace_root(heap, root, heap[root])
