"""The methods of a dict or set with run-time keys, in terms of those in `hashing.py`."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from numfuse.frontend.containers.hashing import Hashed, Partial
from numfuse.frontend.values.tracers import NOTHING


class Table(Hashed):
    def __len__(self) -> Any:
        return self.live

    def __contains__(self, key: Any) -> Any:
        return self.position_of(key) >= 0

    def store(self, key: Any, value: Any) -> None:
        words = self.words_of(key)
        slot, position = self.find(words)
        if position < 0:
            self.insert(slot, words, key, value)
            if self.is_crowded():
                if self.removals:
                    self.keep(np.flatnonzero(self.is_live))
                self.rehash()
        elif self.python_type is not set:
            self.replace(position, value)

    def take(self, key: Any, default: Any = NOTHING) -> Any:
        position = self.position_of(key)
        if position < 0:
            if default is NOTHING:
                raise KeyError(key)
            return default
        self.drop(position)
        return self.entry(position)[1]

    def clear(self) -> None:
        self.keep(np.arange(0))
        self.rehash()
        self.live = 0
        self.removals += 1

    def each(self, part: str) -> Iterator[Any]:
        return self.unchanged(part, self.live, self.removals)

    def unchanged(self, part: str, live: int, removals: int) -> Iterator[Any]:
        self.require_unchanged(live, removals)
        for position in range(len(self.entries)):
            if not removals or self.has_entry(position):
                key, value = self.entry(position)
                yield key if part == "keys" else value if part == "values" else (key, value)
                self.require_unchanged(live, removals)

    def require_unchanged(self, live: int, removals: int) -> None:
        if self.live != live:
            raise RuntimeError("dictionary changed size during iteration")
        self.require_no_removal_since(removals)


class View(Partial):
    def __init__(self, table: Table, part: str) -> None:
        self.table, self.part, self.python_type = table, part, _VIEWS[part]

    @property
    def representation(self) -> Any:
        return self.table.representation

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.table.each(self.part)

    def __contains__(self, item: Any) -> bool:
        return item in self.table if self.part == "keys" else self.leave_to_python()

    deconstruct = Partial.leave_to_python


_VIEWS = {part: type(getattr({}, part)()) for part in ("keys", "values", "items")}


class Set(Table):
    """Its order is CPython's secret, so it has no `__iter__`."""

    def add(self, key: Any) -> None:
        self.store(key, None)

    def update(self, *iterables: Iterable[Any]) -> None:
        for items in iterables:
            if isinstance(items, set | frozenset | dict):  # These make CPython resize first.
                self.leave_to_python()
            for key in items:
                self.add(key)

    def remove(self, key: Any) -> None:
        self.take(key)

    def discard(self, key: Any) -> None:
        self.take(key, None)


class Dict(Table):
    def __getitem__(self, key: Any) -> Any:
        position = self.position_of(key)
        return self.entry(position)[1] if position >= 0 else self.missing(key)

    def missing(self, key: Any) -> Any:
        raise KeyError(key)

    __setitem__, pop = Table.store, Table.take

    def __delitem__(self, key: Any) -> None:
        self.take(key)

    def get(self, key: Any, default: Any = None, /) -> Any:
        position = self.position_of(key)
        return self.entry(position)[1] if position >= 0 else default

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        if key not in self:
            self[key] = default
        return self.get(key, default)

    def update(self, items: Any = (), /, **named: Any) -> None:
        if named or (hasattr(items, "keys") and type(items) not in KINDS):
            self.leave_to_python()
        for key, value in items.items() if isinstance(items, dict) else items:
            self[key] = value

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.each("keys")

    def keys(self) -> View:
        return View(self, "keys")

    def values(self) -> View:
        return View(self, "values")

    def items(self) -> View:
        return View(self, "items")


class DefaultDict(Dict):
    def missing(self, key: Any) -> Any:
        if self.factory is None:
            raise KeyError(key)
        self[key] = value = self.factory()
        return value


class Counter(Dict):
    def missing(self, key: Any) -> int:
        return 0

    def __delitem__(self, key: Any) -> None:
        self.take(key, None)

    def update(self, items: Any = (), /, **named: Any) -> None:
        if named or items is None or hasattr(items, "keys"):
            self.leave_to_python()
        for key in items:
            self[key] += 1

    def most_common(self, n: int | None = None) -> list[Any]:
        ordered = sorted(self.items(), key=lambda pair: pair[1], reverse=True)
        return ordered if n is None else ordered[: max(n, 0)]


KINDS: dict[type, type[Table]] = {
    set: Set,
    dict: Dict,
    collections.defaultdict: DefaultDict,
    collections.Counter: Counter,
}
