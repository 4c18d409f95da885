"""What a capture depends on beyond its guards, for the sake of a later process.

Guards hold within one process. Another may have other source files, and hashes strings otherwise,
so `for name in {"a", "b"}` may go another way there. See `dispatch.stored`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from numfuse.frontend.silence import overheard


@dataclass
class Visits:
    """Of all the attempts at one capture."""

    functions: dict[int, FunctionType] = field(default_factory=dict)  # By their code's id.
    unhooked: dict[int, CodeType] = field(default_factory=dict)  # What Python has run by itself.
    guards: object = None  # Those of the latest attempt.
    warnings: list[Any] = field(default_factory=list)
    lacks_source: bool = False
    objection: str = ""  # Why no other process can use the result, if so.


_visits: ContextVar[Visits | None] = ContextVar("visits", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Visits]:
    token = _visits.set(visits := Visits())
    try:
        with overheard() as visits.warnings:
            yield visits
    finally:
        _visits.reset(token)


def note_function(function: FunctionType, lacks_source: bool) -> None:
    if visits := _visits.get():
        visits.functions.setdefault(id(function.__code__), function)
        visits.lacks_source |= lacks_source


def note_unhooked(code: CodeType) -> None:
    if visits := _visits.get():
        visits.unhooked[id(code)] = code


def note_attempt(guards: Callable[[], object]) -> None:
    if visits := _visits.get():
        visits.guards = guards()


def object_to(reason: str) -> None:
    if visits := _visits.get():
        visits.objection = reason


def note_order(item: Any) -> None:
    """Before what may go through `item`."""
    if has_own_order(item):
        object_to("it depends on the order of a set")


def has_own_order(item: Any) -> bool:
    """Whether this is a set whose order may be another in the next process."""
    cls = type(item)
    if not issubclass(cls, set | frozenset):
        return False
    members = tuple((set if issubclass(cls, set) else frozenset).__iter__(item))
    return len(members) > 1 and not has_steady_hash(members)


def has_steady_hash(item: Any) -> bool:
    if type(item) is tuple:
        return all(map(has_steady_hash, item))
    is_number = type(item) in (bool, int, float, complex) or issubclass(type(item), np.number)
    return is_number and bool(item == item)  # A NaN is hashed by its address.
