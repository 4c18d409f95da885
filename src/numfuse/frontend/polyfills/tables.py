"""The methods of a dict or set with run-time keys, in terms of those in `hashing.py`."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from numfuse.frontend.containers.given import Given
from numfuse.frontend.containers.hashing import Hashed, Partial, is_hashed, unordered
from numfuse.frontend.containers.keys import is_key
from numfuse.frontend.containers.schemas import COLLECTIONS, Many
from numfuse.frontend.control.indivisible import indivisible
from numfuse.frontend.polyfills import loops, set_order
from numfuse.frontend.values.tracers import NOTHING


class Table(Hashed):
    def __len__(self) -> Any:
        return self.live

    def __contains__(self, key: Any) -> Any:
        return self.position_of(key) >= 0

    def store(self, key: Any, value: Any) -> None:
        place, position = self.find(key)
        if position < 0:
            self.append_entry(place, key, value)
        elif issubclass(self.python_type, dict):
            self.replace(position, value)

    @indivisible
    def append_entry(self, place: Any, key: Any, value: Any) -> None:
        self.insert(place, key, value)
        if self.is_crowded():
            if self.removals:
                self.keep(np.flatnonzero(self.is_live[self.given_count() :]))
            self.rehash()

    def take(self, key: Any, default: Any = NOTHING) -> Any:
        position = self.position_of(key)
        if position < 0:
            if default is NOTHING:
                raise KeyError(key)
            return default
        self.drop(position)
        return self.value_at(position)

    @indivisible
    def clear(self) -> None:
        if self.given is not None:
            self.forget_order()
            for position in range(self.given_count()):
                if self.has_entry(position):
                    self.drop(position)
        self.keep(np.arange(0))
        self.live = 0
        self.removals += 1
        self.rehash()

    def copy(self) -> Any:
        made = self.emptied()
        for key, value in self.each("items"):
            made.append_entry(made.find(key)[0], key, value)
        made.forget_order()
        return made

    def each(self, part: str) -> Iterator[Any]:
        return self.unchanged(part, range(self.end()), self.live, self.removals)

    def unchanged(self, part: str, positions: Any, live: int, removals: int) -> Iterator[Any]:
        self.require_unchanged(live, removals)
        for position in positions:
            if not removals or self.has_entry(position):
                if part == "items":
                    yield self.key_at(position), self.value_at(position)
                else:
                    yield self.key_at(position) if part == "keys" else self.value_at(position)
                self.require_unchanged(live, removals)

    def require_unchanged(self, live: int, removals: int) -> None:
        if self.live != live:
            kind = "dictionary" if issubclass(self.python_type, dict) else "Set"
            raise RuntimeError(f"{kind} changed size during iteration")
        self.require_no_removal_since(removals)


class View(Partial):
    def __init__(self, table: Any, part: str) -> None:
        self.table, self.part, self.python_type = table, part, _VIEWS[part]

    @property
    def representation(self) -> Any:
        return self.table.representation

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        items: Iterator[Any] = self.table.each(self.part)
        return items

    def __contains__(self, item: Any) -> bool:
        return item in self.table if self.part == "keys" else self.leave_to_python()

    deconstruct = Partial.leave_to_python


_VIEWS = {part: type(getattr({}, part)()) for part in ("keys", "values", "items")}


def _in_any_order(items: Any) -> Any:
    return items.each("keys") if is_hashed(items) else items


def _selected(members: Any, other: Any, are_shared: bool) -> Iterator[Any]:
    """Those members that are in the other, or else those that are not."""
    for key in _in_any_order(members):
        if (key in other) == are_shared:
            yield key


def _shared(left: Any, right: Any) -> Iterator[Any]:
    """Of two equal members, such as 1 and 1.0, CPython keeps that of the smaller set."""
    if len(right) > len(left):
        yield from _selected(left, right, True)
    else:
        yield from _selected(right, left, True)


class Set(Table):
    """Its order is known if it is as it was passed in, or has only had members added one by one."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.has_only_shrunk():
            return self.each("keys")
        if self.given is not None or not self.has_order():
            self.leave_to_python()
        return self.unchanged("keys", set_order.positions(self.python_hashes()), self.live, 0)

    def add(self, key: Any) -> None:
        self.store(key, None)

    def update(self, *iterables: Iterable[Any]) -> None:
        for items in iterables:
            if isinstance(items, set | frozenset | dict):  # These make CPython resize first.
                self.forget_order()
            for key in _in_any_order(items) if isinstance(items, set | frozenset) else items:
                self.add(key)

    def remove(self, key: Any) -> None:
        self.take(key)

    def discard(self, key: Any) -> None:
        self.take(key, None)

    def require_set(self, other: Any) -> None:
        if type(other) is not set and type(other) is not frozenset:
            self.leave_to_python()

    def like(self, model: Any, members: Iterable[Any]) -> Any:
        """A new set of the model's class."""
        self.require_set(model)
        return unordered(self.emptied(type(model))).united(members)

    def __and__(self, other: Any) -> Any:
        self.require_set(other)
        return self.like(self, _shared(self, other))

    def __rand__(self, other: Any) -> Any:
        return self.like(other, _shared(other, self))

    def __sub__(self, other: Any) -> Any:
        self.require_set(other)
        return self.like(self, _selected(self, other, False))

    def __rsub__(self, other: Any) -> Any:
        return self.like(other, _selected(other, self, False))

    def __or__(self, other: Any) -> Any:
        self.require_set(other)
        return self.union(other)

    def __ror__(self, other: Any) -> Any:
        return self.like(other, other).united(self)

    def __ior__(self, other: Any) -> Any:
        self.require_set(other)
        return self.united(other) if self.python_type is set else self.union(other)

    def __xor__(self, other: Any) -> Any:
        return (self - other).united(_selected(other, self, False))

    def union(self, *others: Any) -> Any:
        return self.copy().united(*others)

    def united(self, *others: Any) -> Any:
        Set.update(self, *others)
        return self

    intersection, difference, symmetric_difference = __and__, __sub__, __xor__

    def isdisjoint(self, other: Any) -> bool:
        self.require_set(other)
        return not any(True for _ in _shared(self, other))

    def __le__(self, other: Any) -> bool:
        self.require_set(other)
        return len(self) <= len(other) and all(key in other for key in self.each("keys"))

    def __ge__(self, other: Any) -> bool:
        self.require_set(other)
        return len(self) >= len(other) and all(key in self for key in _in_any_order(other))

    def __eq__(self, other: Any) -> bool:
        self.require_set(other)
        return len(self) == len(other) and self.__ge__(other)

    def __ne__(self, other: Any) -> bool:
        return not self.__eq__(other)

    issubset, issuperset = __le__, __ge__
    __hash__ = Partial.leave_to_python  # type: ignore[assignment]


class Dict(Table):
    def __getitem__(self, key: Any) -> Any:
        position = self.position_of(key)
        return self.value_at(position) if position >= 0 else self.missing(key)

    def missing(self, key: Any) -> Any:
        raise KeyError(key)

    __setitem__, pop = Table.store, Table.take

    def __delitem__(self, key: Any) -> None:
        self.take(key)

    def get(self, key: Any, default: Any = None, /) -> Any:
        position = self.position_of(key)
        return self.value_at(position) if position >= 0 else default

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
        if named or items is None or (hasattr(items, "keys") and type(items) not in KINDS):
            self.leave_to_python()
        if not isinstance(items, dict):
            for key in items:
                self[key] += 1
            return
        was_empty = not self
        for key, count in items.items():
            self[key] = count if was_empty else count + self[key]

    def total(self) -> Any:
        return sum(self.values())

    def most_common(self, n: int | None = None) -> list[Any]:
        ordered = sorted(self.items(), key=lambda pair: pair[1], reverse=True)
        return ordered if n is None else ordered[: max(n, 0)]


class Inner(Partial):
    """A list, tuple, set or dict in a table that is passed in. It can only be read."""

    def __init__(self, given: Given, schema: Many, start: Any, length: Any) -> None:
        self.given, self.schema, self.start, self.length = given, schema, start, length
        self.python_type = COLLECTIONS[schema.name]

    @property
    def representation(self) -> Any:
        return self.given.representation

    deconstruct = Partial.leave_to_python

    def __len__(self) -> Any:
        return self.length

    def members(self) -> Iterator[Any]:
        if self.schema.item is not None:
            for index in range(self.length):
                yield self.given.member(self.schema, self.start, index)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.members()

    def __contains__(self, wanted: Any) -> Any:
        if self.python_type not in (list, tuple):
            self.require_search(wanted)
        return loops.contains(self, wanted)

    def __and__(self, other: Any) -> Any:
        if self.python_type is not set or type(other) is not set:
            self.leave_to_python()
        return unordered({key for key in _shared(self, other)})

    def copied(self) -> Any:
        """As a list or a tuple of the function's own."""
        if self.python_type not in (list, tuple):
            self.leave_to_python()
        return self.python_type(self)

    copy = copied

    def __reversed__(self) -> Any:
        if self.python_type not in (list, tuple):
            self.leave_to_python()
        return (self[index] for index in range(self.length - 1, -1, -1))

    def require_search(self, key: Any) -> None:
        """Going through the keys must be as good as hashing."""
        if not (self.schema.is_short and is_key(key)):
            self.leave_to_python()

    def __getitem__(self, index: Any) -> Any:
        if self.python_type not in (list, tuple):
            self.leave_to_python()
        if isinstance(index, slice):
            return self.python_type(list(self)[index])
        index = operator.index(index)
        if not -self.length <= index < self.length:
            raise IndexError(f"{self.schema.name} index out of range")
        index = index + self.length if index < 0 else index
        return self.given.member(self.schema, self.start, index)


class InnerDict(Inner):
    def each(self, part: str) -> Iterator[Any]:
        for key, value in self.members():
            yield key if part == "keys" else value if part == "values" else (key, value)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.each("keys")

    keys, values, items = Dict.keys, Dict.values, Dict.items

    def get(self, wanted: Any, default: Any = None, /) -> Any:
        self.require_search(wanted)
        for key, value in self.members():
            if key == wanted:
                return value
        return default

    def __getitem__(self, wanted: Any) -> Any:
        self.require_search(wanted)
        for key, value in self.members():
            if key == wanted:
                return value
        raise KeyError(wanted)


KINDS: dict[type, type[Table]] = {
    set: Set,
    frozenset: Set,
    dict: Dict,
    collections.defaultdict: DefaultDict,
    collections.Counter: Counter,
}
