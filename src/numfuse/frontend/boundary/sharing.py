"""Checks that a call into Python cannot reach what the graph is holding a copy of.

A graph reads its inputs at the start, and writes them back at the end. So in

    def f(x):
        rates[:] = x
        return solve_ivp(decay, (0, 1), x).y

a host call would find the old `rates`, if `decay` reads them. The calls in the table of effects
reach nothing. For any other, the real objects that it is given are followed: through attributes and
items, and from a function to its closure and to the globals that its code names.
"""

from __future__ import annotations

import dis
import gc
import weakref
from collections.abc import Collection, Iterator, Sequence
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from numfuse.errors import CaptureError
from numfuse.frontend.boundary.inputs import Inputs, Namespace
from numfuse.frontend.host.effects import Intended
from numfuse.frontend.origins import is_users
from numfuse.frontend.rewrite import source
from numfuse.frontend.trace import HostUse
from numfuse.frontend.values.tracers import Opaque, Tracer

_MOST_OBJECTS = 50_000
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


class Name(NamedTuple):
    """A global, or an attribute of a class."""

    owner: int
    name: str


def _is_alive(proxy: Any) -> bool:
    """Even `isinstance` raises on a weak proxy whose object has gone."""
    try:
        return proxy.__class__ is not None
    except ReferenceError:
        return False


class _Reach:
    """All that can be reached from some objects. Stand-ins lead to the inputs that they are for."""

    def __init__(self, inputs: Inputs, roots: Sequence[Any]) -> None:
        self._inputs = inputs
        self.objects: dict[int, Any] = {}
        self.names: set[Name] = set()
        self.assigned: set[str] = set()
        self.assigned_cells: set[int] = set()
        pending = list(roots)
        while pending and len(self.objects) < _MOST_OBJECTS:
            item = self._real(pending.pop())
            if id(item) not in self.objects and not isinstance(item, Tracer | int | float | str):
                self.objects[id(item)] = item
                pending += self._parts(item)
        self.is_complete = not pending
        self.arrays = [item for item in self.objects.values() if isinstance(item, np.ndarray)]

    def _real(self, item: Any) -> Any:
        if (position := self._inputs.positions.get(id(item))) is not None:
            return self._inputs.flat.items[position]
        if type(item) in weakref.ProxyTypes and not _is_alive(item):
            return None
        return item.example if isinstance(item, Opaque) else item

    def _parts(self, item: Any) -> Iterator[Any]:
        if isinstance(item, FunctionType):
            # Those of a function that is defined while capturing are handed over by value.
            if not isinstance(item.__globals__, Namespace):
                yield from (item.__closure__, item.__defaults__, *vars(item).values())
                yield from (item.__kwdefaults__ or {}).values()
            yield from self._named(item) if is_users(item) else ()
        elif isinstance(item, type):
            for base in filter(is_users, item.__mro__):
                self.names.update(Name(id(base), name) for name in vars(base))
                yield from vars(base).values()
        elif isinstance(item, np.ndarray):
            yield from item.flat if item.dtype == object else ()
        elif not isinstance(item, ModuleType | FrameType | Namespace):
            yield from gc.get_referents(item)

    def _named(self, function: FunctionType) -> Iterator[Any]:
        codes: list[CodeType] = [function.__code__, *source.within(function.__code__)]
        names = {name for code in codes for name in code.co_names}
        steps = (step for code in codes for step in dis.get_instructions(code))
        assigned = {step.argval for step in steps if step.opname in _ASSIGNMENTS}
        self.assigned |= assigned
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self.assigned_cells.update(id(cell) for name, cell in cells if name in assigned)
        spaces = [getattr(function.__globals__, "owner", function.__globals__)]
        for space in spaces:
            for name in names:
                self.names.add(Name(id(space), name))
                yield (found := space.get(name))
                if isinstance(found, ModuleType) and is_users(found):
                    if not any(vars(found) is known for known in spaces):
                        spaces.append(vars(found))

    def meets(self, item: Any) -> bool:
        if isinstance(item, np.ndarray):
            return any(np.may_share_memory(item, array) for array in self.arrays)
        return item in self.names if type(item) is Name else id(item) in self.objects

    def may_change(self, item: Any) -> bool:
        if type(item) is Name:
            return item in self.names and item.name in self.assigned
        if isinstance(item, CellType):
            return id(item) in self.assigned_cells
        return self.meets(item)


def require_apart(
    calls: Sequence[tuple[HostUse, Sequence[Any]]],
    inputs: Inputs,
    read: Collection[Any],
    changed: Collection[Any],
) -> None:
    """`calls` has what each call is given, and `read` the arrays that the graph reads."""
    items, may_break = inputs.flat.items, inputs.trace.decisions.may_break
    spaces = inputs.namespaces.values()
    held = [*read, *(items[at] for at in (*inputs.packed, *inputs.tails, *inputs.passed))]
    held += inputs.tables.held(items)
    held += [Name(id(space.owner), name) for space in spaces for name in space.fetched]
    held += [items[at] for at, _, _ in inputs.mutable]
    for use, roots in calls:
        reach = _Reach(inputs, roots)
        is_stale = any(map(reach.meets, changed))
        if use.is_explicit and not may_break:  # The user vouches for what the call changes.
            is_shared = is_stale
        else:
            is_shared = is_stale or any(map(reach.may_change, held))
            is_shared |= not (reach.is_complete or use.is_explicit)
        if is_shared:
            message = f"`{use.name}` runs in Python, and can reach what the compiled code uses"
            hint = "pass it only values, and have it return the new ones"
            if use.is_explicit:
                raise (Intended if may_break else CaptureError)(message, use.where, hint)
            hint += ", or declare it with `nf.host` or `nf.host_call`, or call it outside"
            raise CaptureError(message, use.where, hint)
