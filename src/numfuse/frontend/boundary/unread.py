"""Stand-ins for objects, dicts and lists whose parts are read one by one, as capture needs them.

The stand-in starts with the keys of the real container, and a placeholder under each:

    model = Model(w=<unread>, log=<unread>)

`model.w` then reads one source, and puts its stand-in there. `model.log` is never read, so it has
no guard. Whatever depends on all the keys, such as a loop over a dict, reads the container whole.
`frontend.python.reading` says which operations need what.

A placeholder that reaches other code cannot be used: any operation on it restarts capture, and the
next attempt reads its container whole from the start.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from numfuse.frontend.boundary.sources import Attribute, Entry, Fact, Item, Member, Source
from numfuse.frontend.values import structures
from numfuse.frontend.values.abstract_values import identical
from numfuse.frontend.values.tracers import BINARY_OPERATORS, COMPARISONS, UNBOUND


class Unread:
    """The placeholder. `isinstance` asks it for its `__class__`, and so counts as a use."""

    __slots__ = ("on_use",)

    def __init__(self, on_use: Callable[[], None]) -> None:
        self.on_use = on_use

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "on_use")()
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        _use(self)
        return "<unread>"


def _use(placeholder: Unread, *operands: Any, **named: Any) -> Any:
    object.__getattribute__(placeholder, "on_use")()
    return NotImplemented


for _name in (
    *(f"{side}{name}" for name in BINARY_OPERATORS for side in ("", "r")),
    *COMPARISONS,
    *("bool", "hash", "len", "iter", "next", "call", "getitem", "setitem", "contains", "str"),
    *("format", "index", "int", "float", "complex", "neg", "pos", "abs", "invert", "round"),
):
    setattr(Unread, f"__{_name}__", _use)


class Reader(Protocol):
    def part(self, source: Source, step: str) -> tuple[Any, int]:
        """The stand-in for something in the container, and its position."""

    def fact(self, source: Fact) -> None: ...

    def whole(self) -> None: ...


def may_be_partial(cls: type) -> bool:
    """Whether capture can see each use of a part, as it cannot for a subclass of `dict`."""
    if cls is dict or cls is list:
        return True
    return structures.has_only_attributes(cls) and not issubclass(cls, structures.Transparent)


class Partial:
    """A container of which not all has been read. Its keys are indexes or attribute names too."""

    def __init__(self, real: Any, position: int, placeholder: Unread, reader: Reader) -> None:
        self.position, self.placeholder, self._reader = position, placeholder, reader
        self.known: dict[Any, tuple[Any, int]] = {}  # What `Reader.part` gave for each key.
        self._cls = cls = type(real)
        if cls is list:
            self.stand_in: Any = [placeholder] * len(real)
        elif cls is dict:
            self.stand_in = dict.fromkeys(real, placeholder)
        else:
            self.stand_in = structures.blank(structures.Layout(cls, 0, ()))
            for name in structures.attributes(real):
                structures.set_attribute(self.stand_in, name, placeholder)

    def held(self) -> dict[Any, Any]:
        """What the stand-in of a dict or an object has now."""
        return self.stand_in if self._cls is dict else structures.attributes(self.stand_in)

    def read(self, key: Any) -> None:
        """Make the stand-in right for this key, unless the function has stored its own value."""
        if self._cls is list:
            self._read_item(key)
        elif key not in self.known and self.held().get(key, self.placeholder) is self.placeholder:
            if self._cls is dict:
                found = self._reader.part(Entry(self.position, key), f"[{key!r}]")
            else:
                is_slot = key in (structures.slots(self._cls) or ())
                if not is_slot and not self._cls.__dictoffset__:
                    return
                source = (Member if is_slot else Attribute)(self.position, key)
                found = self._reader.part(source, f".{key}")
            self.known[key] = found
            self._store(key, found[0])

    def _read_item(self, index: int) -> None:
        if index not in self.known:
            self.known[index] = self._reader.part(Item(self.position, index), f"[{index}]")
        if (item := self.known[index][0]) is not UNBOUND:
            self.stand_in[index] = item

    def _store(self, key: Any, item: Any) -> None:
        if item is not UNBOUND and self._cls is dict:
            self.stand_in[key] = item
        elif item is not UNBOUND:
            structures.set_attribute(self.stand_in, key, item)
        elif self._cls is dict:
            self.stand_in.pop(key, None)
        elif key in self.held():
            object.__delattr__(self.stand_in, key)

    def before_store(self, key: Any) -> None:
        """A later call may lack this key, so it takes its place in the order of the stores."""
        if self.held().get(key) is self.placeholder:
            self._store(key, UNBOUND)

    def measure(self, function: Callable[[Any], Hashable]) -> None:
        """Before `len` or `bool` of a dict or a list."""
        if self.changes():
            self.read_whole()
        else:
            self._reader.fact(Fact(self.position, function))

    def read_whole(self) -> None:
        self._reader.whole()

    def changes(self) -> dict[Any, Any]:
        """What the function has stored, in order. It reads a container whole to delete from it."""
        if self._cls is list:
            return {}
        return {
            key: item
            for key, item in self.held().items()
            if item is not self.placeholder
            and not (key in self.known and identical(self.known[key][0], item))
        }
