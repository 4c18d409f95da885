"""Guards what capture takes for granted about a class, which a program may patch between calls.

To find `model.scale`, with `class Dense(Layer)` and the method in `Layer`, capture relies on

    the bases of `Dense`    being `Layer` and `object`
    `scale` in `Dense`      being absent
    `scale` in `Layer`      being that function

Code that is not captured looks names up unseen, as `sorted` does with `__lt__`. So before an object
reaches such code, all the special methods that Python might call on it are guarded.
"""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from numfuse.frontend.boundary.inputs import Inputs
from numfuse.frontend.boundary.signature import is_static
from numfuse.frontend.origins import is_third_party, is_users
from numfuse.frontend.values.tracers import COMPARISONS, UNBOUND

FIELDS = ("__name__", "__qualname__", "__mro__", "__bases__")  # Not among its attributes.
_IMPLICIT = tuple(
    f"__{name}__"
    for name in (
        *(*COMPARISONS, "hash", "bool", "repr", "str", "format"),
        *("len", "iter", "getitem", "copy", "deepcopy", "getstate", "setstate"),
    )
)


@dataclass
class Classes:
    inputs: Inputs
    _watched: set[type] = field(default_factory=set)

    def may_be_patched(self, cls: type) -> bool:
        return (is_users(cls) or is_third_party(cls)) and self.inputs.trace.birth(cls) < 0

    def bases(self, cls: type) -> tuple[type, ...]:
        """The order in which names are looked up. CPython lets no class replace `object` there."""
        if len(cls.__mro__) > 2 and self.may_be_patched(cls):
            self.watch_field(cls, "__mro__")
        return cls.__mro__

    def declared(self, cls: type, name: str) -> Any:
        """What the class or a base has under this name, without binding it, or else UNBOUND."""
        for base in self.bases(cls):
            if self.may_be_patched(base):
                self.inputs.watch(base, name)
            if name in vars(base):
                return vars(base)[name]
        return UNBOUND

    def watch_collection(self, cls: type, name: str) -> None:
        """Guard which strings this attribute holds, in the class and in each of its bases."""
        for base in filter(self.may_be_patched, self.bases(cls)):
            self.inputs.watch(base, name)
            if isinstance(vars(base).get(name), list | set):
                self.inputs.note_fact(base, functools.partial(_strings, name), name, _strings)

    def watch_special_methods(self, cls: type) -> None:
        if cls not in self._watched:
            self._watched.add(cls)
            for name in _IMPLICIT if self.may_be_patched(cls) else ():
                self.declared(cls, name)

    def watch_subclass(self, cls: type, other: type) -> None:
        """Before `issubclass(cls, other)`. An abstract class may yet register it, or in
        another process not have done so."""
        self.bases(cls)
        if type(other) is abc.ABCMeta and other not in cls.__mro__:
            if self.may_be_patched(other) or self.may_be_patched(cls):
                derives = functools.partial(abc.ABCMeta.__subclasscheck__, other)
                self.inputs.note_fact(cls, derives, f"<a subclass of {other.__name__}>", other)

    def watch_field(self, cls: type, name: str) -> None:
        self.inputs.note_fact(cls, operator.attrgetter(name), name)

    def watch_annotations(self, cls: type) -> None:
        self.inputs.note_fact(cls, _annotations, "__annotations__")

    def watch_names(self, cls: type) -> None:
        """Before a look at which attributes the class has."""
        self.inputs.note_fact(cls, _names, "__dict__")

    def unguarded(self, cls: type, names: Iterable[str]) -> Iterator[str]:
        """Guard attributes that code which is not captured may read. Gives the mutable ones."""
        for name in names if self.may_be_patched(cls) else ():
            if not _is_constant(self.declared(cls, name)) and not name.startswith(("__", "_abc")):
                yield name


def _is_constant(item: Any) -> bool:
    if isinstance(item, tuple):
        return all(map(_is_constant, item))
    return is_static(item) or hasattr(type(item), "__get__")


def _annotations(cls: type) -> tuple[tuple[str, str], ...]:
    return tuple((name, repr(note)) for name, note in cls.__annotations__.items())


def _strings(name: str, cls: type) -> tuple[str, ...]:
    held = vars(cls).get(name)
    strings = (one for one in held if isinstance(one, str)) if isinstance(held, list | set) else ()
    return tuple(sorted(strings))


def _names(cls: type) -> tuple[str, ...]:
    return tuple(vars(cls))
