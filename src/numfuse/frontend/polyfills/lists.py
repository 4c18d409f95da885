"""The methods of a dynamic list, in terms of those in `containers/lists.py`."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from numfuse.frontend.containers.lists import DynamicList, needs_merging, sorting_order
from numfuse.frontend.polyfills import loops


def _as_list(items: DynamicList) -> Any:
    """A deque takes no slices."""
    return list(items)


class GrowingList(DynamicList):
    def extend(self, items: Iterable[Any]) -> None:
        loops.extend(self, self.copy() if items is self else items)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, self.python_type):
            return NotImplemented
        if self.limit is not None:
            raise self.unsupported("adding to a bounded deque")
        return self.python_type(loops.extend(list(self), other))

    def __radd__(self, other: Any) -> Any:
        if not isinstance(other, self.python_type):
            return NotImplemented
        return self.python_type(loops.extend(loops.extend(list(self)[:0], other), self))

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

    __contains__, count, index = loops.contains, loops.count, loops.index

    def remove(self, wanted: Any) -> None:
        del self[loops.index(self, wanted)]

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
        if not self.is_slice(key):  # A deque takes none.
            self.shift(self.checked(key) + 1, len(self), -1)
            self.drops_end(-1)
            return
        kept = np.ones(len(self), bool)
        kept[key] = False
        self.become(self.taken(np.flatnonzero(kept)))

    def insert(self, index: int, item: Any) -> None:
        if self.limit is not None:
            raise self.unsupported("inserting into a bounded deque")
        place, last = self.clamped(index), len(self)
        self.append(item)
        self.shift(place, last, 1)
        self.write_at(place, item)

    def appendleft(self, item: Any) -> None:
        self.insert(0, item)

    def reverse(self) -> None:
        self.become(_as_list(self)[::-1])

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        keys = [key(item) for item in self] if key else self
        order = loops.merged_order if needs_merging(keys) else sorting_order
        self.become(self.taken(order(keys, reverse)))

    def clear(self) -> None:
        self.become(_as_list(self)[:0])
