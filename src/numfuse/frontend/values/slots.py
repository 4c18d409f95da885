"""The places in Python objects whose changes a region logs, rolls back and carries."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass
from types import CellType
from typing import Any

from numfuse.frontend.decisions import Topic
from numfuse.frontend.trace import current, refuse
from numfuse.frontend.values import representations, structures
from numfuse.frontend.values.storage import allocation_of
from numfuse.frontend.values.tracers import UNBOUND
from numfuse.ops import build


@dataclass(eq=False)
class _InObject:
    owner: Any
    name: str

    @property
    def key(self) -> Hashable:
        return (id(self.owner), self.name)

    @property
    def birth(self) -> int:
        return current().birth(self.owner)


@dataclass(eq=False)
class Variable(_InObject):
    owner: CellType

    def get(self) -> Any:
        try:
            return self.owner.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, state: Any) -> None:
        self.owner.cell_contents = state
        if state is UNBOUND:
            del self.owner.cell_contents


class Global(_InObject):
    def get(self) -> Any:
        try:
            return self.owner[self.name]
        except KeyError:
            return UNBOUND

    def set(self, state: Any) -> None:
        self.owner[self.name] = state
        if state is UNBOUND:
            del self.owner[self.name]


class Attribute(_InObject):
    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner, name)
        self._order = list(structures.attributes(owner))

    def get(self) -> Any:
        return structures.own_attribute(self.owner, self.name, UNBOUND)

    def set(self, state: Any) -> None:
        if state is UNBOUND:
            with contextlib.suppress(AttributeError):
                object.__delattr__(self.owner, self.name)
            return
        held = structures.attributes(self.owner)
        structures.set_attribute(self.owner, self.name, state)
        if self.name in self._order and self.name not in held:  # Undoing `del` restores its place.
            for name in self._order[self._order.index(self.name) + 1 :]:
                if name in held:
                    object.__delattr__(self.owner, name)
                    structures.set_attribute(self.owner, name, held[name])


class Contents(_InObject):
    """All of a list, dict or set. The state is its layout followed by its values."""

    def get(self) -> tuple[Any, ...]:
        layout, values = structures.split(self.owner)
        return (layout, *values)

    def set(self, state: tuple[Any, ...]) -> None:
        structures.fill(self.owner, state[0], state[1:])


def before_change(owner: object, attribute: str | None = None) -> None:
    """Call this before changing a container's items, or one attribute of an object."""
    trace, kind = current(), type(owner).__name__
    if id(owner) in trace.allocations:
        allocation = allocation_of(owner)
        if allocation.links:
            trace.decisions.require(Topic.UNCOPIED, type(owner).__qualname__)
        if any(link.other.is_reachable() and build.known(link.flag) for link in allocation.links):
            need = refuse(f"two variables hold this {kind}", "copy it")
            representations.to_pooled(owner, need)
        allocation.require_unshared(f"a {kind}")
    if structures.is_container(owner):
        if attribute is None or structures.is_own_dict(owner):
            trace.touch(Contents(owner, kind))
        else:
            trace.touch(Attribute(owner, attribute))
    else:
        require_local(owner)


def require_local(owner: object) -> None:
    """A change that cannot be rolled back is safe only in the region that made its object."""
    trace = current()
    if trace.scope.parent and trace.birth(owner) < trace.scope.start:
        need = refuse(
            f"this advances or changes a `{type(owner).__name__}` that was made outside the "
            "branch or loop around it",
            "index an array with a counter instead",
        )
        raise trace.decisions.make_static(trace.scope.site, need)
