"""Compares a container before and after a call, and gives the stores that make up the difference.

Nothing else in it is touched, since another thread may be storing there. For

    before   {"a": 0.0, "b": 0.0, "c": 0.0}
    after    {"a": total, "c": 0.0, "d": 1}

the edits are `item.pop("b")`, `item["a"] = total` and `item["d"] = 1`. They call the methods of the
standard classes, because those of a user's subclass have already been captured.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CellType
from typing import Any, NamedTuple

from numfuse.frontend.values import structures
from numfuse.frontend.values.abstract_values import identical
from numfuse.frontend.values.reconstruction import Applied, Constant, Input, Rebuild, Run, bound
from numfuse.frontend.values.tracers import UNBOUND, Choice, Tracer

Contents = tuple[structures.Layout, list[Any]]


@dataclass(eq=False)
class Edit:
    """A call that changes an object, unless its last part comes out the same as `before`.

    So `if done: item["a"] = total` stores nothing in a run that does not take the branch.
    """

    function: Callable[..., Any]
    parts: Sequence[Rebuild]
    before: Input | None = None


@dataclass(eq=False)
class Edits:
    """All those of one object. Python makes them in one step, so Ctrl-C cannot come between."""

    edits: Sequence[Edit]

    def __call__(self, run: Run) -> None:
        calls = []
        for edit in self.edits:
            values = [part(run) for part in edit.parts]
            if not (edit.before and identical(edit.before(run), values[-1])):
                calls.append(functools.partial(edit.function, *values))
        list(map(operator.call, calls))


class Held(NamedTuple):
    """What was under a key when the call began, and its position among the inputs."""

    value: Any
    position: int | None


NOTHING_HELD = Held(UNBOUND, None)


class Editor:
    """`of` gives the recipe for a value."""

    def __init__(self, of: Callable[[Any], Rebuild]) -> None:
        self._of = of
        self.replaced: list[int] = []  # The positions of the inputs that are overwritten.

    def container(
        self, target: Rebuild, before: Contents, positions: Sequence[int | None], after: Contents
    ) -> Iterator[Edit]:
        (old, old_values), (new, values), cls = before, after, after[0].cls
        held, held_attributes = _parted(old, list(map(Held, old_values, positions)))
        items, attributes = _parted(new, values)
        if issubclass(cls, dict):
            pairs = dict(zip(new.items, items, strict=True))
            yield from self._mapping(target, cls, dict(zip(old.items, held, strict=True)), pairs)
            if new.setting is not old.setting:
                yield self._attribute(target, "default_factory", NOTHING_HELD, new.setting)
        elif issubclass(cls, set):
            yield from _members(target, old.items, new.items)
        elif cls is CellType:
            first, last = held[0] if held else NOTHING_HELD, items[0] if items else UNBOUND
            if not identical(first.value, last):
                yield self.store(setattr, _delete, target, "cell_contents", first, last)
        elif issubclass(cls, list | collections.deque):
            yield from self._sequence(target, cls, held, items)
        for name in structures.slots(cls) or ():
            first, last = held_attributes.pop(name, NOTHING_HELD), attributes.pop(name, UNBOUND)
            if not identical(first.value, last):
                yield self._attribute(target, name, first, last)
        yield from self._mapping(
            Applied(object.__getattribute__, [target, Constant("__dict__")]),
            dict,
            held_attributes,
            attributes,
        )

    def part(self, target: Rebuild, cls: type, key: Any, held: Held, value: Any) -> Edit:
        """Store one entry of a dict, or one attribute of an object."""
        if key in (structures.slots(cls) or ()):
            return self._attribute(target, key, held, value)
        if cls is not dict:
            target = Applied(object.__getattribute__, [target, Constant("__dict__")])
        return self.store(operator.setitem, _discard, target, key, held, value)

    def name(self, owner: Any, name: str, held: Held, value: Any) -> Edit:
        """Bind a global, or an attribute of a class."""
        if isinstance(owner, dict):
            return self.store(operator.setitem, _discard, Constant(owner), name, held, value)
        return self.store(setattr, _delete, Constant(owner), name, held, value)

    def store(
        self,
        put: Callable[[Any, Any, Any], None],
        remove: Callable[[Any, Any], None] | None,
        target: Rebuild,
        key: Any,
        held: Held,
        value: Any,
    ) -> Edit:
        if held.position is not None:
            self.replaced.append(held.position)
        if remove and value is UNBOUND:
            return Edit(remove, [target, Constant(key)])
        if isinstance(value, Choice) and any(option is UNBOUND for option in value.options):
            put = _Unbinding(put, remove)  # type: ignore[assignment]
        position = held.position if isinstance(value, Tracer) else None
        before = None if position is None else Input(position)
        return Edit(put, [target, Constant(key), self._of(value)], before)

    def _attribute(self, target: Rebuild, name: str, held: Held, value: Any) -> Edit:
        return self.store(object.__setattr__, _delete_slot, target, name, held, value)

    def _mapping(
        self, target: Rebuild, cls: type, old: Mapping[Any, Held], new: Mapping[Any, Any]
    ) -> Iterator[Edit]:
        # A key that was deleted and set again has moved to the end, and so do all that follow it.
        remaining, staying = iter(old), set()
        for key in new:
            if not any(identical(key, other) for other in remaining):
                break
            staying.add(key)
        base = structures.standard_base(cls)
        for key, held in old.items():
            if key not in staying:
                if key in new and not identical(held.value, new[key]) and held.position is not None:
                    self.replaced.append(held.position)
                yield Edit(base.pop, [target, Constant(key), Constant(None)])
        put = operator.setitem if cls is base else base.__setitem__
        for key, value in new.items():
            held = old[key] if key in staying else NOTHING_HELD
            if not identical(held.value, value):
                yield self.store(put, _discard, target, key, held, value)

    def _sequence(
        self, target: Rebuild, cls: type, old: Sequence[Held], new: Sequence[Any]
    ) -> Iterator[Edit]:
        base = structures.standard_base(cls)
        put = operator.setitem if cls is base else base.__setitem__
        for index, (held, value) in enumerate(zip(old, new, strict=False)):
            if not identical(held.value, value):
                yield self.store(put, None, target, index, held, value)
        if base is list and len(new) < len(old):
            yield Edit(list.__delitem__, [target, Constant(slice(len(new), len(old)))])
        else:
            yield from (Edit(base.pop, [target]) for _ in old[len(new) :])
        if added := new[len(old) :]:
            yield Edit(base.extend, [target, self._of(tuple(added))])


def _parted(layout: structures.Layout, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The items, and the attributes by name."""
    count = len(values) - len(layout.attributes)
    return values[:count], dict(zip(layout.attributes, values[count:], strict=True))


def _members(target: Rebuild, old: Sequence[Any], new: Sequence[Any]) -> Iterator[Edit]:
    earlier = {member: member for member in old}
    staying = {one for one in new if one in earlier and identical(one, earlier[one])}
    for method, members in ((set.difference_update, old), (set.update, new)):
        if others := tuple(member for member in members if member not in staying):
            yield Edit(method, [target, Constant(others)])


class _Unbinding(NamedTuple):
    """Stores a value that some paths leave unbound."""

    put: Callable[[Any, Any, Any], None]
    remove: Callable[[Any, Any], None] | None

    def __call__(self, target: Any, key: Any, value: Any) -> None:
        if self.remove and value is UNBOUND:
            self.remove(target, key)
        else:
            self.put(target, key, bound(value))


def _discard(mapping: dict[Any, Any], key: Any) -> None:
    structures.standard_base(type(mapping)).pop(mapping, key, None)


def _delete(owner: Any, name: str) -> None:
    with contextlib.suppress(AttributeError):
        delattr(owner, name)


def _delete_slot(owner: Any, name: str) -> None:
    with contextlib.suppress(AttributeError):
        object.__delattr__(owner, name)
