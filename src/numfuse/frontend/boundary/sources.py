"""Where an input comes from, in a form that a later call can follow.

Each input has a position, and most sources start from the input at an earlier one, their
`parent`. In `f(model)`, with `model` at position 1, `model.layers[0]` is two sources:
`Attribute(1, "layers")`, which gets position 2, and `Item(2, 0)`.

A source gives UNBOUND for what is missing, so a guard can also say that something is absent.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from numfuse.frontend.containers import schemas
from numfuse.frontend.containers.probing import MOST_KEYS
from numfuse.frontend.values.planes import plane_of
from numfuse.frontend.values.tracers import UNBOUND
from numfuse.ir.types import INDEX, DType


def names_of(owner: Any) -> dict[str, Any]:
    """The very dict that holds the attributes of a class or a module. A dict is its own."""
    names = owner if isinstance(owner, dict) else vars(owner)
    found: dict[str, Any] = gc.get_referents(names)[0] if isinstance(owner, type) else names
    return found


@dataclass(frozen=True, slots=True, eq=False)
class Global:
    """An entry of a module's globals, or of a class's own attributes."""

    names: dict[str, Any]
    name: str
    parent: ClassVar[None] = None

    def read(self, items: Sequence[Any]) -> Any:
        return self.names.get(self.name, UNBOUND)


@dataclass(frozen=True, slots=True, eq=False)
class Lookup:
    """An attribute of one particular object, as `getattr` finds it."""

    owner: Any
    name: str
    parent: ClassVar[None] = None

    def read(self, items: Sequence[Any]) -> Any:
        return getattr(self.owner, self.name, UNBOUND)


@dataclass(frozen=True, slots=True, eq=False)
class Fixed:
    """One particular object, whose insides may change."""

    item: Any
    parent: ClassVar[None] = None

    def read(self, items: Sequence[Any]) -> Any:
        return self.item


@dataclass(frozen=True, slots=True)
class Attribute:
    """An entry of an object's `__dict__`."""

    parent: int
    name: str

    def read(self, items: Sequence[Any]) -> Any:
        return object.__getattribute__(items[self.parent], "__dict__").get(self.name, UNBOUND)


@dataclass(frozen=True, slots=True)
class Member:
    """A slot of an object, or a field of a built-in one, such as a function's `__name__`."""

    parent: int
    name: str

    def read(self, items: Sequence[Any]) -> Any:
        try:
            return object.__getattribute__(items[self.parent], self.name)
        except AttributeError:
            return UNBOUND


@dataclass(frozen=True, slots=True)
class Entry:
    """A value in a dict."""

    parent: int
    key: Hashable

    def read(self, items: Sequence[Any]) -> Any:
        return items[self.parent].get(self.key, UNBOUND)


@dataclass(frozen=True, slots=True)
class Item:
    """An item of a list, or of `Contents`. A negative index counts from the end."""

    parent: int
    index: int

    def read(self, items: Sequence[Any]) -> Any:
        try:
            return items[self.parent][self.index]
        except IndexError:
            return UNBOUND


@dataclass(eq=False)
class Converted:
    """The arrays that a dict or a set converts to, or None if it does not fit or is too long."""

    parent: int
    schema: schemas.Many
    shapes: Sequence[tuple[int, ...]] = ()  # Of the arrays in the call that was captured.
    most: float = MOST_KEYS  # How many entries the program repays: see `dispatch.breaks.payoff`.

    def read(self, items: Sequence[Any]) -> Any:
        table = items[self.parent]
        return schemas.converted(self.schema, table) if len(table) <= self.most else None


@dataclass(frozen=True)
class Unconverted:
    """Stands for `Converted` in a miss: blank arrays, if the table is roughly as long as before."""

    parent: int
    shapes: Sequence[tuple[int, ...]]

    def read(self, items: Sequence[Any]) -> Any:
        before, now = self.shapes[0][0], len(items[self.parent])
        is_alike = before // 4 <= now <= 4 * before + 64
        return tuple(np.empty(shape, INDEX) for shape in self.shapes) if is_alike else None


@dataclass(frozen=True, slots=True)
class Plane:
    """One field of each element of an array, as a view: see `values.planes`."""

    parent: int
    dtype: DType
    offset: int

    def read(self, items: Sequence[Any]) -> Any:
        return plane_of(items[self.parent], self.dtype, self.offset)


@dataclass(frozen=True, slots=True)
class Contents:
    """All that is directly inside a container or a function, as a tuple. Its key is the layout."""

    parent: int


@dataclass(frozen=True, slots=True)
class Fact:
    """What a function, such as `len`, says of an input. Its key holds that very answer."""

    parent: int
    function: Callable[[Any], Hashable]


@dataclass(frozen=True, slots=True)
class Derived:
    """What a function makes of one input or more, such as their contents as arrays."""

    parent: int
    function: Callable[..., Any]
    others: tuple[int, ...] = ()

    def read(self, items: Sequence[Any]) -> Any:
        return self.function(items[self.parent], *(items[at] for at in self.others))


Source: TypeAlias = (
    Global
    | Lookup
    | Fixed
    | Attribute
    | Member
    | Entry
    | Item
    | Converted
    | Unconverted
    | Contents
    | Fact
    | Plane
    | Derived
)
